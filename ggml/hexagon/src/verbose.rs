//! The log lines that `GGML_HEXAGON_VERBOSE` and `GGML_HEXAGON_PROFILE` turn on, at debug level. They have the fields of
//! llama.cpp's own Hexagon backend, since people's scripts parse them.

use ggml_backend::Tensor;
use htp_host::{Phase, Report};

/// Describes a node by the fields `<names>`, `<dims>`, `<types>`, `<strides>` and `<buffers>`. Each is `source x source ->
/// result`.
fn fields(node: Tensor) -> [String; 5] {
    let field = |show: fn(Tensor) -> String| {
        format!("{} -> {}", node.sources().map(show).collect::<Vec<_>>().join(" x "), show(node))
    };
    [
        // A name must not break the line, or its fields.
        field(|tensor| tensor.name().replace(|c: char| c == '|' || c.is_control(), "_")),
        field(|tensor| dimensions(tensor, tensor.ne())),
        field(|tensor| tensor.ty().name().into()),
        // A `!` marks a tensor that is not contiguous.
        field(|tensor| dimensions(tensor, tensor.nb()) + if tensor.is_contiguous() { "" } else { "!" }),
        field(|tensor| tensor.buffer_name().unwrap_or("NONE").into()),
    ]
}

/// Logs `<device> <event> <OP>|<names>|<dims>|<types>|<strides>|<buffers>|<outcome>`.
pub fn op(device: &str, event: &str, node: Tensor, outcome: &str) {
    log::debug!("{device} {event} {}|{}|{outcome}", node.op_name(), fields(node).join("|"));
}

/// The times of one graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The device's name.
    pub device: String,
    /// What the DSP says.
    pub report: Report,
    /// For each task, its ops joined by `+`, and `<names>|<dims>|<types>|<strides>|<engine>` of the first.
    pub tasks: Vec<[String; 2]>,
}

/// Makes an entry of [`Profile::tasks`].
pub fn task(nodes: &[Tensor], engine: &str) -> [String; 2] {
    let ops = Vec::from_iter(nodes.iter().map(|node| node.op_name()));
    let [names, dims, types, strides, _buffers] = fields(nodes[0]);
    [ops.join("+"), format!("{names}|{dims}|{types}|{strides}|{engine}")]
}

/// The name that llama.cpp's own backend has for a phase of a DSP thread's work, in a trace. Those that are not listed count as
/// HVX's arithmetic.
fn event_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Dma | Phase::Feed => "DMA",
        Phase::Prepare => "HVX_A_PREP",
        Phase::Expand => "HVX_W_DEQUANT",
        Phase::HmxCompute => "HMX_COMP",
        Phase::Output => "HVX_O_PROC",
        Phase::Flush => "L2FLUSH",
        Phase::Map => "BUFF",
        Phase::Fence => "FENCE",
        _ => "HVX_COMP",
    }
}

/// Logs a line for the whole graph, one for each task, and two for each span, which is a stretch of one DSP thread's time. They
/// have the form of llama.cpp's own backend, which scripts parse. It logs nothing if no task was timed.
pub fn profile(Profile { device, report, tasks }: &Profile) {
    /// Keeps the clock rate finite if the timer has not advanced.
    const MIN_MICROSECONDS: f64 = 1e-3;
    let Some(first) = report.tasks.first() else { return };
    // Cycles in a microsecond. The same rate turns each task's cycles into its time.
    let mhz = report.cycles as f64 / (report.seconds * 1e6).max(MIN_MICROSECONDS);
    let time =
        |cycles: u64, start: u32| format!("usec {:.0} cycles {cycles} start {start} mhz {mhz:.1}", cycles as f64 / mhz);
    let count = report.tasks.len();
    log::debug!("{device} profile-op OPBATCH|----|n-ops {count}|----|----|----|{}", time(report.cycles, first.start));
    for timed in &report.tasks {
        log::debug!("{device} profile-op {}|{}", tasks[timed.task].join("|"), time(timed.cycles, timed.start));
    }
    for span in &report.spans {
        let event = event_name(span.phase);
        // A device's further NPUs have their number after its name.
        let device = if span.member == 0 { device.into() } else { format!("{device}/{}", span.member) };
        for (edge, cycles) in [("start", span.start), ("stop", span.start.wrapping_add(span.cycles))] {
            log::debug!("{device} trace-evt {event}: thread {} info {} {edge} {cycles}", span.thread, span.detail);
        }
    }
    if report.dropped_spans > 0 {
        log::warn!(
            "{device} had no room for {} trace events; a smaller GGML_HEXAGON_OPBATCH keeps more",
            report.dropped_spans
        );
    }
}

/// Joins a tensor's sizes or strides by colons: two of them for a matrix, and otherwise four.
fn dimensions(tensor: Tensor, numbers: [usize; 4]) -> String {
    let count = if tensor.ne()[2..] == [1, 1] { 2 } else { 4 };
    numbers.map(|number| number.to_string())[..count].join(":")
}
