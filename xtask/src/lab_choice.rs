//! Which tests stay out of the lab, which is slow. All of them run on the emulated
//! engine, and on our VMM where there is hardware KVM.

/// The lab has no drivers for their networks.
const IMPOSSIBLE: &[&str] = &["containerd::", "kubelet::", "podman::"];

/// Clients that are slow there, and use the VMM as a quicker one does.
const SLOW: &[&str] = &[
    "::a_virtual_environment",
    "::a_websocket",
    "::apt_",
    "::java_",
    "::make_builds",
    "::node_",
    "::npm_",
    "::pip_",
    "::pjdfstest_",
    "::the_openai_sdk",
];

/// What these try is the same code on either engine: the supervisor's, the broker's or init's.
const ANY_ENGINE: &[&str] = &[
    "bad_input::the_emulated_engine",
    "canaries::",
    "claim::a_gap",
    "claim::a_policy_that_is_changed",
    "claim::another_writer",
    "copy::a_copy_out",
    "credentials::a_command_is_run_again",
    "drill::",
    "egress::a_bare_address",
    "egress::only_allowed_names",
    "exec::a_timeout",
    "exec::user_folder",
    "faults::a_request_that_cannot_be_recorded",
    "images::an_image_with_no_shell",
    "kernel::",
    "life::a_sandbox_that_breaks",
    "life::an_ordinary_user",
    "life::owners_are_real",
    "lifecycle::a_detached_command",
    "lifecycle::the_next_command",
    "pods::a_guest_lays_no_trap",
    "pods::on_the_hosts_network",
    "policy::a_bad_file",
    "policy::a_ceiling",
    "policy::a_contained",
    "policy::suggest",
    "process::a_command_that",
    "process::arguments",
    "process::ctrl_c",
    "process::death_by_a_signal",
    "process::signals_reach",
    "refusals::",
    "shares::a_share_that_cannot_be_had",
    "terminal::so_does_exec",
];

/// Parts of their names. A filter gets all that it names and that can run.
pub fn left_out(has_filter: bool) -> Vec<&'static str> {
    if has_filter { IMPOSSIBLE.into() } else { [IMPOSSIBLE, SLOW, ANY_ENGINE].concat() }
}
