//! Programs and outcomes recorded on boards. They have licences of their own, so they are not in this repository.

use crate::client::with;
use crate::{Rig, assert_mentions, both_drivers, is_long, product};
use rknpu_host::regcmd::{self, Form, Matmul, Program, Sum};
use rknpu_host::{Banks, Layout, Precision};
use rknpu_sim::Config;

fn capture(name: &str) -> String {
    let path = format!("{}/rknpu/captures/{name}.tsv", std::env::var("HEXROCK_EVIDENCE").unwrap_or_default());
    std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {path}: {error}; set HEXROCK_EVIDENCE, as docs/testing.md says"))
}

fn table(name: &str, rows: usize) -> Vec<Vec<String>> {
    let text = capture(name);
    let lines = text.lines().filter(|line| !line.starts_with('#')).skip(1);
    let table: Vec<Vec<_>> = lines.map(|line| line.split('\t').map(String::from).collect()).collect();
    assert_eq!(table.len(), rows);
    table
}

fn hex(cell: &str) -> usize {
    usize::from_str_radix(&cell[2..], 16).unwrap()
}

fn task(precision: &str, form: &str, m: usize, k: usize, n: usize) -> Matmul {
    let mut task = Matmul::new(precision[..4].parse().unwrap(), m, k, n);
    task.form = if form.contains("cube") {
        Form::Cube
    } else if form == "fold" {
        Form::Fold
    } else {
        task.form
    };
    task.sum = if precision == "fp16->fp16" { Sum::Fp16 } else { task.sum };
    task
}

/// Each captured product, as its file's name and its shape.
fn products() -> impl Iterator<Item = (String, Matmul)> {
    let plain = [task("fp16", "row", 4, 32, 16), task("int8", "row", 4, 32, 32), task("int4", "cube", 1, 64, 64)];
    let folds = [1, 2, 4, 10, 12, 16, 20, 32, 36].map(|m| {
        let mut fold = task("int8", "fold", m, 3584, if m == 1 { 1184 } else { 1216 });
        fold.form = match m {
            20 => Form::FoldTile { tensor_rows: 128 },
            36 => Form::FoldTile { tensor_rows: 96 },
            _ => Form::Fold,
        };
        fold
    });
    let named = |kind: &'static str| move |t: Matmul| (format!("{kind}_{}_{}x{}x{}", t.precision, t.m, t.k, t.n), t);
    plain.into_iter().map(named("matmul")).chain(folds.into_iter().map(named("fold")))
}

#[test]
#[ignore = "needs board captures in $HEXROCK_EVIDENCE/rknpu/captures"]
fn captured_programs_are_synthesised_word_for_word() {
    for (name, mut task) in products() {
        let text = capture(&name);
        let captured = regcmd::parse(&text).unwrap();
        task.addresses = product(Program::read(&captured).unwrap()).addresses;
        let mut ours = task.program(false).unwrap();
        // Three were captured inside a chain, and end with the address and length of a program that was not recorded.
        if captured[108].0 != 0 {
            ours[108..110].copy_from_slice(&captured[108..110]);
        }
        assert!(ours == captured, "{name}: {:?}", regcmd::diff(&ours, &captured));
    }
}

#[test]
#[ignore = "needs board captures in $HEXROCK_EVIDENCE/rknpu/captures"]
fn captured_programs_give_the_right_product() {
    for rig in both_drivers().map(Rig::new) {
        for (name, task) in products() {
            let text = capture(&name);
            let outcome = rig.device.replay(&regcmd::parse(&text).unwrap(), 1, Banks::Enforce).unwrap();
            let found = product(outcome.program);
            assert_eq!((outcome.mismatches, found.m, found.n), (0, task.m, task.n), "{name}");
        }
    }
}

#[test]
#[ignore = "needs board captures in $HEXROCK_EVIDENCE/rknpu/captures"]
fn captures_of_the_output_stage_are_right_or_refused_by_field() {
    let outcomes = [
        ("ew_add_int8_8x64", None),
        ("ew_mul_int8_8x64", None),
        ("ew_mul_fp16_8x64", None),
        ("fused_mul_int8_8x512x64", None),
        ("lut_load_without_tables", None),
        ("lut_silu_fp16_8x64", None),
        ("lut_silu_int8_8x64", Some("BN_MULTIPLIER")),
        ("ew_mul_broadcast_fp16", Some("EW_DATA_MODE")),
        ("conv_fp16_out_fp16", Some("KERNEL_WIDTH")),
    ];
    for rig in both_drivers().map(Rig::new) {
        for (name, refusal) in outcomes {
            let text = capture(name);
            match (rig.device.replay(&regcmd::parse(&text).unwrap(), 1, Banks::Enforce), refusal) {
                (Ok(outcome), None) => assert_eq!(outcome.mismatches, 0, "{name}: {outcome:?}"),
                (Err(error), Some(field)) => assert_mentions(error, &[field]),
                (outcome, _) => panic!("{name}: {outcome:?} {:?}", rig.board.complaints()),
            }
        }
    }
}

