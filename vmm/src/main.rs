//! The program. It is a library too, so that its devices can be fuzzed.

fn main() {
    casemate_vmm::main()
}
