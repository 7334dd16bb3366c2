//! FastRPC's error codes, as `AEEStdErr.h` of qualcomm/fastrpc numbers them on the host.

pub const SUCCESS: i32 = 0;
pub const FAILED: i32 = 0x01;
pub const NO_MEMORY: i32 = 0x02;
pub const UNABLE_TO_LOAD: i32 = 0x06;
pub const EXPIRED: i32 = 0x0c;
/// In the DSP's form, the call's process met an exception.
pub const BAD_STATE: i32 = 0x0d;
pub const BAD_PARAMETER: i32 = 0x0e;
pub const UNSUPPORTED: i32 = 0x14;
pub const ALREADY: i32 = 0x1a;
pub const BUSY: i32 = 0x20;
pub const NO_SUCH_SYMBOL: i32 = 0x42;
pub const NO_SUCH_MAP: i32 = 0x48;
pub const NOT_INITIALISED: i32 = 0x6b;
pub const NO_SESSION: i32 = 0x8a;
/// Any `errno` that has no code of its own, such as `EINTR`.
pub const RPC: i32 = 0x200;
/// The DSP process is gone.
pub const NO_SUCH: i32 = 39;
/// The queue's DSP process is gone.
pub const INTERRUPTED: i32 = 46;
/// The DSP process died during the call.
pub const CONNECTION_RESET: i32 = 104;
pub const WOULD_BLOCK: i32 = 516;

/// What the DSP adds to most codes.
const DSP_OFFSET: i32 = 0x8000_0400_u32 as i32;

/// The DSP's form of a code.
pub const fn on_dsp(code: i32) -> i32 {
    match code {
        SUCCESS | NO_SUCH | INTERRUPTED | CONNECTION_RESET | WOULD_BLOCK => code,
        _ => code | DSP_OFFSET,
    }
}
