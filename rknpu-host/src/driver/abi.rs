//! The requests of both drivers, from `rknpu_ioctl.h` 0.9.8 and Linux's `rocket_accel.h` and `drm.h`.

use bytemuck::{Pod, Zeroable};
use std::mem::offset_of;

/// The argument of an ioctl.
pub trait Request: Pod {
    const NAME: &str;
    const NUMBER: u32;
}

/// The letter of all DRM requests.
pub const DRM_TYPE: u8 = b'd';
/// Whether the caller only writes the argument, or reads it back too.
const WRITE: u32 = 1;
const READ_WRITE: u32 = 3;

/// Linux's `_IOC`.
const fn request_number(direction: u32, size: usize, index: u32) -> u32 {
    direction << 30 | (size as u32) << 16 | (DRM_TYPE as u32) << 8 | index
}

/// Declares C structures, and asserts every offset, size and ioctl number against the published value.
macro_rules! structures {
    ($($name:ident, $size:literal $(, $direction:ident $index:literal = $number:literal $label:literal)?
        { $($offset:literal $field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }
        const _: () = assert!(size_of::<$name>() == $size $(&& offset_of!($name, $field) == $offset)*);
        $(
            impl Request for $name {
                const NAME: &str = $label;
                const NUMBER: u32 = request_number($direction, size_of::<$name>(), $index);
            }
            const _: () = assert!($name::NUMBER == $number);
        )?
    )*};
}

structures! {
    Version, 64, READ_WRITE 0x00 = 0xc040_6400 "DRM_IOCTL_VERSION" {
        0 numbers: [i32; 4], 16 name_len: u64, 24 name: u64, 32 date_len: u64, 40 date: u64, 48 desc_len: u64, 56 desc: u64
    }
    GemClose, 8, WRITE 0x09 = 0x4008_6409 "DRM_IOCTL_GEM_CLOSE" { 0 handle: u32, 4 pad: u32 }

    Action, 8, READ_WRITE 0x40 = 0xc008_6440 "RKNPU_ACTION" { 0 action: u32, 4 value: u32 }
    Submit, 104, READ_WRITE 0x41 = 0xc068_6441 "RKNPU_SUBMIT" {
        0 flags: u32, 4 timeout_ms: u32, 8 task_start: u32, 12 task_number: u32, 16 task_counter: u32, 20 priority: i32,
        24 task_object: u64, 32 domain: u32, 36 reserved: u32, 40 task_base: u64, 48 elapsed_ns: i64, 56 core_mask: u32,
        60 fence_fd: i32, 64 start_and_count: [[u32; 2]; 5]
    }
    MemCreate, 48, READ_WRITE 0x42 = 0xc030_6442 "RKNPU_MEM_CREATE" {
        0 handle: u32, 4 flags: u32, 8 size: u64, 16 object: u64, 24 address: u64, 32 sram_size: u64, 40 domain: u32,
        44 core_mask: u32
    }
    MemMap, 16, READ_WRITE 0x43 = 0xc010_6443 "RKNPU_MEM_MAP" { 0 handle: u32, 4 reserved: u32, 8 offset: u64 }
    MemDestroy, 16, READ_WRITE 0x44 = 0xc010_6444 "RKNPU_MEM_DESTROY" { 0 handle: u32, 4 reserved: u32, 8 object: u64 }
    MemSync, 32, READ_WRITE 0x45 = 0xc020_6445 "RKNPU_MEM_SYNC" {
        0 flags: u32, 4 reserved: u32, 8 object: u64, 16 offset: u64, 24 size: u64
    }
    Descriptor, 40 {
        0 flags: u32, 4 op_index: u32, 8 enable_mask: u32, 12 int_mask: u32, 16 int_clear: u32, 20 int_status: u32,
        24 writes: u32, 28 offset: u32, 32 program: u64
    }

    CreateBo, 24, READ_WRITE 0x40 = 0xc018_6440 "ROCKET_CREATE_BO" {
        0 size: u32, 4 handle: u32, 8 address: u64, 16 offset: u64
    }
    SubmitJobs, 24, WRITE 0x41 = 0x4018_6441 "ROCKET_SUBMIT" {
        0 jobs: u64, 8 job_count: u32, 12 job_size: u32, 16 reserved: u64
    }
    PrepBo, 16, WRITE 0x42 = 0x4010_6442 "ROCKET_PREP_BO" { 0 handle: u32, 4 reserved: u32, 8 deadline_ns: i64 }
    FiniBo, 8, WRITE 0x43 = 0x4008_6443 "ROCKET_FINI_BO" { 0 handle: u32, 4 reserved: u32 }
    RocketJob, 40 {
        0 tasks: u64, 8 inputs: u64, 16 outputs: u64, 24 task_count: u32, 28 task_size: u32, 32 input_count: u32,
        36 output_count: u32
    }
    RocketTask, 8 { 0 program: u32, 4 words: u32 }
}

impl Submit {
    /// Which of `start_and_count` a core takes its tasks from. A job on all three cores has the last three.
    pub fn slot(core_mask: u32, core: usize) -> usize {
        if core_mask == 0b111 { core + 2 } else { core }
    }
}

/// A pointer as the drivers take it.
pub fn pointer<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}
