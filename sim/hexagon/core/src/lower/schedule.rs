//! Orders a packet's statements so that running them one by one gives the result of running them all at once.
//!
//! A statement that reads a `.new` value follows its producer. One that reads an old value goes before the writer
//! where it can; where it cannot, it reads a copy made at the start of the packet. Nothing is left to commit.

use super::operand::{Operand, Register};
use super::{Group, Lowering, Step};
use crate::CodeError;
use crate::decode::illegal;
use crate::op::{Kind, Op, reg, vreg};

const IMPLIED: Register = Register::Vector(vreg::IMPLIED);

impl Group {
    fn writes(&self, register: Register) -> bool {
        self.steps.iter().flat_map(Step::writes).any(|written| written == register)
    }

    /// Whether it reads the new value, or else the old, of something that `other` writes.
    fn reads_from(&self, other: &Self, is_new: bool) -> bool {
        self.steps.iter().flat_map(Step::reads).any(|(register, wanted)| wanted == is_new && other.writes(register))
    }

    /// Whether it reads the `.tmp` result of `other`.
    fn borrows_from(&self, other: &Self) -> bool {
        let mut read = self.steps.iter().flat_map(|step| &step.sources).flat_map(|source| source.registers);
        read.any(|register| other.stand_ins.iter().any(|&(_, temporary)| temporary == register))
    }

    /// Whether this statement must run after `other`, which comes before it in the packet if `listed_first`. Branches keep
    /// their order, and so do accesses unless both only read, except that a vector load sees memory as it was before the
    /// packet.
    fn follows(&self, other: &Self, listed_first: bool) -> bool {
        let any = |group: &Self, test: fn(&Step) -> bool| group.steps.iter().any(test);
        let loads_vector = |group| any(group, |step| step.kind == Kind::LoadVector);
        let clashes = |a, b| any(a, Step::changes_memory) && any(b, Step::uses_bus);
        if clashes(self, other) || clashes(other, self) {
            return loads_vector(other) || (listed_first && !loads_vector(self));
        }
        listed_first && self.branches && other.branches
    }
}

/// Calls `rename` on each register that `step` reads, with its `.new` flag.
fn rename_reads(step: &mut Step, mut rename: impl FnMut(&mut Register, &mut bool)) {
    for source in &mut step.sources {
        source.registers.iter_mut().zip(&mut source.is_new).for_each(|(register, is_new)| rename(register, is_new));
    }
}

impl Lowering {
    /// Orders the packet's steps so that running them one by one gives the result of running them all at once. A read of a
    /// register's old value that has to follow the write gets a copy, which is made at the start.
    pub(super) fn schedule(&mut self) -> Result<Vec<Op>, CodeError> {
        let mut groups = std::mem::take(&mut self.groups);
        self.forward(&mut groups);
        check_registers(&groups)?;

        // Saturating and float instructions set bits of USR without naming it.
        let mut written = vec![Register::Scalar(reg::USR)];
        // Each register whose old value is read after a write to it, and the temporary that keeps that value.
        let mut copies: Vec<(Register, Register)> = Vec::new();
        let mut body = Vec::new();
        while !groups.is_empty() {
            let Some(next) = pick(&groups) else { return illegal("its .new operands depend on each other") };
            for mut step in groups.remove(next).steps {
                rename_reads(&mut step, |register, is_new| {
                    if !*is_new && written.contains(register) {
                        *register = self.copy_of(*register, &mut copies);
                    }
                });
                // Several writes to one predicate are ANDed.
                for result in &mut step.results {
                    if result.registers[0].is_predicate() && written.contains(&result.registers[0]) {
                        let predicate = std::mem::replace(result, self.temporary_word());
                        self.emit_known("P=and(P,P)", predicate, &[predicate, *result]);
                    }
                }
                let merges = std::mem::take(&mut self.group.steps);
                written.extend(step.writes());
                body.push(step);
                body.extend(merges);
            }
        }

        // The copies go into the current group, which is empty by now, and run first. A vector's keeps its hidden bits.
        for (original, copy) in copies {
            let key = if matches!(original, Register::Scalar(_)) { "R=R" } else { "V=exactly(V)" };
            self.emit_known(key, Operand::single(copy), &[Operand::single(original)]);
        }
        if usize::from(self.free_vector) > vreg::COUNT {
            return illegal("it needs more vector temporaries than the simulator has");
        }
        self.packet.writes = written.iter().fold(0, |mask, register| mask | register.vector_bit());
        Ok(self.group.steps.iter().chain(&body).map(Step::finish).collect())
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
    fn forward(&mut self, groups: &mut [Group]) {
        for producer in 0..groups.len() {
            if !groups[producer].forwards {
                continue;
            }
            // A `.cur` value is in the register itself, and a `.tmp` value in a temporary.
            let loaded = groups[producer].steps.iter().flat_map(Step::writes).filter(|r| r.vector_bit() != 0);
            let routes: Vec<_> = loaded.map(|r| (r, r)).chain(groups[producer].stand_ins.iter().copied()).collect();
            for (real, holder) in routes {
                self.packet.early_reads &= !real.vector_bit();
                for (_, reader) in groups.iter_mut().enumerate().filter(|&(index, _)| index != producer) {
                    for step in &mut reader.steps {
                        rename_reads(step, |register, is_new| {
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
fn pick(groups: &[Group]) -> Option<usize> {
    let others = |this: usize| groups.iter().enumerate().filter(move |&(index, _)| index != this);
    let waits = |this: usize| {
        let group = &groups[this];
        others(this).any(|(index, other)| {
            group.reads_from(other, true) || group.borrows_from(other) || group.follows(other, index < this)
        })
    };
    let overwrites = |&this: &usize| others(this).filter(|(_, other)| other.reads_from(&groups[this], false)).count();
    (0..groups.len()).filter(|&this| !waits(this)).min_by_key(overwrites)
}

/// Refuses a `.new` operand that nothing produces, and two writes to one register that can both happen. Predicates are
/// exempt, since several writes to one are ANDed.
fn check_registers(groups: &[Group]) -> Result<(), CodeError> {
    for (index, group) in groups.iter().enumerate() {
        for (register, is_new) in group.steps.iter().flat_map(Step::reads) {
            if is_new && !groups.iter().any(|producer| producer.writes(register)) {
                return illegal(format!("{register}.new has no producer"));
            }
        }
        // Two statements under different conditions may never both run, so they pass.
        for other in groups[..index].iter().filter(|other| match (other.condition, group.condition) {
            (Some(a), Some(b)) => a == b,
            _ => true,
        }) {
            let mut writes = group.steps.iter().flat_map(Step::writes);
            if let Some(register) = writes.find(|&register| !register.is_predicate() && other.writes(register)) {
                return illegal(format!("it writes {register} twice"));
            }
        }
    }
    Ok(())
}
