//! Data flow: which scalar registers point to a fixed place on the stack, and where qfloats are.

use super::image::Packet;
use super::{Flow, Function, Kind};
use std::collections::{BTreeMap, BTreeSet};

/// The registers in the scalar file, and in the vector file.
const REGISTERS: usize = 32;
const STACK_POINTER: u32 = 29;
const FRAME_POINTER: u32 = 30;
/// The unit of the offset in a vector access.
const VECTOR_BYTES: i32 = 128;

/// What a place on the stack is counted from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Base {
    /// The stack pointer or the frame pointer, by its number.
    Register(u32),
    /// The pointer that the packet at this address has aligned.
    Aligned(u32),
    /// An element that an index in a register picks from an array on the stack. It could be any place.
    Indexed,
}

/// A place on the stack.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    base: Base,
    /// In bytes.
    offset: i32,
}

impl Place {
    fn at(base: Base) -> Self {
        Self { base, offset: 0 }
    }

    fn plus(self, bytes: i32) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

/// What a vector may hold. Where paths meet, the later kind wins.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    #[default]
    Plain,
    Qfloat,
    /// A qfloat that the packet at this address moved.
    Moved(u32),
}

/// What is known as a packet starts.
#[derive(Clone, Default, PartialEq)]
struct State {
    /// Where each scalar register points, if that is on the stack.
    pointers: [Option<Place>; REGISTERS],
    vectors: [Content; REGISTERS],
    /// The vectors on the stack that are not plain.
    spilled: BTreeMap<Place, Content>,
}

/// The numbers of a register or a pair that is written like `v3:2.qf32`, if it is of that `file`: `v` for vectors, `r` for
/// scalars.
fn registers(operand: &str, file: char) -> impl Iterator<Item = usize> {
    let numbers = operand.strip_prefix(file).and_then(|rest| rest.split('.').next()).unwrap_or_default();
    numbers.split(':').filter_map(|number| number.parse().ok().filter(|&number| number < REGISTERS))
}

/// Splits an expression into its words, such as `vadd` and `v3.qf32`.
fn operands(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !(c.is_ascii_alphanumeric() || ".:".contains(c)))
}

/// An instruction of the form `result=value`.
struct Assignment<'a> {
    text: &'a str,
    result: &'a str,
    value: &'a str,
    /// Whether it has a condition, and so may leave its result as it was.
    is_conditional: bool,
}

impl<'a> Assignment<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let after_condition = text.strip_prefix("if (").and_then(|rest| rest.split_once(") ")).map(|(_, rest)| rest);
        let (result, value) = after_condition.unwrap_or(text).split_once('=')?;
        Some(Self { text, result, value, is_conditional: after_condition.is_some() })
    }

    /// Whether it is `vxor` of a register with itself, which gives zeros whatever that held.
    fn is_zeroing(&self) -> bool {
        let pair = self.value.strip_prefix("vxor(").and_then(|both| both.split_once(','));
        pair.is_some_and(|(first, second)| second.strip_suffix(')') == Some(first))
    }
}

/// An instruction's rank in the order in which those of a packet can pass vectors to each other: 0 for a vector load, 2 for a
/// vector store, and 1 for all else.
fn stage_in_packet(text: &str) -> u8 {
    if text.contains("=vmem") {
        0
    } else if !text.contains("vmem") {
        1
    } else {
        2
    }
}

impl State {
    /// Where a scalar register such as `r2` points.
    fn pointer(&self, register: &str) -> Option<Place> {
        match register.strip_prefix('r')?.parse().ok()? {
            number @ (STACK_POINTER | FRAME_POINTER) => Some(Place::at(Base::Register(number))),
            other => *self.pointers.get(other as usize)?,
        }
    }

    /// The place that an operand such as `vmem(r2+#3)` names.
    fn place(&self, access: &str) -> Option<Place> {
        let (register, index) = access.strip_prefix("vmem(")?.split(')').next()?.split_once("+#")?;
        let index: i32 = index.parse().ok()?;
        Some(self.pointer(register)?.plus(index.wrapping_mul(VECTOR_BYTES)))
    }

