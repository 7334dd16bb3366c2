//! Whatever the planner is given, it answers without a panic, and whatever it accepts runs.

use crate::data::scattered;
use crate::gguf::Random;
use crate::rig::{Rig, chips, options};
use hexagon_sim::Config;
use htp_host::DataType::{self, *};
use htp_host::{
    Attention, Binary, Interpolation, Norm, Op, Place, Pooling, Rope, RopeMode, Sliding, Task, Tensor, Triangle, Unary,
};
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub const KINDS: usize = 23 + OTHER_KINDS;
/// Those of [`Maker::op_of_other_models`].
const OTHER_KINDS: usize = 24;

/// Makes tensors that are right, but for an occasional size, type or layout.
pub struct Maker {
    random: Random,
    made: Vec<Tensor>,
}

impl Maker {
    pub fn new(seed: u64) -> Self {
        Self { random: Random(seed), made: Vec::new() }
    }

    /// An op, with its inputs and then its result.
    pub fn case(&mut self, kind: usize) -> (Op, Vec<Tensor>) {
        let (op, data_type, shape) = match kind.checked_sub(KINDS - OTHER_KINDS) {
            None => self.op(kind),
            Some(kind) => self.op_of_other_models(kind),
        };
        self.of(data_type, shape);
        (op, std::mem::take(&mut self.made))
    }

    fn size(&mut self) -> usize {
        [1, 1, 2, 3, 5, 32, 64, 70][self.random.below(8)]
    }

    fn small(&mut self) -> usize {
        1 + self.random.below(3)
    }

    fn of(&mut self, mut data_type: DataType, mut shape: [usize; 4]) -> Tensor {
        match self.random.below(16) {
            0 => shape[self.random.below(4)] = self.random.below(4),
            1 => data_type = DataType::ALL[self.random.below(DataType::ALL.len())],
            2 => data_type = [F16, Q8_0, I32, I64][self.random.below(4)],
            _ => {}
        }
        let mut tensor = Tensor::contiguous(data_type, shape);
        match self.random.below(8) {
            0 | 1 => tensor = scattered(&mut self.random, data_type, shape),
            2 => tensor.strides[self.random.below(4)] = self.random.below(4) * 2,
            _ => {}
        }
        self.made.push(tensor);
        tensor
    }

    fn floats(&mut self, shape: [usize; 4]) -> Tensor {
        self.of(F32, shape)
    }

    fn maybe(&mut self, data_type: DataType, shape: [usize; 4]) -> Option<Tensor> {
        (self.random.below(2) == 0).then(|| self.of(data_type, shape))
    }

