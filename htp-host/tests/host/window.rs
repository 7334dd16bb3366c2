//! Weights that do not fit the DSP's address space.

use crate::data::Data;
use crate::rig::{Rig, chips, options};
use hexagon_sim::Config;
use htp_host::{Binary, Error, Op, Task};

const MIB: usize = 1 << 20;
/// The control block and the sum take this much of the window.
const PINNED: usize = 4 * MIB;

/// Adds up a row from each of `buffers` MiB for some tokens, and gives the MiB that were mapped for a token in the end.
fn cycle(room: usize, told: bool, buffers: usize, per_submit: usize) -> Result<f64, Error> {
    let (mut config, mut options) = (Config::new(chips().next().unwrap()), options());
    config.map_budget = (room + PINNED) as u64;
    options.window_bytes = told.then_some(config.map_budget);
    let (rig, row) = (Rig::with(config, &options), Data::row(&[0.0; 32]));
    let plan =
        rig.session.device().plan(&Op::Binary { a: row.tensor, b: row.tensor, operation: Binary::Add }, &row.tensor);
    let (plan, sum) = (plan.unwrap(), rig.upload(&row.bytes));
    let weights = (0..buffers).map(|_| rig.session.alloc(MIB)).collect::<Result<Vec<_>, _>>()?;
    for (value, weights) in weights.iter().enumerate() {
        weights.write(|bytes| bytemuck::cast_slice_mut(&mut bytes[MIB - 128..]).fill(value as f32));
    }
    let task = |weights| Task { plan: &plan, inputs: vec![sum.flat(0), weights], outputs: vec![sum.flat(0)] };
    let tasks: Vec<_> = weights.iter().map(|weights| task(weights.flat(MIB - 128))).collect();
    let token = || {
        tasks.chunks(per_submit).try_for_each(|tasks| rig.session.submit(tasks))?;
        rig.session.wait().map(|report| report.mapped_bytes)
    };
    (0..3).try_for_each(|_| token().map(drop))?;
    let (before, reported) = (rig.simulator.stats(), (0..7).map(|_| token()).sum::<Result<u64, _>>()?);
    assert_eq!(reported, (rig.simulator.stats() - before).mapped_bytes);
    let (got, expected) = (sum.read(|bytes| bytemuck::cast_slice::<_, f32>(bytes)[31]), 5 * buffers * (buffers - 1));
    assert!((got / expected as f32 - 1.0).abs() < 1e-3, "{got} for {expected}");
    Ok(reported as f64 / 7.0 / MIB as f64)
}

#[test]
fn a_cycle_remaps_little_more_than_what_does_not_fit() {
    for (told, per_submit) in [(true, 100), (true, 1), (false, 100), (false, 3)] {
        let mapped = cycle(24 * MIB, told, 36, per_submit).unwrap();
        assert!((12.0..12.0 * 1.3).contains(&mapped), "{mapped} MiB, told {told}, by {per_submit}");
    }
    assert_eq!(cycle(24 * MIB, true, 24, 100).unwrap(), 0.0);
    assert!(cycle(MIB, true, 5, 100).unwrap() <= 5.0);
}

#[test]
fn there_may_be_more_buffers_than_mappings() {
    assert!((45.0..60.0).contains(&cycle(1000 * MIB, true, 300, 300).unwrap()));
}

#[test]
fn an_op_that_cannot_be_mapped_gives_the_bytes_and_the_remedy() {
    let message = cycle(0, false, 2, 1).unwrap_err().to_string();
    let words = ["need 1052672 bytes", "only 4096 could", "GGML_HEXAGON_MBUF"];
    assert!(words.iter().all(|words| message.contains(words)), "{message}");
}
