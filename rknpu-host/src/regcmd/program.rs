//! What one task does: a product, or a pass over memory.

use super::fields::*;
use super::stage::{self, ATOM, Affine, Cube, OutputStage, Sum};
use super::stream::{Dialect, Task, Word};
use super::{Form, Matmul, rk3576};
use crate::{Chip, Error, Precision, Result};
use std::fmt;
use std::ops::Range;

/// A cube goes from memory through the output stage and back, with no product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    /// The type of its inputs.
    pub precision: Precision,
    /// The type of its output.
    pub sum: Sum,
    /// Positions.
    pub width: usize,
    /// Elements at each, in surfaces of 16 bytes.
    pub channels: usize,
    pub(crate) stage: OutputStage,
    /// The addresses of the input and of the output.
    pub(crate) addresses: [u32; 2],
}

impl Pass {
    /// A width of 8191 is known to corrupt some positions, and this one not to.
    pub(crate) const MAX_WIDTH: usize = 4096;

    /// A task that does next to nothing: it copies one atom, from the first address to the second. It carries a load of the
    /// look-up tables, which must be part of some task. A replay may also end in one, whose output shows that the job has run.
    pub(crate) fn idle(addresses: [u32; 2]) -> Self {
        Self {
            precision: Precision::Int8,
            sum: Sum::Int8,
            width: 1,
            channels: ATOM,
            stage: OutputStage::PLAIN,
            addresses,
        }
    }

    fn cube(&self) -> Cube {
        Cube { precision: self.precision, sum: self.sum, width: self.width, height: 1, channels: self.channels }
    }

    /// The register values of this task, which takes memory through the output stage with no product, and so programs only
    /// the DPU and DPU_RDMA. Fails for one that boards get wrong or have not been seen to run.
    fn task(&self) -> Result<Task> {
        let &Self { precision, sum, width, channels, stage, addresses: [input, output] } = self;
        let objection = [
            (precision == Precision::Int4 || sum.bytes() < precision.bytes(1), "those precisions are not established"),
            (!(1..=Self::MAX_WIDTH).contains(&width), "CUBE_WIDTH above 4096 corrupts some positions"),
            (channels == 0 || !precision.bytes(channels).is_multiple_of(ATOM), "CUBE_CHANNEL is not whole atoms"),
            (matches!(stage.affine, Some(Affine::PerChannel { .. })), "BS_ALU_FROM_MEMORY needs a product"),
            (!(input | output).is_multiple_of(ATOM as u32), "an address is not 16-byte aligned"),
        ];
        if let Some(why) =
            objection.into_iter().find_map(|(broken, why)| broken.then_some(why)).or(stage.objection(precision, sum))
        {
            return Err(Error::Program(format!("{}: {why}", Program::Pass(*self))));
        }
        let mut v = Values::ZERO;
        // A wider output has so many surfaces for each of the input's.
        let surfaces = sum.bytes() / precision.bytes(1);
        stage.set(&mut v, self.cube())?;
        stage.set_reads(&mut v, self.cube(), Some(input))?;
        // Flying mode makes the DPU take its input from memory, and not from a product. There are no weights, so their
        // zero-point term is bypassed. The three SIZE_E fields are copies of one number: the surfaces that the DPU writes
        // as a group, less one.
        v.set(&[DPU_FLYING_MODE, ZERO_POINT_BYPASS], 1)?;
        v.set(&[SIZE_E_0, SIZE_E_1, SIZE_E_2], surfaces - 1)?;
        v.set(&[DST_SURF_ATOMS], width)?;
        v.set(&[GROUP_ATOMS], surfaces * width)?;
        v.set(&[C_ADDRESS], output as usize)?;
        Ok(Task::new(v, Dialect::DpuOnly))
    }

