//! User DMA between shared memory and VTCM. Each thread has an engine, and so a [`Queue`], of its own.
//!
//! Transfers bypass the caches, and ops move all tensor data this way, so a batch leaves no tensor dirty in them.

mod carrier;
mod feed;
mod pipeline;
mod queue;
mod requests;
mod ring;

pub use carrier::Carrier;
pub use feed::{Feed, FeedRequest, Loan, Pieces};
pub use pipeline::{Stage, stream};
pub use queue::{Lines, Queue, Rows, Transfers};
pub use requests::{FeedRequests, LookAhead};
pub use ring::{Direction, Ring};
