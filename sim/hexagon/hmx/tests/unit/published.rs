//! Qualcomm's reference values, from the tests of its QEMU fork. They are GPL, so they live outside the repository.

use std::collections::HashMap;

use crate::*;

fn load(name: &str) -> Vec<String> {
    let path = format!("{}/hexagon/vectors/{name}", std::env::var("HEXROCK_EVIDENCE").unwrap_or_default());
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {path}: {error}; set HEXROCK_EVIDENCE, as docs/testing.md says"));
    text.lines().filter(|line| !line.starts_with('#')).map(String::from).collect()
}

fn hex(text: &str) -> u32 {
    u32::from_str_radix(text, 16).unwrap()
}

type Settings<'a> = HashMap<&'a str, &'a str>;

/// Loads the bias, multiplies, converts and stores, as the settings say.
fn run(rig: &mut Rig, settings: &Settings<'_>) -> Result<(), Refusal> {
    let number = |name| settings.get(name).map_or(0, |text| hex(text));
    let activation = if settings["activation"] == "hf" { ACTIVATION_HF } else { ACTIVATION_UB };
    let weights = [("hf", 0xEF), ("hf:deep", 0xF4), ("b", 0xE0), ("n", 0xE1)];
    let weights = weights.iter().chain(&[("f8", 0x47), ("sc", 0xF0), ("sm", 0xF1), ("ubit", 0xE3)]);
    let weight = 0x9202_E300 | weights.copied().collect::<HashMap<_, u32>>()[settings["weight"]];
    let stores = [("=cvt", STORE_CVT), (":after.hf", STORE_HF), (":after:sat.ub", STORE_SAT_UB)];
    let stores = stores.into_iter().chain([(":after.ub", 0xA6E0_C106), (":after:sat.uh:2x1", 0xA6E0_E10A)]);

    rig.bias(0, |_| u64::from(number("bias_hi")) << 32 | u64::from(number("bias_lo")));
    let activation = [activation, ACTIVATIONS | number("act_rs"), number("act_rt")];
    assert_eq!(rig.packet(&[activation, [weight, WEIGHTS | number("wt_rs"), number("wt_rt")]])?, None);
    for control in settings.get("cvt_rs").filter(|list| **list != "-").into_iter().flat_map(|list| list.split(',')) {
        assert_eq!(rig.run(if settings["convert"] == "cvt.hf" { CVT_HF } else { CVT_UB }, hex(control))?, None);
    }
    let store = stores.collect::<HashMap<_, _>>()[settings["store"]];
    assert_eq!(rig.packet(&[[store, OUTPUT | number("store_rs"), number("store_rt")]])?, None);
    Ok(())
}

#[test]
#[ignore = "needs Qualcomm's reference values in $HEXROCK_EVIDENCE/hexagon/vectors"]
fn convolutions_reproduce() {
    for name in ["hmx-conv-fp16.txt", "hmx-conv-int8.txt"] {
        let lines = load(name);
        let settings: Settings<'_> = lines.iter().filter_map(|line| line.split_once(' ')).collect();
        let block = |name: &str| -> Vec<u8> {
            let after = lines.iter().skip_while(|line| line.split(' ').next() != Some(name)).skip(1);
            let digits: String = after.take_while(|line| !line.contains(' ')).cloned().collect();
            (0..digits.len()).step_by(2).map(|index| hex(&digits[index..index + 2]) as u8).collect()
        };
        let mut rig = Rig::new(81);
        rig.write(ACTIVATIONS, &block("activations"));
        rig.write(WEIGHTS, &block("weights"));
        run(&mut rig, &settings).unwrap();
        assert_eq!(rig.output()[..1280], block("expected"), "{name}");
    }
}

#[test]
#[ignore = "needs Qualcomm's reference values in $HEXROCK_EVIDENCE/hexagon/vectors"]
fn uniform_tiles_reproduce_or_are_refused() {
    let lines = load("hmx-uniform.tsv");
    let mut reproduced = Vec::new();
    for line in &lines[1..] {
        let settings: Settings<'_> = lines[0].split('\t').zip(line.split('\t')).collect();
        // A byte, a halfword, or a byte for the even rows and one for the odd.
        let pattern = |text: &str| match text.split_once('/') {
            Some((even, odd)) => (hex(odd) << 8 | hex(even)) as u16,
            None => (hex(text) * if text.len() == 2 { 0x101 } else { 1 }) as u16,
        };
        let mut rig = Rig::new(81);
        rig.fill(ACTIVATIONS, pattern(settings["act_fill"]), 2048);
        rig.fill(WEIGHTS, pattern(settings["wt_fill"]), 65536);
        match run(&mut rig, &settings) {
            Ok(()) => {
                assert_eq!(rig.output(), pattern(settings["expect"]).to_le_bytes().repeat(1024), "{line}");
                reproduced.push(settings["name"]);
            }
            Err(refusal) => assert!(matches!(refusal, Refusal::Unknown(_) | Refusal::Field { .. }), "{refusal}"),
        }
    }
    assert_eq!(
        reproduced,
        ["fp16", "negate_out_bias", "weight_deep_either_acc", "bf16_in", "i8", "i4", "i8_cvt", "u16_2x1"]
    );
}
