//! `hexrock doctor`: whether this machine's NPU works, and if not, why.

use super::Output;
use crate::doctor::{self, Check, Status, privacy::Scrubber};
use crate::target;
use anyhow::{Result, bail, ensure};
use hexrock_base::Usage;
use serde_json::json;
use std::env;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: target::Args,
}

/// A check's lines in the report. Its advice is indented by 23 columns, to stand under its detail.
fn show(check: &Check) -> String {
    let mut text = format!("  {:<8}{:<13}{}\n", check.status.word(), check.name, check.detail);
    for (label, advice) in [("meaning", check.meaning), ("remedy", check.remedy)] {
        text.extend(advice.map(|advice| format!("{:23}{label}: {advice}\n", "")));
    }
    text
}

/// The backends' variables that are set.
fn settings() -> serde_json::Map<String, serde_json::Value> {
    let mut settings = serde_json::Map::new();
    for (name, value) in env::vars_os() {
        if let Ok(name) = name.into_string()
            && (name.starts_with("GGML_HEXAGON_") || name.starts_with("GGML_RKNPU_"))
        {
            settings.insert(name, json!(value.to_string_lossy()));
        }
    }
    settings
}

fn kernel() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?.trim().into())
}

/// Runs `doctor`. It fails if no NPU is found, or if a check of the one that is found fails. Warnings pass.
pub fn run(args: &Args, output: &mut Output) -> Result<()> {
    let asked = args.target.target.as_str();
    ensure!(asked != "cpu", Usage("the doctor examines NPUs, and `cpu` is none".into()));

    // The report is of the first NPU whose driver is there. If there is none, it says why for each.
    let candidates = if asked == "auto" { Vec::from_iter(target::real_npus()) } else { vec![asked] };
    let mut checks = Vec::<Check>::new();
    let mut found = None;
    for name in candidates {
        output.text(format!("{name}\n"))?;
        // A check is shown as soon as it is made, in case the next one takes the machine down.
        let mut shown = Ok(());
        let own = doctor::examine(name, &args.target, &mut |check| shown = output.text(show(check)));
        shown?;
        if own.first().is_some_and(|driver| driver.status != Status::Failed) {
            checks = own;
            found = Some(name);
            break;
        }
        checks.extend(own);
    }

    let failed = Vec::from_iter(checks.iter().filter(|check| check.status == Status::Failed).map(|check| check.name));
    let simulated = asked.starts_with("sim:");
    output.fields(Scrubber::new().apply(json!({
        "target": found, "simulated": simulated, "passed": failed.is_empty(), "checks": checks,
        "version": env!("CARGO_PKG_VERSION"), "os": env::consts::OS, "cpu": env::consts::ARCH, "kernel": kernel(),
        "settings": settings(),
    })))?;
    match found {
        None => bail!("no NPU was found; --target sim:v79 or sim:rk3588 tries a simulator"),
        Some(name) if !failed.is_empty() => {
            bail!("{name} failed: {}. `hexrock doctor --json` makes a report", failed.join(", "))
        }
        Some(name) => output.text(format!(
            "{name} works{}\n",
            if simulated { "; it is a simulator, and says nothing of this machine's NPU" } else { "" }
        )),
    }
}
