//! The program of [`casemate_broker`].

fn main() -> std::process::ExitCode {
    casemate_broker::main()
}
