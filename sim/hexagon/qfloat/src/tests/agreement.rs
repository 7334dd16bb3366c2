//! The instructions give the bits of the definition, with and without AVX2.

use super::{FLAVOURS, Random};
use crate::arithmetic::{BINARY, UNARY, WIDENING};
use crate::format::{BF, HF, Operation, QF16, QF32, SF};
use crate::lanes::{build, read};
use crate::simd::PORTABLE;
use crate::*;

/// Each flavour and each instruction set in turn, with two choices between ordinary and extreme operands.
fn rounds(count: usize) -> impl Iterator<Item = (Flavour, [bool; 2])> {
    (0..count).map(|round| {
        PORTABLE.set(round & 8 != 0);
        (FLAVOURS[round & 1], [round & 2 != 0, round & 4 != 0])
    })
}

#[test]
fn arithmetic_agrees() {
    let mut random = Random(1);
    for (flavour, ordinary) in rounds(8_000) {
        let mut check = |operation: Operation, run: &dyn Fn(Source<'_>, Source<'_>) -> Vec<Qfloat>| {
            let (a, b) = (random.register(operation.a, ordinary[0]), random.register(operation.b, ordinary[1]));
            let results = run(a.source(), b.source());
            for (word, half) in (0..32).flat_map(|word| (0..32 / operation.a.width).map(move |half| (word, half))) {
                let (a, b) = (read(a.source(), operation.a, word, half), read(b.source(), operation.b, word, half));
                let result = read(results[half as usize % results.len()].source(), operation.result, word, half);
                assert_eq!(
                    result,
                    definition::compute(flavour, operation, a, b),
                    "{flavour:?} {operation:?} {a:x?} {b:x?}"
                );
            }
        };
        for &(operation, run) in BINARY.iter().chain(if flavour == Flavour::Extended { UNARY } else { &[] }) {
            check(operation, &|a, b| vec![run(flavour, a, b)]);
        }
        for &(operation, run) in WIDENING {
            check(operation, &|a, b| run(flavour, a, b).to_vec());
        }
    }
}

#[test]
fn conversions_agree() {
    let mut random = Random(2);
    for (flavour, [ordinary, _]) in rounds(32_000) {
        let [low, high, halves] = [QF32, QF32, QF16].map(|format| random.register(format, ordinary));
        let (low, high, halves) = (low.source(), high.source(), halves.source());
        let expected = |from, to, sources: [Source<'_>; 2]| {
            build(to, |word, half| {
                definition::to_ieee(flavour, from, to, read(sources[half as usize], from, word, half))
            })
        };
        assert_eq!(vconv_sf_qf32(flavour, low), expected(QF32, SF, [low; 2]));
        assert_eq!(vconv_hf_qf16(flavour, halves), expected(QF16, HF, [halves; 2]));
        assert_eq!(vconv_hf_qf32(flavour, low, high), expected(QF32, HF, [low, high]));
        if flavour == Flavour::Extended {
            assert_eq!(vconv_bf_qf32(low, high), expected(QF32, BF, [low, high]));
        }
    }
}

#[test]
fn the_other_instructions_do_not_depend_on_the_processor() {
    let mut random = Random(3);
    for flavour in FLAVOURS.into_iter().cycle().take(4_000) {
        let [u, v] = [SF, HF].map(|format| random.register(format, false).data);
        let [portable, native] = [true, false].map(|portable| {
            PORTABLE.set(portable);
            let unary = [vconv_sf_w, vconv_hf_h, vconv_w_sf, vconv_h_hf, vconv_h_hf_rnd, vilog2_sf, vilog2_hf];
            (
                unary.map(|run| [run(&u), run(&v)]),
                [vmax_sf, vmin_sf, vmax_hf, vmin_hf].map(|run| run(flavour, &u, &v)),
                [vgtsf, vgthf].map(|run| run(flavour, &u, &v)),
                [vgtbf, veqsf, veqhf].map(|run| [run(&u, &v), run(&v, &v)]),
            )
        });
        assert_eq!(portable, native);
    }
}

#[test]
fn hidden_bits_can_be_saved_and_restored() {
    let value = Random(4).register(QF32, false);
    let mut saved = get_qfext(&value.hidden, 0x0804_0201);
    // Bits outside the mask belong to other registers saved in the same vector.
    saved.iter_mut().for_each(|byte| *byte |= 0xF0);
    assert_eq!(vmerge_qf(&set_qfext(&saved, 0x0804_0201), &value.data), value);
    assert_eq!(get_qfext(&HIDDEN_RESET, 0x1122_3344)[..4], [0, 0x33, 0, 0x11]);
}
