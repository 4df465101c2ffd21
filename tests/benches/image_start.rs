//! Times `casemate run` in a small image and in a large one, turn by turn. `cargo xtask bench`
//! imports the two, and passes the program and their names.

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::Instant;

const RUNS: usize = 9;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args().collect();
    let [_, program, small, large] = &args[..] else { return Err("run: cargo xtask bench".into()) };
    let home = tempfile::tempdir()?;
    let time = |image: &str| -> Result<f64, Box<dyn Error>> {
        let mut run = Command::new(program);
        run.args(["run", "--pull", "never", "--image", image, "--", "/echo", "up"]);
        let start = Instant::now();
        let output = run.env("CASEMATE_HOME", home.path()).stderr(Stdio::inherit()).output()?;
        let took = start.elapsed().as_secs_f64() * 1000.0;
        if output.stdout == b"up\n" { Ok(took) } else { Err(format!("{image} did not run").into()) }
    };
    // The small image runs twice in each turn, to show the noise. The first turn warms the caches.
    let images = [small, large, small];
    let mut times = [const { Vec::new() }; 3];
    for turn in 0..=RUNS {
        for (image, times) in images.iter().zip(&mut times) {
            let took = time(image)?;
            times.extend((turn > 0).then_some(took));
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    for (image, own) in images.iter().zip(&times) {
        let median = own[RUNS / 2];
        let ratio = own[RUNS / 2] / times[0][RUNS / 2];
        println!(
            "{image:28} median {median:7.1} ms, from {:.1} to {:.1}, ratio {ratio:.3}",
            own[0],
            own[RUNS - 1]
        );
    }
    Ok(())
}
