//! Writes GGUF version 3, and tells whether a file is whole.
//!
//! ggml's own writer wants every tensor in memory at once; this takes one at a time.

use ::ggml_backend::Type;
use hexrock_base::llama_log;
use llama_cpp_sys_2::*;
use std::ffi::CString;
use std::io::{self, Write};
use std::path::Path;

const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
/// The format's default alignment of the tensors' data.
const ALIGNMENT: usize = 32;

/// A metadata value.
pub trait Value {
    /// Its number in the format.
    const TYPE: gguf_type;
    /// Writes it.
    fn append_to(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($rust:ty => $gguf:ident),*) => {$(
        impl Value for $rust {
            const TYPE: gguf_type = $gguf;
            fn append_to(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32 => GGUF_TYPE_UINT32, i32 => GGUF_TYPE_INT32, u64 => GGUF_TYPE_UINT64, f32 => GGUF_TYPE_FLOAT32);

impl Value for bool {
    const TYPE: gguf_type = GGUF_TYPE_BOOL;
    fn append_to(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Value for &str {
    const TYPE: gguf_type = GGUF_TYPE_STRING;
    fn append_to(&self, out: &mut Vec<u8>) {
        (self.len() as u64).append_to(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Value> Value for Vec<T> {
    const TYPE: gguf_type = GGUF_TYPE_ARRAY;
    fn append_to(&self, out: &mut Vec<u8>) {
        T::TYPE.append_to(out);
        (self.len() as u64).append_to(out);
        self.iter().for_each(|element| element.append_to(out));
    }
}

/// All of a file that comes before the tensors' data.
#[derive(Default)]
pub struct Header {
    key_count: u64,
    metadata: Vec<u8>,
    tensor_count: u64,
    descriptions: Vec<u8>,
    data_bytes: usize,
}

impl Header {
    /// Adds a key and its value.
    pub fn set<T: Value>(&mut self, key: &str, value: T) {
        self.key_count += 1;
        key.append_to(&mut self.metadata);
        T::TYPE.append_to(&mut self.metadata);
        value.append_to(&mut self.metadata);
    }

    /// Announces the next tensor, of `bytes` bytes, with its dimensions innermost first.
    pub fn add_tensor(&mut self, name: &str, ty: Type, ne: &[usize], bytes: usize) {
        self.tensor_count += 1;
        let out = &mut self.descriptions;
        name.append_to(out);
        (ne.len() as u32).append_to(out);
        ne.iter().for_each(|&n| (n as u64).append_to(out));
        ty.0.append_to(out);
        // The tensor's offset from the start of the data.
        (self.data_bytes as u64).append_to(out);
        self.data_bytes += bytes.next_multiple_of(ALIGNMENT);
    }

    /// Writes the header. Each tensor follows in turn, through [`write_padded`].
    pub fn write(self, out: &mut impl Write) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        VERSION.append_to(&mut bytes);
        self.tensor_count.append_to(&mut bytes);
        self.key_count.append_to(&mut bytes);
        bytes.extend(self.metadata);
        bytes.extend(self.descriptions);
        write_padded(out, &bytes)
    }
}

/// Writes bytes, and zeros up to the format's alignment.
pub fn write_padded(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    out.write_all(bytes)?;
    out.write_all(&[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()])
}

/// Whether ggml can read a file's header, and the file is long enough for all that this describes.
/// One without tensors is not whole.
pub fn is_whole(path: &Path) -> anyhow::Result<bool> {
    hexrock_base::start_llama()?;
    let name = CString::new(path.as_os_str().as_encoded_bytes())?;
    let len = path.metadata()?.len();
    // SAFETY: the name is terminated. The context is checked, used with indices below its count, and freed last.
    unsafe {
        let header = gguf_init_from_file(name.as_ptr(), gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() });
        if header.is_null() {
            // This clears ggml's logged error, which would otherwise pass for the cause of a later failure.
            llama_log::cause();
            return Ok(false);
        }
        let end = |index| {
            gguf_get_data_offset(header) + gguf_get_tensor_offset(header, index) + gguf_get_tensor_size(header, index)
        };
        let needed = (0..gguf_get_n_tensors(header)).map(end).max();
        gguf_free(header);
        Ok(needed.is_some_and(|needed| needed as u64 <= len))
    }
}
