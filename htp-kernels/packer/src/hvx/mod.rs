//! The part of the DSP library's `hvx` that formats and kernels use. Each operation here records its instruction.
//!
//! Methods mean what their namesakes in `htp-kernels/src/hvx` do.

mod memory;

pub use memory::{load, store, word};

use crate::graph::{Home, Node, Value, claim, is_table_kept, maker, number_of_table, record};
use crate::old_chips;
use crate::packet::Class;
use fastrpc_idl::VECTOR_BYTES;
use half::f16;
use std::marker::PhantomData;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

/// A symbolic vector with lanes of `T`.
pub struct V<T>(pub Value, PhantomData<T>);
pub type Vector = V<u8>;

/// A qfloat. It is never copied, since only arithmetic takes it.
#[derive(Clone, Copy)]
pub struct Q(Value);

impl<T> Clone for V<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for V<T> {}

/// A value as a vector.
pub const fn v<T>(value: Value) -> V<T> {
    V(value, PhantomData)
}

/// Records an instruction whose result goes to `home`. [`Node::text`] has the form of its `text`.
pub fn op_into(home: Home, class: Class, text: &str, operands: &[Value]) -> Value {
    let node = || Node { text: text.into(), class, operands: operands.into(), home, pointer: None };
    old_chips::substitute(text, operands).unwrap_or_else(|| record(node()))
}

/// Records one that gives a vector. If it accumulates, it overwrites its first operand.
pub fn op<T>(class: Class, text: &str, operands: &[Value]) -> V<T> {
    v(op_into(if text.contains("+=") { Home::InPlace } else { Home::Vector }, class, text, operands))
}

/// The two registers of a pair, the lower first.
fn halves(pair: Value) -> [Value; 2] {
    let Value::Node(node, None) = pair else { unreachable!("only instructions make pairs") };
    [0, 1].map(|half| Value::Node(node, Some(half)))
}

/// Records an instruction that gives a pair of vectors.
pub fn pair(class: Class, text: &str, operands: &[Value]) -> [Value; 2] {
    halves(op_into(Home::VectorPair, class, text, operands))
}

fn number(value: usize) -> Value {
    Value::Number(value as u32)
}

/// A vector that starts with the `len` bytes at byte `offset` in some `vectors`. Its other bytes may be anything, so bytes that
/// lie within one vector need only a rotation of that.
pub fn window(vectors: &[Vector], offset: usize, len: usize) -> Vector {
    let index = offset / VECTOR_BYTES;
    let shift = offset % VECTOR_BYTES;
    match shift {
        0 => vectors[index],
        _ if shift + len <= VECTOR_BYTES => op(Class::Permute, "{d}=vror({0},{1})", &[vectors[index].0, number(shift)]),
        _ => vectors[index].align(vectors[index + 1], shift),
    }
}

impl<T> V<T> {
    pub const fn cast<U>(self) -> V<U> {
        v(self.0)
    }

    pub fn zero() -> Self {
        v(Value::Splat(0))
    }

    /// A [`word`] in every lane.
    pub fn of_word(word: Value) -> Self {
        op(Class::Multiplier, "{d}=vsplat({0})", &[word])
    }

    /// The same result, which no later instruction will share, so that it may be overwritten.
    pub fn claimed(self) -> Self {
        claim(self.0);
        self
    }

    pub fn align(self, next: Self, bytes: usize) -> Self {
        op(Class::Permute, "{d}=valign({0},{1},{2})", &[next.0, self.0, number(bytes)])
    }

    pub fn exchange(self, other: Self, bytes: usize) -> [Self; 2] {
        pair(Class::ShiftAndPermute, "{d}=vshuff({0},{1},{2})", &[other.0, self.0, number(bytes)]).map(v)
    }

    pub fn shuffle_bytes(self) -> Self {
        op(Class::Permute, "{d}.b=vshuff({0}.b)", &[self.0])
    }

    pub fn shuffle_halfwords(self) -> Self {
        op(Class::Permute, "{d}.h=vshuff({0}.h)", &[self.0])
    }
}

macro_rules! operators {
    ($(impl$(<$generic:ident>)? $operator:ident<$right:ty>::$name:ident for $left:ty => $result:ident: $class:ident $text:literal;)*) => {$(
        impl$(<$generic>)? $operator<$right> for $left {
            type Output = $result;
            fn $name(self, other: $right) -> $result {
                op::<u8>(Class::$class, $text, &[self.0, other.0]).0.into()
            }
        }
    )*};
}

impl<T> From<Value> for V<T> {
    fn from(value: Value) -> Self {
        v(value)
    }
}

impl From<Value> for Q {
    fn from(value: Value) -> Self {
        Self(value)
    }
}

