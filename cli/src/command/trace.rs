//! `hexrock trace`: a timeline of a Hexagon NPU's work on a model, and where the time went.

use super::Output;
use super::workload::{self, Stage};
use crate::target::{self, hexagon::Hexagon};
use anyhow::{Context, Result};
use ggml_hexagon::Profile;
use hexrock_base::files::OutputFile;
use htp_host::{Phase, Span};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

/// The lines of each table in the summary.
const TOP: usize = 12;
/// [`Span::thread`] of the HMX thread.
const HMX_THREAD: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The timeline, in the JSON that ui.perfetto.dev opens.
    #[arg(short, long, value_name = "FILE", default_value = "hexrock-trace.json")]
    out: PathBuf,
    #[command(flatten)]
    workload: workload::Args,
    #[command(flatten)]
    target: target::Args,
}

/// A span's track, and what it is called there.
fn place(span: &Span) -> (String, &'static str) {
    let own = |name| (format!("HVX {}", span.thread), name);
    match span.phase {
        Phase::Feed if span.thread == HMX_THREAD => ("DMA feed".into(), "fetch weights"),
        Phase::Feed => (format!("DMA feed {}", span.thread), "fetch weights"),
        Phase::Dma => (format!("DMA {}", span.thread), "wait for DMA"),
        Phase::Flush => ("Flushes".into(), "flush"),
        Phase::Map => ("Mappings".into(), "map"),
        Phase::Fence => ("Fences".into(), "barrier"),
        Phase::HmxCompute if span.thread == HMX_THREAD => ("HMX".into(), "multiply on HMX"),
        Phase::HmxCompute => own("wait for HMX"),
        Phase::Prepare => own("prepare"),
        Phase::Expand => own("expand weights"),
        Phase::Output => own("finish"),
        _ => own("compute"),
    }
}

/// Writes trace events, and numbers the tracks as they appear.
struct Timeline<W> {
    out: W,
    tracks: BTreeMap<(String, String), usize>,
    processes: BTreeMap<String, usize>,
}

impl<W: Write> Timeline<W> {
    fn event(&mut self, event: Value) -> std::io::Result<()> {
        writeln!(self.out, ",{event}")
    }

    fn slice(&mut self, [process, track, name]: [&str; 3], [ts, dur]: [f64; 2], args: Value) -> std::io::Result<()> {
        let (processes, tracks) = (self.processes.len() + 1, self.tracks.len() + 1);
        let pid = *self.processes.entry(process.into()).or_insert(processes);
        let tid = *self.tracks.entry((process.into(), track.into())).or_insert(tracks);
        for (kind, name, _) in [("process_name", process, pid == processes), ("thread_name", track, tid == tracks)]
            .iter()
            .filter(|it| it.2)
        {
            self.event(json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } }))?;
        }
        self.event(json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args }))
    }
}

fn write(out: impl Write, graphs: &[&Profile], megahertz: f64) -> std::io::Result<()> {
    let mut timeline = Timeline { out, tracks: BTreeMap::new(), processes: BTreeMap::new() };
    writeln!(
        timeline.out,
        r#"{{"traceEvents":[{{"ph":"M","name":"process_labels","pid":1,"args":{{"labels":"hexrock"}}}}"#
    )?;
    // Only the low word of the cycle counter is known, and it wraps in a second or two.
    let mut clock = None::<(u32, i64)>;
    let mut unwrap = |start: u32| {
        let (low, whole) = clock.unwrap_or((start, 0));
        clock.insert((start, whole + i64::from(start.wrapping_sub(low) as i32))).1 as f64 / megahertz
    };
    for Profile { device, report, tasks, .. } in graphs {
        let ops = report.tasks.iter().map(|timed| (timed.start, Ok(timed)));
        let mut all = Vec::from_iter(ops.chain(report.spans.iter().map(|span| (span.start, Err(span)))));
        let first = report.tasks.first().map_or(0, |task| task.start);
        all.sort_by_key(|(start, _)| start.wrapping_sub(first).wrapping_add(1 << 24));
        for (start, entry) in all {
            match entry {
                Ok(timed) => {
                    let [ops, operands] = &tasks[timed.task];
                    timeline.slice(
                        [device, "Ops", ops],
                        [unwrap(start), timed.cycles as f64 / megahertz],
                        json!({ "operands": operands }),
                    )
                }
                Err(span) => {
                    let ((track, name), process) = (
                        place(span),
                        if span.member == 0 { device.clone() } else { format!("{device}/{}", span.member) },
                    );
                    timeline.slice(
                        [&process, &track, name],
                        [unwrap(start), f64::from(span.cycles) / megahertz],
                        json!({ "detail": span.detail }),
                    )
                }
            }?;
        }
    }
    writeln!(timeline.out, "]}}").and_then(|()| timeline.out.flush())
}

