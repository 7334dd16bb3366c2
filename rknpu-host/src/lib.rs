//! Matrix products on the NPUs of the RK3588 and the RK3576, through raw register commands and either Linux driver.
//!
//! A product is C\[M,N\] = A\[M,K\] × Bᵀ, where B is given as N rows of K, as model files store it. Any M, K and N
//! will do: padding, tiling and the use of three cores are internal. A [pipeline](Device::pipeline) takes rows through
//! many products, with the caller's [passes](row) between them, and [attention](Device::attend) keeps its cache on the
//! device. A [`Block`] chains products with activations and element-wise ops in one submit.
//!
//! Inside, a call goes down through these modules:
//!
//! | Module | Job |
//! |---|---|
//! | `batch`, `pipeline`, `attention` | The three kinds of call. Each says what its rows are, and what the host does with them |
//! | `plan` | Cuts the products into tasks, and orders the host's work and the NPU's. [`cost`] prices the result |
//! | `execute` | Runs a plan: encodes rows (`encode`, `simd`), writes programs ([`regcmd`]) and adds up sums |
//! | `job` | Validates a core's programs, runs them, and retries after a failure |
//! | `memory`, `scratch`, `driver` | Buffers, and the requests of the two kernel drivers |
//!
//! ```no_run
//! use rknpu_host::{Device, Layout, Matrix, Options, Precision};
//!
//! let device = Device::open(&Options::default())?;
//! let (a, b, mut c) = (vec![1.0; 8 * 100], vec![0.5; 50 * 100], vec![0.0; 8 * 50]);
//! let weights = device.upload(Matrix::f32(&b, 100)?, Precision::Fp16, Layout::Prefill)?;
//! device.matmul(Matrix::f32(&a, 100)?, &weights, &mut c[..])?;
//! assert_eq!(c[0], 50.0);
//! # Ok::<(), rknpu_host::Error>(())
//! ```

mod attention;
mod batch;
mod big_cores;
mod block;
mod chip;
pub mod cost;
mod device;
mod driver;
mod encode;
mod error;
mod execute;
mod float;
mod int4;
mod job;
mod kernel;
mod local;
mod memory;
mod pipeline;
mod plan;
mod product;
pub mod regcmd;
mod replay;
pub mod row;
mod scratch;
mod simd;
mod threads;
mod trace;
mod weights;

pub use attention::{Attention, Cache, Cached, Heads, Mask};
pub use block::{Activation, Block, Norm, Table};
pub use chip::{Chip, Precision, Tile};
pub use device::{Device, Info, Options};
pub use driver::{Driver, Ram};
pub use error::{Error, Result};
pub use kernel::{Kernel, Linux};
pub use pipeline::{Row, Stage};
pub use plan::{Layout, MAX_DEPTH};
pub use product::{Matrix, Output, Product, Right};
pub use replay::{Banks, Replay};
pub use trace::Tracer;
pub use weights::Weights;

/// The most cores of any chip.
const CORES: usize = 3;
