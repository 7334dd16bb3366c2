//! A chain's passes as instructions on one token's *registers*: runs of floats in a buffer of the thread's own.

use super::op::{FLOAT, Function, RowOp, Rows};
use super::rope::{Angles, Table};
use super::{Action, Chain, Readers};
use crate::Npu;
use crate::grid::{Shared, indices, span};
use ggml_backend::{Result, Type};
use rknpu_host::cost::{Loop, Work};
use rknpu_host::row::{self, Gate};
use rknpu_host::{Precision, Row, Stage};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

thread_local!(static REGISTERS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

/// The floats from the start of an operand's root to its first.
pub fn start_in_root(rows: Rows) -> usize {
    rows.tensor.view_offset() / FLOAT + rows.offset
}

/// [`Rows`] in ggml's memory.
#[derive(Clone, Copy)]
struct Home {
    memory: Shared,
    offset: usize,
    width: usize,
    pitch: usize,
}

impl Home {
    fn row(self, index: usize) -> *mut [f32] {
        self.memory.values(self.offset + index * self.pitch, self.width)
    }
}

/// Where an operand is.
enum Place {
    Register(Range<usize>),
    Home(Home),
}

/// What changes a register in place.
enum Kernel {
    /// Each takes ε, and the length of a line.
    RmsNorm(f32, usize),
    LayerNorm(f32, usize),
    Add(Place),
    Multiply(Place),
    Scale {
        factor: f32,
        bias: f32,
    },
    Gate(Gate),
    /// With the length of a head.
    Rope(Arc<Table>, usize),
}

/// Ranges are registers.
enum Instruction {
    /// Takes the results of one of the last stage's products.
    Read {
        product: usize,
        to: Range<usize>,
    },
    Copy {
        from: Place,
        to: Range<usize>,
    },
    /// `rows` has a number for each token.
    Gather {
        from: Home,
        rows: Vec<usize>,
        to: Range<usize>,
    },
    Apply(Kernel, Range<usize>),
    Store {
        from: Range<usize>,
        to: Home,
    },
    /// `is_half` says that the tensor is F16.
    Scatter {
        from: Range<usize>,
        to: Shared,
        rows: Vec<usize>,
        is_half: bool,
    },
    /// Gives the next stage its input.
    Feed(Place),
}

/// A pass's use of ggml's memory.
struct Access {
    node: usize,
    addresses: Range<usize>,
    /// The bytes of each token's part, and those from one to the next, unless any token may use any.
    by_token: Option<[usize; 2]>,
    is_write: bool,
}

impl Access {
    /// Whether two accesses to ggml's memory forbid taking tokens through their ops one at a time: they overlap, one
    /// writes, and one token's part of the one may meet another token's part of the other. That comes about because ggml
    /// reuses a value's memory as soon as its last reader has run, which it expects to have run for all tokens.
    fn clashes_with(&self, other: &Self) -> bool {
        let ours = &self.addresses;
        let theirs = &other.addresses;

        // `by_token` has the bytes of a token's part, and those from one token's to the next. If that pitch is the same for
        // both, and their first parts lie within one pitch, a token meets only its own part of the other.
        let is_in_step =
            self.by_token.zip(other.by_token).is_some_and(|([width, pitch], [other_width, other_pitch])| {
                pitch == other_pitch
                    && (ours.start + width).max(theirs.start + other_width) <= ours.start.min(theirs.start) + pitch
            });
        (self.is_write || other.is_write) && ours.start < theirs.end && theirs.start < ours.end && !is_in_step
    }
}

#[derive(Default)]
struct Pass {
    instructions: Vec<Instruction>,
    /// The floats of its registers.
    len: usize,
    accesses: Vec<Access>,
    /// For each token.
    work: Work,
}

pub struct Program {
    passes: Vec<Pass>,
}

/// Writes one pass.
struct Writer<'a, 'b> {
    chain: &'b Chain<'a>,
    pass: Pass,
    /// The number of the node that it is at.
    node: usize,
    /// By the id of each value in a register: that, and how many operands are still to be taken from it.
    registers: HashMap<usize, (Range<usize>, usize)>,
}

impl Writer<'_, '_> {
    fn emit(&mut self, instruction: Instruction, work: Work) {
        self.pass.instructions.push(instruction);
        self.pass.work = self.pass.work + work;
    }

    /// A new register.
    fn allocate(&mut self, width: usize) -> Range<usize> {
        self.pass.len += width;
        self.pass.len - width..self.pass.len
    }

    /// Gives the place of some rows in ggml's memory, and notes the access for [`Program::first_clash`] and the cost model.
    /// `is_by_token` says that each token uses only its own row.
    fn home(&mut self, rows: Rows, is_by_token: bool, is_write: bool) -> Result<Home> {
        let Rows { tensor, offset, width, pitch } = rows;
        let addresses = span(tensor).start + FLOAT * offset..span(tensor).end;
        let by_token = is_by_token.then_some([FLOAT * width, FLOAT * pitch]);
        self.pass.accesses.push(Access { node: self.node, addresses, by_token, is_write });
        // With a pitch of 0 all tokens share one row, which stays in the cache.
        self.pass.work = self.pass.work + Work::of_bytes(if pitch == 0 { 0 } else { FLOAT * width });
        Ok(Home { memory: Shared::of(tensor)?, offset, width, pitch })
    }

    /// Where an operand is read. If an earlier op of this pass has computed it, that is in a register, a run of floats in
    /// the thread's own buffer, which then has one use fewer left. Otherwise it is in ggml's memory.
    ///
    /// A register is never freed. Its uses are counted so that the last one can change it in place, without a copy.
    fn place(&mut self, rows: Rows) -> Result<Place> {
        let Some((register, uses)) = self.registers.get_mut(&rows.tensor.root().id()) else {
            // It is a read, and goes token by token unless all tokens share one row.
            return self.home(rows, rows.pitch > 0, false).map(Place::Home);
        };
        *uses -= 1;
        let start = register.start + start_in_root(rows);
        Ok(Place::Register(start..start + rows.width))
    }

    /// Gives a register, a run of floats in the thread's own buffer, that holds an operand and may be changed in place. It
    /// is the operand's own register if this is its last use, and otherwise a new one with a copy.
    fn take(&mut self, rows: Rows) -> Result<Range<usize>> {
        let from = self.place(rows)?;
        // The 0 is the number of uses that are left.
        if let (Place::Register(register), Some((_, 0))) = (&from, self.registers.get(&rows.tensor.root().id())) {
            return Ok(register.clone());
        }
        let to = self.allocate(rows.width);
        self.emit(Instruction::Copy { from, to: to.clone() }, Loop::Copy.over(rows.width));
        Ok(to)
    }

    /// Emits the instructions that do an op for one token, each with its work for the cost model. It gives the register
    /// that has the result, which is a run of floats in the thread's own buffer. For a scatter, that is the row that it has
    /// stored. `angles` keeps RoPE's tables.
    fn apply(&mut self, op: RowOp, angles: &mut Angles) -> Result<Range<usize>> {
        let width = op.first.width;
        // A token's row may have several lines, such as heads. Norms and RoPE take each by itself.
        let line = op.node.ne()[0];
        if let Function::Gather { ids } = op.function {
            // Any token may read any row of the table, and none writes it.
            let is_by_token = false;
            let is_write = false;
            let from = self.home(op.first, is_by_token, is_write)?;
            let to = self.allocate(width);
            let rows = indices(ids, op.first.tensor.ne()[1])?;
            self.emit(Instruction::Gather { from, rows, to: to.clone() }, Loop::Copy.over(width));
            return Ok(to);
        }
        // The first is taken while the second still counts as a use, so the two never share a register.
        let register = self.take(op.first)?;
        let mut second = op.second.map(|second| self.place(second)).transpose()?;
        let mut other = || second.take().ok_or("the op lacks an operand");
        let (kernel, inner_loop) = match op.function {
            Function::RmsNorm { epsilon } => (Kernel::RmsNorm(epsilon, line), Loop::RmsNorm),
            Function::LayerNorm { epsilon } => (Kernel::LayerNorm(epsilon, line), Loop::LayerNorm),
            Function::Add => (Kernel::Add(other()?), Loop::Arithmetic),
            Function::Multiply => (Kernel::Multiply(other()?), Loop::Arithmetic),
            Function::Scale { factor, bias } => (Kernel::Scale { factor, bias }, Loop::Arithmetic),
            Function::Gate(gate) => (Kernel::Gate(gate), Loop::Gate),
            Function::Rope(rope) => (Kernel::Rope(angles.table(rope)?, line), Loop::Rope),
            // A gather has returned above.
            Function::Gather { ids } | Function::Scatter { ids } => {
                let to = Shared::of(op.node)?;
                // Each token writes the row that its id picks, which may be any. The work below includes the bytes of that row.
                let rows = indices(ids, op.node.ne()[1])?;
                self.pass.accesses.push(Access {
                    node: self.node,
                    addresses: span(op.node),
                    by_token: None,
                    is_write: true,
                });
                let scatter =
                    Instruction::Scatter { from: register.clone(), to, rows, is_half: op.node.ty() == Type::F16 };
                self.emit(scatter, Loop::ToHalves.over(width) + Work::of_bytes(op.node.nb()[1]));
                return Ok(register);
            }
        };
        self.emit(Instruction::Apply(kernel, register.clone()), inner_loop.over(width));

        // Only a gate has not taken its second operand above. Its result is multiplied by that.
        if let Some(gated) = second {
            self.emit(Instruction::Apply(Kernel::Multiply(gated), register.clone()), Loop::Arithmetic.over(width));
        }
        Ok(register)
    }

    /// Writes the instructions of the chain's pass number `pass`: all that the host does for one token between two stages
    /// of products. Values stay in registers, which are runs of floats in the thread's own buffer.
    ///
    /// `readers` tells which values are read outside the pass, and `angles` keeps RoPE's tables.
    fn write(mut self, pass: usize, readers: &Readers, angles: &mut Angles) -> Result<Pass> {
        // Count each value's uses, so that the last one can work in its register.
        let steps = Vec::from_iter(self.chain.steps.iter().filter(|step| step.pass == pass));
        let mut uses = HashMap::<usize, usize>::new();
        for step in &steps {
            let operands = match step.action {
                Action::Feed(input) => vec![input],
                Action::Read { .. } => Vec::new(),
                Action::Apply(op) => op.token_operands().collect(),
            };
            operands.iter().for_each(|rows| *uses.entry(rows.tensor.root().id()).or_default() += 1);
        }

        // Emit each step, and store its value if anything outside this pass may read it.
        for step in steps {
            self.node = step.node;
            let (register, result) = match step.action {
                Action::Feed(input) => {
                    let from = self.place(input)?;
                    self.emit(Instruction::Feed(from), Work::default());
                    continue;
                }
                Action::Read { product, result } => {
                    let to = self.allocate(result.width);
                    self.emit(Instruction::Read { product, to: to.clone() }, Work::default());
                    (to, Some(result))
                }
                Action::Apply(op) => (self.apply(op, angles)?, op.result),
            };
            let Some(result @ Rows { tensor, .. }) = result else { continue };
            // An op that works in place changes another tensor's memory. Its result is always stored, and read from there.
            let is_own_value = tensor.root().id() == tensor.id();
            if !is_own_value || readers.count(tensor) != Some(step.local_reads) {
                // Each token writes its own row.
                let is_by_token = true;
                let is_write = true;
                let to = self.home(result, is_by_token, is_write)?;
                self.emit(Instruction::Store { from: register.clone(), to }, Loop::Copy.over(result.width));
            }
            if is_own_value {
                self.registers.insert(tensor.id(), (register, uses.get(&tensor.id()).copied().unwrap_or(0)));
            }
        }
        Ok(self.pass)
    }
}

impl Program {
    /// Writes the host's instructions for a chain of nodes. Products that share an input are a stage. There is a pass over
    /// the tokens before each stage, and one after the last. `readers` tells which values must be stored, and `angles`
    /// keeps RoPE's tables.
    pub(super) fn new(chain: &Chain, readers: &Readers, angles: &mut Angles) -> Result<Self> {
        let write = |pass| {
            Writer { chain, pass: Pass::default(), node: 0, registers: HashMap::new() }.write(pass, readers, angles)
        };
        let mut passes = (0..=chain.stages.len()).map(write).collect::<Result<Vec<_>>>()?;

        // The accesses are kept to find where one token's writes would spoil another's reads, which a single token cannot
        // do.
        if chain.tokens == 1 {
            passes.iter_mut().for_each(|pass| pass.accesses.clear());
        }
        Ok(Self { passes })
    }

    /// The number in the chain of the first node that cannot share its pass with those before it, as one token's writes would
    /// get in the way of another.
    pub fn first_clash(&self) -> Option<usize> {
        self.passes.iter().find_map(|Pass { accesses, .. }| {
            let clashes =
                |&later: &usize| accesses[..later].iter().any(|earlier| earlier.clashes_with(&accesses[later]));
            (0..accesses.len()).find(clashes).map(|later| accesses[later].node)
        })
    }

    /// Takes all tokens through the chain. The NPU computes each stage, which is the products that share an input, and host
    /// threads run the passes of instructions between those. `first_clash` must have found no tokens in each other's way.
    pub(super) fn run(&self, npu: &Npu, chain: &Chain) -> Result<()> {
        let stages = Vec::from_iter(chain.stages.iter().zip(&self.passes).map(|(stage, pass)| Stage {
            // A chain has no experts, so each weight is one matrix.
            weights: stage.weights.iter().map(|resident| &resident[0]).collect(),
            before: pass.work,
        }));
        let passes = &self.passes;
        let on_row = |row: &mut Row| {
            let pass = &passes[row.pass];
            REGISTERS.with_borrow_mut(|registers| {
                registers.resize(registers.len().max(pass.len), 0.0);
                // SAFETY: the graph's tensors are live, and without a clash no other token's instructions get in the way.
                pass.instructions.iter().for_each(|instruction| unsafe { instruction.run(row, registers) });
            })
        };
        // There is one more pass than there are stages, and its work is given apart.
        Ok(npu.device.pipeline(chain.tokens, &stages, passes[stages.len()].work, &on_row)?)
    }
}

impl Place {
    /// Borrows the floats of `register`, to change, and a token's floats in this place, to read. The two must not overlap.
    ///
    /// # Safety
    /// 1. If the place is a home, its tensor must be live for `'a`.
    /// 2. Nothing may write the token's row there meanwhile.
    unsafe fn beside<'a>(
        &self,
        register: &Range<usize>,
        token: usize,
        registers: &'a mut [f32],
    ) -> (&'a mut [f32], &'a [f32]) {
        match self {
            Self::Register(own) => {
                let [changed, read] =
                    registers.get_disjoint_mut([register.clone(), own.clone()]).expect("they were allocated apart");
                (changed, read)
            }
            // SAFETY: obligations 1 and 2.
            Self::Home(home) => (&mut registers[register.clone()], unsafe { &*home.row(token) }),
        }
    }
}

