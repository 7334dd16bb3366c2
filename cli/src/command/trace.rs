//! `hexrock trace`: a timeline of a Hexagon NPU's work on a model, and where the time went.

use super::Output;
use super::workload::{self, Stage};
use crate::target::{self, hexagon::Hexagon};
use anyhow::{Context, Result};
use ggml_hexagon::Profile;
use hexagon_sim::Hotspot;
use hexrock_base::files::OutputFile;
use htp_host::{Phase, Span, TaskTime};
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

/// The name of the timeline's track on which a span is drawn. A span is a timed stretch of one DSP thread's work.
fn track_of(span: &Span) -> String {
    match span.phase {
        Phase::Feed if span.thread == HMX_THREAD => "DMA feed".into(),
        Phase::Feed => format!("DMA feed {}", span.thread),
        Phase::Dma => format!("DMA {}", span.thread),
        Phase::Flush => "Flushes".into(),
        Phase::Map => "Mappings".into(),
        Phase::Fence => "Fences".into(),
        Phase::HmxCompute if span.thread == HMX_THREAD => "HMX".into(),
        _ => format!("HVX {}", span.thread),
    }
}

/// What a span, a timed stretch of one DSP thread's work, is called in the timeline and in the summary. Only the HMX thread
/// multiplies on HMX, so another thread in that phase is waiting for it.
fn name_of(span: &Span) -> &'static str {
    match span.phase {
        Phase::Feed => "fetch weights",
        Phase::Dma => "wait for DMA",
        Phase::Flush => "flush",
        Phase::Map => "map",
        Phase::Fence => "barrier",
        Phase::HmxCompute if span.thread == HMX_THREAD => "multiply on HMX",
        Phase::HmxCompute => "wait for HMX",
        Phase::Prepare => "prepare",
        Phase::Expand => "expand weights",
        Phase::Output => "finish",
        _ => "compute",
    }
}

/// A bar in the timeline.
struct Slice<'a> {
    /// The group of tracks that it is in, which is an NPU.
    process: &'a str,
    track: &'a str,
    name: &'a str,
    start_us: f64,
    duration_us: f64,
    /// What the viewer shows when it is selected.
    details: Value,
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

    /// Writes one bar of the timeline as a trace event, after the events that name its process and its track if those are new.
    /// A process is a group of tracks, here an NPU's. Both are numbered from 1.
    fn slice(&mut self, slice: Slice) -> std::io::Result<()> {
        let Slice { process, track, name, start_us, duration_us, details } = slice;
        let next_pid = self.processes.len() + 1;
        let next_tid = self.tracks.len() + 1;
        let pid = *self.processes.entry(process.into()).or_insert(next_pid);
        let tid = *self.tracks.entry((process.into(), track.into())).or_insert(next_tid);

        // In this format an `M` event names a process or a thread, and an `X` event is a stretch of time.
        let naming = |kind: &str, name: &str| json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } });
        if pid == next_pid {
            self.event(naming("process_name", process))?;
        }
        if tid == next_tid {
            self.event(naming("thread_name", track))?;
        }
        self.event(json!({
            "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start_us, "dur": duration_us, "args": details,
        }))
    }
}

/// Extends readings of the cycle counter, of which only the low word is known. That wraps in a second or two.
#[derive(Default)]
struct Clock {
    last_reading: Option<u32>,
    cycles: i64,
}

impl Clock {
    /// Gives the cycles since the first reading. Each must be within 2^31 cycles of the one before, in either direction.
    fn advance_to(&mut self, reading: u32) -> i64 {
        let last = self.last_reading.replace(reading).unwrap_or(reading);
        self.cycles += i64::from(reading.wrapping_sub(last) as i32);
        self.cycles
    }
}

/// Something that the DSP has timed.
enum Timed<'a> {
    Task(&'a TaskTime),
    Span(&'a Span),
}

impl Timed<'_> {
    fn start(&self) -> u32 {
        match self {
            Self::Task(task) => task.start,
            Self::Span(span) => span.start,
        }
    }
}

