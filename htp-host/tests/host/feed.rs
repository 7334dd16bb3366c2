//! Weights that are fetched ahead of their ops, against the same ops without that.

use crate::data::Data;
use crate::gguf::Random;
use crate::rig::{Case, Rig, chips, options};
use hexagon_sim::{Chip, Config};
use htp_host::DataType::{I32, Q4_0, Q4_K, Q6_K, Q8_0};
use htp_host::{Buffer, Engines, Error, Op, Phase, Plan, Report, Task, Tiling, Trace};

/// A product with its own memory.
struct Link {
    plan: Plan,
    tiling: Tiling,
    buffers: [Buffer; 3],
}

impl Link {
    fn new(rig: &Rig, case: &Case) -> Self {
        let (plan, tiling) =
            (rig.session.device().plan(&case.op(), &case.result).unwrap(), Tiling::of(&case.weights).unwrap());
        let weights = rig.session.alloc(tiling.bytes()).unwrap();
        weights.write(|storage| tiling.write(storage, 0, &case.weight_bytes)).unwrap();
        Self {
            plan,
            tiling,
            buffers: [weights, rig.upload(&case.activation_bytes), rig.upload(&vec![0; case.result.extent()])],
        }
    }

    fn task(&self) -> Task<'_> {
        let [weights, activations, result] = &self.buffers;
        Task {
            plan: &self.plan,
            inputs: vec![weights.tiled(0, self.tiling, 0), activations.flat(0)],
            outputs: vec![result.flat(0)],
        }
    }

    fn result(&self) -> Vec<u8> {
        self.buffers[2].read(<[u8]>::to_vec)
    }
}

fn rig(chip: Chip, seed: u64, feed: bool, [vtcm_bytes, threads]: [u32; 2], batch_ops: usize) -> Rig {
    let (mut config, mut options) = (Config::new(chip), options());
    (config.seed, options.vtcm_bytes, options.hvx_threads) = (seed, vtcm_bytes, threads);
    (options.feed, options.engines, options.trace, options.batch_ops) = (feed, Engines::Hvx, Trace::Threads, batch_ops);
    Rig::with(config, &options)
}

/// More products than can have requests pending at once. Some have too many rows to be fed, and take all of VTCM.
fn cases(random: &mut Random) -> Vec<Case> {
    let case = |_| {
        let rows = [1, 1, 1, 1, 2, 5, 40][random.below(7)];
        Case::plain(
            [Q4_0, Q8_0, Q4_K, Q6_K][random.below(4)],
            256 * (1 + random.below(3)),
            1 + random.below(700 / rows),
            rows,
        )
    };
    (0..45).map(case).collect()
}

fn fetched(report: &Report) -> usize {
    report.spans.iter().filter(|span| span.phase == Phase::Feed).count()
}

/// Whether some product has had all its weights fetched before it began.
fn fetches_ahead(report: &Report) -> bool {
    let transfers = || report.spans.iter().filter(|span| span.phase == Phase::Feed);
    report
        .tasks
        .iter()
        .any(|task| transfers().all(|span| u64::from(span.start.wrapping_sub(task.start)) >= task.cycles))
}

#[test]
fn a_chain_of_products_has_the_same_bits_with_the_feed() {
    for (seed, chip) in (0..).zip(chips()) {
        let cases = cases(&mut Random(seed));
        // In the smaller rooms the feed goes round many times.
        for (machine, batch_ops) in
            [([8 << 20, 0], 2048), ([512 << 10, 0], 2048), ([256 << 10, 1], 7), ([384 << 10, 2], 2048)]
        {
            let [fed, plain] = [true, false].map(|feed| {
                let rig = rig(chip, seed, feed, machine, batch_ops);
                let links = Vec::from_iter(cases.iter().map(|case| Link::new(&rig, case)));
                let tasks = Vec::from_iter(links.iter().map(Link::task));
                // Only weights that have been mapped can be requested early.
                let report = rig.session.run(&tasks).and_then(|_| rig.session.run(&tasks)).unwrap();
                // In the smaller rooms an op may need all the ring for itself.
                assert!(fetches_ahead(&report) == feed || (feed && machine[0] < 1 << 20), "{chip}, {machine:?}");
                Vec::from_iter(links.iter().map(Link::result))
            });
            assert!(
                fed == plain && fed.iter().all(|result| result.iter().any(|&byte| byte != 0)),
                "{chip}, {machine:?}"
            );
        }
    }
}

