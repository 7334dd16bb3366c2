//! From a packet's assembly text to micro-ops that can run one after another.
//!
//! An instruction is one *statement*, or two if it is a compound such as a compare and jump. Each statement becomes a
//! *sequence* of micro-ops, in `control`, `memory` or `compute`. `schedule` then orders the sequences, and `issue` checks and
//! times the packet.

mod compute;
mod control;
mod issue;
mod memory;
mod operand;
mod schedule;

use crate::decode::{Class, Disassembly, Instruction, illegal};
use crate::op::{Device, Handler, Kind, MicroOp, Packet, flow, reg, vreg};
use crate::{Arch, CodeError, Config, isa};
use operand::{Operand, Register};

/// A [`MicroOp`] in the intermediate representation, where the scheduler can still rename its registers.
#[derive(Clone)]
struct IrOp {
    kind: Kind,
    handler: Option<Handler>,
    aux: u32,
    results: Vec<Operand>,
    sources: Vec<Operand>,
}

/// The micro-ops of one statement, which stay together and in order.
#[derive(Default)]
struct Sequence {
    ops: Vec<IrOp>,
    /// The predicate that it depends on, with 1 added if negated.
    condition: Option<Operand>,
    branches: bool,
    /// Whether the packet's other statements read its vector result (`.cur` and `.tmp`).
    forwards: bool,
    /// The registers that a `.tmp` result stands in for, with the temporaries that hold it.
    stand_ins: Vec<(Register, Register)>,
}

/// The simulator lacks this instruction.
struct Unsupported;

type Lowered = Result<(), Unsupported>;

/// A packet being translated.
struct Lowering {
    pc: u32,
    /// The address of the next packet.
    next: u32,
    config: Config,
    avx2: bool,
    /// Finished statements.
    sequences: Vec<Sequence>,
    /// The statement in hand.
    sequence: Sequence,
    /// The next free temporary of each file.
    free_scalar: u8,
    free_vector: u8,
    packet: Packet,
}

/// The packet that stands at a host call's address.
pub fn host_call() -> (Packet, Vec<MicroOp>) {
    (Packet::default(), vec![IrOp::new(Kind::HostCall, 0, &[], &[]).finish()])
}

/// Translates a disassembled packet into its summary, and the micro-ops that run one after another in its place. `avx2` chooses
/// their AVX2 builds. The caller fills in the packet's address and where its micro-ops are kept.
pub fn packet(source: &Disassembly, config: Config, avx2: bool) -> Result<(Packet, Vec<MicroOp>), CodeError> {
    let mut lowering = Lowering {
        pc: source.pc,
        next: source.pc.wrapping_add(4 * source.words() as u32),
        config,
        avx2,
        sequences: Vec::new(),
        sequence: Sequence::default(),
        free_scalar: reg::TEMPORARY,
        free_vector: vreg::TEMPORARY,
        packet: Packet::default(),
    };

    // Refuse what this chip could not issue.
    let (hmx, others): (Vec<_>, Vec<_>) = source.instructions.iter().partition(|i| i.class == Class::Hmx);
    for instruction in &others {
        check_chip(instruction, config.arch)?;
    }
    issue::check(&source.instructions, config.arch)?;

    // Lower each statement. The HMX instructions go to the bus together, as one micro-op.
    for instruction in others {
        let Instruction { address, word, text, .. } = instruction.clone();
        for statement in text.split(';') {
            if lowering.statement(statement, instruction.class).is_err() {
                return Err(CodeError::Unsupported { address, word, text });
            }
            lowering.end_sequence();
        }
    }
    if !hmx.is_empty() {
        lowering.hmx(&hmx);
    }
    let ops = lowering.schedule()?;

    // Add what belongs to the packet as a whole.
    let mut packet = lowering.packet;
    packet.cycles += if packet.hvx { config.timing.hvx_packet } else { config.timing.scalar_packet };
    packet.works |= packet.hvx;
    for (ends, bit) in source.ends_loop.into_iter().zip([flow::END_LOOP0, flow::END_LOOP1]) {
        packet.flow |= if ends { bit } else { 0 };
    }
    if packet.flow & flow::BRANCH != 0 && packet.flow != flow::BRANCH {
        return illegal("it has a branch and also ends a hardware loop");
    }
    Ok((packet, ops))
}

