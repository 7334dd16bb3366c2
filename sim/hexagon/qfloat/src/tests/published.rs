//! Qualcomm's reference values, from the tests of its QEMU fork. They are GPL, so they live outside the repository.

use std::collections::HashMap;

use super::splat;
use crate::arithmetic::{BINARY, WIDENING};
use crate::definition::Lane;
use crate::format::{BF, Format, HF, Operator, QF16, QF32, SF};
use crate::lanes::read;
use crate::simd::One;
use crate::*;

/// The lines of a file of reference values, split into words.
fn load(name: &str) -> Vec<Vec<String>> {
    let path = format!("{}/hexagon/vectors/{name}", std::env::var("HEXROCK_EVIDENCE").unwrap_or_default());
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {path}: {error}; set HEXROCK_EVIDENCE, as docs/testing.md says"));
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_whitespace().map(String::from).collect()).collect()
}

fn format(name: &str) -> Format {
    [("sf", SF), ("hf", HF), ("bf", BF), ("qf32", QF32), ("qf16", QF16)].iter().find(|f| f.0 == name).unwrap().1
}

fn hex(text: &str) -> u32 {
    u32::from_str_radix(text, 16).unwrap()
}

fn lane(format: Format, bits: &str, hidden: &str) -> Lane {
    super::lane(format, hex(bits), if hidden == "-" { format.hidden_reset() as u32 } else { hex(hidden) })
}

fn unsigned(format: Format, bits: One) -> u32 {
    bits.0 as u32 & u32::MAX >> (32 - format.width)
}

/// Runs the instruction with this name and these formats, and checks that the definition says the same.
fn arithmetic(flavour: Flavour, name: &str, formats: [Format; 3], a: Lane, b: Lane) -> Lane {
    let operators = [("vadd", Operator::Add), ("vsub", Operator::Subtract), ("vmpy", Operator::Multiply)];
    let operator = operators.iter().find(|entry| entry.0 == name).unwrap().1;
    let fits = |found: &format::Operation| (found.operator, [found.a, found.b, found.result]) == (operator, formats);
    let (u, v) = (splat(formats[0], a), splat(formats[1], b));
    let (operation, result) = match BINARY.iter().find(|entry| fits(&entry.0)) {
        Some(&(operation, run)) => (operation, run(flavour, u.source(), v.source())),
        None => {
            let &(operation, run) = WIDENING.iter().find(|entry| fits(&entry.0)).unwrap();
            (operation, run(flavour, u.source(), v.source())[1])
        }
    };
    let result = read(result.source(), formats[2], 31, 1);
    assert_eq!(result, definition::compute(flavour, operation, a, b));
    result
}

fn convert(flavour: Flavour, from: Format, to: Format, a: Lane) -> u32 {
    let u = splat(from, a);
    let result = match (from, to) {
        (QF32, SF) => vconv_sf_qf32(flavour, u.source()),
        (QF32, HF) => vconv_hf_qf32(flavour, u.source(), u.source()),
        (QF32, BF) => vconv_bf_qf32(u.source(), u.source()),
        _ => vconv_hf_qf16(flavour, u.source()),
    };
    let bits: One = read((&result).into(), to, 31, 1).bits;
    assert_eq!(bits, definition::to_ieee(flavour, from, to, a));
    unsigned(to, bits)
}

#[test]
#[ignore = "needs Qualcomm's reference values in $HEXROCK_EVIDENCE/hexagon/vectors"]
fn legacy_tables_reproduce() {
    let lines = load("qfloat-legacy.txt");
    let mut inputs = HashMap::new();
    let mut checked = 0;
    for (number, line) in lines.iter().enumerate() {
        match line[0].as_str() {
            "inputs" => {
                let lanes: Vec<Lane> = line[2..].iter().map(|bits| lane(format(&line[1]), bits, "-")).collect();
                inputs.insert(&line[1], lanes);
            }
            "table" => {
                let formats = [2, 3, 4].map(|column| format(&line[column]));
                let mut hash = 2_166_136_261u32;
                for (&a, row) in inputs[&line[2]].iter().zip(&lines[number + 1..]) {
                    for (&b, expected) in inputs[&line[3]].iter().zip(row) {
                        let bits = unsigned(formats[2], arithmetic(Flavour::Legacy, &line[1], formats, a, b).bits);
                        assert_eq!(bits, hex(expected), "{line:?} {a:x?} {b:x?}");
                        hash = (hash ^ bits).wrapping_mul(16_777_619);
                        checked += 1;
                    }
                }
                assert_eq!(hash, hex(&line[5]), "{line:?}");
            }
            "convert" => {
                for (&a, expected) in inputs[&line[2]].iter().zip(&lines[number + 1]) {
                    assert_eq!(
                        convert(Flavour::Legacy, format(&line[2]), format(&line[1]), a),
                        hex(expected),
                        "{a:x?}"
                    );
                    checked += 1;
                }
            }
            _ => {}
        }
    }
    assert_eq!(checked, 12 * 256 + 3 * 16);
}

#[test]
#[ignore = "needs Qualcomm's reference values in $HEXROCK_EVIDENCE/hexagon/vectors"]
fn single_cases_reproduce() {
    let lines = load("qfloat-cases.tsv");
    assert!(lines.len() > 16);
    for line in &lines[1..] {
        let flavours = match line[0].as_str() {
            "all" => &super::FLAVOURS[..],
            "v73,v75" => &[Flavour::Legacy],
            _ => &[Flavour::Extended],
        };
        let (from, to) = (format(&line[2]), format(&line[8]));
        let a = lane(from, &line[3], &line[4]);
        for &flavour in flavours {
            if line[1] == "convert" {
                assert_eq!(convert(flavour, from, to, a), hex(&line[9]), "{line:?}");
                continue;
            }
            let second = format(&line[5]);
            let result = arithmetic(flavour, &line[1], [from, second, to], a, lane(second, &line[6], &line[7]));
            assert_eq!(unsigned(to, result.bits), hex(&line[9]), "{line:?}");
            assert!(line[10] == "-" || result.hidden.0 as u32 == hex(&line[10]), "{line:?}: {result:x?}");
        }
    }
}