impl Instruction {
    /// Runs it for one token. `row` has the token's number, gives it the last stage's results, and takes the next stage's input.
    /// The instruction's ranges are indices of `registers`.
    ///
    /// # Safety
    /// 1. Its tensors must be live.
    /// 2. Nothing else may write what it reads of them, or use what it writes.
    unsafe fn run(&self, row: &mut Row, registers: &mut [f32]) {
        let token = row.index;
        // SAFETY: obligations 1 and 2.
        unsafe {
            match self {
                Self::Read { product, to } => row.read(*product, &mut registers[to.clone()]),
                Self::Copy { from, to } => {
                    let (to, from) = from.beside(to, token, registers);
                    to.copy_from_slice(from);
                }
                Self::Gather { from, rows, to } => registers[to.clone()].copy_from_slice(&*from.row(rows[token])),
                Self::Apply(kernel, register) => kernel.run(register, token, registers),
                Self::Store { from, to } => (*to.row(token)).copy_from_slice(&registers[from.clone()]),
                Self::Scatter { from, to, rows, is_half: false } => {
                    to.write(rows[token] * from.len(), &registers[from.clone()])
                }
                Self::Scatter { from, to, rows, is_half: true } => {
                    let row_bytes = Precision::Fp16.bytes(from.len());
                    row::to_halves(&registers[from.clone()], &mut *to.values(rows[token] * row_bytes, row_bytes))
                }
                Self::Feed(Place::Register(from)) => row.feed(&registers[from.clone()]),
                Self::Feed(Place::Home(from)) => row.feed(&*from.row(token)),
            }
        }
    }
}

