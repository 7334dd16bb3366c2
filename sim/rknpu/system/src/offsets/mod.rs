//! The offsets of the registers that the blocks read. Each name starts with its block:
//!
//! | Block | Job |
//! |---|---|
//! | CNA | Fetches features and weights into the banks of the CBUF |
//! | CORE | Multiplies and adds |
//! | DPU | Takes each sum through the output stage (BS, BN and EW), and writes it |
//! | RDMA | The DPU's reader, for its operands in memory |
//! | PPU, PPU_RDMA | Pooling, and its reader |
//!
//! The host library has a table of its own. The simulator depends on no product crate, so that it can test them.

pub mod rk3576;
pub mod rk3588;
