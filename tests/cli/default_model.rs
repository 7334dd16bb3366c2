//! The real default model. The first run fetches it (270 MB) into the user's cache, as `hexrock run` would.

use crate::support::program::{Run, number, online};

#[test]
fn it_knows_its_geography_and_keeps_its_logits_on_the_npu() {
    // Only a faithful conversion of the weights, the tokeniser and the chat template gets this far.
    let report = online("run --target sim:v79 -p").arg("The capital of France is").json();
    assert!(report["chat"] == true && report["text"].as_str().unwrap().contains("Paris"), "{report:#}");
    assert_eq!(number(&report, "/npu_ops/MUL_MAT") % (30.0 * 7.0 + 1.0), 0.0);
    assert_eq!(number(&report, "/npu_weight_mac_share"), 1.0);

    // A short prompt is in fp16, and a longer one in integers.
    for (tokens, is_in_integers) in [(32, false), (80, true)] {
        let report = online(&format!("check --target sim:v79 --tokens {tokens}")).json();
        assert!(report["passed"] == true && report["counters"]["repacked_bytes"] == 0, "{report:#}");
        assert_eq!(number(&report, "/counters/hmx_integer_macs") > 0.0, is_in_integers);
    }
}
