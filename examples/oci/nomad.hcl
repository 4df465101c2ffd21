# Each client needs Docker's daemon.json from beside this file, and in its own configuration:
#
#   plugin "docker" {
#     config {
#       allow_runtimes = ["runc", "casemate", "casemate-python"]
#     }
#   }
job "agent" {
  type = "batch"

  group "agent" {
    task "agent" {
      driver = "docker"

      config {
        image   = "python:3.12"
        runtime = "casemate-python"
        command = "pip"
        args    = ["download", "six"]
      }

      resources {
        memory = 1024
      }
    }
  }
}
