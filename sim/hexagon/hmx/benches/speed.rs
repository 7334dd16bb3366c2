//! Host time per operation: `cargo bench -p hmx-sim`.

use std::hint::black_box;
use std::time::Instant;

use hmx_sim::{Capabilities, Operation, Unit, Word};

fn main() {
    const SIZE: u32 = 256 << 10;
    let capabilities = Capabilities { version: 79, float: true };
    let mut unit = Unit::new(capabilities);
    let mut vtcm: Vec<u8> = (0..SIZE).map(|index| (index.wrapping_mul(0x9E37_79B9) >> 24) as u8 & 0xAB).collect();
    let word = |word, rs, rt| Word { word, rs, rt };
    let packets = [
        ("fp16, 1 tile", vec![word(0x9200_41E4, 0, 2047), word(0x9202_E3EF, 65536, 2047)]),
        ("fp16, 18 tiles", vec![word(0x9200_41E2, 0, 18 * 2048 - 1), word(0x9202_E3EF, 65536, 18 * 2048 - 1)]),
        ("fp16, sliding window", vec![word(0x9200_41F8, 130, 0xFFE), word(0x9202_E3EF, 65536, 2047)]),
        ("u8 by i8, 18 tiles", vec![word(0x9200_41E0, 0, 18 * 2048 - 1), word(0x9202_E3E0, 65536, 18 * 1024 - 1)]),
        ("fp16 store", vec![word(0xA6E0_E10C, SIZE - 2048, 0)]),
        ("u8 store", vec![word(0xA6E0_C10C, SIZE - 2048, 0)]),
    ];
    println!("{:<24}{:>12}{:>22}", "", "nanoseconds", "G multiply-adds / s");
    for (name, packet) in packets {
        let plan = || Operation::plan(capabilities, black_box(&packet), 0..SIZE).expect("a valid packet");
        // The best of many short runs, which leaves out the time that other programs took.
        let time = |_| {
            let start = Instant::now();
            for _ in 0..10 {
                black_box(unit.execute(&plan(), &mut vtcm)).expect("a valid operation");
            }
            start.elapsed().as_secs_f64() * 1e8
        };
        let best = (0..500).map(time).fold(f64::INFINITY, f64::min);
        println!("{name:<24}{best:>12.0}{:>22.1}", plan().multiply_adds() as f64 / best);
    }
}