    fn read(v: &Values) -> Result<Self> {
        let (precision, sum) = stage::types(v, DPU_IN_PRECISION)?;
        let width = v.get(CUBE_WIDTH) + 1;
        let channels = v.get(CUBE_CHANNEL) + 1;
        let addresses = [SOURCE_ADDRESS, C_ADDRESS].map(|field| v.get(field) as u32);
        Ok(Self { precision, sum, width, channels, stage: OutputStage::read(v, precision)?, addresses })
    }
}

/// What a task does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are their types")]
pub enum Program {
    Product(Matmul),
    Pass(Pass),
}

/// Memory that a task uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operand {
    A,
    B,
    /// Each channel's bias and multiplier, for the output stage.
    Channels,
    /// The same on the RK3576, which always reads them.
    Coefficients,
    /// The other operand of an element-wise op.
    Second,
    C,
}

impl Program {
    /// Recognises a task's words, or names the first field whose setting is not established.
    pub fn read(words: &[Word]) -> Result<Self> {
        Self::of(&Task::read(words)?)
    }

    /// Recognises what a task does, or names the first field whose setting is not established. It reads the shape from some
    /// fields, and compares all the others with those that we would set for that shape.
    pub(crate) fn of(task: &Task) -> Result<Self> {
        let v = &task.values;
        let program = match task.dialect {
            Dialect::DpuOnly => Self::Pass(Pass::read(v)?),
            Dialect::Rk3576 => Self::Product(rk3576::read(v)),
            Dialect::Short | Dialect::WithRdma => Self::Product(Matmul::read(v)?),
        };

        // Write the task that this program would have. Any difference is a setting that we do not know.
        let expected = program.like(task, task.dialect)?;
        if expected.dialect != task.dialect {
            return Err(Error::Program(
                "OPERATION_ENABLE leaves out DPU_RDMA, which its output stage waits for".into(),
            ));
        }
        let mut pairs = v.map.registers.iter().zip(v.all.into_iter().zip(expected.values.all));
        let Some((register, (found, needed))) = pairs.find(|(_, (found, needed))| found != needed) else {
            return Ok(program);
        };
        Err(Error::Program(match register.fields.iter().find(|field| field.of(found) != field.of(needed)) {
            Some(field) => {
                format!("{} is {}, and only {} is established", field.name, field.of(found), field.of(needed))
            }
            None => format!("{} is {found:#x}, and only {needed:#x} is established", register.name),
        }))
    }

    /// Its task. A product has at least the blocks of `dialect`.
    pub(crate) fn task(&self, dialect: Dialect) -> Result<Task> {
        match self {
            Self::Product(product) => product.task(dialect),
            Self::Pass(pass) => pass.task(),
        }
    }

    /// This program's task in `dialect`, made to resemble `model`, a task that was read. It gets the look-up tables that
    /// `model` loads, and its values for the fields that working programs set in more than one way.
    pub(crate) fn like(&self, model: &Task, dialect: Dialect) -> Result<Task> {
        let mut task = self.task(dialect)?;
        let found = &model.values;
        if task.dialect == Dialect::Rk3576 {
            return match model.tables {
                Some(_) => Err(Error::Program("tables are not established on the RK3576".into())),
                None => rk3576::follow(&mut task, found).map(|()| task),
            };
        }
        // Each pair is a field, and whether it is taken from the model. A unit has two sets of registers, and its pointer
        // says how tasks take turns with them. The pointers are taken if both say to start again from the first set.
        let restarts = |field| {
            (field, found.get(field) == stage::RESTART_SETS && found.get(DPU_POINTER) == found.get(RDMA_POINTER))
        };
        let per_channel = matches!(self.stage().affine, Some(Affine::PerChannel { .. }));
        let common = [
            (ZERO_POINT_BYPASS, true),
            (ZERO_POINT_FROM_MEMORY, per_channel),
            restarts(DPU_POINTER),
            restarts(RDMA_POINTER),
        ];
        let own = if let Self::Product(product) = self { product.free_fields(found).to_vec() } else { Vec::new() };
        for (field, _) in common.into_iter().chain(own).filter(|(_, is_free)| *is_free) {
            task.values.set(&[field], found.get(field))?;
        }
        task.tables.clone_from(&model.tables);
        Ok(task)
    }

