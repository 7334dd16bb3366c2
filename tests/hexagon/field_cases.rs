//! Inputs that have broken other Hexagon backends.

use super::rig::{Rig, is_quantised};
use crate::support::ops::assert_matches_cpu;
use crate::support::program::{Run, hexrock, number};
use ggml_backend::Type;
use hexagon_sim::Chip;
use hexrock::graph::Role;
use htp_host::Engines;

/// `plugin` has the log line that goes with it.
#[test]
fn a_chip_whose_hmx_has_no_fp16_is_right_in_integers_and_through_hvx() {
    let rig = Rig::new(Chip::V73NoFp16Hmx, Engines::Hmx);
    for shape in [[256, 16, 5], [256, 64, 64]] {
        let spent = rig.check("q4_0", Role::Weights, |graph| graph.product(Type::Q4_0, shape));
        assert!(spent["hmx_macs"] > 0 && spent["hmx_macs"] == spent["hmx_integer_macs"]);
        assert_eq!(rig.check("f16", Role::Weights, |graph| graph.product(Type::F16, shape))["hmx_macs"], 0);
    }
}

#[test]
fn batches_around_each_boundary_then_a_short_one() {
    for engines in ["3", "1", "hmx"] {
        for batch in [1, 4, 5, 31, 32, 33, 63, 64, 65] {
            let args = format!("check --target sim:v79 --ubatch {batch} --tokens {} --seed {batch}", batch + 3);
            let report = hexrock(&args).env("GGML_HEXAGON_MM_SELECT", engines).json();
            assert!(number(&report, "/max_kl") < 0.006, "{report:#}");
        }
    }
}

#[test]
fn a_very_large_output_head_runs() {
    let rig = Rig::new(Chip::V79, Engines::Fastest);
    let spent = rig.check("the head", Role::Weights, |graph| graph.product(Type::Q4_0, [4096, 248_320, 1]));
    assert!(spent["dma_bytes"] >= 248_320 * 4096 / 32 * 18 && spent["repacked_bytes"] == 0, "{spent:?}");
}

#[test]
fn activations_may_hold_several_sequences() {
    for engines in [Engines::Hvx, Engines::Hmx] {
        let rig = Rig::new(Chip::V79, engines);
        for ty in rig.types() {
            for ne in [[256, 1, 2, 1], [256, 7, 3, 1], [256, 2, 2, 3]] {
                rig.check(&format!("{} × {ne:?}", ty.name()), Role::Weights, |graph| {
                    graph.ops.mul_mat(graph.weights(ty, &[256, 48]), graph.data(Type::F32, &ne))
                });
            }
        }
    }
}

#[test]
fn weights_that_are_never_marked_give_the_same_bits() {
    let rig = Rig::new(Chip::V79, Engines::Fastest);
    for ty in rig.types().into_iter().filter(|&ty| is_quantised(ty)) {
        for tokens in [1, 40] {
            let [flat, tiled] = [Role::Data, Role::Weights]
                .map(|role| rig.evaluate(ty.name(), role, |graph| graph.product(ty, [512, 70, tokens])));
            assert_matches_cpu(ty.name(), &flat, |graph| graph.product(ty, [512, 70, tokens]));
            assert!(flat == tiled, "{} × {tokens}", ty.name());
        }
    }
}

/// `GGML_HEXAGON_MM_SELECT=1` is this setting.
#[test]
fn on_hvx_draft_tokens_verified_together_have_the_bits_of_single_ones() {
    for chip in [Chip::V73, Chip::V79] {
        let rig = Rig::new(chip, Engines::Hvx);
        for ty in rig.types() {
            let tokens = |first: usize, count| {
                rig.evaluate(ty.name(), Role::Weights, |graph| {
                    let (weights, all) = (graph.weights(ty, &[1024, 70]), graph.data(Type::F32, &[1024, 4]));
                    graph.ops.mul_mat(weights, graph.ops.view(all, [1024, count, 1, 1], [4096; 3], first * 4096))
                })
            };
            let singly: Vec<_> = (0..4).flat_map(|token| tokens(token, 1)).map(f32::to_bits).collect();
            assert!(tokens(0, 4).into_iter().map(f32::to_bits).eq(singly), "{} on {chip}", ty.name());
        }
    }
}
