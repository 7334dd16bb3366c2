//! ggml's types of weights, and its quantiser.

use anyhow::Result;
use ggml_backend::Type;
use ggml_sys::{TYPE_COUNT, ggml_quantize_chunk, ggml_quantize_requires_imatrix};
use std::ptr;

/// The types that ggml can both make without an importance matrix and multiply by.
pub fn weight_types() -> Result<Vec<Type>> {
    hexrock_base::start_llama()?;
    // SAFETY: table look-ups with valid numbers.
    let usable = |ty: &Type| unsafe {
        (*llama_cpp_sys_2::ggml_get_type_traits_cpu(ty.0)).vec_dot.is_some() && !ggml_quantize_requires_imatrix(*ty)
    };
    Ok((0..TYPE_COUNT).map(Type).filter(usable).collect())
}

/// Converts rows of `k` values to the bytes of one of [`weight_types`], by ggml's own quantiser.
pub fn quantise(ty: Type, k: usize, values: &[f32]) -> Vec<u8> {
    assert!(k.is_multiple_of(ty.block_len()) && values.len().is_multiple_of(k));
    let len = values.len() / ty.block_len() * ty.block_bytes();
    // Words, as blocks have aligned fields.
    let mut words = vec![0u32; len.div_ceil(size_of::<u32>())];
    let rows = (values.len() / k) as i64;
    // ggml is told to start at element 0, and is given no importance matrix.
    let to = words.as_mut_ptr().cast();
    // SAFETY: the output has room for every block of the input.
    unsafe { ggml_quantize_chunk(ty, values.as_ptr(), to, 0, rows, k as i64, ptr::null()) };
    bytemuck::cast_slice(&words)[..len].to_vec()
}
