//! `libggml-rknpu.a`: the `RKNPU` backend on the running kernel's driver. `ggml/cmake/registration.c` calls it.

use ggml_backend::{Import, RawRegistry};

/// Gives the registry.
///
/// # Safety
/// 1. `imports` must be as [`ggml_backend::Family::register_linked`] requires.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexrock_rknpu(imports: *const Import) -> *mut RawRegistry {
    // SAFETY: obligation 1.
    unsafe { ggml_rknpu::FAMILY.register_linked(imports, ggml_rknpu::open_system) }
}
