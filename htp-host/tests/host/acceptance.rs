//! Whatever the planner is given, it answers without a panic, and whatever it accepts runs.

use crate::data::scattered;
use crate::gguf::Random;
use crate::rig::{Rig, chips, options};
use hexagon_sim::Config;
use htp_host::DataType::{self, *};
use htp_host::{Attention, Binary, Norm, Op, Rope, RopeMode, Task, Tensor, Triangle, Unary};
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub const KINDS: usize = 22;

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
        let (op, data_type, shape) = self.op(kind);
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