/// Lists all that the DSP has timed in one graph, sorted by start: its tasks, and the spans, which are stretches of single
/// threads' work.
fn in_order(report: &htp_host::Report) -> Vec<Timed<'_>> {
    /// How many cycles before the first task a span may start, and still be sorted before it.
    const LEAD: u32 = 1 << 24;
    // Starts are the low word of a cycle counter, which may wrap. So they are compared as distances from this origin.
    let origin = report.tasks.first().map_or(0, |task| task.start).wrapping_sub(LEAD);
    let mut all = Vec::from_iter(report.tasks.iter().map(Timed::Task));
    all.extend(report.spans.iter().map(Timed::Span));
    all.sort_by_key(|timed| timed.start().wrapping_sub(origin));
    all
}

/// Writes the graphs' timeline in the JSON that Perfetto opens, with a bar for each task and for each span, a stretch of one
/// thread's work. `megahertz` is the DSP's clock, which turns cycles into microseconds.
fn write(out: impl Write, graphs: &[&Profile], megahertz: f64) -> std::io::Result<()> {
    let mut timeline = Timeline { out, tracks: BTreeMap::new(), processes: BTreeMap::new() };
    // With one event in the opening, every other can start with a comma.
    writeln!(
        timeline.out,
        r#"{{"traceEvents":[{{"ph":"M","name":"process_labels","pid":1,"args":{{"labels":"hexrock"}}}}"#
    )?;
    let mut clock = Clock::default();
    for Profile { device, report, tasks, .. } in graphs {
        for timed in in_order(report) {
            // Starts are the low word of the cycle counter. `clock` turns them into cycles since the first.
            let start_us = clock.advance_to(timed.start()) as f64 / megahertz;
            match timed {
                Timed::Task(task) => {
                    let [ops, operands] = &tasks[task.task];
                    timeline.slice(Slice {
                        process: device,
                        track: "Ops",
                        name: ops,
                        start_us,
                        duration_us: task.cycles as f64 / megahertz,
                        details: json!({ "operands": operands }),
                    })?;
                }
                Timed::Span(span) => {
                    // Each further NPU of a session gets a group of tracks of its own.
                    let process = if span.member == 0 { device.clone() } else { format!("{device}/{}", span.member) };
                    timeline.slice(Slice {
                        process: &process,
                        track: &track_of(span),
                        name: name_of(span),
                        start_us,
                        duration_us: f64::from(span.cycles) / megahertz,
                        details: json!({ "detail": span.detail }),
                    })?;
                }
            }
        }
    }
    writeln!(timeline.out, "]}}")?;
    timeline.out.flush()
}

/// The time of all ops, or all spans, of one name.
struct Total<'a> {
    name: &'a str,
    count: u64,
    cycles: u64,
}

/// Adds up times, in cycles, by name. The longest total comes first.
fn ranked<'a>(times: impl Iterator<Item = (&'a str, u64)>) -> Vec<Total<'a>> {
    let mut by_name = BTreeMap::new();
    for (name, cycles) in times {
        let total = by_name.entry(name).or_insert(Total { name, count: 0, cycles: 0 });
        total.count += 1;
        total.cycles += cycles;
    }
    let mut totals = Vec::from_iter(by_name.into_values());
    totals.sort_by_key(|total| std::cmp::Reverse(total.cycles));
    totals
}

