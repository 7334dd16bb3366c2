//! `hexrock trace`.

use crate::support::program::{Run, hexrock, number};
use serde_json::Value;
use std::collections::BTreeMap;

/// The report, and the start and length of each track's slices.
fn trace(args: &str, devices: &str) -> (Value, BTreeMap<String, Vec<[f64; 2]>>) {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("a trace é.json");
    let report =
        hexrock(&format!("trace --target sim:v79 {args} -o")).arg(&file).env("GGML_HEXAGON_DEVICES", devices).json();
    let timeline: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let (mut names, mut tracks) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for event in timeline["traceEvents"].as_array().unwrap() {
        if event["name"] == "thread_name" {
            names.insert(event["tid"].as_u64(), event["args"]["name"].as_str().unwrap());
        } else if event["ph"] == "X" {
            let slice = [number(event, "/ts"), number(event, "/dur")];
            tracks.entry(names[&event["tid"].as_u64()].to_owned()).or_default().push(slice);
        }
    }
    (report, tracks)
}

#[test]
fn the_timeline_has_every_unit_and_adds_up() {
    let (report, tracks) = trace("--shape small --prompt-tokens 48 -n 1", "1");
    for track in ["Ops", "HVX 0", "HVX 5", "HMX", "DMA 0", "DMA feed", "Flushes"] {
        assert!(tracks.contains_key(track), "{track} is not among {:?}", tracks.keys());
    }
    let ops = &tracks["Ops"];
    assert!(ops.is_sorted_by(|[start, length], [next, _]| start + length <= next + 0.01));
    let busy = ops.iter().map(|[_, length]| length).sum::<f64>() * number(&report, "/megahertz");
    let share = busy / (number(&report, "/prefill/cycles") + number(&report, "/decode/cycles"));
    assert!((0.8..=1.0).contains(&share), "{share}");
    assert!(report["prefill"]["ops"][0]["name"].as_str().unwrap().contains("MUL_MAT"), "{report:#}");
    assert!(number(&report, "/functions/0/packets") > 0.0 && report["simulated"] == true);
}

#[test]
fn npus_that_share_ops_show_their_fences() {
    assert!(trace("--prompt-tokens 2 -n 1", "HTP0[0-1]").1.contains_key("Fences"));
}

#[test]
fn what_cannot_be_traced_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    hexrock("trace --target sim:rk3588").current_dir(&dir).fails(1, &["only a Hexagon NPU"]);
    hexrock("trace -o /no/such/dir/t.json").fails(1, &["/no/such/dir"]);
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}
