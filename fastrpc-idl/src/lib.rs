//! Everything that the host and the DSP must agree on, defined once.
//!
//! A session starts with the FastRPC calls of [`methods`]. Work then travels as [`batch`]es, over a packet queue
//! or by further calls. Each op carries parameters that the host has worked out in full, such as those of [`matmul`], so
//! the DSP only executes.
//!
//! Host and DSP libraries are always built together. This crate is their private contract: it changes with
//! [`PROTOCOL_VERSION`], which the host compares when it opens a library.
#![no_std]

pub mod attention;
pub mod batch;
pub mod blocks;
pub mod books;
mod chip;
mod data_type;
mod fastdiv;
pub mod fence;
pub mod matmul;
pub mod methods;
pub mod pointwise;
pub mod scan;
pub mod stencil;
mod tile;
pub mod trace;
pub mod walk;

pub use chip::{Chip, Costs};
pub use data_type::{DataType, TileFormat};
pub use fastdiv::FastDiv;

/// Raised whenever a layout or a meaning in this crate changes.
pub const PROTOCOL_VERSION: u32 = 14;

/// Bytes in an HVX vector, and in the cache lines that two writers must not share.
pub const VECTOR_BYTES: usize = 128;

/// The fp32, or other words, in a vector.
pub const LANES: usize = VECTOR_BYTES / size_of::<f32>();

/// The fp16, or other halfwords, in a vector.
pub const HALF_LANES: usize = 2 * LANES;

/// Most HVX threads in a session.
pub const MAX_WORKERS: usize = 8;

/// Declares a `u32` enum that crosses the wire as its number, with the checked way back.
macro_rules! wire_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $id:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        #[non_exhaustive]
        #[allow(non_camel_case_types)]
        pub enum $name {
            $($(#[$variant_doc])* $variant = $id,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The variant with this number, if there is one.
            pub const fn from_id(id: u32) -> Option<Self> {
                match id {
                    $($id => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}
pub(crate) use wire_enum;
