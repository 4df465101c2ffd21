//! `casemate-oci`. It is in this package so that `cargo install` puts it beside `casemate`.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    casemate_oci::main(casemate_cli::logging::filter)
}