#[test]
#[ignore = "needs board captures in $HEXROCK_EVIDENCE/rknpu/captures"]
fn every_bank_split_comes_out_as_it_did_on_silicon() {
    let rig = Rig::new(Config::vendor());
    for row in table("table_bank_outcomes", 37) {
        let task = task(&row[0], &row[1], row[2].parse().unwrap(), row[3].parse().unwrap(), 64);
        // The outcomes with one weight bank are from a wide B, as a narrow one hangs.
        let mut task = if &row[4] == "0x1b" { self::task(&row[0], &row[1], task.m, task.k, 320) } else { task };
        task.banks = Some((hex(&row[4]) & 15, hex(&row[4]) >> 4));
        let program = task.program(false).unwrap();
        let simulated = rig.device.replay(&program, 2, Banks::Probe).unwrap().mismatches == 0;
        let validated = rig.device.replay(&program, 2, Banks::Enforce).is_ok();
        assert_eq!([simulated, validated], [row[5] == "ok"; 2], "{row:?}");
    }
}

/// Where ours differ, they are the careful ones: a second weight bank or more, and a grain for every line.
#[test]
#[ignore = "needs board captures in $HEXROCK_EVIDENCE/rknpu/captures"]
fn every_shape_gets_the_vendors_register_values_or_safer_ones() {
    let rig = Rig::new(Config::vendor());
    for row in table("table_shape_registers", 25) {
        let (k, [grains, split]) = (row[3].parse().unwrap(), [&row[4], &row[5]].map(|cell| hex(cell)));
        let rows_in_its_banks = if row[1] == "row" { (split & 15) * 16384 / k } else { usize::MAX };
        let mut task = task(&row[0], &row[1], row[2].parse().unwrap_or(usize::MAX).min(rows_in_its_banks), k, 128);
        if task.m > regcmd::max_rows(task.precision, k) {
            assert!(split >> 4 < k.div_ceil(512).max(2), "{row:?}");
            task.banks = Some((split & 15, split >> 4));
        }
        let program = task.program(false).unwrap();
        let written = |offset| program.iter().find(|word| word.offset() == offset).unwrap().value() as usize;
        let is_fp16 = task.precision == Precision::Fp16;
        assert_eq!(written(0x1010), if is_fp16 { 16 * (task.m + 1) } else { grains }, "{row:?}");
        assert_eq!(written(0x1040), split, "{row:?}");
        assert!(row[6] == "-" || written(0x1044) == hex(&row[6]), "{row:?}");
        let vendors = with(program, 0x1010, grains as u32);
        assert_eq!(rig.device.replay(&vendors, 1, Banks::Enforce).unwrap().mismatches, 0, "{row:?}");
    }
}

#[test]
#[ignore = "needs board captures in $HEXROCK_EVIDENCE/rknpu/captures"]
fn every_shape_that_worked_on_silicon_works() {
    for row in table("table_known_good_shapes", 33) {
        let rig = Rig::new(Config::vendor());
        let [m, k, n] = [1, 2, 3].map(|column| row[column].parse::<usize>().unwrap());
        let (precision, n) =
            (row[0][..4].parse().unwrap(), if is_long() || m * k * n < 1 << 25 { n } else { n.min(256) });
        if row[4] == "tiled" {
            rig.check(precision, Layout::Prefill, [m, k, n]);
        } else {
            let form = if precision == Precision::Int4 { "cube" } else { &row[4] };
            let mut task = task(&row[0], form, m, k, n);
            // It is right itself, and the library refuses it for what it does to the tasks after it.
            let is_too_wide = n > 4096;
            task.banks = is_too_wide.then_some((1, 11));
            let banks = if is_too_wide { Banks::Probe } else { Banks::Enforce };
            assert_eq!(rig.device.replay(&task.program(false).unwrap(), 3, banks).unwrap().mismatches, 0, "{row:?}");
        }
    }
}
