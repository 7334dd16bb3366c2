//! Loops for v68 and v69, which cannot convert between floats and integers. On v68 some multiplies also take both multipliers.
//!
//! Kernels are written for newer chips. A loop with either is traced a second time, and each conversion is then spelled out as
//! it is recorded.

use crate::graph::{Graph, Node, Value};
use crate::hvx::{V, op};
use crate::packet::Class;
use crate::registers::Pinned;
use crate::schedule::{self, Schedule};
use htp_formats::conversions::{Lanes, to_float, truncate};
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Add, BitAnd, BitOr, BitXor, Sub};

/// Records the instructions that do what a conversion does to a value.
type Spelling = fn(Value) -> Value;

/// Each conversion, and what does the same.
const SPELLINGS: [(&str, Spelling); 4] = [
    ("{d}.sf={0}.w", |value| to_float(Integers::<i32>::of(value)).0),
    ("{d}.hf={0}.h", |value| to_float(Integers::<i16>::of(value)).0),
    ("{d}.w={0}.sf", |value| truncate(Integers::<i32>::of(value)).0),
    ("{d}.h={0}.hf", |value| truncate(Integers::<i16>::of(value)).0),
];

// Whether the loop that is being traced is for these chips.
thread_local!(static SPELLS_OUT: Cell<bool> = Cell::default());

/// Whether a loop needs a second version.
pub fn cannot_run(graph: &Graph) -> bool {
    // A node's own instruction follows its `.tmp` load, if it has one.
    let converts = |node: &Node| SPELLINGS.iter().any(|(text, _)| node.text.ends_with(text));
    (0..graph.nodes.len()).any(|index| converts(&graph.nodes[index]) || is_wide(graph, index))
}

/// Whether the node at `index` takes one multiplier on later chips, but both on v68. Such are the multiplies that saturate,
/// and a `vrmpy` of two vectors that accumulates.
fn is_wide(graph: &Graph, index: usize) -> bool {
    let node = &graph.nodes[index];
    let is_scalar = |value: &Value| match *value {
        Value::Node(input, _) => graph.nodes[input].home.is_scalar(),
        other => matches!(other, Value::Number(_)),
    };
    // Its operands are the sum and the two factors. With a scalar as the second factor, it takes one multiplier on v68 too.
    let sums_vectors = node.text.contains("+=vrmpy") && !node.operands.get(2).is_some_and(is_scalar);
    node.class == Class::Multiplier && (node.text.ends_with(":sat") || sums_vectors)
}

/// Records what stands for an instruction, if it is a conversion and those are being spelled out.
pub fn substitute(text: &str, operands: &[Value]) -> Option<Value> {
    let (_, spelling) = SPELLINGS.iter().find(|(known, _)| SPELLS_OUT.get() && *known == text)?;
    Some(spelling(operands[0]))
}

/// Makes the version of a loop for v68 and v69, and schedules it. `trace` records the iteration of `original` again, now with
/// integer arithmetic in place of the conversions between floats and integers that those chips lack.
///
/// The search is short, since they wait for memory more than for HVX. Where registers run out, the conversions' constants
/// are made anew for each use, and then all else that can be.
pub fn pack(original: &Graph, trace: impl FnOnce() -> Graph) -> (Graph, Schedule) {
    SPELLS_OUT.set(true);
    let mut graph = trace();
    SPELLS_OUT.set(false);
    // A multiply is *wide* if it saturates, or is a `vrmpy` of two vectors that accumulates. On v68 those take both multipliers,
    // and not one as on later chips, so no other multiply may share their packet.
    for index in 0..graph.nodes.len() {
        if is_wide(&graph, index) {
            graph.nodes[index].class = Class::Multipliers;
        }
    }

    let is_new_constant = |value: Value| {
        !matches!(value, Value::Node(..)) && original.nodes.iter().all(|node| !node.operands.contains(&value))
    };
    // Each attempt says which values are made anew, and how many rounds its search gets. The last gets many, as there is
    // nothing to fall back on.
    let attempts: [(&dyn Fn(Value) -> bool, u64); 3] = [(&|_| false, 1), (&is_new_constant, 2), (&|_| true, 40)];
    let packed = attempts.into_iter().find_map(|(is_chosen, rounds)| {
        let graph = graph.rematerialised(is_chosen);
        if !Pinned::fits(&graph) {
            return None;
        }
        let schedule = schedule::search_briefly(&graph, rounds)?;
        Some((graph, schedule))
    });
    packed.expect("the loop leaves too few registers to spell out its conversions")
}

