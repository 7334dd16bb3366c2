//! `hexrock bench`.

use crate::support::program::{Run, hexrock, number};

/// The simulator's counts are exact, so these limits do not depend on the machine. A packet loads at most 128 bytes of a tile.
#[test]
fn one_token_takes_few_packets_a_tile() {
    for (name, packets) in [("q4_0", 4.5..=12.0), ("q8_0", 8.5..=14.0), ("q4_K", 5.0..=14.0), ("q6_K", 7.0..=19.0)] {
        let report = hexrock(&format!("bench matmul --type {name} -k 4096 -n 4096 --tokens 1 --target sim:v79")).json();
        assert!(report["verified"] == true && report["simulated"] == true && number(&report, "/max_error") < 0.01);
        assert!(packets.contains(&number(&report, "/packets_per_tile")), "{report:#}");
        assert!((0.1..=1.0).contains(&number(&report, "/roofline_share")), "{report:#}");
        assert_eq!(report["cycles"], report["counters"]["cycles"]);
    }
}

#[test]
fn many_tokens_go_to_hmx_and_stay_under_its_roofline() {
    let report = hexrock("bench matmul --type Q8_0 -k 512 -n 512 --tokens 256 --target sim:v75").json();
    assert!(report["counters"]["hmx_ops"] == 1 && number(&report, "/roofline_share") <= 1.0, "{report:#}");
}

/// A roofline that HMX sets is the least time that HMX could take, so it cannot be more than it did take.
#[test]
fn the_roofline_has_the_rate_of_each_precision() {
    for precision in ["w8a16", "fp16", "w8a8"] {
        let shape = "--type q4_0 -k 1024 -n 1024 --tokens 1024";
        let report = hexrock(&format!("bench matmul {shape} --target sim:v73 --htp-precision {precision}")).json();
        let least = number(&report, "/roofline_share") * number(&report, "/cycles");
        let busy = number(&report, "/counters/hmx_busy_cycles");
        assert!((0.4..=1.0).contains(&(least / busy)), "{precision}: {report:#}");
    }
}

#[test]
fn what_is_not_modelled_is_null() {
    let report = hexrock("bench matmul --type f16 -k 64 -n 3 --target cpu").json();
    assert!(["cycles", "packets_per_tile", "roofline_share"].iter().all(|key| report.get(key).unwrap().is_null()));
}

#[test]
fn impossible_products_are_refused() {
    hexrock("bench matmul --type q9").fails(2, &["q9", "q4_0", "q6_k"]);
    hexrock("bench matmul --type q4_k -k 576").fails(2, &["576", "multiple of 256"]);
    hexrock("bench matmul -n 0").fails(2, &["-n"]);
    hexrock("bench matmul -k 4294967264 -n 4294967295").fails(2, &["too large"]);
    hexrock("bench matmul --tokens 4000000000").fails(2, &["too large"]);
    let turned_off = [("GGML_HEXAGON_MM_SELECT", "0")];
    hexrock("bench matmul --target sim:v79").envs(turned_off).fails(1, &["sim:v79 declines", "turned off"]);
}

#[test]
fn a_model_is_measured_on_every_kind_of_target() {
    for target in ["sim:v73", "sim:rk3588", "cpu"] {
        let report = hexrock(&format!("bench model --shape small --prompt-tokens 33 -n 2 --target {target}")).json();
        for (stage, tokens) in [("prefill", 33), ("decode", 2)] {
            let stage = &report[stage];
            assert!(stage["tokens"] == tokens && number(stage, "/tokens_per_second") > 0.0, "{report:#}");
            assert_eq!(stage["modelled_seconds"].is_null(), target == "cpu");
            assert!(target == "cpu" || (0.01..=1.0).contains(&number(stage, "/roofline_share")), "{report:#}");
        }
    }
    hexrock("bench model --target cpu --prompt-tokens 4000000000").fails(2, &["do not fit"]);
}
