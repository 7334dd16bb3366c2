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

    /// Whether it reads the new (`fresh`) or old value of something that `other` writes.
    fn reads_from(&self, other: &Self, fresh: bool) -> bool {
        self.steps.iter().flat_map(Step::reads).any(|(register, wanted)| wanted == fresh && other.writes(register))
    }

    /// Whether it reads the `.tmp` result of `other`.
    fn borrows_from(&self, other: &Self) -> bool {
        let mut read = self.steps.iter().flat_map(|step| &step.sources).flat_map(|source| source.registers);
        read.any(|register| other.stand_ins.iter().any(|&(_, temporary)| temporary == register))
    }

    /// Whether it must run after `other`, which the packet lists first if `listed_first`. Branches keep their order,
    /// and so do accesses unless both only read, except that a vector load sees memory as it was before the packet.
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
        source.registers.iter_mut().zip(&mut source.fresh).for_each(|(register, fresh)| rename(register, fresh));
    }
}

impl Lowering {
    pub(super) fn schedule(&mut self) -> Result<Vec<Op>, CodeError> {
        let mut groups = std::mem::take(&mut self.groups);
        self.forward(&mut groups);
        check_registers(&groups)?;

        // Saturating and float instructions set bits of USR without naming it.
        let mut written = vec![Register::Scalar(reg::USR)];
        let mut copies: Vec<(Register, Register)> = Vec::new();
        let mut body = Vec::new();
        while !groups.is_empty() {
            let Some(next) = pick(&groups) else { return illegal("its .new operands depend on each other") };
            for mut step in groups.remove(next).steps {
                rename_reads(&mut step, |register, fresh| {
                    if !*fresh && written.contains(register) {
                        if !copies.iter().any(|(original, _)| original == register) {
                            copies.push((*register, self.allocate(*register)));
                        }
                        *register = copies.iter().find(|(original, _)| original == register).map_or(*register, |c| c.1);
                    }
                });
                // Several writes to one predicate are ANDed.
                for result in &mut step.results {
                    if result.registers[0].is_predicate() && written.contains(&result.registers[0]) {
                        let predicate = std::mem::replace(result, self.temporary(false));
                        self.fixed_call("P=and(P,P)", predicate, &[predicate, *result]);
                    }
                }
                let merges = std::mem::take(&mut self.group.steps);
                written.extend(step.writes());
                body.push(step);
                body.extend(merges);
            }
        }
        for (original, copy) in copies {
            let key = if matches!(original, Register::Scalar(_)) { "R=R" } else { "V=exactly(V)" };
            self.fixed_call(key, Operand::single(copy), &[Operand::single(original)]);
        }
        if usize::from(self.free[1]) > vreg::COUNT {
            return illegal("it needs more vector temporaries than the simulator has");
        }
        self.packet.writes = written.iter().fold(0, |mask, register| mask | register.vector_bit());
        Ok(self.group.steps.iter().chain(&body).map(Step::finish).collect())
    }

    fn fixed_call(&mut self, key: &str, result: Operand, sources: &[Operand]) {
        assert!(self.call(key, &[result], sources).is_ok(), "the tables lack {key}");
    }

    /// Points the readers of a `.cur` or `.tmp` register at its value in this packet.
    fn forward(&mut self, groups: &mut [Group]) {
        for producer in 0..groups.len() {
            if !groups[producer].forwards {
                continue;
            }
            let loaded = groups[producer].steps.iter().flat_map(Step::writes).filter(|r| r.vector_bit() != 0);
            let routes: Vec<_> = loaded.map(|r| (r, r)).chain(groups[producer].stand_ins.iter().copied()).collect();
            for (real, holder) in routes {
                self.packet.early_reads &= !real.vector_bit();
                for (_, reader) in groups.iter_mut().enumerate().filter(|&(index, _)| index != producer) {
                    for step in &mut reader.steps {
                        rename_reads(step, |register, fresh| {
                            if (*register == real && !*fresh) || (*register == IMPLIED && holder != real) {
                                (*register, *fresh) = (holder, true);
                            }
                        });
                    }
                }
            }
        }
    }
}

/// The group to run next: one that waits for no other and, if possible, overwrites nothing still to be read.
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

/// Refuses a `.new` operand that nothing produces, and two writes to one register that can both happen.
fn check_registers(groups: &[Group]) -> Result<(), CodeError> {
    for (index, group) in groups.iter().enumerate() {
        for (register, fresh) in group.steps.iter().flat_map(Step::reads) {
            if fresh && !groups.iter().any(|producer| producer.writes(register)) {
                return illegal(format!("{register}.new has no producer"));
            }
        }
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
