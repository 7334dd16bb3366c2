//! Packs the inner loops of quantised products into Hexagon packets, as the DSP library is built.
//!
//! LLVM fills about three of a packet's four slots in these loops, and spills in the longer ones. So a loop is made here:
//!
//! 1. A format of `htp-formats` is run on symbolic vectors (`hvx`), inside the arithmetic of one of the `kernels`: `dot`,
//!    `expand`, `survey`, `requantise` or `rotate`. That records a `graph` of the instructions of one iteration.
//! 2. `schedule` has `list`, `modulo` and `anneal` lay those into the fewest packets that they find, with their `registers`.
//! 3. `emit` writes the result as assembly.
//!
//! The `sweeps` around HMX are packed in the same way. The search is seeded, so the result is the same on every machine. It does
//! depend on the order in which instructions are recorded, and in which random numbers are drawn.

mod anneal;
mod dot;
mod emit;
mod expand;
mod graph;
mod hvx;
mod kernels;
mod list;
mod modulo;
mod old_chips;
mod packet;
mod problem;
mod registers;
mod requantise;
mod rotate;
mod schedule;
mod survey;
mod sweeps;
mod symbolic;

use fastrpc_idl::matmul::rotates;
use fastrpc_idl::{Chip, TileFormat};
use graph::Graph;
use problem::Bottleneck;
use schedule::Schedule;
use sweeps::Sweep;

/// The columns of the shortest iteration, which is two tiles.
const SHORT_ITERATION_COLUMNS: usize = 64;

/// What a loop does with a stripe of tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Multiplies it by so many prepared rows.
    Dot(usize),
    /// Multiplies it and another by one row, whose words are then loaded half as often.
    TwoStripes,
    /// Turns it into fp16 tiles.
    Expand,
    /// Rounds it to tiles of bytes. This and those that follow are called as sweeps are.
    Requantise,
    /// The same after a rotation.
    Rotate,
    /// Sums up its scales.
    Survey {
        /// Whether it also finds how even they are, which does not matter to a rotation.
        with_evenness: bool,
        /// The unroll factor. A short iteration is one chain of instructions, which leaves its packets half empty.
        unrolling: usize,
    },
}

impl Work {
    fn unrolling(self) -> usize {
        if let Self::Survey { unrolling, .. } = self { unrolling } else { 1 }
    }
}

/// Lists the loops that are generated for a format. They expand weights to fp16, or round them to bytes with or without a
/// Hadamard rotation, for HMX; take dot products on HVX, of one stripe with 1, 2 or 4 rows, or of `TwoStripes` with one row; or
/// *survey* a stripe's scales, to find how large and how even its weights are. Evenness does not matter to rotated weights.
pub fn works(format: TileFormat) -> Vec<Work> {
    let mut works = vec![Work::Expand, Work::Requantise];
    works.extend([1, 2, 4].into_iter().filter(|&rows| rows <= format.dot_rows()).map(Work::Dot));
    works.extend(format.pairs_stripes().then_some(Work::TwoStripes));
    works.extend(rotates(format).then_some(Work::Rotate));
    // One short iteration would leave a survey's packets half empty, so such formats also get a survey that takes two at once.
    for unrolling in 1..=if format.step_columns() == SHORT_ITERATION_COLUMNS { 2 } else { 1 } {
        works.push(Work::Survey { with_evenness: true, unrolling });
        works.extend(rotates(format).then_some(Work::Survey { with_evenness: false, unrolling }));
    }
    works
}

/// A packed loop.
pub struct Loop {
    /// Its packets for 32 × 32 weights, or for an iteration of a sweep.
    pub packets: f64,
    /// The fewest that the slots and units allow for its instructions.
    pub bound: f64,
    /// Its Rust source.
    pub function: String,
}

/// Writes a scheduled graph as a function of that name.
type Emit = fn(&str, &Graph, &Schedule) -> String;

/// Schedules and writes the loop that does this `work` on stripes of that `format`. The result's `packets`, and their lower
/// `bound`, are given for 32 × 32 weights and not for an iteration, so that formats can be compared.
pub fn pack(format: TileFormat, work: Work) -> Loop {
    let (emit, stripes): (Emit, usize) = match work {
        Work::Dot(_) | Work::Expand => (emit::function, 1),
        Work::TwoStripes => (emit::function, 2),
        Work::Requantise | Work::Rotate | Work::Survey { .. } => (emit::sweep, 1),
    };
    let packed = pack_loop(&name(format, work), emit, || kernels::trace(format, work));
    // The blocks of 32 rows by 32 columns in one iteration of the loop.
    let blocks = (stripes * work.unrolling() * format.step_columns() / 32) as f64;
    Loop { packets: packed.packets / blocks, bound: packed.bound / blocks, ..packed }
}

fn pack_sweep(sweep: Sweep) -> Loop {
    pack_loop(&sweep.name(), emit::sweep, || sweep.trace())
}

