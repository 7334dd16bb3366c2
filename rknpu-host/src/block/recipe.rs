//! The steps of a block, and the tasks that they become. This is pure arithmetic, shared with the cost model.
//!
//! Every value is dense rows, so products use row form. An element-wise task cannot tell such memory from a cube.

use crate::chip::{TILE_BYTES, TILE_DEPTH};

use crate::plan::{Demand, Geometry, SCRATCH_BYTES, even_runs};
use crate::regcmd::{ATOM, Addresses, Affine, Form, MAX_COLUMNS, Matmul, Operation, OutputStage, Pass, Program, Sum};
use crate::{Chip, Precision};
use std::ops::Range;

/// The widest value, which is the depth of one task.
pub const MAX_WIDTH: usize = 8192;
/// Tasks, and room for their programs, that a job has beside those of its steps.
pub const SPARE_TASKS: usize = 16;

/// A value's number. The inputs come first.
pub type Value = usize;

#[derive(Clone, Copy)]
enum Step {
    /// With the offset of its weights.
    Product(Value, usize, OutputStage),
    Apply(Value, OutputStage),
    Combine(Value, Operation, Value),
}

/// The values of a SwiGLU block by which a row is judged.
#[derive(Clone, Copy)]
pub struct SwigluValues {
    pub gate: Value,
    pub up: Value,
    /// `silu(gate) × up`.
    pub middle: Value,
    pub result: Value,
}

/// Values, and the step that makes each from earlier ones.
pub struct Recipe {
    pub precision: Precision,
    pub inputs: usize,
    /// The padded columns of each value.
    pub widths: Vec<usize>,
    /// One for each value that is no input.
    steps: Vec<Step>,
    /// Those of all products, one after another.
    pub weight_bytes: usize,
}

/// A table after 32 channels is reported to be wrong, so no value is that narrow.
fn padded(columns: usize) -> usize {
    columns.next_multiple_of(TILE_DEPTH).max(2 * TILE_DEPTH)
}

/// Cuts a product of dense rows, whose operands start at these addresses, into tasks: by columns, and then by rows. C has
/// elements of the same size as A's. If the output stage has a bias and a multiplier for each column, they follow the
/// weights.
fn tiles(whole: Matmul, Addresses { a, b, c }: Addresses) -> impl Iterator<Item = Matmul> {
    let Matmul { precision, m, k, n, .. } = whole;
    let a_pitch = precision.bytes(k);
    let c_pitch = precision.bytes(n);
    // The columns are padded to a multiple of `TILE_DEPTH`, which is also whole kernel groups in both fp16 and int8.
    even_runs(n, MAX_COLUMNS, TILE_DEPTH).flat_map(move |columns| {
        let mut stage = whole.stage;
        if let Some(Affine::PerChannel { address, .. }) = &mut stage.affine {
            *address = b + (a_pitch * n + Affine::CHANNEL_BYTES * columns.start) as u32;
        }
        let height = Geometry::transient(Chip::Rk3588, precision, m, k, n).tile_rows(k, columns.len());
        even_runs(m, height, 1).map(move |rows| {
            let addresses = Addresses {
                a: a + (rows.start * a_pitch) as u32,
                b: b + (columns.start * a_pitch) as u32,
                c: c + (rows.start * c_pitch + precision.bytes(columns.start)) as u32,
            };
            Matmul { m: rows.len(), n: columns.len(), form: Form::Row { a_pitch, c_pitch }, addresses, stage, ..whole }
        })
    })
}

impl Recipe {
    pub fn new(precision: Precision, inputs: usize, columns: usize) -> Self {
        Self { precision, inputs, widths: vec![padded(columns); inputs], steps: Vec::new(), weight_bytes: 0 }
    }

    /// The steps of a SwiGLU block, and the numbers of the values from which a row's error is bounded afterwards. Rows go
    /// from `depth` through `hidden` to `columns`.
    ///
    /// There are two inputs. Value 0 is x, for the gate, and value 1 a multiple of x, for up. The weights are those of
    /// gate, up and down, and `table` looks up the sigmoid.
    pub fn swiglu_with(table: OutputStage, depth: usize, hidden: usize, columns: usize) -> (Self, SwigluValues) {
        let mut recipe = Self::new(Precision::Fp16, 2, depth);
        let gate = recipe.product(0, hidden, OutputStage::PLAIN);
        let silu = recipe.gated(gate, table);
        let up = recipe.product(1, hidden, OutputStage::PLAIN);
        let middle = recipe.combine(silu, Operation::Multiply, up);
        let result = recipe.product(middle, columns, OutputStage::PLAIN);
        (recipe, SwigluValues { gate, up, middle, result })
    }

    /// The same for pricing.
    pub fn swiglu(depth: usize, hidden: usize, columns: usize) -> Self {
        Self::swiglu_with(OutputStage::PLAIN, depth, hidden, columns).0
    }

    fn add(&mut self, step: Step, width: usize) -> Value {
        self.steps.push(step);
        self.widths.push(width);
        self.widths.len() - 1
    }

    /// Adds a step that multiplies `from` by weights with so many columns, and gives its value. The weights follow those of
    /// earlier products. Each channel's bias and multiplier, if `stage` has them, follow the weights.
    pub fn product(&mut self, from: Value, columns: usize, stage: OutputStage) -> Value {
        let offset = self.weight_bytes;
        let width = padded(columns);
        self.weight_bytes += self.precision.bytes(self.widths[from] * width)
            + if stage.reads() { Affine::CHANNEL_BYTES * width } else { 0 };
        self.add(Step::Product(from, offset, stage), width)
    }