impl Kernel {
    /// Changes one token's `register`, which is a range of `registers`, in place. Norms take it line by line, and RoPE head by
    /// head. A second operand that is shorter than the register is repeated along it.
    ///
    /// # Safety
    /// 1. If its second operand is a home, that tensor must be live.
    /// 2. Nothing may write the token's row there meanwhile.
    unsafe fn run(&self, register: &Range<usize>, token: usize, registers: &mut [f32]) {
        let values = &mut registers[register.clone()];
        match *self {
            Self::RmsNorm(epsilon, line) => values.chunks_mut(line).for_each(|line| row::rms_norm(line, epsilon)),
            Self::LayerNorm(epsilon, line) => values.chunks_mut(line).for_each(|line| row::layer_norm(line, epsilon)),
            Self::Scale { factor, bias } => values.iter_mut().for_each(|value| *value = *value * factor + bias),
            Self::Gate(gate) => row::gate(values, gate),
            Self::Rope(ref table, head) => table.turn(token, values.chunks_mut(head)),
            Self::Add(ref other) | Self::Multiply(ref other) => {
                let combine = if let Self::Add(_) = self { row::add } else { row::multiply };
                // SAFETY: obligations 1 and 2.
                let (values, other) = unsafe { other.beside(register, token, registers) };
                values.chunks_mut(other.len()).for_each(|line| combine(line, other));
            }
        }
    }
}
