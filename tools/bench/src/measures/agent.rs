//! What needs a real root: an agent's everyday work, and a GPU.

use super::{Case, MS, Measure, Step, Value, figure, sandboxes};
use crate::runtimes::{Job, Kind, TEMPLATE};

pub(super) const AGENT: Measure = Measure {
    name: "agent",
    figures: |_| {
        vec![
            figure("agent.imports", "ms", "A new Python that imports much of its library"),
            figure("agent.git", "ms", "git init, add, commit and status, on 200 files"),
            figure("agent.pip", "ms", "pip install, of a local wheel of 200 modules"),
        ]
    },
    skip_reason: |case| {
        let is_native = case.kind == Kind::Native;
        let native = is_native.then_some("the host has another Python and git");
        sandboxes(case).or(native).or_else(|| without_root(case))
    },
    trial: |trial| {
        let steps = [("agent.imports", "imports"), ("agent.git", "git"), ("agent.pip", "pip")];
        let steps = steps.map(|(figure, name)| Step::new(figure, name, 1, MS));
        let job = Job { script: Some(include_str!("agent.py")), ..Job::default() };
        trial.take(job, &steps).map(drop)
    },
    is_slow: true,
};

pub(super) const ATTACH: Measure = Measure {
    name: "gpu-attach",
    figures: |_| vec![figure("gpu.attach", "ms", "Start to first output, with a GPU")],
    skip_reason: without_gpu,
    trial: |trial| {
        let instance = trial.start(&Job { gpu: true, ..Job::default() })?;
        trial.add_duration("gpu.attach", instance.start, instance.mark());
        Ok(())
    },
    is_slow: true,
};

pub(super) const TRANSFER: Measure = Measure {
    name: "gpu-transfer",
    figures: |_| {
        vec![
            figure("gpu.upload", "MiB/s", "CUDA, from pinned memory to the GPU"),
            figure("gpu.download", "MiB/s", "CUDA, from the GPU to pinned memory"),
        ]
    },
    skip_reason: |case| without_gpu(case).or_else(|| without_root(case)),
    trial: |trial| {
        let steps = [("gpu.upload", "upload"), ("gpu.download", "download")];
        let steps =
            steps.map(|(figure, name)| Step::new(figure, name, trial.scaled(1024), Value::Rate));
        let job = Job { script: Some(include_str!("gpu.py")), gpu: true, ..Job::default() };
        trial.take(job, &steps).map(drop)
    },
    is_slow: true,
};

fn without_root(case: &Case) -> Option<&'static str> {
    case.options.agent_root.is_none().then_some("it needs --agent-root")
}

fn without_gpu(case: &Case) -> Option<&'static str> {
    let is_cold = case.kind == Kind::Casemate && case.name != TEMPLATE;
    let flag = case.options.gpu.is_none().then_some("it needs --gpu");
    flag.or((!is_cold).then_some("only a cold start of Casemate is given the GPU"))
}