/// Adds up times by name, the longest first.
fn ranked<'a>(times: impl Iterator<Item = (&'a str, u64)>) -> Vec<(&'a str, u64, u64)> {
    let mut sums = BTreeMap::<_, (u64, u64)>::new();
    for (name, cycles) in times {
        let sum = sums.entry(name).or_default();
        *sum = (sum.0 + 1, sum.1 + cycles);
    }
    let mut all = Vec::from_iter(sums.into_iter().map(|(name, (count, cycles))| (name, count, cycles)));
    all.sort_by_key(|entry| std::cmp::Reverse(entry.2));
    all
}

fn summarise(stage: Stage, graphs: &[Profile], megahertz: f64, output: &Output) -> Result<Value> {
    let total: u64 = graphs.iter().map(|graph| graph.report.cycles).sum();
    let ops = graphs
        .iter()
        .flat_map(|graph| graph.report.tasks.iter().map(|timed| (&*graph.tasks[timed.task][0], timed.cycles)));
    let spans = graphs.iter().flat_map(|graph| &graph.report.spans).map(|span| (place(span).1, span.cycles.into()));
    output.text(format!("\n{}: {:.1} µs on the DSP\n", stage.name(), total as f64 / megahertz))?;
    let table = |title: &str, rows: Vec<(&str, u64, u64)>| {
        output.text(format!("  {title:<44}  count          µs   share\n"))?;
        for (name, count, cycles) in rows.iter().take(TOP) {
            let (micros, share) = (*cycles as f64 / megahertz, 100.0 * *cycles as f64 / total as f64);
            output.text(format!("  {name:<44} {count:>6} {micros:>11.1} {share:>6.1}%\n"))?;
        }
        anyhow::Ok(Value::from_iter(rows.iter().map(|row| json!({ "name": row.0, "count": row.1, "cycles": row.2 }))))
    };
    Ok(
        json!({ "cycles": total, "ops": table("op", ranked(ops))?, "phases": table("phase; 100% is one thread's time", ranked(spans))? }),
    )
}

pub fn run(args: &Args, output: &mut Output) -> Result<()> {
    let file = OutputFile::new(&args.out, None)?;
    let target = args.target.open_for_tracing()?;
    let hexagon = target.npu::<Hexagon>().context("only a Hexagon NPU can be traced")?;
    let mut stages = Vec::new();
    args.workload.run(&target, |stage, _| {
        let graphs = hexagon.take_profiles();
        stages.extend((stage != Stage::WarmUp).then_some((stage, graphs)));
        Ok(())
    })?;
    let graphs = Vec::from_iter(stages.iter().flat_map(|(_, graphs)| graphs));
    let sum = |figure: fn(&htp_host::Report) -> f64| graphs.iter().map(|graph| figure(&graph.report)).sum::<f64>();
    let megahertz = sum(|report| report.cycles as f64) / sum(|report| report.seconds * 1e6).max(1e-3);
    write(BufWriter::new(file.file()), &graphs, megahertz)
        .with_context(|| format!("cannot write {}", args.out.display()))?;
    file.finish()?;

    output.text(format!(
        "{target}\ntimeline    {}{}\n",
        args.out.display(),
        if target.is_simulated() { "; all times are modelled" } else { "" }
    ))?;
    for (stage, graphs) in &stages {
        let summary = summarise(*stage, graphs, megahertz, output)?;
        output.fields(json!({ stage.name(): summary }))?;
    }
    let functions = hexagon.simulator().map(|simulator| simulator.profile()).unwrap_or_default();
    if !functions.is_empty() {
        output
            .text("\n     packets      cycles      stalls  function (sampled; all threads, the warm-up included)\n")?;
    }
    for spot in functions.iter().take(TOP) {
        output.text(format!("{:>12} {:>11} {:>11}  {}\n", spot.packets, spot.cycles, spot.stalls, spot.function))?;
    }
    let dropped = sum(|report| report.dropped_spans as f64) as u64;
    if dropped > 0 {
        output.text(format!("\n{dropped} spans had no room; a smaller GGML_HEXAGON_OPBATCH keeps more\n"))?;
    }
    let spot = |spot: &hexagon_sim::Hotspot| json!({ "function": spot.function, "packets": spot.packets, "cycles": spot.cycles, "stalls": spot.stalls });
    output.fields(json!({
        "target": target.name(), "simulated": target.is_simulated(), "file": args.out.to_string_lossy(),
        "megahertz": megahertz, "dropped_spans": dropped, "functions": Value::from_iter(functions.iter().map(spot)),
    }))
}
