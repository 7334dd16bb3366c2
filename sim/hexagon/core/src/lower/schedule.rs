//! Orders a packet's statements so that running them one by one gives the result of running them all at once.
//!
//! A statement that reads a `.new` value follows its producer. One that reads an old value goes before the writer
//! where it can; where it cannot, it reads a copy made at the start of the packet. Nothing is left to commit.

use super::operand::{Operand, Register};
use super::{IrOp, Lowering, Sequence};
use crate::CodeError;
use crate::decode::illegal;
use crate::op::{Kind, MicroOp, reg, vreg};

const IMPLIED: Register = Register::Vector(vreg::IMPLIED);

impl Sequence {
    fn writes(&self, register: Register) -> bool {
        self.ops.iter().flat_map(IrOp::writes).any(|written| written == register)
    }

    /// Whether it reads the new value, or else the old, of something that `other` writes.
    fn reads_from(&self, other: &Self, is_new: bool) -> bool {
        self.ops.iter().flat_map(IrOp::reads).any(|(register, wanted)| wanted == is_new && other.writes(register))
    }

    /// Whether it reads the `.tmp` result of `other`.
    fn borrows_from(&self, other: &Self) -> bool {
        let mut read = self.ops.iter().flat_map(|op| &op.sources).flat_map(|source| source.registers);
        read.any(|register| other.stand_ins.iter().any(|&(_, temporary)| temporary == register))
    }

    /// Whether this statement must run after `other`, which comes before it in the packet if `listed_first`. Branches keep
    /// their order, and so do accesses unless both only read, except that a vector load sees memory as it was before the
    /// packet.
    fn follows(&self, other: &Self, listed_first: bool) -> bool {
        let any = |sequence: &Self, test: fn(&IrOp) -> bool| sequence.ops.iter().any(test);
        let loads_vector = |sequence| any(sequence, |op| op.kind == Kind::LoadVector);
        let clashes = |a, b| any(a, IrOp::changes_memory) && any(b, IrOp::uses_bus);
        if clashes(self, other) || clashes(other, self) {
            return loads_vector(other) || (listed_first && !loads_vector(self));
        }
        listed_first && self.branches && other.branches
    }
}

/// Calls `rename` on each register that `op` reads, with its `.new` flag.
fn rename_reads(op: &mut IrOp, mut rename: impl FnMut(&mut Register, &mut bool)) {
    for source in &mut op.sources {
        source.registers.iter_mut().zip(&mut source.is_new).for_each(|(register, is_new)| rename(register, is_new));
    }
}

impl Lowering {
    /// Orders the packet's micro-ops so that running them one by one gives the result of running them all at once. A read of a
    /// register's old value that has to follow the write gets a copy, which is made at the start.
    pub(super) fn schedule(&mut self) -> Result<Vec<MicroOp>, CodeError> {
        let mut sequences = std::mem::take(&mut self.sequences);
        self.forward(&mut sequences);
        check_registers(&sequences)?;

        // Saturating and float instructions set bits of USR without naming it.
        let mut written = vec![Register::Scalar(reg::USR)];
        // Each register whose old value is read after a write to it, and the temporary that keeps that value.
        let mut copies: Vec<(Register, Register)> = Vec::new();
        let mut body = Vec::new();
        while !sequences.is_empty() {
            let Some(next) = pick(&sequences) else { return illegal("its .new operands depend on each other") };
            for mut op in sequences.remove(next).ops {
                rename_reads(&mut op, |register, is_new| {
                    if !*is_new && written.contains(register) {
                        *register = self.copy_of(*register, &mut copies);
                    }
                });
                // Several writes to one predicate are ANDed.
                for result in &mut op.results {
                    if result.registers[0].is_predicate() && written.contains(&result.registers[0]) {
                        let predicate = std::mem::replace(result, self.temporary_word());
                        self.emit_known("P=and(P,P)", predicate, &[predicate, *result]);
                    }
                }
                let merges = std::mem::take(&mut self.sequence.ops);
                written.extend(op.writes());
                body.push(op);
                body.extend(merges);
            }
        }

        // The copies go into the current sequence, which is empty by now, and run first. A vector's keeps its hidden bits.
        for (original, copy) in copies {
            let key = if matches!(original, Register::Scalar(_)) { "R=R" } else { "V=exactly(V)" };
            self.emit_known(key, Operand::single(copy), &[Operand::single(original)]);
        }
        if usize::from(self.free_vector) > vreg::COUNT {
            return illegal("it needs more vector temporaries than the simulator has");
        }
        self.packet.writes = written.iter().fold(0, |mask, register| mask | register.vector_bit());
        Ok(self.sequence.ops.iter().chain(&body).map(IrOp::finish).collect())
    }

