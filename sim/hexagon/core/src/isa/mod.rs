//! What each instruction computes, in tables keyed by its assembly syntax.
//!
//! A line such as `"R=add(R,R)" => |a: U, b: U| (a + b) as u32` has keys, typed arguments and a result.
//!
//! A key is a pattern (see `lower::operand`), where H is half a register, sign-extended, and a last `#` matches only an
//! immediate. Two wildcards let one line serve a family, and the [`Context`], `c`, then applies the modifiers:
//!
//! - `R=f(R):*` takes any modifiers, such as `:sat` and `:rnd`.
//! - `R*=f(R)` also takes `=`, `+=` and `-=`. Its first argument is the accumulator, which is 0 for `=`.
//!
//! An entry with one argument more than its key has operands gets the destination's old value first. The argument
//! types, in `scalar` and `lanes`, say how each operand is read. Some keys name no instruction: `lower` uses those to
//! build others.

mod alu;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod float;
mod hvx_alu;
mod hvx_float;
pub mod hvx_histogram;
mod hvx_multiply;
mod hvx_permute;
mod lanes;
mod multiply;
mod packed;
mod scalar;
mod softfloat;

use crate::Thread;
use crate::op::{Handler, MicroOp};
use crate::thread::{Origin, PLAIN};
use std::collections::HashMap;
use std::sync::LazyLock;

/// Bits of [`MicroOp::aux`] for a computing micro-op.
pub mod modifier {
    /// `:sat`.
    pub const SATURATE: u32 = 1;
    /// `:rnd`.
    pub const ROUND: u32 = 2;
    /// `:<<1`.
    pub const DOUBLE: u32 = 4;
    /// A `*` after a complex operand.
    pub const CONJUGATE: u32 = 8;
    /// `-=`.
    pub const SUBTRACT: u32 = 16;
    /// `:crnd`, which rounds a tie to even.
    pub const CONVERGENT: u32 = 32;
    /// `:<<16` or `:hi`.
    pub const HIGH: u32 = 64;
    /// `:chop`, which rounds toward zero.
    pub const CHOP: u32 = 128;
    /// The chip has extended qfloat.
    pub const EXTENDED: u32 = 256;

    /// Splits the right side of an instruction, such as `cmpy(R,R*):<<1:sat`, into the bare call and the bits of its
    /// modifiers. A `*` marks a conjugated operand.
    pub fn split(right: &str) -> (String, u32) {
        let mut parts = right.split(':');
        let call = parts.next().unwrap_or(right);
        let bits = parts.map(|name| match name {
            "sat" => SATURATE,
            "rnd" => ROUND,
            "<<1" => DOUBLE,
            "crnd" => CONVERGENT,
            "<<16" | "hi" => HIGH,
            "chop" => CHOP,
            _ => 0,
        });
        (call.replace('*', ""), bits.fold(if call.contains('*') { CONJUGATE } else { 0 }, |all, bit| all | bit))
    }
}

/// One line of a table.
pub struct Entry {
    keys: &'static [&'static str],
    /// How many sources it reads.
    pub arity: usize,
    portable: Handler,
    avx2: Handler,
}

impl Entry {
    pub fn handler(&self, avx2: bool) -> Handler {
        if avx2 { self.avx2 } else { self.portable }
    }
}

/// The implementation of the instruction with this syntax, such as `R=add(R,R)`. All tables are indexed on first use.
pub fn find(key: &str) -> Option<&'static Entry> {
    static INDEX: LazyLock<HashMap<&str, &Entry>> = LazyLock::new(|| {
        let tables = [
            alu::TABLE,
            packed::TABLE,
            multiply::TABLE,
            float::TABLE,
            hvx_alu::TABLE,
            hvx_multiply::TABLE,
            hvx_permute::TABLE,
            hvx_float::TABLE,
        ];
        tables.into_iter().flatten().flat_map(|entry| entry.keys.iter().map(move |key| (*key, entry))).collect()
    });
    INDEX.get(key).copied()
}

/// What an entry can see besides its arguments.
pub struct Context {
    usr: u32,
    modifiers: u32,
    /// Whether this is the AVX2 build of the entry.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    avx2: bool,
}

/// A way to read a source.
trait Argument {
    type Value<'a>;

    fn get<'a>(thread: &'a Thread, op: &MicroOp, n: usize) -> Self::Value<'a>;

    /// Where the source's data came from.
    #[inline(always)]
    fn origin(_thread: &Thread, _op: &MicroOp, _n: usize) -> Origin {
        PLAIN
    }

    /// Runs before any source is read.
    #[inline(always)]
    fn check(_thread: &mut Thread, _op: &MicroOp, _n: usize) {}
}

/// A result that can be written.
trait Outcome {
    fn put(self, thread: &mut Thread, op: &MicroOp, origin: Origin);
}

/// Defines `TABLE`. The first word is `scalar`, `vector`, or `moves` for vector instructions that pass data on
/// unchanged, so that a qfloat stays recognisable. The second names the [`Context`].
macro_rules! table {
    ($family:ident, $context:ident; $($($key:literal)|+ => |$($name:ident: $type:ty),*| $value:expr;)*) => {
        pub static TABLE: &[$crate::isa::Entry] = &[$({
            use $crate::isa::{Argument, Context, Outcome};
            use $crate::op::{MicroOp, reg::USR};
            use $crate::Thread;

            /// Executes one line of a table of instructions: it reads the sources of `op`, evaluates the line, and writes
            /// the result. A vector's origin says whether it is plain data, a qfloat, or (the greatest) a qfloat that has
            /// lost its hidden bits by being copied, which is a hazard to use.
            #[inline(always)]
            #[allow(unused_assignments, reason = "the last increment of `n`")]
            fn run<const AVX2: bool>(thread: &mut Thread, op: &MicroOp) {
                // Check the sources first, which needs the thread mutably. A move passes on the worst of their origins.
                let mut origin = $crate::thread::PLAIN;
                let mut n = 0;
                $(
                    <$type as Argument>::check(thread, op, n);
                    if $crate::isa::table!(@moves $family) {
                        origin = origin.max(<$type as Argument>::origin(thread, op, n));
                    }
                    n += 1;
                )*
                // Bind them to the names that the line has given, and evaluate it.
                n = 0;
                $(let $name = <$type as Argument>::get(thread, op, n); n += 1;)*
                let $context = &mut Context { usr: thread.r[USR as usize], modifiers: op.aux, avx2: AVX2 };
                let value = $value;
                thread.r[USR as usize] = $context.usr;
                let origin = thread.moved(origin);
                Outcome::put(value, thread, op, origin);
            }
            $crate::isa::Entry {
                keys: &[$($key),+],
                arity: [$(stringify!($name)),*].len(),
                portable: run::<false>,
                avx2: $crate::isa::table!(@avx2 $family, run),
            }
        }),*];
    };
    (@moves moves) => { true };
    (@moves $family:ident) => { false };
    (@avx2 scalar, $run:ident) => { $run::<false> };
    (@avx2 $family:ident, $run:ident) => {{
        /// # Safety
        ///
        /// 1. The processor has AVX2.
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
        unsafe fn avx2(thread: &mut $crate::Thread, op: &$crate::op::MicroOp) {
            $run::<true>(thread, op)
        }
        avx2
    }};
}
use table;
