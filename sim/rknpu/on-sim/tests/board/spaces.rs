//! Models that need more than one address space. The windows here are small, so that a few MiB play a large model.

use crate::layers::Sequence;
use crate::{Case, Rig, assert_mentions, both_drivers, random_floats, relative_error};
use rknpu_host::cost::Work;
use rknpu_host::{Activation, Cache, Heads, Layout, Matrix, Options, Precision, Row, Stage, Weights};
use rknpu_sim::Config;

const MIB: usize = 1 << 20;
/// A position of these takes 1.5 KiB.
const HEADS: Heads = Heads { count: 3, group: 1, key_depth: 128, value_depth: 128 };
/// The shape of a product whose weights take 1.5 MiB.
const LAYER: [usize; 3] = [2, 1024, 1536];
const LAYER_BYTES: usize = LAYER[1] * LAYER[2];

fn with_budget(config: Config, window_budget: usize) -> Rig {
    let mut options = Options::default();
    options.window_budget = window_budget;
    Rig::with(config, &options).unwrap()
}

/// Whatever the weights have left of a window, and whether the driver or the budget ends it, every other kind of call works.
#[test]
fn caches_blocks_and_transient_operands_find_room_beside_weights_that_fill_a_window() {
    let layer = Case::new(LAYER);
    let sequence = Sequence::new(HEADS, 1365, 16);
    let [rows, columns] = [2, 1024].map(|count| random_floats(count * 512, count as u64));
    let [a, b] = [&rows, &columns].map(|values| Matrix::f32(values, 512).unwrap());
    for config in both_drivers() {
        let refusing = Rig::new(Config { window_bytes: 20 * MIB as u64, ..config.clone() });
        for rig in [refusing, with_budget(config, 4 * MIB)] {
            let first_windows = rig.board.stats().live_windows;
            let mut weights = Vec::new();
            while rig.board.stats().live_windows == first_windows {
                weights.push(layer.upload(&rig.device).unwrap());
            }

            // The caches grow until they have filled the next window too.
            let mut caches = Vec::from_iter((0..7).map(|_| Cache::default()));
            for positions in [64, 1365] {
                for cache in &mut caches {
                    layer.multiply(&rig.device, &weights[0]).unwrap();
                    sequence.attend(&rig, cache, positions - 2..positions, positions).unwrap();
                }
            }

            // A block has weights of its own, and a transient product only scratch.
            layer.multiply(&rig.device, &weights[0]).unwrap();
            let block = rig.device.linear(b, None, None, Activation::None).unwrap();
            let [mut of_block, mut of_product] = [(); 2].map(|()| vec![0.0; 2 * 1024]);
            rig.device.matmul(a, b, &mut of_product[..]).unwrap();

            // A space stays open for as long as anything lies in it, and no longer.
            weights.truncate(1);
            block.run(&[a], &mut of_block).unwrap();
            assert!([of_block, of_product].iter().all(|c| relative_error(&rows, &columns, 512, c) < 2e-3));
            for cache in &mut caches {
                assert_eq!(sequence.attend(&rig, cache, 1363..1365, 1365).unwrap(), 0, "nothing is packed again");
            }
            // What is dropped after the weights gives up its space at the next call.
            drop((weights, caches, block));
            rig.device.matmul(a, b, &mut vec![0.0; 2 * 1024][..]).unwrap();
            assert_eq!(rig.board.stats().live_windows, first_windows);
            assert_eq!(rig.board.complaints(), [""; 0]);
        }
    }
}

#[test]
fn an_expected_model_leaves_little_unused_and_switches_domains_only_where_its_weights_do() {
    let layer = Case::new(LAYER);
    let sequence = Sequence::new(HEADS, 256, 16);
    // A window takes eight layers, or six beside their caches.
    for (layers, domains) in [(6, 1), (9, 2), (12, 2), (14, 3)] {
        let rig = with_budget(Config::vendor(), 8 * LAYER_BYTES);
        rig.device.expect_weights(layers * LAYER_BYTES);
        let mut model = Vec::from_iter((0..layers).map(|_| (layer.upload(&rig.device).unwrap(), Cache::default())));
        let unused = rig.device.memory().0 - layers * LAYER_BYTES;
        assert!(unused < domains as usize * LAYER_BYTES, "{layers} layers leave {unused} bytes");

        // The second prompt is counted, as it starts where a prompt ends.
        let switches = [(); 2].map(|()| {
            let before = rig.board.stats().domain_switches;
            for (weights, cache) in &mut model {
                layer.multiply(&rig.device, weights).unwrap();
                sequence.attend(&rig, cache, 254..256, 256).unwrap();
            }
            rig.board.stats().domain_switches - before
        });
        assert_eq!(rig.board.stats().live_windows, domains, "{layers} layers");
        assert_eq!(switches[1], if domains == 1 { 0 } else { domains }, "{layers} layers");
    }
}

#[test]
fn weights_straddle_two_domains_only_if_one_cannot_hold_them() {
    let switches = |rig: &Rig, case: &Case, weights: &Weights| {
        assert!(case.multiply(&rig.device, weights).unwrap() == case.expected());
        let before = rig.board.stats().domain_switches;
        case.multiply(&rig.device, weights).unwrap();
        rig.board.stats().domain_switches - before
    };
    let layer = Case::new(LAYER);
    for window_budget in (3 * MIB..=5 * MIB).step_by(MIB / 2) {
        let rig = with_budget(Config::vendor(), window_budget);
        let all = Vec::from_iter((0..4).map(|_| layer.upload(&rig.device).unwrap()));
        assert!(all.iter().all(|weights| switches(&rig, &layer, weights) == 0), "{window_budget} bytes");
    }

    let rig = with_budget(Config::vendor(), 4 * MIB);
    let huge = Case::new([2, 1024, 6144]);
    assert!(switches(&rig, &huge, &huge.upload(&rig.device).unwrap()) > 0);
}

/// The vendor's driver holds a sync back while a job runs in another domain. `rocket` has no such wait.
#[test]
fn the_cost_model_hides_no_pass_behind_a_job_in_another_domain() {
    let values = random_floats(1024 * 1024, 1);
    let seconds = |config: Config, window_budget: usize| {
        let mut options = Options::default();
        options.window_budget = window_budget;
        options.core_mask = 1;
        let rig = Rig::with(config, &options).unwrap();
        let upload = |()| rig.device.upload(Matrix::f32(&values, 1024).unwrap(), Precision::Int8, Layout::Prefill);
        let weights = [(); 2].map(|()| upload(()).unwrap());
        let stages = weights.each_ref().map(|weights| Stage { weights: vec![weights], before: Work::default() });
        let pass = |row: &mut Row| {
            if row.pass < 2 {
                row.feed(&values[..1024])
            }
        };
        rig.device.pipeline(256, &stages, Work::default(), &pass).unwrap();
        rig.device.modelled_cost().total
    };
    let [vendor, rocket] = both_drivers().map(|config| [2 * MIB, MIB].map(|budget| seconds(config.clone(), budget)));
    assert!(vendor[1] > vendor[0] && rocket[1] == rocket[0], "{vendor:?} {rocket:?}");
}

#[test]
fn a_budget_that_no_window_has_is_refused() {
    for window_budget in [0, 4096 * MIB] {
        let mut options = Options::default();
        options.window_budget = window_budget;
        assert_mentions(Rig::with(Config::vendor(), &options).err().unwrap(), &["budget", "3328 MiB"]);
    }
}