operators! {
    impl<T> BitAnd<Self>::bitand for V<T> => Self: Alu "{d}=vand({0},{1})";
    impl<T> BitOr<Self>::bitor for V<T> => Self: Alu "{d}=vor({0},{1})";
    impl<T> BitXor<Self>::bitxor for V<T> => Self: Alu "{d}=vxor({0},{1})";
    impl Add<Self>::add for V<u8> => Self: Alu "{d}.b=vadd({0}.b,{1}.b)";
    impl Sub<Self>::sub for V<u8> => Self: Alu "{d}.b=vsub({0}.b,{1}.b)";
    impl Sub<Self>::sub for V<i16> => Self: Alu "{d}.h=vsub({0}.h,{1}.h)";
    impl Sub<Self>::sub for V<i32> => Self: Alu "{d}.w=vsub({0}.w,{1}.w)";
    impl Add<Self>::add for V<f32> => Q: Shift "{d}.qf32=vadd({0}.sf,{1}.sf)";
    impl Add<Self>::add for Q => Q: Shift "{d}.qf32=vadd({0}.qf32,{1}.qf32)";
    impl Add<V<f32>>::add for Q => Q: Shift "{d}.qf32=vadd({0}.qf32,{1}.sf)";
    impl Mul<Self>::mul for V<f32> => Q: Multipliers "{d}.qf32=vmpy({0}.sf,{1}.sf)";
    impl Mul<Self>::mul for Q => Q: Multipliers "{d}.qf32=vmpy({0}.qf32,{1}.qf32)";
}

impl V<u8> {
    pub fn splat(value: u8) -> Self {
        v(Value::Splat(u32::from_le_bytes([value; 4])))
    }

    pub fn shift_right(self, bits: u32) -> Self {
        op(Class::Shift, "{d}.ub=vlsr({0}.ub,{1})", &[self.0, Value::Number(bits)])
    }

    /// From each byte, the `width` bits at bit `from`, moved to bit `to`, with zeros elsewhere. It takes one or two instructions.
    ///
    /// A field may straddle the two nibbles only if it stays in place or goes to bit 0. No format asks for more.
    pub fn field(self, from: u32, width: u32, to: u32) -> Self {
        let mask = ((1 << width) - 1) << to;
        match from {
            _ if to == 0 && from + width == 8 => self.shift_right(from),
            _ if from == to => self & Self::splat(mask),
            // A look-up as below would do here too, but the loops of Q2_K have no register to spare for its table.
            _ if to == 0 => self.shift_right(from) & Self::splat(mask),
            // A look-up of a nibble, on the permute unit, does for a shift and a mask.
            // A field from bit 4 on is first brought down into the low nibble.
            4.. => self.shift_right(4).field(from - 4, width, to),
            _ => self.look_up(Self::table(std::array::from_fn(|nibble| (nibble as u8) >> from << to & mask))),
        }
    }

    pub fn widen(self) -> [V<i16>; 2] {
        pair(Class::ShiftAndPermute, "{d}.uh=vzxt({0}.ub)", &[self.0]).map(v)
    }

    /// A table for [`look_up`](Self::look_up).
    pub fn table(entries: [u8; 16]) -> Self {
        v(Value::Table(entries.map(u16::from), 1))
    }

    /// Replaces each byte, which must be below 16, by its entry in the first segment, number 0, of a `table`.
    pub fn look_up(self, table: Self) -> Self {
        // A table repeats after sixteen entries, and this form ignores the bits beyond. So a low nibble needs no mask.
        let masking = maker(self.0).filter(|node| node.text.contains("vand") && node.operands[1] == Self::splat(0xf).0);
        let indices = masking.map_or(self.0, |node| node.operands[0]);
        op(Class::Permute, "{d}.b=vlut32({0}.b,{1}.b,{2}):nomatch", &[indices, table.0, number(0)])
    }

    /// Replaces each byte in one segment of 32 by its entry, and any other by zero.
    pub fn look_up_segment(self, table: &[u8; VECTOR_BYTES], segment: usize) -> Self {
        let number = number_of_table(table);
        let table = if is_table_kept(number) { Value::Book(number) } else { memory::load_table(number, self) };
        op(Class::Permute, &format!("{{d}}.b=vlut32({{0}}.b,{{1}}.b,#{segment})"), &[self.0, table])
    }

    pub fn average(self, other: Self) -> Self {
        op(Class::Alu, "{d}.ub=vavg({0}.ub,{1}.ub)", &[self.0, other.0])
    }

    /// The entries for the even bytes, and for the odd ones. All must be below 16.
    pub fn look_up_halves(self, entries: [f16; 16]) -> [V<f16>; 2] {
        let table = Value::Table(entries.map(f16::to_bits), 2);
        pair(Class::ShiftAndPermute, "{d}.h=vlut16({0}.b,{1}.h,#0)", &[self.0, table]).map(v)
    }
}