    /// An op, and the type and shape of its result.
    fn op(&mut self, kind: usize) -> (Op, DataType, [usize; 4]) {
        let shape @ [a, b, c, d] = [self.size(), self.size(), self.small(), self.small()];
        let (n, flag) = (self.small(), self.random.below(2) == 0);
        let scores = Attention { scale: 1.0, cap: 0.0, max_bias: 8.0 };
        let mode = [RopeMode::Halves, RopeMode::Adjacent, RopeMode::Vision([n, 0, 1, 0])][self.random.below(3)];
        let rope = Rope {
            mode,
            offset: n - 1,
            columns: a / 2,
            base: 1e4,
            frequency_scale: 1.0,
            extrapolation: 1.0,
            original_context: 0.0,
            turns: [0.0; 2],
            whole_ramp: true,
            magnitude: 1.0,
            inverse: flag,
        };
        let same = |op| (op, F32, shape);
        match kind {
            0 => same(Op::Unary { x: self.floats(shape), function: Unary::Exp }),
            1 => same(Op::Binary { a: self.floats(shape), b: self.floats([a, 1, c, 1]), operation: Binary::Divide }),
            2 => same(Op::Fill { value: 1.0 }),
            3 => same(Op::Triangle { x: self.floats(shape), kept: Triangle::Lower }),
            4 => same(Op::Norm {
                x: self.floats(shape),
                weight: self.maybe(F32, [a, 1, 1, 1]),
                norm: Norm::Layer,
                epsilon: 0.0,
            }),
            5 => same(Op::SoftMax {
                x: self.floats(shape),
                mask: self.maybe(F16, [a, b, 1, d]),
                sinks: self.maybe(F32, [c, 1, 1, 1]),
                scale: 1.0,
                max_bias: 8.0,
            }),
            6 => same(Op::Rope {
                x: self.floats(shape),
                positions: self.of(I32, [4 * c, 1, 1, 1]),
                factors: self.maybe(F32, [a, 1, 1, 1]),
                rope,
            }),
            7 => same(Op::AddRows {
                x: self.floats(shape),
                rows: self.floats([a, n, 1, 1]),
                ids: self.of(I32, [b, c, 1, 1]),
            }),
            8 => same(Op::RunningSum { x: self.floats(shape) }),
            9 => same(Op::Repeat { x: self.floats([a, 1, c, 1]) }),
            10 => {
                // One row, as the ids must differ.
                let rows = Tensor::contiguous(F32, [a, 1, c, d]);
                self.made.push(rows);
                same(Op::SetRows { rows, ids: self.of(I64, [1, c, 1, 1]) })
            }
            11 => same(Op::Solve { a: self.floats([b, b, c, d]), b: self.floats(shape) }),
            12 => (Op::Sum { x: self.floats(shape) }, F32, if flag { [1; 4] } else { [1, b, c, d] }),
            13 => (Op::Sort { x: self.floats([a * 20, n, c, d]), descending: flag }, I32, [a, n, c, d]),
            14 => (Op::Copy { x: self.of(if flag { Q8_0 } else { F32 }, [32 * c, a, n, 1]) }, Q8_0, [32 * n, c, a, 1]),
            15 => (
                Op::Concat { a: self.floats(shape), b: self.floats([a, n, c, d]), dimension: 1 },
                F32,
                [a, b + n, c, d],
            ),
            16 => (Op::Pad { x: self.floats(shape), before: [n, 0, 1, 0], circular: flag }, F32, [a + 3, b, c + 1, d]),
            17 => {
                let rows = self.of(if flag { Q4_K } else { F16 }, [256, b, c, d]);
                (Op::GetRows { rows, ids: self.of(I32, [n, c, d, 1]) }, F32, [256, n, c, d])
            }
            18 => {
                let op = Op::Patches {
                    images: self.floats(shape),
                    kernel: [n, 1],
                    stride: [1; 2],
                    padding: [1, 0],
                    dilation: [1; 2],
                };
                (op, F16, [n * c, a + 3 - n, b, d])
            }
            19 => (
                Op::Convolve { x: self.floats([n - 1 + b, a, c, 1]), taps: self.floats([n, a, 1, 1]) },
                F32,
                [a, b, c, 1],
            ),
            20 => {
                let [queries, keys, values, gate, beta] =
                    [a, a, a, if flag { a } else { 1 }, 1].map(|size| self.floats([size, c, n, d]));
                let op =
                    Op::DeltaNet { queries, keys, values, gate, beta, state: self.floats([a, a, c, d]), snapshots: 2 };
                (op, F32, [a * c, n * d + 2 * a * d, 1, 1])
            }
            21 => {
                let data_type = [Q1_0, Q2_0, TQ1_0, MXFP4, NVFP4][self.random.below(5)];
                let shape = [data_type.block_columns() * n, b, c, 1];
                let op = match flag {
                    true => Op::Copy { x: self.floats(shape) },
                    false => Op::Binary { a: self.of(data_type, shape), b: self.floats(shape), operation: Binary::Add },
                };
                (op, data_type, shape)
            }
            _ => {
                let (queries, keys, values) =
                    (self.floats([a, n, c, d]), self.of(F16, [a, b, 1, d]), self.of(F16, [32, b, c, 1]));
                (
                    Op::Attention {
                        queries,
                        keys,
                        values,
                        mask: self.maybe(F16, [b, n, 1, 1]),
                        sinks: self.maybe(F32, [c, 1, 1, 1]),
                        scores,
                    },
                    F32,
                    [32, c, n, d],
                )
            }
        }
    }

