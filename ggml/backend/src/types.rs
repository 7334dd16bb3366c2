//! The element types of tensors.

use crate::ggml::{ggml, text};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A type, by its number in GGUF files. A fork of ggml may give the higher numbers to types of its own, so a backend goes by
/// the [name](Self::name) and the size of a block.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type(pub u32);

macro_rules! types {
    ($($name:ident = $number:literal,)*) => {
        #[expect(missing_docs, reason = "the names are ggml's")]
        impl Type {
            $(pub const $name: Self = Self($number);)*
            pub(crate) const NAMED: &[(Self, &str)] = &[$((Self::$name, stringify!($name)),)*];
        }
    };
}

// Every ggml that is taken has these.
types! {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q8_1 = 9,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, Q8_K = 15,
    IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23,
    I8 = 24, I16 = 25, I32 = 26, I64 = 27, F64 = 28, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39,
}

/// The highest number that is known to be inside ggml's tables. No function of ggml's gives their length.
static HIGHEST: AtomicU32 = AtomicU32::new(Type::MXFP4.0);

impl Type {
    /// From ggml 0.10.
    pub const Q1_0: Self = Self(41);
    /// From ggml 0.16.
    pub const Q2_0: Self = Self(42);

    /// Lets this type, and all with lower numbers, be looked up. Those of ggml's tensors are admitted as they are seen.
    ///
    /// # Safety
    /// 1. The running ggml must have it.
    pub unsafe fn admit(self) -> Self {
        // Nearly every call has nothing to change, and a load is cheaper than a write that all threads share.
        if self.0 > HIGHEST.load(Relaxed) {
            HIGHEST.fetch_max(self.0, Relaxed);
        }
        self
    }

    /// Panics at a number that may be beyond ggml's tables, which ggml itself does not check in every function.
    fn in_tables(self) -> Self {
        assert!(self.0 <= HIGHEST.load(Relaxed), "ggml has no type {}", self.0);
        self
    }

    /// ggml's name for the type, such as `q4_0` or `q6_K`.
    pub fn name(self) -> &'static str {
        // SAFETY: the number is checked, and ggml returns a string literal, or null for a type that it has retired.
        unsafe { text((ggml().ggml_type_name)(self.in_tables())) }.unwrap_or("retired")
    }

    /// Elements in a block; 1 for a type that is not quantised.
    pub fn block_len(self) -> usize {
        // SAFETY: a table look-up with a checked number.
        unsafe { (ggml().ggml_blck_size)(self.in_tables()) as usize }
    }

    /// Bytes in a block.
    pub fn block_bytes(self) -> usize {
        // SAFETY: a table look-up with a checked number.
        unsafe { (ggml().ggml_type_size)(self.in_tables()) }
    }

    /// ggml's own conversion of whole blocks to `f32`, if it has one for this type. For F32 itself it is a copy.
    ///
    /// The function panics unless its input is aligned for the type and holds exactly the output's elements.
    pub fn dequantiser(self) -> Option<impl Fn(&[u8], &mut [f32]) + Copy + Send + Sync> {
        // SAFETY: a table look-up with a checked number, which returns a static entry.
        let convert = unsafe { (*(ggml().ggml_get_type_traits)(self.in_tables())).to_float };
        if convert.is_none() && self != Self::F32 {
            return None;
        }
        let len = self.block_len();
        let bytes = self.block_bytes();
        // A block's size is a multiple of its alignment, and no block that is converted needs more than a float's.
        let alignment = (1usize << bytes.trailing_zeros()).min(align_of::<f32>());
        Some(move |blocks: &[u8], out: &mut [f32]| {
            assert!(out.len().is_multiple_of(len) && blocks.len() == out.len() / len * bytes);
            assert!(blocks.as_ptr().addr().is_multiple_of(alignment));
            match convert {
                // SAFETY: lengths and alignment were just checked.
                Some(convert) => unsafe { convert(blocks.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64) },
                // ggml has no converter for F32.
                None => {
                    for (to, from) in out.iter_mut().zip(blocks.as_chunks().0) {
                        *to = f32::from_ne_bytes(*from);
                    }
                }
            }
        })
    }
}
