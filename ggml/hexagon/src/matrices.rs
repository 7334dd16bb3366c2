//! A second ggml device on the first NPU, for a program that gives no layers to a device that it does not know.
//!
//! node-llama-cpp knows Metal, Vulkan and CUDA. But llama.cpp offers the weights of the CPU's layers to every accelerator, so this
//! one takes their matrices. All else stays on the CPU, beside its cache.

use crate::device::HtpDevice;
use ggml_backend::{Backend, Device, DeviceInfo, Kind, Memory, Op, Refusal, Result, Tensor};

/// The library of node-llama-cpp that calls llama.cpp.
const NODE_ADDON: &str = "/llama-addon.node";

/// Whether this process has loaded node-llama-cpp.
pub fn is_needed() -> bool {
    let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&mappings).contains(NODE_ADDON)
}

/// The NPU as an accelerator that takes only products with its own weights.
pub struct Matrices(pub HtpDevice);

impl Device for Matrices {
    /// The device's own description, under another name and as an accelerator that offers no host memory. It is a *separate*
    /// one, which reads only its own buffers, where a plain one reads any host memory. llama.cpp offers every accelerator the
    /// weights of the layers that are on the CPU.
    fn info(&self) -> DeviceInfo {
        let info = self.0.info();
        DeviceInfo {
            name: format!("{}-matrices", info.name),
            kind: Kind::SeparateAccelerator,
            host_buffer_type: None,
            ..info
        }
    }

    fn memory(&self) -> Memory {
        self.0.memory()
    }

    /// Takes a product whose weights, its first source, lie in this device's memory, if the DSP can compute it. This device
    /// serves a program that keeps its layers on the CPU, so all else stays there.
    fn supports_op(&self, node: Tensor) -> Result<(), Refusal> {
        let npu = self.0.npu()?;
        let is_product = matches!(node.op(), Op::MUL_MAT | Op::MUL_MAT_ID);
        if !is_product || !node.src(0).is_some_and(|weights| npu.holds(weights)) {
            return Err("it is not a product of this device's weights".into());
        }
        npu.takes(node)
    }

    fn open(&self) -> Result<Box<dyn Backend>> {
        self.0.open()
    }
}
