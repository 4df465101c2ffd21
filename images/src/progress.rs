//! How a pull or an import tells what it is doing.

/// Takes the number of bytes that a step has done so far. The step is over when this is dropped.
pub type Meter = Box<dyn Fn(u64) + Send + Sync>;

/// Shows the steps of a pull or an import. The text may come from a registry.
pub trait Progress: Send + Sync {
    /// A step starts. `bytes` is its size, if that is known.
    fn step(&self, label: &str, bytes: Option<u64>) -> Meter;
    /// There is something that the user should know.
    fn note(&self, text: &str);
}