/// Refuses an instruction that a user program cannot run on this chip: one that is too new, a trap, or one of HVX's
/// optional IEEE unit.
fn check_chip(instruction: &Instruction, chip: Arch) -> Result<(), CodeError> {
    let address = instruction.address;
    let text = || instruction.text.clone();
    if instruction.class == Class::Ieee {
        return Err(CodeError::IeeeHvx { address, text: text() });
    }
    match Arch::of_version(instruction.since) {
        Some(since) if since > chip => Err(CodeError::TooNew { address, text: text(), since, chip }),
        _ if instruction.text.starts_with("trap") || instruction.text == "brkpt" => Err(CodeError::Trap(text())),
        _ => Ok(()),
    }
}

impl Lowering {
    /// Lowers one statement, with its condition, and appends its micro-ops to the current sequence.
    fn statement(&mut self, text: &str, class: Class) -> Lowered {
        // Branch and cache hints change nothing here.
        let text = text.replace(":nt", "").replace(":t", "");

        // A scalar condition guards the whole statement. A vector predicate, `q`, is a mask, and stays part of it.
        let (condition, text) = match text.strip_prefix("if (").and_then(|rest| rest.split_once(") ")) {
            Some((condition, body)) if !condition.contains('q') || condition.contains("cmp") => (Some(condition), body),
            _ => (None, text.as_str()),
        };
        let guard = condition.map(|condition| self.condition(condition)).transpose()?;
        let (mut pattern, mut operands) = operand::split(text, self.pc);
        self.note_timing(&pattern, &operands, class);

        // The packet's other statements see a `.cur` or `.tmp` result. The second never reaches its register.
        if pattern.contains(".tmp=") {
            operands[0] = self.stand_in(operands[0], guard.is_some())?;
        }
        if let Some(mode) = [".cur=", ".tmp="].into_iter().find(|mode| pattern.contains(mode)) {
            self.sequence.forwards = true;
            pattern = pattern.replace(mode, "=");
        }

        // The guard comes first, and learns afterwards how many micro-ops it is to skip.
        self.sequence.condition = guard;
        if let Some(predicate) = guard {
            self.push(Kind::Guard, 0, &[], &[predicate]);
        }
        let body_start = self.sequence.ops.len();
        self.control(&pattern, &operands)
            .or_else(|| self.memory(&pattern, &operands))
            .unwrap_or_else(|| self.compute(&pattern, &operands))?;
        if guard.is_some() {
            self.sequence.ops[body_start - 1].aux = (self.sequence.ops.len() - body_start) as u32;
        }
        Ok(())
    }

    /// Temporaries to hold a `.tmp` result, which the packet's other instructions see in place of the register `real`,
    /// though that is never written. If it is `conditional`, they start as exact copies of `real`, in case the condition
    /// fails.
    fn stand_in(&mut self, real: Operand, conditional: bool) -> Result<Operand, Unsupported> {
        let temporary = self.temporary_like(real);
        for n in 0..real.count() {
            self.sequence.stand_ins.push((real.registers[n], temporary.registers[n]));
            if conditional {
                self.emit("V=exactly(V)", &[temporary.half(n)], &[real.half(n)])?;
            }
        }
        Ok(temporary)
    }

    /// Each instruction gives two sources, Rs from bit 16 and Rt from bit 8. The word itself rides as the constant of the first.
    fn hmx(&mut self, instructions: &[&Instruction]) {
        let register = |word: u32, shift: u32| Operand::scalar((word >> shift & 31) as u8);
        let sources: Vec<_> =
            instructions.iter().flat_map(|i| [register(i.word, 16).plus(i.word as i32), register(i.word, 8)]).collect();
        self.push(Kind::Device(Device::Hmx), instructions.len() as u32, &[], &sources);
        self.end_sequence();
    }

    fn end_sequence(&mut self) {
        self.sequences.push(std::mem::take(&mut self.sequence));
    }

    fn push(&mut self, kind: Kind, aux: u32, results: &[Operand], sources: &[Operand]) {
        let op = IrOp::new(kind, aux, results, sources);
        self.packet.works |= op.changes_memory();
        self.sequence.ops.push(op);
    }

    fn push_handler(&mut self, handler: Handler, aux: u32, results: &[Operand], sources: &[Operand]) {
        self.sequence.ops.push(IrOp { handler: Some(handler), ..IrOp::new(Kind::Compute, aux, results, sources) });
    }

