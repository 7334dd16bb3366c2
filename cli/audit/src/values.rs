//! Data flow: which scalar registers point to a fixed place on the stack, and where qfloats are.

use super::image::Packet;
use super::{Flow, Function, Kind};
use std::collections::{BTreeMap, BTreeSet};

/// A place on the stack: the register or the aligning instruction that it is counted from, and bytes from there.
type Place = (u32, i32);

/// The base of places that an index in a register picks from an array on the stack.
const INDEXED: u32 = 32;

/// What a vector may hold. Where paths meet, the later kind wins.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    #[default]
    Plain,
    Qfloat,
    /// A qfloat that the packet at this address moved.
    Moved(u32),
}

#[derive(Clone, Default, PartialEq)]
struct State {
    pointers: [Option<Place>; 32],
    vectors: [Content; 32],
    /// Only those that are not plain.
    spilled: BTreeMap<Place, Content>,
}

/// The numbers of a register or a pair that is written like `v3:2.qf32`, if it is of that file.
fn registers(operand: &str, file: char) -> impl Iterator<Item = usize> {
    let numbers = operand.strip_prefix(file).and_then(|rest| rest.split('.').next()).unwrap_or_default();
    numbers.split(':').filter_map(|number| number.parse().ok().filter(|&number| number < 32))
}

fn operands(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !(c.is_ascii_alphanumeric() || ".:".contains(c)))
}

impl State {
    fn pointer(&self, register: &str) -> Option<Place> {
        match register.strip_prefix('r')?.parse().ok()? {
            frame @ (29 | 30) => Some((frame, 0)),
            other => *self.pointers.get(other as usize)?,
        }
    }

    /// The place that an operand such as `vmem(r2+#3)` names.
    fn place(&self, access: &str) -> Option<Place> {
        let (register, index) = access.strip_prefix("vmem(")?.split(')').next()?.split_once("+#")?;
        let (base, offset) = self.pointer(register)?;
        Some((base, offset.wrapping_add(index.parse::<i32>().ok()?.wrapping_mul(128))))
    }

    /// Where the value of a scalar expression points.
    fn evaluate(&self, value: &str, address: u32) -> Option<Place> {
        let Some((operation, arguments)) = value.split_once('(') else { return self.pointer(value) };
        let mut terms = operands(arguments).filter(|term| term.starts_with('r'));
        if let ("add" | "addasl", Some(first), Some(second)) = (operation, terms.next(), terms.next()) {
            return self.pointer(first).or(self.pointer(second)).map(|_| (INDEXED, 0));
        }
        let (register, constant) = arguments.trim_end_matches(')').split_once(",#")?;
        let ((base, offset), constant) = (self.pointer(register)?, constant.trim_start_matches('#').parse().ok()?);
        match operation {
            "add" => Some((base, offset.wrapping_add(constant))),
            "and" => Some((address | 1 << 31, 0)),
            _ => None,
        }
    }

    /// The state after a packet. Its instructions see each other's results only as `.cur`, `.tmp` and `.new`.
    fn after(&self, packet: &Packet, report: &mut dyn FnMut(Kind, String)) -> Self {
        let (mut seen, mut next) = (self.clone(), self.clone());
        let order = |text: &&String| if text.contains("=vmem") { 0 } else { 1 + u8::from(text.contains("vmem")) };
        let mut instructions = Vec::from_iter(&packet.instructions);
        instructions.sort_by_key(order);
        for text in instructions {
            let guarded = text.strip_prefix("if (").and_then(|rest| rest.split_once(") ")).map(|parts| parts.1);
            let Some((result, value)) = guarded.unwrap_or(text).split_once('=') else { continue };
            let sources = if value.ends_with(".new") { &next } else { &seen };
            let mut content = Content::Plain;
            for (operand, held) in
                operands(value).flat_map(|name| registers(name, 'v').map(move |n| (name, sources.vectors[n])))
            {
                match (operand.contains(".qf"), held) {
                    (true, Content::Moved(at)) => report(Kind::MovedQfloat, format!("{text} uses what {at:#x} moved")),
                    (false, Content::Qfloat) => content = content.max(Content::Moved(packet.address)),
                    (false, _) => content = content.max(held),
                    _ => {}
                }
            }
            let is_zero = value
                .strip_prefix("vxor(")
                .and_then(|both| both.split_once(','))
                .is_some_and(|(a, b)| b.strip_suffix(')') == Some(a));
            content = match self.place(value) {
                Some((INDEXED, _)) => self.spilled.values().copied().max().unwrap_or_default(),
                Some(place) => self.spilled.get(&place).copied().unwrap_or_default(),
                None if result.contains(".qf") => Content::Qfloat,
                None if is_zero => Content::Plain,
                None => content,
            };
            if self.place(value).or(self.place(result)).is_some_and(|(base, _)| base != INDEXED) {
                report(Kind::Spill, text.clone());
            }
            if let Some(place) = self.place(result) {
                _ = if content == Content::Plain {
                    next.spilled.remove(&place)
                } else {
                    next.spilled.insert(place, content)
                };
            }
            for register in registers(result.trim_end_matches(['+', '-', '|', '&', '^']), 'v') {
                let kept = if guarded.is_some() { next.vectors[register] } else { Content::Plain };
                if result.ends_with(".tmp") || result.ends_with(".cur") {
                    seen.vectors[register] = content;
                }
                if !result.ends_with(".tmp") {
                    next.vectors[register] = content.max(kept);
                }
            }
            let is_simple = guarded.is_none() && result.bytes().skip(1).all(|byte| byte.is_ascii_digit());
            for register in operands(result).take(1).flat_map(|name| registers(name, 'r')) {
                next.pointers[register] = self.evaluate(value, packet.address).filter(|_| is_simple);
            }
            let stepped = text.split_once("++").and_then(|(before, _)| operands(before).last());
            stepped
                .into_iter()
                .flat_map(|name| registers(name, 'r'))
                .for_each(|register| next.pointers[register] = None);
        }
        if packet.instructions.iter().any(|text| text.contains("call")) {
            next.vectors = Default::default();
            (0..16).chain([28]).for_each(|register| next.pointers[register] = None);
        }
        next
    }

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

/// Each access to a vector on the stack, and each use of a qfloat that may have been moved, with its packet's index.
pub fn trace(function: &Function, flow: &Flow) -> Vec<(Kind, usize, String)> {
    let packets = &function.packets;
    if !packets.iter().flat_map(|packet| &packet.instructions).any(|text| text.contains("vmem") || text.contains(".qf"))
    {
        return Vec::new();
    }
    let (mut states, mut open) = (vec![None::<State>; packets.len()], BTreeSet::from([0]));
    states[0] = Some(State::default());
    while let Some(index) = open.pop_first() {
        let after = states[index].as_ref().expect("it was reached").after(&packets[index], &mut |_, _| {});
        for &next in &flow.successors[index] {
            let joined = Some(states[next].as_ref().map_or(after.clone(), |known| known.join(&after)));
            if joined != states[next] {
                states[next] = joined;
                open.insert(next);
            }
        }
    }
    let mut found = Vec::new();
    for (index, state) in states.iter().enumerate().filter_map(|(index, state)| Some((index, state.as_ref()?))) {
        state.after(&packets[index], &mut |kind, detail| found.push((kind, index, detail)));
    }
    found
}