    /// The same for the ops of vision, speech, diffusion and recurrent models, and of sparse attention.
    fn op_of_other_models(&mut self, kind: usize) -> (Op, DataType, [usize; 4]) {
        let shape @ [a, b, c, d] = [self.size(), self.size(), self.small(), self.small()];
        let (n, flag) = (self.small(), self.random.below(2) == 0);
        // A window of `n` by 1, and the columns that it gives.
        let sliding = Sliding { stride: [self.small(), 1, 1], padding: [1, 0, 0], dilation: [1; 3] };
        let columns = (a + 2 - n) / sliding.stride[0] + 1;
        let (op, shape) = match kind {
            0 => (
                Op::Conv2d { kernel: self.of(F16, [n, 1, c, 40]), images: self.floats(shape), sliding },
                [columns, b, 40, d],
            ),
            1 => {
                let (kernel, volumes) = (self.floats([n, 1, c, d * 2]), self.floats(shape));
                (Op::Conv3d { kernel, volumes, channels: d, sliding }, [columns, b, 1, 2])
            }
            2 => {
                let (kernel, images) = (self.floats([n, 1, 1, c]), self.floats(shape));
                (Op::DepthwiseConv2d { kernel, images, sliding }, [columns, b, c, d])
            }
            3 => {
                let pooling = if flag { Pooling::Max } else { Pooling::MeanInside };
                (Op::Pool { images: self.floats(shape), window: [n, 1], sliding, pooling }, [columns, b, c, d])
            }
            4 => {
                let op = Op::TransposedConv2d {
                    kernel: self.of(F16, [3, 2, 2, c]),
                    images: self.floats(shape),
                    stride: [n; 2],
                };
                (op, [(a - 1) * n + 3, (b - 1) * n + 2, 2, d])
            }
            5 => {
                let op = Op::Patches3d { volumes: self.floats(shape), channels: d, kernel: [n, 1, 1], sliding };
                (op, [n * d, columns, b, c])
            }
            6 => {
                let op = Op::OverlapAdd { patches: self.floats([a * c, b, 1, 1]), stride: n, padding: d - 1 };
                (op, [((b - 1) * n + a).saturating_sub(d), c, 1, 1])
            }
            7 => {
                let interpolation = [Interpolation::Nearest, Interpolation::Antialiased, Interpolation::Bicubic][n - 1];
                (
                    Op::Resize { x: self.floats(shape), interpolation, aligns_corners: flag },
                    [self.size(), self.size(), d, c],
                )
            }
            8 => (Op::Reflect { x: self.floats(shape), before: n }, [a + n + c, b, c, d]),
            9 => (Op::GroupNorm { x: self.floats(shape), groups: n, epsilon: 1e-6 }, shape),
            10 => {
                let place = Place { offset: 4 * (n - 1), strides: [4 * a, 4 * a * b, 0] };
                let (base, part) = (self.floats(shape), self.floats([a.div_ceil(2), b, c, 1]));
                (Op::Insert { base, part, place, adds: flag, in_place: false }, shape)
            }
            11 => (Op::TimestepEmbedding { times: self.floats([b, 1, 1, 1]), max_period: 1e4 }, [a, b, 1, 1]),
            12 if flag => (Op::Windows { image: self.floats([a, b, c, 1]) }, [a, n, n, b.div_ceil(n) * c.div_ceil(n)]),
            12 => (Op::JoinWindows { windows: self.floats([a, n, n, b.div_ceil(n) * c.div_ceil(n)]) }, [a, b, c, 1]),
            13 => (Op::RelativeRows { table: self.floats([a, b + c - 1, 1, 1]) }, [a, b, c, 1]),
            14 => {
                let scores = self.floats([n * n, b * c, d, 1]);
                let [across, down] = [(); 2].map(|()| self.floats([n, b, c, d]));
                (Op::AddRelative { scores, across, down }, [n * n, b * c, d, 1])
            }
            15 => {
                let (size, heads) = (self.size(), 2 * c);
                let [states, x, steps, rates, writers, readers] = [
                    [size, a, heads, 2],
                    [a, heads, b, d],
                    [heads, b, d, 1],
                    [if flag { size } else { 1 }, heads, 1, 1],
                    [size, c, b, d],
                    [size, c, b, d],
                ]
                .map(|shape| self.floats(shape));
                let ids = self.of(I32, [d, 1, 1, 1]);
                (
                    Op::Scan { states, x, steps, rates, writers, readers, ids, snapshots: n },
                    [a * heads * d, b + n * size, 1, 1],
                )
            }
            16 => {
                let [queries, decays, keys, values] = [(); 4].map(|()| self.floats([a, c, n * d, 1]));
                let (bonus, state) = (self.maybe(F32, [a, c, 1, 1]), self.floats([a, a, c, d]));
                (
                    Op::LinearAttention { queries, decays, keys, values, bonus, state, scale: 1.0 },
                    [a * c * d, n + a, 1, 1],
                )
            }
            17 => {
                let [queries, decays, keys, values, first, second] = [(); 6].map(|()| self.floats([a, c, n * d, 1]));
                let state = self.floats([a, a, c, d]);
                (Op::Rwkv7 { queries, decays, keys, values, a: first, b: second, state }, [a * c * d, n + a, 1, 1])
            }
            18 => {
                let [queries, keys, values, gate, beta] = [a, a, a, 1, 1].map(|size| self.floats([size, c, n, d]));
                let [state, pending_keys, pending_values, pending_gates] =
                    [[a, a, c, d], [a, c, 2, d], [a, c, 2, d], [1, c, 4, d]].map(|shape| self.floats(shape));
                let (counts, keeps_replayed) = (self.of(I32, [d, 1, 1, 1]), flag);
                let op = Op::DeltaNetReplay {
                    queries,
                    keys,
                    values,
                    gate,
                    beta,
                    state,
                    pending_keys,
                    pending_values,
                    pending_gates,
                    counts,
                    keeps_replayed,
                };
                (op, [a * c * d, n + a, 1, 1])
            }
            19 => {
                let [streams, weights] =
                    [[a, c, b, 1], if flag { [a, c, b, 1] } else { [c, b, 1, 1] }].map(|shape| self.floats(shape));
                (Op::MergeStreams { streams, weights, gated: flag, scale: 1.0 }, [a, b, 1, 1])
            }
            20 if flag => {
                let [x, streams, weights] = [[a, b, 1, 1], [a, c, b, 1], [c, b, 1, 1]].map(|shape| self.floats(shape));
                (Op::UpdateStreams { x, streams, weights, mixing: self.maybe(F32, [c, c, b, 1]) }, [a, c, b, 1])
            }
            20 => {
                let [logits, scale, bias] = [[16, b, 1, 1], [1; 4], [16, 1, 1, 1]].map(|shape| self.floats(shape));
                (Op::Sinkhorn { logits, scale, bias, epsilon: 1e-6, turns: n }, [4, 4, b, 1])
            }
            21 => {
                let (queries, keys) =
                    (self.floats([32, c, b, d]), self.of(if flag { Q8_0 } else { F16 }, [32, 1, a, d]));
                let (weights, mask) = (self.floats([c, b, 1, d]), self.of(F16, [a, b, 1, 1]));
                (Op::Indexer { queries, keys, weights, mask }, [a, b, 1, d])
            }
            22 => {
                let (mask, picks) = (self.of(F16, [a, b, 1, 1]), self.of(I32, [n, b, c, d]));
                let (scores, blocks) = (self.maybe(F32, [5, b, c, d]), self.maybe(I32, [n, 5, 1, 1]));
                (Op::KeepColumns { mask, picks, scores, blocks, extras: self.maybe(I32, [2, b, c, d]) }, shape)
            }
            _ => {
                let (queries, caches) = (self.floats([32, n, c, d]), if flag { 1 } else { d });
                let [keys, values] = [F16, Q8_0].map(|data_type| self.of(data_type, [32, b, c, caches]));
                let (mask, rows) = (self.of(F16, [b, n, 1, d]), flag.then(|| self.of(I32, [b, d, 1, 1])));
                let biases = self.maybe(F32, [a, c, n * d, 1]);
                let bins = biases.map(|_| self.of(I32, [b, n * d, 1, 1]));
                let scores = Attention { scale: 1.0, cap: 0.0, max_bias: 0.0 };
                (
                    Op::SparseAttention { queries, keys, values, mask, sinks: None, rows, biases, bins, scores },
                    [32, c, n, d],
                )
            }
        };
        (op, F32, shape)
    }
}