/// Schedules the iteration that `trace` records, and has `emit` write its loop as a function of that `name`.
///
/// If v68 and v69 cannot run it, they get a second function of the same name, and `cfg` picks one. The result's `packets`,
/// and their lower `bound`, are those of one iteration on the newer chips.
fn pack_loop(name: &str, emit: Emit, trace: impl Fn() -> Graph) -> Loop {
    let graph = trace();
    let schedule = schedule::search(&graph);
    let mut function = emit(name, &graph, &schedule);
    if old_chips::cannot_run(&graph) {
        let (longer_graph, longer_schedule) = old_chips::pack(&graph, trace);
        let substitute = emit(name, &longer_graph, &longer_schedule);
        let chips = Chip::ALL.iter().filter(|chip| !chip.float_conversions);
        let versions = Vec::from_iter(chips.map(|chip| format!("htp_arch = \"v{}\"", chip.version))).join(", ");
        function = format!("#[cfg(not(any({versions})))]\n{function}#[cfg(any({versions}))]\n{substitute}");
    }
    Loop { packets: schedule.interval as f64, bound: Bottleneck::of(&graph).packets as f64, function }
}

/// The name of a loop's function.
fn name(format: TileFormat, work: Work) -> String {
    match work {
        Work::Dot(rows) => format!("dot_{format:?}_{rows}"),
        Work::TwoStripes => format!("dot_{format:?}_two_stripes"),
        Work::Expand => format!("expand_{format:?}"),
        Work::Requantise => format!("requantise_{format:?}"),
        Work::Rotate => format!("rotate_{format:?}"),
        Work::Survey { with_evenness: true, unrolling } => format!("survey_{format:?}_{unrolling}"),
        Work::Survey { with_evenness: false, unrolling } => format!("survey_size_{format:?}_{unrolling}"),
    }
    .to_lowercase()
}

/// Packs the [`works`] of every format, each format on a thread of its own.
fn pack_all() -> Vec<Vec<Loop>> {
    let pack_format = |format| works(format).into_iter().map(|work| pack(format, work)).collect();
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(TileFormat::ALL.iter().map(|&format| scope.spawn(move || pack_format(format))));
        let results = TileFormat::ALL.iter().zip(threads).map(|(format, thread)| thread.join().map_err(|_| format));
        results.collect::<Result<_, _>>().unwrap_or_else(|format| panic!("the loops of {format:?} cannot be packed"))
    })
}

/// The Rust source of all sweeps.
pub fn source_of_sweeps() -> String {
    Sweep::all().into_iter().map(|sweep| pack_sweep(sweep).function).collect()
}

/// The Rust source of all loops over stripes, and of `fn loops(TileFormat) -> &Set`.
pub fn source() -> String {
    let functions = String::from_iter(pack_all().into_iter().flatten().map(|packed| packed.function));
    let arms = String::from_iter(TileFormat::ALL.iter().map(|&format| arm(format)));
    format!("{functions}fn loops(format: TileFormat) -> &'static Set {{\n    match format {{\n{arms}    }}\n}}\n")
}

/// A format's match arm in the generated `fn loops`: the names of its loops, as a `Set` of `htp-kernels/src/hvx/loops.rs`.
fn arm(format: TileFormat) -> String {
    let names = |is_wanted: fn(&Work) -> bool| {
        Vec::from_iter(works(format).into_iter().filter(is_wanted).map(|work| name(format, work))).join(", ")
    };
    format!(
        "        TileFormat::{format:?} => &Set {{ expand: {}, requantise: {}, survey: &[{}], dots: &[{}], two_stripes: &[{}], rotate: &[{}], survey_size: &[{}] }},\n",
        name(format, Work::Expand),
        name(format, Work::Requantise),
        names(|work| matches!(work, Work::Survey { with_evenness: true, .. })),
        names(|work| matches!(work, Work::Dot(_))),
        names(|work| *work == Work::TwoStripes),
        names(|work| *work == Work::Rotate),
        names(|work| matches!(work, Work::Survey { with_evenness: false, .. })),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweeps_are_near_their_bounds() {
        for sweep in Sweep::all() {
            let Loop { packets, bound, .. } = pack_sweep(sweep);
            println!("{:24} {packets:6.2} {bound:6.2}", sweep.name());
            assert!(packets <= 1.6 * bound, "{sweep:?}");
        }
    }

    /// The tests of `htp-host` show that the loops are right.
    #[test]
    fn loops_for_one_row_are_near_their_bounds() {
        let all = TileFormat::ALL.iter().copied().zip(pack_all());
        println!("Packets a tile, and their bound:");
        for (format, loops) in all {
            for (work, Loop { packets, bound, .. }) in works(format).into_iter().zip(loops) {
                println!("{:24} {packets:6.2} {bound:6.2}", name(format, work));
                let is_one_row = matches!(work, Work::Dot(1) | Work::TwoStripes);
                assert!(!is_one_row || (1.0..1.15).contains(&(packets / bound)), "{format:?}");
            }
        }
    }
}
