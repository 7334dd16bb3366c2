//! Symbolic vectors, for the weight formats.

use crate::hvx::{Q, V, Vector, window};
use half::f16;
use htp_formats::{Register, Table};

impl Register for Vector {
    type Qfloat = Q;

    fn zero() -> Self {
        Self::zero()
    }

    fn splat_byte(value: u8) -> Self {
        Self::splat(value)
    }

    fn splat_word(value: i32) -> Self {
        V::<i32>::splat(value).cast()
    }

    fn window(vectors: &[Self], offset: usize, len: usize) -> Self {
        window(vectors, offset, len)
    }

    fn align(self, next: Self, bytes: usize) -> Self {
        self.align(next, bytes)
    }

    fn exchange(self, other: Self, bytes: usize) -> [Self; 2] {
        self.exchange(other, bytes)
    }

    fn shuffle_bytes(self) -> Self {
        self.shuffle_bytes()
    }

    fn shuffle_halfwords(self) -> Self {
        self.shuffle_halfwords()
    }

    fn field(self, from: u32, width: u32, to: u32) -> Self {
        self.field(from, width, to)
    }

    fn look_up(self, table: &Table) -> Self {
        // A `Table` has each entry at the start of a halfword.
        self.look_up(Self::table(std::array::from_fn(|index| table.0[2 * index])))
    }

    fn look_up_segment(self, table: &Table, segment: usize) -> Self {
        self.look_up_segment(&table.0, segment)
    }

    fn look_up_halfwords(self, table: &Table) -> [Self; 2] {
        // A `Table` of halfwords has each at the start of a word.
        let entry = |index: usize| f16::from_le_bytes([table.0[4 * index], table.0[4 * index + 1]]);
        self.look_up_halves(std::array::from_fn(entry)).map(V::cast)
    }

    fn add_bytes(self, other: Self) -> Self {
        self + other
    }

    fn average_bytes(self, other: Self) -> Self {
        self.average(other)
    }

    fn shift_bytes_right(self, bits: u32) -> Self {
        self.shift_right(bits)
    }

    fn subtract_bytes(self, other: Self) -> Self {
        self - other
    }

    fn widen_bytes(self) -> [Self; 2] {
        self.cast::<i8>().widen().map(V::cast)
    }

    fn halfwords_to_halves(self) -> Self {
        self.cast::<i16>().to_f16().cast()
    }

    fn shift_words_left(self, bits: u32) -> Self {
        self.cast::<i32>().shift_left(bits).cast()
    }

    fn shift_words_right(self, bits: u32) -> Self {
        self.cast::<i32>().shift_right(bits).cast()
    }

    fn add_shifted_words(self, other: Self, bits: u32) -> Self {
        self.cast::<i32>().add_shifted(other.cast(), bits).cast()
    }

    fn subtract_words(self, other: Self) -> Self {
        (self.cast::<i32>() - other.cast()).cast()
    }

    fn max_words(self, other: Self) -> Self {
        self.cast::<i32>().max(other.cast()).cast()
    }

    fn multiply_halves(self, other: Self) -> [Q; 2] {
        self.cast::<f16>().widening_mul(other.cast())
    }

    fn add_floats(self, other: Self) -> Q {
        self.cast::<f32>() + other.cast()
    }

    fn from_qfloat(value: Q) -> Self {
        value.get().cast()
    }
}
