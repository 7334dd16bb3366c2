//! The assembly that all loops have: their frame, their set-up and their inner loop.

use super::{ARRAYS, ITERATIONS, OUTPUT, PITCH, PITCHES, ROWS, TABLES, WEIGHTS};
use crate::graph::{Array, Graph, Node, Pointer, Value, is_short};
use crate::registers::Pinned;
use crate::schedule::Schedule;
use fastrpc_idl::VECTOR_BYTES;
use std::array::from_fn;
use std::collections::BTreeSet;
use std::ops::Range;

/// The registers that a function must leave as it found them.
const CALLEE_SAVED: Range<usize> = 16..28;
const STACK_POINTER: &str = "r29";
const PAIR_BYTES: usize = size_of::<u64>();

/// A constant vector.
pub type Halfwords = [u16; VECTOR_BYTES / 2];

/// The lines of one function so far.
pub struct Assembly<'a> {
    graph: &'a Graph,
    schedule: &'a Schedule,
    pinned: &'a Pinned,
    pub lines: Vec<String>,
}

impl<'a> Assembly<'a> {
    pub fn new(graph: &'a Graph, schedule: &'a Schedule) -> Self {
        Self { graph, schedule, pinned: &schedule.registers.pinned, lines: Vec::new() }
    }

    /// Adds a label, or an instruction that is a packet by itself.
    pub fn line(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    /// Adds a packet, which may be empty.
    pub fn packet(&mut self, instructions: impl IntoIterator<Item = String>) {
        let instructions = Vec::from_iter(instructions).join("; ");
        self.line(format!("{{ {} }}", if instructions.is_empty() { "nop" } else { &instructions }));
    }

    /// Adds instructions that do not depend on one another, so many to a packet.
    fn packets(&mut self, instructions: impl Iterator<Item = String>, in_each: usize) {
        Vec::from_iter(instructions).chunks(in_each).for_each(|some| self.packet(some.to_vec()));
    }

    /// Ends hardware loop 0 or 1 with the last packet.
    pub fn end_loop(&mut self, number: usize) {
        *self.lines.last_mut().expect("a loop has a packet") += &format!(":endloop{number}");
    }

    /// The register of each accumulator.
    pub fn accumulators(&self) -> Vec<usize> {
        self.pinned.vectors[..self.graph.accumulators].iter().map(|&(_, register)| register).collect()
    }

    /// The register of a pointer.
    pub fn pointer(&self, pointer: Pointer) -> usize {
        register_of(&self.pinned.pointers, pointer)
    }

    /// Puts the registers that the loop uses, and must keep for its caller, on the stack. A packet has slots for two stores.
    pub fn save_registers(&mut self) {
        let saved = self.saved_pairs();
        if !saved.is_empty() {
            self.line(format!("{STACK_POINTER}=add({STACK_POINTER},#-{})", PAIR_BYTES * saved.len()));
            self.packets(saved.iter().map(|(pair, place)| format!("{place}={pair}")), 2);
        }
    }

    /// Loads what `save_registers` put on the stack, two pairs to a packet, and gives that room back.
    pub fn restore_registers(&mut self) {
        let saved = self.saved_pairs();
        if !saved.is_empty() {
            self.packets(saved.iter().map(|(pair, place)| format!("{pair}={place}")), 2);
            self.line(format!("{STACK_POINTER}=add({STACK_POINTER},#{})", PAIR_BYTES * saved.len()));
        }
    }

    /// Lists the callee-saved scalar registers that the loop uses, as aligned pairs, which one instruction can store or
    /// load. Each comes as two pieces of assembly: the pair's name, and its place on the stack.
    fn saved_pairs(&self) -> Vec<(String, String)> {
        let results = self.graph.nodes.iter().zip(&self.schedule.registers.results);
        let scalar_results = results.filter(|(node, _)| node.home.is_scalar()).map(|(_, &register)| register);
        let saved = scalar_results.chain(self.pinned.scalars()).filter(|register| CALLEE_SAVED.contains(register));
        let lower_halves = BTreeSet::from_iter(saved.map(|register| register / 2 * 2));
        let names = |(index, low): (usize, usize)| {
            (format!("r{}:{low}", low + 1), format!("memd({STACK_POINTER}+#{})", index * PAIR_BYTES))
        };
        lower_halves.into_iter().enumerate().map(names).collect()
    }

    /// Adds the code before the loop that fills the pinned registers: it loads the constants, and sets each pointer to its
    /// start. Gives the constant vectors that this code and the loop load from memory, in order. The register [`TABLES`]
    /// must point at them.
    pub fn set_up(&mut self) -> Vec<Halfwords> {
        let Self { graph, pinned, .. } = *self;

        // The vectors and `m0` come first, since they go through `r0`, which may be pinned.
        // A load of weights that moves its pointer on takes the bytes of an iteration from `m0`.
        let advances_by_m0 =
            |node: &Node| matches!(node.pointer, Some((Array::Weights(_), _))) && node.text.contains("++m0");
        if graph.nodes.iter().any(advances_by_m0) {
            // Pointers are sorted by array, so the first is into the weights.
            let (_, stride) = graph.pointers[0];
            self.line(format!("r0=#{stride}"));
            self.line("m0=r0");
        }
        let mut tables = Vec::new();
        for &(value, register) in &pinned.vectors {
            match value {
                Value::Splat(word) => {
                    self.line(format!("r0=##{word}"));
                    self.line(format!("v{register}=vsplat(r0)"));
                    continue;
                }
                Value::Table(entries, repeats) => {
                    tables.push(from_fn(|index| entries[index / repeats % entries.len()]))
                }
                Value::Book(number) => tables.push(halfwords(&graph.tables[number])),
                // Accumulators, arguments and the register for `.tmp` loads hold no constants.
                _ => continue,
            }
            self.line(format!("v{register}=vmem(r{TABLES}++#1)"));
        }
        // A loop that reloads a code book's tables in each iteration finds them after the constants above.
        if graph.accesses(|array| array == Array::Tables) {
            tables.extend(graph.tables.iter().map(halfwords));
        }

        // A packet has four slots, and a long number takes two, with its constant extender.
        let are_short = pinned.numbers.iter().all(|&(number, _)| is_short(number as usize));
        let numbers = pinned.numbers.iter().map(|(number, register)| format!("r{register}=#{number}"));
        self.packets(numbers, if are_short { 4 } else { 2 });

        self.lines.extend(pinned.pointers.iter().map(|&(pointer, register)| point(pointer, register)));
        tables
    }

    /// Adds the code that clears the accumulators and runs all the iterations, as hardware loop 0.
    ///
    /// The loop's first packets hold the start of one iteration and the end of the one before. So the first iteration starts
    /// alone and joins the loop in its middle, and the last one ends alone.
    pub fn inner_loop(&mut self) {
        /// The instructions in each packet that clears accumulators or sets the loop up. That is a choice, which leaves one
        /// of the four slots free.
        const START_INSTRUCTIONS: usize = 3;

        let Schedule { interval, ref times, .. } = *self.schedule;
        // The packets by which an iteration outlasts the initiation interval. Label 3 is the loop's top, and label 4 follows
        // so many packets.
        let overlap = times.iter().max().map_or(0, |last| (last + 1).saturating_sub(interval));

        let clear = self
            .accumulators()
            .into_iter()
            .map(|accumulator| format!("v{accumulator}=vxor(v{accumulator},v{accumulator})"));
        self.packets(clear.chain([format!("loop0(3f,r{ITERATIONS})")]), START_INSTRUCTIONS);
        if overlap > 0 {
            self.alone(0..overlap);
            self.line("jump 4f");
        }

        self.line("3:");
        for time in 0..interval {
            if time == overlap {
                self.line("4:");
            }
            self.packet(self.instructions_at(&[time, time + interval]));
        }
        self.end_loop(0);

        self.alone(interval..interval + overlap);
    }

    /// Adds the packets that one iteration has at some `times`, with nothing of any other iteration, and without the empty ones.
    ///
    /// Iterations overlap within the loop, so this makes its prologue and its epilogue: the start of the first iteration, and
    /// the end of the last. A time counts packets from the start of an iteration.
    fn alone(&mut self, times: Range<usize>) {
        for time in times {
            let instructions = self.instructions_at(&[time]);
            if !instructions.is_empty() {
                self.packet(instructions);
            }
        }
    }

    /// The assembly of each node whose time is one of those `wanted`.
    fn instructions_at(&self, wanted: &[usize]) -> Vec<String> {
        let times = &self.schedule.times;
        (0..times.len()).filter(|&index| wanted.contains(&times[index])).map(|index| self.instruction(index)).collect()
    }

    /// A node's text, with the names of its registers in place of `{d}` for its result, `{0}` and so on for its
    /// operands, and `{p}` for its pointer. `{-0}` takes the name without its letter, as the second register of a pair
    /// is written.
    fn instruction(&self, index: usize) -> String {
        let node = &self.graph.nodes[index];
        let mut text = node.text.replace("{d}", &self.name(Value::Node(index, None)));
        for (position, &operand) in node.operands.iter().enumerate() {
            let name = self.name(operand);
            text = text.replace(&format!("{{{position}}}"), &name).replace(&format!("{{-{position}}}"), &name[1..]);
        }
        match node.pointer {
            Some(pointer) => text.replace("{p}", &format!("r{}", self.pointer(pointer))),
            None => text,
        }
    }

    /// The name of a value's register, or of its pair, which is written as in `v3:2`.
    fn name(&self, value: Value) -> String {
        match value {
            Value::Node(node, half) => {
                let home = self.graph.nodes[node].home;
                let file = if home.is_scalar() { 'r' } else { 'v' };
                let low = self.schedule.registers.results[node];
                match half {
                    None if home.is_pair() => format!("{file}{}:{low}", low + 1),
                    _ => format!("{file}{}", low + half.unwrap_or(0)),
                }
            }
            Value::Number(number) => format!("r{}", register_of(&self.pinned.numbers, number)),
            vector => format!("v{}", register_of(&self.pinned.vectors, vector)),
        }
    }
}

/// The packet that sets a pointer's `register` for the first iteration, from the register in which the function gets its
/// `array`. The `offset` is in bytes, or in rows if the array is *pitched*: one whose rows lie a pitch apart that is
/// known only at run time.
fn point((array, offset): Pointer, register: usize) -> String {
    match array {
        Array::Weights(0) => format!("r{register}=add(r{WEIGHTS},#{offset})"),
        // The second of two stripes lies one pitch after the first.
        Array::Weights(_) => format!("r{register}=add(r{WEIGHTS},add(r{PITCH},##{offset}))"),
        Array::Output => format!("r{register}=add(r{OUTPUT},#{offset})"),
        // Pointers are sorted, so the rows come in their order. Each leaves the argument's register at the next row.
        Array::Row(_) => format!("{{ r{register}=r{ROWS}; r{ROWS}=add(r{ROWS},r{PITCH}) }}"),
        Array::Swept(number) => format!("r{register}=add(r{},#{offset})", ARRAYS[number]),
        Array::Pitched(number) => {
            format!("r{register}=add(r{},mpyi(r{},#{offset}))", ARRAYS[number], PITCHES[number])
        }
        // Loading the pinned constants has moved this register past them, to the code book's tables.
        Array::Tables => format!("r{register}=r{TABLES}"),
    }
}

/// The register that `wanted` has in a list of values and their registers.
fn register_of<T: PartialEq>(pinned: &[(T, usize)], wanted: T) -> usize {
    pinned.iter().find(|(known, _)| *known == wanted).expect("it is pinned").1
}

fn halfwords(bytes: &[u8; VECTOR_BYTES]) -> Halfwords {
    from_fn(|index| u16::from_le_bytes(bytes.as_chunks().0[index]))
}