#[test]
fn what_is_accepted_runs() {
    let (mut maker, mut ran, mut faults) = (Maker::new(1), BTreeSet::new(), Vec::new());
    for (chip, vtcm_bytes) in chips().zip([0, 128 << 10].into_iter().cycle()) {
        let mut options = options();
        options.vtcm_bytes = vtcm_bytes;
        let rig = Rig::with(Config::new(chip), &options);
        for round in 0..60 * KINDS {
            let (op, tensors) = maker.case(round % KINDS);
            let result = *tensors.last().unwrap();
            let plan = match catch_unwind(AssertUnwindSafe(|| rig.session.device().plan(&op, &result))) {
                Ok(Ok(plan)) => plan,
                Ok(Err(_)) => continue,
                Err(_) => {
                    faults.push(format!("planning {op:?} into {result:?} panics"));
                    continue;
                }
            };
            // Zeros are valid as every type, and as indices.
            let buffers: Vec<_> = tensors.iter().map(|tensor| rig.session.alloc(tensor.extent()).unwrap()).collect();
            let mut inputs: Vec<_> = buffers.iter().map(|buffer| buffer.flat(0)).collect();
            let outputs = inputs.split_off(inputs.len() - 1);
            match rig.session.run(&[Task { plan: &plan, inputs, outputs }]) {
                Ok(_) => _ = ran.insert(round % KINDS),
                Err(error) => faults.push(format!("{error}; {:?}; {op:?} into {result:?}", rig.simulator.last_fault())),
            }
            if rig.session.is_lost() {
                break;
            }
        }
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    assert_eq!(ran.len(), KINDS);
}