    /// The temporary that keeps the old value of `register`. One is added to `copies` if there is none yet.
    fn copy_of(&mut self, register: Register, copies: &mut Vec<(Register, Register)>) -> Register {
        if let Some(&(_, copy)) = copies.iter().find(|&&(original, _)| original == register) {
            return copy;
        }
        let copy = self.allocate(register);
        copies.push((register, copy));
        copy
    }

    /// [`Self::emit`] for a key that is certain to exist.
    fn emit_known(&mut self, key: &str, result: Operand, sources: &[Operand]) {
        assert!(self.emit(key, &[result], sources).is_ok(), "the tables lack {key}");
    }

    /// Points the readers of a `.cur` or `.tmp` register at its value in this packet. Those are vector results that the
    /// packet's other statements see at once, without a stall. A histogram reads the `.tmp` one under the name `IMPLIED`.
    fn forward(&mut self, sequences: &mut [Sequence]) {
        for producer in 0..sequences.len() {
            if !sequences[producer].forwards {
                continue;
            }
            // A `.cur` value is in the register itself, and a `.tmp` value in a temporary.
            let loaded = sequences[producer].ops.iter().flat_map(IrOp::writes).filter(|r| r.vector_bit() != 0);
            let routes: Vec<_> = loaded.map(|r| (r, r)).chain(sequences[producer].stand_ins.iter().copied()).collect();
            for (real, holder) in routes {
                self.packet.early_reads &= !real.vector_bit();
                for (_, reader) in sequences.iter_mut().enumerate().filter(|&(index, _)| index != producer) {
                    for op in &mut reader.ops {
                        rename_reads(op, |register, is_new| {
                            if (*register == real && !*is_new) || (*register == IMPLIED && holder != real) {
                                *register = holder;
                                *is_new = true;
                            }
                        });
                    }
                }
            }
        }
    }
}

/// The index of the statement to run next. It needs no `.new` or `.tmp` result of another that is left, and need not follow
/// one. Among such, it overwrites what the fewest others have yet to read. It is `None` if all wait for each other.
fn pick(sequences: &[Sequence]) -> Option<usize> {
    let others = |this: usize| sequences.iter().enumerate().filter(move |&(index, _)| index != this);
    let waits = |this: usize| {
        let sequence = &sequences[this];
        others(this).any(|(index, other)| {
            sequence.reads_from(other, true) || sequence.borrows_from(other) || sequence.follows(other, index < this)
        })
    };
    let overwrites =
        |&this: &usize| others(this).filter(|(_, other)| other.reads_from(&sequences[this], false)).count();
    (0..sequences.len()).filter(|&this| !waits(this)).min_by_key(overwrites)
}

/// Refuses a `.new` operand that nothing produces, and two writes to one register that can both happen. Predicates are
/// exempt, since several writes to one are ANDed.
fn check_registers(sequences: &[Sequence]) -> Result<(), CodeError> {
    for (index, sequence) in sequences.iter().enumerate() {
        for (register, is_new) in sequence.ops.iter().flat_map(IrOp::reads) {
            if is_new && !sequences.iter().any(|producer| producer.writes(register)) {
                return illegal(format!("{register}.new has no producer"));
            }
        }
        // Two statements under different conditions may never both run, so they pass.
        for other in sequences[..index].iter().filter(|other| match (other.condition, sequence.condition) {
            (Some(a), Some(b)) => a == b,
            _ => true,
        }) {
            let mut writes = sequence.ops.iter().flat_map(IrOp::writes);
            if let Some(register) = writes.find(|&register| !register.is_predicate() && other.writes(register)) {
                return illegal(format!("it writes {register} twice"));
            }
        }
    }
    Ok(())
}
