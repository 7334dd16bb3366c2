//! Runs each of the host's loops between two marks, so that `cargo xtask rk3588 instructions` can count it under QEMU.

use super::Loop;
use crate::encode::{Encoding, Side, remove_lead};
use crate::execute::{add_cube, add_halves};
use crate::plan::Geometry;
use crate::regcmd::{Dialect, Matmul, Program, Task};
use crate::row::{self, Gate, Turns};
use crate::simd::{self, Partials};
use crate::{Chip, Layout, Matrix, Precision, attention};
use std::hint::black_box;

/// The length of a row.
const LEN: usize = 2048;
/// That of a head, which is how RoPE and some norms meet it.
const HEAD: usize = 128;
/// The rows of a tile of sums.
const HEIGHT: usize = 4;

/// QEMU's log shows this name.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hexrock_count_mark() {
    black_box(());
}

/// Runs `work` once to warm it up, and once between marks.
fn counted(mut work: impl FnMut()) {
    work();
    hexrock_count_mark();
    work();
    hexrock_count_mark();
}

/// Runs one of the host's loops on made-up data, between the marks by which QEMU's log counts its instructions. Gives the
/// number of elements that the count must be divided by. `black_box` keeps the compiler from specialising the loop for
/// these sizes and values.
fn run(which: Loop) -> usize {
    let mut rng = fastrand::Rng::with_seed(1);
    let other = Vec::from_iter((0..4 * LEN).map(|_| rng.f32() - 0.5));
    let mut floats = other[..LEN].to_vec();
    let mut bytes = vec![0u8; 8 * LEN];
    let mut integers = vec![0; LEN];
    let (row, out, other) = black_box((&mut floats[..], &mut bytes[..], &other[..]));
    let partials = |count| Partials { bits: bytemuck::cast_slice(other), stride: LEN, count: black_box(count) };
    let mut encode = |precision: Precision| {
        let geometry = Geometry::new(Chip::Rk3588, precision, Layout::Prefill, LEN, 4);
        let encoding = match precision {
            Precision::Fp16 => Encoding::Half { gains: None },
            // The geometry decides how a row is rounded. An encoding that is made for int8 has no lead, which is counted
            // apart.
            _ => Encoding::rotated(Matrix::f32(&other[..LEN], LEN).unwrap(), Precision::Int8, LEN),
        };
        counted(|| _ = black_box(encoding.floats(row, Side::A, geometry, &mut out[..geometry.a_bytes()])));
    };
    match which {
        Loop::EncodeFp16 => encode(Precision::Fp16),
        Loop::EncodeInt8 => encode(Precision::Int8),
        Loop::EncodeInt4 => encode(Precision::Int4),
        // This takes out of a row its part along the lead, the direction of int4 weights that the host multiplies itself.
        Loop::Lead => counted(|| _ = black_box(remove_lead(row, &other[..LEN]))),
        // This loop, `AddHalves` and `AddCube` each take row 1 of a tile of `HEIGHT` rows of sums.
        Loop::JoinHalves => {
            counted(|| simd::join_halves(bytemuck::cast_slice(other), black_box(HEIGHT), 1, &mut integers))
        }
        Loop::Copy => counted(|| black_box(&mut *row).copy_from_slice(&other[..LEN])),
        // It is counted by the byte, and `LEN / 4` floats are `LEN` bytes. In a line of eight rows, a row's atoms lie 8
        // apart.
        Loop::Scatter => counted(|| {
            let atoms = black_box(&mut *out).as_chunks_mut::<16>().0.iter_mut().step_by(black_box(8));
            atoms.zip(bytemuck::cast_slice(&other[..LEN / 4])).for_each(|(to, from)| *to = *from);
        }),
        // A sum is priced as an `AddSlice` for each slice and one `Scale`. That errs high, as `Scale` reads a slice too.
        Loop::AddSlice => {
            counted(|| simd::sum_exact(partials(4), black_box(&mut integers)));
            return 4 * LEN;
        }
        Loop::Scale => counted(|| simd::sum_int32(partials(1), 0.5, other, black_box(&mut *row))),
        Loop::AddHalves => {
            counted(|| add_halves::<2>(bytemuck::cast_slice(other), black_box(HEIGHT), 1, &mut integers))
        }
        Loop::AddCube => counted(|| add_cube(bytemuck::cast_slice(other), black_box(HEIGHT), 1, &mut integers)),
        Loop::RmsNorm => counted(|| row.chunks_mut(black_box(HEAD)).for_each(|head| row::rms_norm(head, 1e-5))),
        Loop::LayerNorm => counted(|| row::layer_norm(row, 1e-5)),
        Loop::Arithmetic => counted(|| row::add(row, other)),
        Loop::Gate => counted(|| row::gate(row, Gate::Silu)),
        Loop::Rope => {
            let (cosines, sines) = black_box(other[..HEAD].split_at(HEAD / 2));
            counted(|| {
                row.chunks_mut(HEAD).for_each(|head| Turns { cosines, sines, are_neighbours: false }.apply(head))
            })
        }
        Loop::ToHalves => counted(|| row::to_halves(row, out)),
        Loop::Softmax => counted(|| {
            attention::scale_into(other, 0.5, row);
            black_box(attention::softmax(row, f32::NEG_INFINITY, out));
        }),
        Loop::Task => {
            counted(|| {
                let words =
                    black_box(Matmul::new(Precision::Int8, 128, LEN, 1024)).task(Dialect::Short).unwrap().words();
                black_box(Program::of(&Task::read(&words).unwrap()).unwrap());
            });
            return 1;
        }
    }
    black_box((floats, bytes, integers));
    LEN
}

#[test]
#[ignore = "it only serves `cargo xtask rk3588 instructions`"]
fn each_loop_between_marks() {
    for &which in Loop::ALL {
        println!("\nloop {which:?} {} {}", run(which), which.instructions());
    }
}
