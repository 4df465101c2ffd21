"""An agent's everyday work.

It speaks as the workload does, and a step answers 1 if its outcome is right.
"""

import os
import signal
import subprocess
import sys
import time
import zipfile

FILES = 200
MODULES = (
    "argparse, asyncio, decimal, email.parser, http.client, json, logging, subprocess, unittest"
)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def source(index):
    return "".join(f"def f{line}():\n    return {index} + {line}\n" for line in range(50))


def timed(*commands):
    start = time.perf_counter_ns()
    outputs = [run(*command) for command in commands]
    return time.perf_counter_ns() - start, outputs[-1]


def imports():
    took, output = timed([sys.executable, "-c", f"import {MODULES}; print(json.dumps([1]))"])
    return took, output == "[1]\n"


def git():
    os.mkdir("repository")
    for index in range(FILES):
        with open(f"repository/m{index}.py", "w") as file:
            file.write(source(index))
    program = [
        "git",
        "-C",
        "repository",
        "-c",
        "user.name=bench",
        "-c",
        "user.email=bench@bench.test",
    ]
    orders = (["init", "-q"], ["add", "."], ["commit", "-qm", "All"], ["status", "--porcelain"])
    took, changes = timed(*(program + order for order in orders))
    return took, changes == "" and len(run(*program, "ls-tree", "HEAD").splitlines()) == FILES


def pip():
    name, about = "sample-1-py3-none-any.whl", "sample-1.dist-info"
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as wheel:
        for index in range(FILES):
            wheel.writestr(f"sample/m{index}.py", source(index))
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1\n")
        wheel.writestr(
            f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{about}/RECORD", "")
    flags = ["--quiet", "--no-index", "--disable-pip-version-check", "--target", "site"]
    took, _ = timed([sys.executable, "-m", "pip", "install", *flags, name])
    check = "import sys; sys.path.append('site'); import sample.m7; print(sample.m7.f5())"
    return took, run(sys.executable, "-c", check) == "12\n"


os.chdir("/var/tmp")
os.environ.update(HOME="/var/tmp", TMPDIR="/var/tmp")
print("@up")
for step in sys.argv[1:]:
    name = step.split(":")[0]
    time.sleep(0.05)
    took, is_right = {"imports": imports, "git": git, "pip": pip}[name]()
    print(f"@{name} {took} {int(is_right)}")
signal.pause()
