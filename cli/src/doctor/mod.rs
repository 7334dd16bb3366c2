//! The checks of `hexrock doctor`. Each family of NPUs has a module, with its checks in order and the advice for each.

mod hexagon;
pub mod privacy;
mod rknpu;

use crate::target;
use serde::Serialize;
use std::fmt::Display;

/// How a check ended.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    /// It does not apply here.
    Skipped,
    /// Models may still run, but less well.
    Warning,
    Failed,
}

impl Status {
    /// How the status is shown in the doctor's report. A failure is in capitals, to stand out.
    pub fn word(self) -> &'static str {
        match self {
            Self::Passed => "ok",
            Self::Skipped => "skipped",
            Self::Warning => "warning",
            Self::Failed => "FAILED",
        }
    }
}

/// One line of the report.
#[derive(Serialize)]
pub struct Check {
    pub target: String,
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub meaning: Option<&'static str>,
    pub remedy: Option<&'static str>,
}

/// What a finding means, and what to do about it.
#[derive(Clone, Copy)]
struct Advice(&'static str, &'static str);

const BAD_SETTING: Advice = Advice("a setting makes no sense, so nothing was tried", "correct or unset it");
const WRONG_ANSWER: Advice = Advice(
    "this NPU does not compute as hexrock expects, so its results cannot be trusted",
    "use the CPU, and file a bug with the output of `hexrock doctor --json`",
);

/// The checks of one target so far.
struct Checklist<'a> {
    target: &'a str,
    checks: Vec<Check>,
    /// The number of the NPU that is being checked, unless it is the chip's first. Each detail then starts with it.
    further_npu: Option<u32>,
    show: &'a mut dyn FnMut(&Check),
}

impl Checklist<'_> {
    fn note(&mut self, name: &'static str, status: Status, detail: impl Display, advice: Option<Advice>) {
        let (meaning, remedy) = advice.map(|Advice(meaning, remedy)| (meaning, remedy)).unzip();
        let detail = match self.further_npu {
            Some(npu) => format!("NPU {npu}: {detail:#}"),
            None => format!("{detail:#}"),
        };
        let check = Check { target: self.target.into(), name, status, detail, meaning, remedy };
        (self.show)(&check);
        self.checks.push(check);
    }

    fn pass(&mut self, name: &'static str, detail: impl Display) {
        self.note(name, Status::Passed, detail, None);
    }

    /// Gives the value, or records that the check `name` has failed, with what `advise` says of the error.
    /// A success is not recorded.
    fn need<T, E: Display>(
        &mut self,
        name: &'static str,
        outcome: Result<T, E>,
        advise: impl Fn(&E) -> Advice,
    ) -> Option<T> {
        outcome.inspect_err(|error| self.note(name, Status::Failed, error, Some(advise(error)))).ok()
    }

    /// Says what kind of figure a speed is.
    fn clock(&self) -> &'static str {
        if self.target.starts_with("sim:") { "modelled" } else { "measured" }
    }
}

/// Checks a target until one failure makes the rest pointless. If the first check has failed, there is no such NPU, or its
/// simulator could not be set up.
pub fn examine(target: &str, args: &target::Args, show: &mut dyn FnMut(&Check)) -> Vec<Check> {
    let mut checklist = Checklist { target, checks: Vec::new(), further_npu: None, show };
    _ = if target::is_rockchip(target) {
        rknpu::examine(&mut checklist, args)
    } else {
        hexagon::examine(&mut checklist, args)
    };
    checklist.checks
}