/// Prints where a stage's time went, by op and by phase, and gives the same in full as JSON.
fn summarise(stage: Stage, graphs: &[Profile], megahertz: f64, output: &Output) -> Result<Value> {
    let total: u64 = graphs.iter().map(|graph| graph.report.cycles).sum();
    output.text(format!("\n{}: {:.1} µs on the DSP\n", stage.name(), total as f64 / megahertz))?;
    let table = |title: &str, rows: Vec<Total>| {
        output.text(format!("  {title:<44}  count          µs   share\n"))?;
        for &Total { name, count, cycles } in rows.iter().take(TOP) {
            let micros = cycles as f64 / megahertz;
            let share = 100.0 * cycles as f64 / total as f64;
            output.text(format!("  {name:<44} {count:>6} {micros:>11.1} {share:>6.1}%\n"))?;
        }
        let as_json = |row: &Total| json!({ "name": row.name, "count": row.count, "cycles": row.cycles });
        anyhow::Ok(Value::from_iter(rows.iter().map(as_json)))
    };

    // The first of a task's two strings names its ops.
    let op_times = graphs
        .iter()
        .flat_map(|graph| graph.report.tasks.iter().map(|timed| (&*graph.tasks[timed.task][0], timed.cycles)));
    let ops = table("op", ranked(op_times))?;
    let span_times =
        graphs.iter().flat_map(|graph| &graph.report.spans).map(|span| (name_of(span), span.cycles.into()));
    let phases = table("phase; 100% is one thread's time", ranked(span_times))?;
    Ok(json!({ "cycles": total, "ops": ops, "phases": phases }))
}

/// Prints the first `TOP` of a simulator's DSP `functions`, and gives all of them as JSON. They come sorted by their packets
/// outside wait loops, the most first, and not by their cycles.
fn summarise_functions(functions: &[Hotspot], output: &Output) -> Result<Value> {
    if !functions.is_empty() {
        output
            .text("\n     packets      cycles      stalls  function (sampled; all threads, the warm-up included)\n")?;
    }
    for spot in functions.iter().take(TOP) {
        output.text(format!("{:>12} {:>11} {:>11}  {}\n", spot.packets, spot.cycles, spot.stalls, spot.function))?;
    }
    let as_json = |spot: &Hotspot| json!({ "function": spot.function, "packets": spot.packets, "cycles": spot.cycles, "stalls": spot.stalls });
    Ok(functions.iter().map(as_json).collect())
}

/// Runs `trace`: writes the timeline of a prefill and a decode, and prints where their time went.
pub fn run(args: &Args, output: &mut Output) -> Result<()> {
    /// Keeps the clock rate finite if the timer has not advanced.
    const MIN_MICROSECONDS: f64 = 1e-3;
    let file = OutputFile::new(&args.out, None)?;
    let target = args.target.open_for_tracing()?;
    let hexagon = target.npu::<Hexagon>().context("only a Hexagon NPU can be traced")?;
    let mut stages = Vec::new();
    args.workload.run(&target, |stage, _| {
        // The warm-up's are taken too, or they would count for the next stage.
        let graphs = hexagon.take_profiles();
        if stage != Stage::WarmUp {
            stages.push((stage, graphs));
        }
        Ok(())
    })?;

    // Events are timed in cycles. The DSP reports each graph both in cycles and in seconds, and the two sums give its clock
    // rate.
    let graphs = Vec::from_iter(stages.iter().flat_map(|(_, graphs)| graphs));
    let sum = |figure: fn(&htp_host::Report) -> f64| graphs.iter().map(|graph| figure(&graph.report)).sum::<f64>();
    let megahertz = sum(|report| report.cycles as f64) / sum(|report| report.seconds * 1e6).max(MIN_MICROSECONDS);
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
    let hotspots = hexagon.simulator().map(|simulator| simulator.profile()).unwrap_or_default();
    let functions = summarise_functions(&hotspots, output)?;
    let dropped = sum(|report| report.dropped_spans as f64) as u64;
    if dropped > 0 {
        output.text(format!("\n{dropped} spans had no room; a smaller GGML_HEXAGON_OPBATCH keeps more\n"))?;
    }
    output.fields(json!({
        "target": target.name(), "simulated": target.is_simulated(), "file": args.out.to_string_lossy(),
        "megahertz": megahertz, "dropped_spans": dropped, "functions": functions,
    }))
}