    /// Appends the micro-op that the tables hold under `key`.
    fn emit(&mut self, key: &str, results: &[Operand], sources: &[Operand]) -> Lowered {
        self.push_entry(isa::find(key).ok_or(Unsupported)?, 0, results, sources);
        Ok(())
    }

    fn push_entry(&mut self, entry: &isa::Entry, modifiers: u32, results: &[Operand], sources: &[Operand]) {
        let flavour = if self.config.arch >= Arch::V79 { isa::modifier::EXTENDED } else { 0 };
        self.push_handler(entry.handler(self.avx2), modifiers | flavour, results, sources);
    }

    /// Like [`Self::emit`], into a new scalar temporary.
    fn evaluate(&mut self, key: &str, sources: &[Operand]) -> Result<Operand, Unsupported> {
        let result = self.temporary(key.starts_with("RR"));
        self.emit(key, &[result], sources)?;
        Ok(result)
    }

    /// A new temporary register, which lives for this packet. It is a scalar or a vector, as `like` is.
    fn allocate(&mut self, like: Register) -> Register {
        let (file, free): (fn(u8) -> Register, _) = match like {
            Register::Scalar(_) => (Register::Scalar, &mut self.free_scalar),
            Register::Vector(_) => (Register::Vector, &mut self.free_vector),
        };
        *free += 1;
        file(*free - 1)
    }

    fn temporary_like(&mut self, like: Operand) -> Operand {
        let low = self.allocate(like.registers[0]);
        if like.is_pair() { Operand::pair(low, self.allocate(low)) } else { Operand::single(low) }
    }

    fn temporary_word(&mut self) -> Operand {
        self.temporary(false)
    }

    fn temporary_pair(&mut self) -> Operand {
        self.temporary(true)
    }

    fn temporary(&mut self, pair: bool) -> Operand {
        let low = Register::Scalar(0);
        self.temporary_like(if pair { Operand::pair(low, low) } else { Operand::single(low) })
    }
}

impl IrOp {
    fn new(kind: Kind, aux: u32, results: &[Operand], sources: &[Operand]) -> Self {
        Self { kind, handler: None, aux, results: results.to_vec(), sources: sources.to_vec() }
    }

    fn writes(&self) -> impl Iterator<Item = Register> {
        self.results.iter().flat_map(|result| result.registers).filter(|register| register.is_architectural())
    }

    /// Each architectural register that it reads, and whether it wants this packet's value.
    fn reads(&self) -> impl Iterator<Item = (Register, bool)> {
        let reads = self.sources.iter().flat_map(|source| source.registers.into_iter().zip(source.is_new));
        reads.filter(|(register, _)| register.is_architectural())
    }

    fn uses_bus(&self) -> bool {
        !matches!(self.kind, Kind::Compute | Kind::Guard)
    }

    /// Whether it may write to memory, itself or by setting DMA or HMX to work.
    fn changes_memory(&self) -> bool {
        use crate::op::{Device::*, Kind::*};
        matches!(
            self.kind,
            StoreByte
                | StoreHalf
                | StoreWord
                | StoreDouble
                | StoreVector
                | StoreMasked
                | Device(StoreConditional | ZeroLine | DmaStart | DmaLink | DmaResume | Hmx | Scatter | ScatterAdd)
        )
    }

    /// The form that runs, with registers as indices. `dst` is the low and high register of the first result, and then the
    /// second result. A missing result goes to `SINK`, a register that nothing reads, and a missing source reads 0.
    fn finish(&self) -> MicroOp {
        let result = |n: usize, half: usize| match self.results.get(n).map(|result| result.registers[half]) {
            None | Some(Register::Scalar(reg::ZERO)) => reg::SINK,
            Some(register) => register.index(),
        };
        let sources: [Operand; 4] =
            std::array::from_fn(|n| self.sources.get(n).copied().unwrap_or(Operand::constant(0)));
        MicroOp {
            handler: self.handler,
            kind: self.kind,
            dst: [result(0, 0), result(0, 1), result(1, 0)],
            src: sources.map(|source| source.registers.map(Register::index)),
            imm: sources.map(|source| source.constant),
            aux: self.aux,
        }
    }
}
