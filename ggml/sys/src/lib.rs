//! Bindings of the ggml that the `hexrock` program links, from the headers of the pinned `llama-cpp-sys-2`.
//!
//! Tensors, types, devices and registries are those of [`ggml_backend`], so they pass between the two without casts.

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, non_snake_case, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn)]
mod bindings {
    pub use ::ggml_backend::{
        RawDevice as ggml_backend_device, RawRegistry as ggml_backend_reg, RawTensor as ggml_tensor, Type as ggml_type,
    };
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;

use std::ffi::{CStr, c_void};

/// One more than the number of the last type.
pub const TYPE_COUNT: u32 = include!(concat!(env!("OUT_DIR"), "/type_count.rs"));

/// The linked ggml's function of this name, if it is one that [`ggml_backend`] looks up; otherwise null.
pub fn linked_function(name: &CStr) -> *const c_void {
    macro_rules! look_up {
        ($($function:ident)*) => {{
            // Only their addresses are taken.
            #[allow(clashing_extern_declarations)]
            unsafe extern "C" {
                $(fn $function();)*
            }
            match name.to_str() {
                $(Ok(stringify!($function)) => $function as *const c_void,)*
                _ => std::ptr::null(),
            }
        }};
    }
    // The build script writes this file: one call of `look_up!`, with the names of all those functions.
    include!(concat!(env!("OUT_DIR"), "/imports.rs"))
}

/// Makes [`ggml_backend`] call the linked ggml.
pub fn bind() -> ::ggml_backend::Result<()> {
    // SAFETY: the functions are linked into the program, and the count is from their headers.
    unsafe {
        ::ggml_backend::Type(TYPE_COUNT - 1).admit();
        ::ggml_backend::bind(&linked_function)
    }
}
