//! `hexrock run --hidden-states`: on the tiny model, or under `cargo xtask rk3588` on the default one.

use crate::support::program::{Run, hexrock, is_long, number, sized};
use safetensors::{Dtype, SafeTensors};

/// The token ids, and each layer's rows.
fn states(args: &str, layers: &[u32]) -> (Vec<i32>, Vec<Vec<Vec<f32>>>) {
    let dir = tempfile::tempdir().unwrap();
    let (path, list) = (dir.path().join("é states.safetensors"), Vec::from_iter(layers.iter().map(u32::to_string)));
    std::fs::write(&path, "an older file").unwrap();
    let args = format!(
        "run --quant f16 --raw -p The-capital-of-France {args} --hidden-states {} --hidden-out",
        list.join(",")
    );
    let report = sized(&args).arg(&path).json();
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let words = |name: &str| file.tensor(name).unwrap().data().as_chunks::<4>().0.iter().copied();
    let ids = Vec::from_iter(words("input_ids").map(i32::from_le_bytes));
    assert_eq!(ids.len() as f64, number(&report, "/prompt_tokens") + number(&report, "/decode_steps"));
    let layer = |layer| {
        let name = format!("hidden_states.{layer}");
        let tensor = file.tensor(&name).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape()[0]), (Dtype::F32, ids.len()));
        Vec::from_iter(words(&name).map(f32::from_le_bytes)).chunks(tensor.shape()[1]).map(<[f32]>::to_vec).collect()
    };
    let layers = layers.iter().map(layer).collect();
    (ids, layers)
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

#[test]
fn every_target_gives_the_states_of_the_cpu() {
    let layers: &[u32] = if is_long() { &[0, 2, 15, 27] } else { &[0, 1] };
    let (ids, expected) = states("-n 3 --target cpu", layers);
    assert!(cosine(&expected[0][1], &expected[1][1]) < 0.99 && cosine(&expected[1][0], &expected[1][1]) < 0.99);
    for target in ["cpu --ubatch 2", "sim:rk3588", "sim:rk3588-rocket --rk-placement npu", "sim:v73", "sim:v79"] {
        let (found_ids, found) = states(&format!("-n 3 --target {target}"), layers);
        let rows = expected.iter().flatten().zip(found.iter().flatten());
        let least = rows.map(|(a, b)| cosine(a, b)).min_by(f64::total_cmp).unwrap();
        println!("hidden states on {target}: least cosine {least:.6}");
        assert!(found_ids == ids && (0.999..1.001).contains(&least), "{target}: {least}");
    }
}

#[test]
fn a_bad_layer_or_file_is_named_and_nothing_is_lost() {
    let dir = tempfile::tempdir().unwrap();
    let old = dir.path().join("old");
    std::fs::write(&old, "kept").unwrap();
    for (layers, path, cause) in [
        ("1,99", old.clone(), "layer 99; this model has 0 to"),
        ("1", dir.path().to_owned(), "it is not a file"),
        ("1", dir.path().join("no/such"), "cannot write in"),
    ] {
        let outcome = hexrock(&format!("run --target cpu --hidden-states {layers} --hidden-out")).arg(path).outcome();
        assert!(outcome.status != Some(0) && outcome.stderr.contains(cause), "{outcome:#?}");
    }
    assert_eq!((std::fs::read(old).unwrap(), dir.path().read_dir().unwrap().count()), (b"kept".into(), 1));
}