/// A width of lanes.
trait Width: Copy {
    /// Its letter in assembly.
    const LETTER: &str;
    const BITS: u32;
    const FRACTION_BITS: u32;
}

impl Width for i32 {
    const LETTER: &str = "w";
    const BITS: u32 = 32;
    const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
}

impl Width for i16 {
    const LETTER: &str = "h";
    const BITS: u32 = 16;
    const FRACTION_BITS: u32 = half::f16::MANTISSA_DIGITS - 1;
}

/// A symbolic vector of integers of that width.
#[derive(Clone, Copy)]
struct Integers<W>(Value, PhantomData<W>);

impl<W: Width> Integers<W> {
    fn of(value: Value) -> Self {
        Self(value, PhantomData)
    }

    /// Records an instruction in which `?` stands for the width's letter.
    fn record(class: Class, text: &str, operands: &[Value]) -> Self {
        Self::of(op::<W>(class, &text.replace('?', W::LETTER), operands).0)
    }
}

macro_rules! operators {
    ($($operator:ident::$name:ident = $text:literal;)*) => {$(
        impl<W: Width> $operator for Integers<W> {
            type Output = Self;
            fn $name(self, other: Self) -> Self {
                Self::record(Class::Alu, $text, &[self.0, other.0])
            }
        }
    )*};
}

operators! {
    Add::add = "{d}.?=vadd({0}.?,{1}.?)";
    Sub::sub = "{d}.?=vsub({0}.?,{1}.?)";
    BitAnd::bitand = "{d}=vand({0},{1})";
    BitOr::bitor = "{d}=vor({0},{1})";
    BitXor::bitxor = "{d}=vxor({0},{1})";
}

impl<W: Width> Lanes for Integers<W> {
    const BITS: u32 = W::BITS;
    const FRACTION_BITS: u32 = W::FRACTION_BITS;

    fn constant(value: i32) -> Self {
        Self::of(if W::BITS == i32::BITS { V::<i32>::splat(value).0 } else { V::<i16>::splat(value as i16).0 })
    }

    fn wrapping_abs(self) -> Self {
        Self::record(Class::Alu, "{d}.?=vabs({0}.?)", &[self.0])
    }

    fn leading_zeros(self) -> Self {
        Self::record(Class::Shift, "{d}.u?=vcl0({0}.u?)", &[self.0])
    }

    fn min(self, other: Self) -> Self {
        Self::record(Class::Alu, "{d}.?=vmin({0}.?,{1}.?)", &[self.0, other.0])
    }

    fn max(self, other: Self) -> Self {
        Self::record(Class::Alu, "{d}.?=vmax({0}.?,{1}.?)", &[self.0, other.0])
    }

    fn shift_left(self, bits: u32) -> Self {
        Self::record(Class::Shift, "{d}.?=vasl({0}.?,{1})", &[self.0, Value::Number(bits)])
    }

    fn shift_right(self, bits: u32) -> Self {
        Self::record(Class::Shift, "{d}.?=vasr({0}.?,{1})", &[self.0, Value::Number(bits)])
    }

    fn shift_bits_right(self, bits: u32) -> Self {
        Self::record(Class::Shift, "{d}.u?=vlsr({0}.u?,{1})", &[self.0, Value::Number(bits)])
    }

    fn shift_left_by(self, bits: Self) -> Self {
        Self::record(Class::Shift, "{d}.?=vasl({0}.?,{1}.?)", &[self.0, bits.0])
    }

    fn shift_right_by(self, bits: Self) -> Self {
        Self::record(Class::Shift, "{d}.?=vasr({0}.?,{1}.?)", &[self.0, bits.0])
    }
}