impl V<i8> {
    pub fn widen(self) -> [V<i16>; 2] {
        pair(Class::ShiftAndPermute, "{d}.h=vsxt({0}.b)", &[self.0]).map(v)
    }
}

impl V<i16> {
    pub fn splat(value: i16) -> Self {
        let half = u32::from(value as u16);
        v(Value::Splat(half << 16 | half))
    }

    pub fn to_f16(self) -> V<f16> {
        op(Class::Shift, "{d}.hf={0}.h", &[self.0])
    }
}

impl V<i32> {
    pub fn splat(value: i32) -> Self {
        v(Value::Splat(value as u32))
    }

    pub fn max(self, other: Self) -> Self {
        op(Class::Alu, "{d}.w=vmax({0}.w,{1}.w)", &[self.0, other.0])
    }

    pub fn shift_left(self, bits: u32) -> Self {
        op(Class::Shift, "{d}.w=vasl({0}.w,{1})", &[self.0, Value::Number(bits)])
    }

    pub fn shift_right(self, bits: u32) -> Self {
        if bits == 0 { self } else { op(Class::Shift, "{d}.w=vasr({0}.w,{1})", &[self.0, Value::Number(bits)]) }
    }

    pub fn add_shifted(self, other: Self, bits: u32) -> Self {
        op(Class::Shift, "{d}.w+=vasl({1}.w,{2})", &[self.0, other.0, Value::Number(bits)])
    }

    /// Adds to each word the dot product of its four `weights` with the four signed bytes of `word`.
    pub fn add_dot(self, weights: Vector, word: Value) -> Self {
        match self.0 {
            Value::Splat(0) => op(Class::Multiplier, "{d}.w=vrmpy({0}.ub,{1}.b)", &[weights.0, word]),
            sum => op(Class::Multiplier, "{d}.w+=vrmpy({1}.ub,{2}.b)", &[sum, weights.0, word]),
        }
    }

    pub fn to_f32(self) -> V<f32> {
        op(Class::Shift, "{d}.sf={0}.w", &[self.0])
    }
}

impl V<f32> {
    pub fn splat(value: f32) -> Self {
        v(Value::Splat(value.to_bits()))
    }

    pub fn magnitude(self) -> Self {
        self & V::<i32>::splat(i32::MAX).cast()
    }

    /// Each value in both halfwords of its word.
    pub fn to_halves(self) -> V<f16> {
        // Only a pair of qfloats can be narrowed. So copy the vector into a pair, and multiply each half by one where it is.
        let [even, odd] = pair(Class::Multipliers, "{d}=vcombine({0},{0})", &[self.0]);
        let one = Self::splat(1.0);
        let lift = |half| op_into(Home::InPlace, Class::Multipliers, "{d}.qf32=vmpy({0}.sf,{1}.sf)", &[half, one.0]);
        narrow([lift(even), lift(odd)].map(Q))
    }
}

impl V<f16> {
    pub fn splat(value: f16) -> Self {
        V::<i16>::splat(value.to_bits() as i16).cast()
    }

    pub fn widening_mul(self, other: Self) -> [Q; 2] {
        pair(Class::Multipliers, "{d}.qf32=vmpy({0}.hf,{1}.hf)", &[self.0, other.0]).map(Q)
    }

    /// `self × factor + term`, rounded once. Both halves of a word get its one term.
    pub fn times(self, factor: Self, term: Option<V<f32>>) -> Self {
        let add = |half, term: V<f32>| {
            op_into(Home::InPlace, Class::Shift, "{d}.qf32=vadd({0}.qf32,{1}.sf)", &[half, term.0])
        };
        narrow(self.widening_mul(factor).map(|Q(half)| Q(term.map_or(half, |term| add(half, term)))))
    }
}

/// Rounds two qfloats to the even and the odd fp16 of a vector. They must lie in one pair of registers, the lower first.
pub fn narrow(halves: [Q; 2]) -> V<f16> {
    op(Class::Shift, "{d}.hf={1}:{-0}.qf32", &halves.map(|half| half.0))
}

impl Q {
    /// Converts it to fp32.
    pub fn get(self) -> V<f32> {
        op(Class::Shift, "{d}.sf={0}.qf32", &[self.0])
    }

    /// Their product, in the register of this, which nothing else may read.
    pub fn times_in_place(self, other: Self) -> Self {
        Self(op_into(Home::InPlace, Class::Multipliers, "{d}.qf32=vmpy({0}.qf32,{1}.qf32)", &[self.0, other.0]))
    }

    /// Their sum, as the accumulator that the next iteration starts from. Like every sum of qfloats, it takes HVX's shift unit.
    pub fn add_into_accumulator(self, other: Self, accumulator: usize) -> Self {
        Self(op_into(
            Home::Accumulator(accumulator),
            Class::Shift,
            "{d}.qf32=vadd({0}.qf32,{1}.qf32)",
            &[self.0, other.0],
        ))
    }
}
