//! Single programs: synthesis, validation and the text format.

use crate::{Rig, assert_mentions, both_drivers, product};
use rknpu_host::regcmd::{self, Form, Matmul, Program, Sum, Word};
use rknpu_host::{Banks, Precision};
use rknpu_sim::Config;

#[test]
fn every_form_and_type_gives_the_right_product() {
    use {Precision::*, Sum as S};
    let mut rng = fastrand::Rng::with_seed(8);
    for rig in both_drivers().map(Rig::new) {
        for (precision, sum) in [(Fp16, S::Fp32), (Fp16, S::Fp16), (Int8, S::Int32), (Int8, S::Fp32), (Int4, S::Int16)]
        {
            for form in (0..4).cycle().take(16) {
                let (m, k, n) = (rng.usize(1..40), 32 * rng.usize(2..12), 64 * rng.usize(2..5));
                let mut task = Matmul::new(precision, m, k, n);
                task.sum = sum;
                task.form = match (form, precision) {
                    (0, Fp16 | Int8) => {
                        Form::Row { a_pitch: 2 * k + 16 * rng.usize(..9), c_pitch: 4 * n + 16 * rng.usize(..9) }
                    }
                    (2, Fp16) if sum == S::Fp16 && m % 2 == 0 => Form::Fold,
                    (2, Int8 | Int4) => Form::Fold,
                    (3, Int8 | Int4) => Form::FoldTile { tensor_rows: m + rng.usize(..50) },
                    _ => Form::Cube,
                };
                let outcome =
                    rig.device.replay(&task.program(rng.bool()).unwrap(), rng.u64(..), Banks::Enforce).unwrap();
                assert_eq!(outcome.mismatches, 0, "{task:?}");
            }
        }
    }
}

#[test]
fn the_last_row_that_fits_the_banks_is_right_and_the_next_is_not() {
    let rig = Rig::new(Config::vendor());
    let cases = [
        (Precision::Fp16, 256, 640),
        (Precision::Fp16, 512, 320),
        (Precision::Fp16, 1024, 160),
        (Precision::Fp16, 2048, 64),
        (Precision::Int8, 512, 640),
        (Precision::Int8, 1024, 320),
        (Precision::Int8, 6144, 32),
    ];
    for (precision, k, rows) in cases {
        assert_eq!(regcmd::max_rows(precision, k), rows);
        let mut task = Matmul::new(precision, rows, k, 32);
        let fitting = rig.device.replay(&task.program(false).unwrap(), 1, Banks::Enforce).unwrap();
        assert_eq!(fitting.mismatches, 0);
        task.m += 1;
        assert_mentions(task.program(false).unwrap_err(), &["banks", &format!("at most {rows} rows")]);
        task.banks = product(fitting.program).banks;
        let program = task.program(false).unwrap();
        assert_mentions(rig.device.replay(&program, 1, Banks::Enforce).unwrap_err(), &["banks"]);
        assert_eq!(rig.device.replay(&program, 1, Banks::Probe).unwrap().mismatches.div_ceil(32), 1);
    }
}

#[test]
fn a_program_with_any_bit_flipped_is_refused_or_still_right() {
    let rig = Rig::new(Config::vendor());
    let program = Matmul::new(Precision::Int8, 5, 64, 64).program(true).unwrap();
    let mut accepted = 0;
    for (index, bit) in (0..program.len()).flat_map(|index| (0..64).map(move |bit| (index, bit))) {
        let mut changed = program.clone();
        changed[index].0 ^= 1 << bit;
        // A wide pitch is valid, and slow to set up.
        if let Ok(Program::Product(Matmul { form: Form::Row { a_pitch: ..0x10000, .. }, .. })) = Program::read(&changed)
        {
            assert_eq!(
                rig.device.replay(&changed, 1, Banks::Enforce).unwrap().mismatches,
                0,
                "word {index}, bit {bit}"
            );
            accepted += 1;
        }
    }
    assert!((100..400).contains(&accepted), "{accepted}");
    assert_eq!((rig.board.complaints(), rig.board.stats().resets), (vec![], 0));
}

#[test]
fn sizes_that_would_wrap_are_refused() {
    let huge = usize::MAX / 32 * 32;
    for [m, k, n] in [[1, 32, 16384], [1, 16384, 32], [2000, 32, 32], [0, 32, 32], [1, 48, 32], [1, 32, 8], [huge; 3]] {
        assert_mentions(Matmul::new(Precision::Fp16, m, k, n).program(false).unwrap_err(), &["must be"]);
    }
    let mut task = Matmul::new(Precision::Int8, 2, 32, 32);
    task.form = Form::Row { a_pitch: 32, c_pitch: 16 * 8193 };
    assert_mentions(task.program(false).unwrap_err(), &["8192", "13 bits", "NOTCH"]);
}

#[test]
fn text_survives_editors_and_spreadsheets_and_bad_lines_are_numbered() {
    let program = Matmul::new(Precision::Fp16, 4, 32, 16).program(false).unwrap();
    let plain = format!("# a comment, with a comma\n\t\t\n\n{}", regcmd::format(&program));
    for end in ["\n", "\r\n", "\r", "\r\r\n"] {
        for (separator, quote) in ["\t", "  ", ",", "; "].into_iter().flat_map(|gap| [(gap, ""), (gap, "\"")]) {
            let rewrite = |line: &str| {
                let cells = Vec::from_iter(line.split('\t').map(|cell| format!("{quote}{cell}{quote}")));
                cells.join(separator) + end
            };
            let text = format!("\u{feff}{}", String::from_iter(plain.lines().map(rewrite)));
            for text in [text.to_uppercase(), text] {
                assert_eq!(regcmd::parse(&text).unwrap(), program, "{end:?} {separator:?} {quote}");
            }
        }
        for bad in ["0x0201 0x1040", "0x0201 0x1040 b1", "0x10201 0x1040 0x1", "0x0201 0x1040 0x100000000"] {
            assert_mentions(regcmd::parse(&format!("# one{end}{bad}")).unwrap_err(), &["line 2"]);
        }
    }
    assert_mentions(regcmd::parse("# nothing").unwrap_err(), &["no words"]);
}

#[test]
fn a_difference_names_its_task_register_and_field() {
    let program = Matmul::new(Precision::Fp16, 4, 32, 16).program(false).unwrap();
    let change = |word: &Word| if word.offset() == 0x1080 { Word::new(0x0201, 0x1080, 0x0fff_fffd) } else { *word };
    let (left, right) = (program.repeat(2), [program.clone(), program.iter().map(change).collect()].concat());
    let [found] = &regcmd::diff(&left, &right)[..] else { panic!("there is one difference") };
    assert_eq!((found.task, &*found.register, found.field), (1, "CNA.DMA_CON2", "SURF_STRIDE"));
    assert_eq!(found.values, [Some(0), Some(-3)]);
}