    /// Takes a value through an output stage alone.
    pub fn apply(&mut self, from: Value, stage: OutputStage) -> Value {
        self.add(Step::Apply(from, stage), self.widths[from])
    }

    pub fn combine(&mut self, a: Value, operation: Operation, b: Value) -> Value {
        self.add(Step::Combine(a, operation, b), self.widths[a])
    }

    /// `x` times a table of `x`. SiLU and GELU are made so, since a table with their flat tails spikes on boards.
    pub fn gated(&mut self, x: Value, table: OutputStage) -> Value {
        let gate = self.apply(x, table);
        self.combine(x, Operation::Multiply, gate)
    }

    /// The depth and the columns of each product, in order.
    pub fn products(&self) -> impl Iterator<Item = [usize; 2]> {
        self.steps.iter().zip(&self.widths[self.inputs..]).filter_map(|(step, &width)| match step {
            Step::Product(from, ..) => Some([self.widths[*from], width]),
            _ => None,
        })
    }

    /// The bytes that a row takes in the input buffer, and in the output buffer, which has all other values.
    pub fn row_bytes(&self) -> [usize; 2] {
        let (inputs, others) = self.widths.split_at(self.inputs);
        [inputs, others].map(|widths| self.precision.bytes(widths.iter().sum()))
    }

    /// Where a value of so many rows starts in its buffer.
    pub fn offset(&self, value: Value, rows: usize) -> usize {
        let first = if value < self.inputs { 0 } else { self.inputs };
        self.precision.bytes(rows * self.widths[first..value].iter().sum::<usize>())
    }

    /// The tasks that take so many rows through the recipe's steps. Each step makes one value, a matrix that is numbered
    /// after the inputs. The three addresses are those of the inputs, of the weights, and of all other values.
    pub fn programs(&self, rows: usize, [inputs, weights, others]: [u32; 3]) -> Vec<Program> {
        let precision = self.precision;
        let mut programs = Vec::new();
        let sum = if precision == Precision::Fp16 { Sum::Fp16 } else { Sum::Int8 };
        // The address of a byte of a value.
        let at = |value: Value, bytes: usize| {
            (if value < self.inputs { inputs } else { others }) + (self.offset(value, rows) + bytes) as u32
        };
        for (&step, to) in self.steps.iter().zip(self.inputs..) {
            let c_pitch = precision.bytes(self.widths[to]);
            let (Step::Product(from, ..) | Step::Apply(from, _) | Step::Combine(from, ..)) = step;
            if let Step::Product(_, offset, stage) = step {
                let k = self.widths[from];
                let n = self.widths[to];
                let b = weights + offset as u32;
                let product = Matmul { sum, stage, ..Matmul::new(precision, rows, k, n) };
                programs.extend(tiles(product, Addresses { a: at(from, 0), b, c: at(to, 0) }).map(Program::Product));
                continue;
            }
            // Any other step is element-wise, so the task need not know the real shape. It is told that each row is a
            // surface, and each of the row's atoms a position. A surface counts as `lanes` channels, so the limit on a
            // task's columns limits its rows.
            let lanes = ATOM / precision.bytes(1);
            programs.extend(even_runs(rows, MAX_COLUMNS / lanes, 1).map(|tile| {
                let stage = match step {
                    Step::Combine(_, operation, b) => OutputStage::with_second(operation, at(b, tile.start * c_pitch)),
                    Step::Product(.., stage) | Step::Apply(_, stage) => stage,
                };
                let addresses = [from, to].map(|value| at(value, tile.start * c_pitch));
                Program::Pass(Pass {
                    precision,
                    sum,
                    width: c_pitch / ATOM,
                    channels: lanes * tile.len(),
                    stage,
                    addresses,
                })
            }));
        }
        programs
    }

    /// What so many rows ask of a core. The spare tasks leave room for the programs that load and test the look-up table.
    /// Here `streamed` counts the bytes of every operand, and not only the weights.
    pub fn demand(&self, rows: usize) -> Demand {
        let [input, output] = self.row_bytes().map(|bytes| rows * bytes);
        let mut demand = Demand { input, output, tasks: SPARE_TASKS, ..Demand::default() };
        // Only sizes are needed, so any addresses will do.
        for mut program in self.programs(rows, [0; 3]) {
            demand.tasks += 1;
            demand.streamed += program.operands().iter().map(|operand| operand.2).sum::<usize>();
            if let Program::Product(Matmul { precision, m, k, n, .. }) = program {
                // A core multiplies one row by `TILE_BYTES` of weights in a cycle.
                demand.cycles += m * precision.bytes(k) * n / TILE_BYTES;
            }
        }
        demand
    }

    /// Cuts the rows into rounds. Each round has a range of rows for each of at most so many `cores`. A range fits one job,
    /// and its values take at most half of the scratch.
    pub fn rounds(&self, rows: usize, cores: usize) -> Vec<Vec<Range<usize>>> {
        let mut most = rows.div_ceil(cores).min(SCRATCH_BYTES / 2 / self.row_bytes().iter().sum::<usize>()).max(1);

        while most > 1 && !self.demand(most).fits_a_job() {
            most = most.div_ceil(2);
        }
        Vec::from_iter(even_runs(rows, most, 1)).chunks(cores).map(<[_]>::to_vec).collect()
    }
}