    /// Where on the stack the value of a scalar expression points, if that is known. `address` is that of its packet.
    fn evaluate(&self, value: &str, address: u32) -> Option<Place> {
        let Some((operation, arguments)) = value.split_once('(') else { return self.pointer(value) };

        // A pointer plus another register.
        let mut terms = operands(arguments).filter(|term| term.starts_with('r'));
        if let ("add" | "addasl", Some(first), Some(second)) = (operation, terms.next(), terms.next()) {
            return self.pointer(first).or(self.pointer(second)).map(|_| Place::at(Base::Indexed));
        }

        // A pointer and a constant.
        let (register, constant) = arguments.trim_end_matches(')').split_once(",#")?;
        let place = self.pointer(register)?;
        let constant = constant.trim_start_matches('#').parse().ok()?;
        match operation {
            "add" => Some(place.plus(constant)),
            // A mask aligns the pointer, which moves it by an unknown amount. So places are counted anew from there.
            "and" => Some(Place::at(Base::Aligned(address))),
            _ => None,
        }
    }

    /// What an instruction's result inherits from the vectors that it reads. A qfloat that is read as anything else, as by a
    /// copy or a store, counts as *moved*: it may have lost its extra bits. `report` gets each use of a moved one as a qfloat.
    /// `address` is that of the instruction's packet, which is recorded as the one that made the move.
    fn inherited(&self, assignment: &Assignment, address: u32, report: &mut dyn FnMut(Kind, String)) -> Content {
        // `max` keeps the worst, in the order plain, qfloat, moved.
        let mut content = Content::Plain;
        for operand in operands(assignment.value) {
            let is_read_as_qfloat = operand.contains(".qf");
            for register in registers(operand, 'v') {
                match self.vectors[register] {
                    Content::Moved(at) if is_read_as_qfloat => {
                        report(Kind::MovedQfloat, format!("{} uses what {at:#x} moved", assignment.text));
                    }
                    _ if is_read_as_qfloat => {}
                    Content::Qfloat => content = content.max(Content::Moved(address)),
                    held => content = content.max(held),
                }
            }
        }
        content
    }

    /// What a load from a place on the stack may give.
    fn loaded_from(&self, place: Place) -> Content {
        let content = match place.base {
            Base::Indexed => self.spilled.values().max(),
            _ => self.spilled.get(&place),
        };
        content.copied().unwrap_or_default()
    }

    fn store(&mut self, place: Place, content: Content) {
        if content == Content::Plain {
            self.spilled.remove(&place);
        } else {
            self.spilled.insert(place, content);
        }
    }

    /// Records in `next` where the scalar registers that an instruction writes now point on the stack. `address` is that of
    /// its packet, and serves to name the place that aligning a pointer gives.
    fn update_pointers(&self, next: &mut Self, assignment: &Assignment, address: u32) {
        let &Assignment { text, result, value, is_conditional } = assignment;
        // Only a plain assignment to one register is followed: no pair, no `+=` and no condition.
        let is_simple = !is_conditional && result.bytes().skip(1).all(|byte| byte.is_ascii_digit());
        for register in operands(result).take(1).flat_map(|name| registers(name, 'r')) {
            next.pointers[register] = if is_simple { self.evaluate(value, address) } else { None };
        }
        // Nor is a post-increment.
        if let Some((before, _)) = text.split_once("++")
            && let Some(stepped) = operands(before).last()
        {
            for register in registers(stepped, 'r') {
                next.pointers[register] = None;
            }
        }
    }

    /// Forgets the registers that a callee need not preserve: all vectors, `r0` to `r15`, and `r28`.
    fn forget_caller_saved(&mut self) {
        self.vectors = Default::default();
        for register in (0..16).chain([28]) {
            self.pointers[register] = None;
        }
    }

