//! Packs the inner loops of quantised products into Hexagon packets, as the DSP library is built.
//!
//! LLVM fills about three of a packet's four slots in these loops, and spills in the longer ones. So the DSP library's own
//! `formats.rs` is run here on symbolic vectors (`hvx`), inside the arithmetic of `kernels`. That gives a `graph` of
//! instructions, which `schedule` lays into the fewest packets that it finds, and `emit` writes as assembly. The search
//! is seeded, so the result is the same on every machine.

mod emit;
#[allow(dead_code, unused_imports, reason = "the DSP library uses the rest")]
#[path = "../../htp-kernels/src/ops/matmul/formats.rs"]
mod formats;
mod graph;
mod hvx;
mod kernels;
mod registers;
mod schedule;

/// Stands in for the orders of columns, which concern only the activations.
mod order {
    pub struct Order;
    pub use {Order as NIBBLES, Order as PLAIN, Order as STRADDLING_BYTES, Order as STRADDLING_NIBBLES};
}

use fastrpc_idl::TileFormat;
use std::fmt::Write;

/// What a loop does with a stripe of tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Multiplies it by so many prepared rows.
    Dot(usize),
    /// Turns it into fp16 tiles.
    Expand,
}

/// The loops of a format, in the order of the generated table. Some gain nothing from four rows at once.
pub fn works(format: TileFormat) -> &'static [Work] {
    use TileFormat::*;
    &[Work::Expand, Work::Dot(1), Work::Dot(2), Work::Dot(4)]
        [..if matches!(format, Q2_K | Q4_1 | Q5_1 | MXFP4) { 3 } else { 4 }]
}

/// A packed loop.
pub struct Loop {
    /// Its packets for 32 × 32 weights.
    pub packets: f64,
    /// The fewest that the slots and units allow for its instructions.
    pub bound: f64,
    function: String,
}

/// Packs one loop.
pub fn pack(format: TileFormat, work: Work) -> Loop {
    let graph = kernels::trace(format, work);
    let schedule = schedule::search(&graph);
    let per_tile = |packets: usize| packets as f64 * 32.0 / format.step_columns() as f64;
    let function = emit::function(&name(format, work), &graph, &schedule);
    Loop { packets: per_tile(schedule.period), bound: per_tile(schedule::bound(&graph)), function }
}

fn name(format: TileFormat, work: Work) -> String {
    match work {
        Work::Dot(rows) => format!("dot_{format:?}_{rows}"),
        Work::Expand => format!("expand_{format:?}"),
    }
    .to_lowercase()
}

/// Packs the loops of every format.
pub fn pack_all() -> [Vec<Loop>; 12] {
    std::thread::scope(|scope| {
        let threads = TileFormat::ALL
            .map(|format| scope.spawn(move || works(format).iter().map(|&work| pack(format, work)).collect()));
        threads.map(|thread| thread.join().expect("every loop can be packed"))
    })
}

/// The Rust source of all loops, and of `fn loops(TileFormat) -> &[Loop]`.
pub fn source() -> String {
    let mut source = String::from_iter(pack_all().into_iter().flatten().map(|packed| packed.function));
    source += "fn loops(format: TileFormat) -> &'static [Loop] {\n    match format {\n";
    for format in TileFormat::ALL {
        let names = Vec::from_iter(works(format).iter().map(|&work| name(format, work)));
        _ = writeln!(source, "        TileFormat::{format:?} => &[{}],", names.join(", "));
    }
    source + "    }\n}\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests of `htp-host` show that the loops are right.
    #[test]
    fn loops_for_one_row_are_near_their_bounds() {
        let all = TileFormat::ALL.into_iter().zip(pack_all());
        println!("| Packets a tile (bound) | Expand | 1 row | 2 rows | 4 rows |");
        for (format, loops) in all {
            let cells =
                Vec::from_iter(loops.iter().map(|packed| format!("{:.1} ({:.1})", packed.packets, packed.bound)));
            println!("| {format:?} | {} |", cells.join(" | "));
            assert!((1.0..1.15).contains(&(loops[1].packets / loops[1].bound)), "{format:?}");
        }
    }
}
