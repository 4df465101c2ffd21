//! A bundle's `linux.seccomp`, as programs for the guest's kernel.
//!
//! A program of seccompiler's has one answer for the calls that match, so there is one for each answer.
//! Of several programs the harshest counts.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail};
use oci_spec::runtime::LinuxSeccompAction::*;
use oci_spec::runtime::LinuxSeccompOperator::*;
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSyscall};
use seccompiler::{BpfProgram, SeccompAction as Action, SeccompCmpArgLen, SeccompCmpOp as Test};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule, TargetArch, sock_filter};
use syscalls::Sysno;

const EPERM: u32 = 1;

/// Each call, with the ways in which it matches. With none it always does.
#[derive(Default)]
struct Calls(BTreeMap<i64, Vec<SeccompRule>>);

pub fn compile(profile: &LinuxSeccomp) -> Result<Vec<Vec<u64>>> {
    programs(profile).context("linux.seccomp cannot be honoured")
}

fn programs(profile: &LinuxSeccomp) -> Result<Vec<Vec<u64>>> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let mut listed = Calls::default();
    let mut by_answer = Vec::<(Action, Calls)>::new();
    for rule in profile.syscalls().iter().flatten() {
        let answer = action(rule.action(), rule.errno_ret())?;
        if answer != default {
            listed.add(rule)?;
        }
        if answer != default && answer != Action::Allow {
            let index = by_answer.iter().position(|own| own.0 == answer).unwrap_or(by_answer.len());
            by_answer
                .resize_with(by_answer.len().max(index + 1), || (answer.clone(), Calls::default()));
            by_answer[index].1.add(rule)?;
        }
    }
    // The default comes last, since it may forbid installing more.
    let others = by_answer.into_iter().map(|(answer, calls)| calls.compile(answer, Action::Allow));
    others
        .chain((default != Action::Allow).then(|| listed.compile(Action::Allow, default)))
        .collect()
}

impl Calls {
    /// Names that x86-64 does not have are passed over, as profiles list those of all architectures.
    fn add(&mut self, rule: &LinuxSyscall) -> Result<()> {
        let args = rule.args().as_deref().unwrap_or_default();
        let conditions = args.iter().map(condition).collect::<Result<Vec<_>>>()?;
        // As for runc, conditions on different arguments must all hold, and on the same one, any.
        let is_any = HashSet::<_>::from_iter(args.iter().map(|own| own.index())).len() < args.len();
        let ways = conditions.chunks(if is_any { 1 } else { args.len().max(1) });
        let ways = ways.map(|own| SeccompRule::new(own.into())).collect::<Result<Vec<_>, _>>()?;
        for call in rule.names().iter().filter_map(|name| name.parse::<Sysno>().ok()) {
            let join = |known: &mut Vec<_>| match known.is_empty() || ways.is_empty() {
                true => known.clear(),
                false => known.extend(ways.clone()),
            };
            self.0.entry(call.id().into()).and_modify(join).or_insert(ways.clone());
        }
        Ok(())
    }

    fn compile(self, matched: Action, otherwise: Action) -> Result<Vec<u64>> {
        let program: BpfProgram =
            SeccompFilter::new(self.0, otherwise, matched, TargetArch::x86_64)?.try_into()?;
        let pack = |sock_filter { code, jt, jf, k }| {
            u64::from(code) | u64::from(jt) << 16 | u64::from(jf) << 24 | u64::from(k) << 32
        };
        Ok(program.into_iter().map(pack).collect())
    }
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> Result<Action> {
    Ok(match action {
        ScmpActAllow => Action::Allow,
        ScmpActErrno => Action::Errno(errno.unwrap_or(EPERM)),
        ScmpActKill | ScmpActKillThread => Action::KillThread,
        ScmpActKillProcess => Action::KillProcess,
        ScmpActLog => Action::Log,
        ScmpActTrace => Action::Trace(errno.unwrap_or(EPERM)),
        ScmpActTrap => Action::Trap,
        ScmpActNotify => bail!("SCMP_ACT_NOTIFY needs a listener on the host"),
    })
}

fn condition(arg: &LinuxSeccompArg) -> Result<SeccompCondition> {
    let (test, value) = match arg.op() {
        ScmpCmpNe => (Test::Ne, arg.value()),
        ScmpCmpLt => (Test::Lt, arg.value()),
        ScmpCmpLe => (Test::Le, arg.value()),
        ScmpCmpEq => (Test::Eq, arg.value()),
        ScmpCmpGe => (Test::Ge, arg.value()),
        ScmpCmpGt => (Test::Gt, arg.value()),
        ScmpCmpMaskedEq => (Test::MaskedEq(arg.value()), arg.value_two().unwrap_or(0)),
    };
    Ok(SeccompCondition::new(arg.index().try_into()?, SeccompCmpArgLen::Qword, test, value)?)
}
