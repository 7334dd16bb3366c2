//! Why a run ends.

use crate::Arch;

/// Why [`Thread::run`](crate::Thread::run) returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop<E> {
    /// The cycle budget is spent.
    Budget,
    /// The bus called [`Issue::request_yield`](crate::Issue::request_yield).
    Yield,
    /// The PC is at this [`Fetch::HostCall`](crate::Fetch::HostCall) address. Do the function's work, then call
    /// [`Thread::return_from_call`](crate::Thread::return_from_call).
    HostCall(u32),
    /// The packet at `pc` failed. It may be partly done, so the thread cannot resume.
    Fault {
        /// The packet's address.
        pc: u32,
        /// What went wrong.
        fault: Fault<E>,
    },
}

/// What went wrong in a packet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault<E> {
    /// The bus refused a fetch or an access, or stopped on a [`Hazard`].
    #[error("{0}")]
    Bus(E),
    /// The packet cannot be executed.
    #[error("{0}")]
    Code(CodeError),
}

/// Why a packet cannot be executed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum CodeError {
    #[error("unknown instruction {word:#010x} at {address:#010x}")]
    Unknown { address: u32, word: u32 },
    #[error("`{text}` ({word:#010x} at {address:#010x}) is not simulated")]
    Unsupported { address: u32, word: u32, text: String },
    #[error("`{text}` at {address:#010x} needs {since}, but this chip is {chip}")]
    TooNew { address: u32, text: String, since: Arch, chip: Arch },
    #[error("`{text}` at {address:#010x} is an IEEE HVX instruction, which writes zeros on chips that lack that unit")]
    IeeeHvx { address: u32, text: String },
    #[error("illegal packet: {0}")]
    IllegalPacket(String),
    #[error("jump to an address that is not a multiple of 4")]
    MisalignedPc,
    #[error("the program executed `{0}`")]
    Trap(String),
}

/// A fault that the core detects and the [`Bus`](crate::Bus) may choose to tolerate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum Hazard {
    #[error("misaligned {size}-byte access at {address:#010x}")]
    Misaligned { address: u32, size: u32 },
    #[error(
        "a value is used as qfloat after the packet at {lost_at:#010x} copied or spilled it, losing its hidden bits"
    )]
    QfloatLostBits { lost_at: u32 },
    #[error("USR[17] is set, and v81's flushing of subnormal HVX inputs is not simulated")]
    FlushToZero,
    #[error("stack overflow: a new frame takes SP to {sp:#010x}, below FRAMELIMIT {limit:#010x}")]
    StackOverflow { sp: u32, limit: u32 },
}