    pub(crate) fn stage(&self) -> &OutputStage {
        match self {
            Self::Product(Matmul { stage, .. }) | Self::Pass(Pass { stage, .. }) => stage,
        }
    }

    /// The types and the size of what its output stage works on.
    pub(crate) fn cube(&self) -> Cube {
        match self {
            Self::Product(product) => product.cube(),
            Self::Pass(pass) => pass.cube(),
        }
    }

    /// Each piece of memory that the task uses: which operand it is, its address, which the caller may change, and the
    /// bytes from the first that the task touches to the last.
    pub(crate) fn operands(&mut self) -> Vec<(Operand, &mut u32, usize)> {
        let Cube { precision, sum, width, height, channels } = self.cube();
        let [input, output] = [precision.bytes(width * height * channels), sum.bytes() * width * height * channels];
        let (mut operands, stage) = match self {
            Self::Product(product) => {
                let [a, b, c] = product.extents();
                let at = &mut product.addresses;
                let mut operands =
                    vec![(Operand::A, &mut at.a, a), (Operand::B, &mut at.b, b), (Operand::C, &mut at.c, c)];
                // That chip always reads a bias and a multiplier for each column, and shifts after those.
                if product.chip == Chip::Rk3576 {
                    operands.push((
                        Operand::Coefficients,
                        &mut product.coefficients,
                        rk3576::coefficient_bytes(channels),
                    ));
                }
                (operands, &mut product.stage)
            }
            Self::Pass(Pass { addresses: [from, to], stage, .. }) => {
                (vec![(Operand::A, from, input), (Operand::C, to, output)], stage)
            }
        };
        if let Some(Affine::PerChannel { address, .. }) = &mut stage.affine {
            operands.push((Operand::Channels, address, Affine::CHANNEL_BYTES * channels));
        }
        operands.extend(stage.second.as_mut().map(|second| (Operand::Second, &mut second.address, input)));
        operands
    }

    /// Checks that it writes only within `output`, and reads only there or within `inputs`.
    pub(crate) fn check_bounds(mut self, inputs: &[Range<u64>], output: &Range<u64>) -> Result<()> {
        let is_inside = |&(operand, start, len): &(Operand, u64, usize)| {
            let holds = |bound: &Range<u64>| bound.start <= start && start + len as u64 <= bound.end;
            let is_input = operand != Operand::C && inputs.iter().any(holds);
            start.is_multiple_of(ATOM as u64) && (holds(output) || is_input)
        };
        let by_value = |(operand, start, len): (Operand, &mut u32, usize)| (operand, u64::from(*start), len);
        let outside = self.operands().into_iter().map(by_value).find(|operand| !is_inside(operand));
        outside.map_or(Ok(()), |(operand, start, len)| {
            Err(Error::Program(format!("{self}: {operand:?} ({len} bytes at {start:#x}) is outside its buffers")))
        })
    }
}

impl fmt::Display for Program {
    /// One line for people: the sizes, the types, a product's form, and what the output stage does. The chip is named
    /// unless it is the RK3588.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Cube { precision, sum, width, channels, .. } = self.cube();
        let types = format!("{precision} into {}", format!("{sum:?}").to_lowercase());
        match self {
            Self::Pass(_) => write!(f, "{width} × {channels} elements, {types}"),
            Self::Product(Matmul { chip, m, k, n, form, .. }) => {
                if *chip != Chip::Rk3588 {
                    write!(f, "{chip}, ")?;
                }
                write!(f, "M={m} K={k} N={n}, {types}, ")?;
                match form {
                    Form::Row { .. } => write!(f, "row form"),
                    Form::Cube => write!(f, "cube form"),
                    Form::Fold => write!(f, "fold form"),
                    Form::Tall => write!(f, "tall form"),
                    Form::FoldTile { tensor_rows } => write!(f, "fold form, a tile of {tensor_rows} rows"),
                }
            }
        }?;
        self.stage().fmt(f)
    }
}