    /// Gives what is known of the registers and the stack once `packet` has run. Its instructions see each other's results
    /// only as `.cur`, `.tmp` and `.new`. `report` gets each access such as `vmem(r2+#3)` to a fixed place on the stack, and
    /// each use of a qfloat that a copy or a spill may have damaged.
    fn after(&self, packet: &Packet, report: &mut dyn FnMut(Kind, String)) -> Self {
        // The state that the packet's own instructions read, and the one that it leaves.
        let mut visible = self.clone();
        let mut next = self.clone();
        let mut instructions = Vec::from_iter(&packet.instructions);
        instructions.sort_by_key(|text| stage_in_packet(text));
        for assignment in instructions.into_iter().filter_map(|text| Assignment::parse(text)) {
            let Assignment { text, result, value, is_conditional } = assignment;

            // Find what the result holds.
            let sources = if value.ends_with(".new") { &next } else { &visible };
            let inherited = sources.inherited(&assignment, packet.address, report);
            let load = self.place(value);
            let content = match load {
                Some(place) => self.loaded_from(place),
                None if result.contains(".qf") => Content::Qfloat,
                None if assignment.is_zeroing() => Content::Plain,
                None => inherited,
            };

            // An array on the stack is the program's own. A vector at a fixed place is taken for a spill.
            let store = self.place(result);
            if load.or(store).is_some_and(|place| place.base != Base::Indexed) {
                report(Kind::Spill, text.into());
            }
            if let Some(place) = store {
                next.store(place, content);
            }

            // A `.tmp` load is seen within its packet only, and a `.cur` load both there and afterwards.
            for register in registers(result.trim_end_matches(['+', '-', '|', '&', '^']), 'v') {
                // A write with a condition may not happen, so the register may still hold what it did. A store to the stack,
                // above, is taken to happen in any case.
                let kept = if is_conditional { next.vectors[register] } else { Content::Plain };
                if result.ends_with(".tmp") || result.ends_with(".cur") {
                    visible.vectors[register] = content;
                }
                if !result.ends_with(".tmp") {
                    next.vectors[register] = content.max(kept);
                }
            }
            self.update_pointers(&mut next, &assignment, packet.address);
        }
        if packet.instructions.iter().any(|text| text.contains("call")) {
            next.forget_caller_saved();
        }
        next
    }

    /// The state where two paths meet. A pointer is known if both agree. A vector, in a register or on the stack, gets the
    /// worse of its two contents, in the order plain, qfloat, moved qfloat.
    fn join(&self, other: &Self) -> Self {
        let mut spilled = self.spilled.clone();
        for (&place, &content) in &other.spilled {
            spilled.entry(place).and_modify(|known| *known = content.max(*known)).or_insert(content);
        }
        Self {
            pointers: std::array::from_fn(|n| self.pointers[n].filter(|_| self.pointers[n] == other.pointers[n])),
            vectors: std::array::from_fn(|n| self.vectors[n].max(other.vectors[n])),
            spilled,
        }
    }
}

/// Follows a function's data flow. It lists each access to a vector at a fixed place on the stack, and each use of a qfloat
/// that may have been copied or spilled, which can drop some of its bits. An entry has the kind, the index of the packet, and
/// the text for a report.
pub fn trace(function: &Function, flow: &Flow) -> Vec<(Kind, usize, String)> {
    let packets = &function.packets;
    let is_relevant = |text: &String| text.contains("vmem") || text.contains(".qf");
    if !packets.iter().flat_map(|packet| &packet.instructions).any(is_relevant) {
        return Vec::new();
    }

    // Pass states along the control flow until none changes. A packet that is never reached has none.
    let mut states: Vec<Option<State>> = vec![None; packets.len()];
    states[0] = Some(State::default());
    let mut worklist = BTreeSet::from([0]);
    while let Some(index) = worklist.pop_first() {
        let before = states[index].as_ref().expect("it was reached");
        let after = before.after(&packets[index], &mut |_, _| {});
        for &next in &flow.successors[index] {
            let joined = match &states[next] {
                Some(known) => known.join(&after),
                None => after.clone(),
            };
            if states[next].as_ref() != Some(&joined) {
                states[next] = Some(joined);
                worklist.insert(next);
            }
        }
    }

    // Only the final states are reported on, so each packet is judged once. An instruction that reads several moved qfloats, as
    // in a pair, still gets an entry for each.
    let mut found = Vec::new();
    for (index, state) in states.iter().enumerate() {
        if let Some(state) = state {
            state.after(&packets[index], &mut |kind, detail| found.push((kind, index, detail)));
        }
    }
    found
}