#[test]
fn weights_arrive_over_three_engines_or_more() {
    for chip in chips() {
        let rig = rig(chip, 0, true, [8 << 20, 0], 2048);
        let link = Link::new(&rig, &Case::plain(Q4_0, 2048, 2048, 1));
        let spans = rig.session.run(&[link.task()]).unwrap().spans;
        let transfers = Vec::from_iter(spans.iter().filter(|span| span.phase == Phase::Feed));
        let engines_at =
            |cycle: u32| transfers.iter().filter(|span| cycle.wrapping_sub(span.start) < span.cycles).count();
        let crowded = transfers.iter().filter(|span| engines_at(span.start + span.cycles / 2) >= 3).count();
        assert!(2 * crowded > transfers.len(), "{chip}: {crowded} of {} had company", transfers.len());
    }
}

/// After a miss an engine rewrites its descriptor, and waits for a poll from a thread that may be busy with HMX.
#[test]
fn tlb_misses_change_nothing_on_either_engine() {
    for (seed, chip) in (0..).zip(chips()) {
        let cases = &cases(&mut Random(seed))[..20];
        for engines in [Engines::Hvx, Engines::Hmx] {
            let [calm, always, often] = [0, 1, 3].map(|period| {
                let (mut config, mut options) = (Config::new(chip), options());
                config.seed = seed;
                config.dma_miss_period = period;
                options.engines = engines;
                let rig = Rig::with(config, &options);
                let links = Vec::from_iter(cases.iter().map(|case| Link::new(&rig, case)));
                let outcome = rig.session.run(&Vec::from_iter(links.iter().map(Link::task)));
                let report = outcome.unwrap_or_else(|error| panic!("{error}; {:?}", rig.simulator.last_fault()));
                assert_eq!(report.hmx_ops > 0, engines == Engines::Hmx);
                assert_eq!(rig.simulator.stats().dma_misses > 0, period > 0);
                Vec::from_iter(links.iter().map(Link::result))
            });
            assert!(calm == always && calm == often, "{chip}, {engines:?}");
        }
    }
}

#[test]
fn weights_on_order_are_dropped_when_an_op_fails() {
    for (seed, chip) in (0..).zip(chips()) {
        let rig = rig(chip, seed, true, [1 << 20, 0], 2048);
        let links = [900, 2000, 64, 1500].map(|n| Link::new(&rig, &Case::plain(Q4_0, 512, n, 1)));
        assert!(fetched(&rig.session.run(&links.each_ref().map(Link::task)).unwrap()) > 0);
        let expected = links.each_ref().map(Link::result);

        let (rows, ids) = (Data::row(&[1.0; 8]), Data::of(I32, [1; 4], |_| 9.0));
        let plan =
            rig.session.device().plan(&Op::GetRows { rows: rows.tensor, ids: ids.tensor }, &rows.tensor).unwrap();
        let [table, id, row] = [&rows, &ids, &rows].map(|data| rig.upload(&data.bytes));
        for place in 0..links.len() {
            let mut tasks = Vec::from_iter(links.iter().map(Link::task));
            tasks.insert(
                place,
                Task { plan: &plan, inputs: vec![table.flat(0), id.flat(0)], outputs: vec![row.flat(0)] },
            );
            assert!(matches!(rig.session.run(&tasks), Err(Error::Dsp { .. })));
            // In another order, so that pieces left from that batch would be the wrong ones.
            links.iter().for_each(|link| link.buffers[2].write(|bytes| bytes.fill(0)));
            rig.session.run(&Vec::from_iter(links.iter().rev().map(Link::task))).unwrap();
            assert!(links.each_ref().map(Link::result) == expected, "{chip}, after a failure at {place}");
        }
    }
}
