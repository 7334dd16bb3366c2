//! Finds the device node, and refuses chips and drivers that are not ours before anything is sent to them.

use super::{Driver, Node, abi, vendor};
use crate::regcmd::Dialect;
use crate::{Chip, Error, Kernel, Result};
use std::io::ErrorKind;
use std::sync::Arc;

const DEVICE_TREE: &str = "/proc/device-tree/compatible";

/// The nodes of each kind that are tried.
const NODES_PER_KIND: usize = 16;
/// Earlier versions of the vendor's driver lay their requests out differently.
const OLDEST_VERSION: u32 = 906;
/// The vendor's usual clock, for a driver that does not tell.
const VENDOR_CLOCK_HZ: u32 = 1_000_000_000;

/// A supported NPU.
pub struct Found {
    pub(super) node: Arc<Node>,
    pub path: String,
    pub driver: Driver,
    pub chip: Chip,
    pub clock_hz: u32,
}

impl Found {
    /// The blocks that its products program.
    pub fn dialect(&self) -> Dialect {
        match (self.chip, self.driver) {
            (Chip::Rk3576, _) => Dialect::Rk3576,
            (_, Driver::Rocket) => Dialect::WithRdma,
            (_, Driver::Vendor { .. }) => Dialect::Short,
        }
    }
}

/// Finds the first device node that belongs to `rknpu` or `rocket`, and identifies its NPU.
pub fn probe(kernel: &Arc<dyn Kernel>) -> Result<Found> {
    // Card nodes come first, as time-outs have been reported on the render node.
    // Each kind is the stem of a path, and the number of its first node.
    let families = [("/dev/dri/card", 0), ("/dev/dri/renderD", 128), ("/dev/accel/accel", 0)];
    // Why a node that may be the NPU's would not open, and a note on one that is probably a GPU's.
    let mut obstacle = None;
    let mut other_node = String::new();
    for path in families
        .iter()
        .flat_map(|&(stem, first)| (first..first + NODES_PER_KIND).map(move |index| format!("{stem}{index}")))
    {
        match Node::open(kernel, &path) {
            Ok(node) => match driver_name(&node).as_deref() {
                Some("rknpu") => return identify(node, path, true),
                Some("rocket") => return identify(node, path, false),
                _ => {}
            },
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if !may_be_npu(&**kernel, &path) => {
                other_node = format!(" ({path} could not be asked: {error})")
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let remedy = "join the group that owns it (render or video)";
                obstacle = Some(Error::NoAccess(format!("cannot open {path}: {error}; {remedy}")))
            }
            Err(cause) => obstacle = obstacle.or(Some(Error::System { call: "opening the NPU's device node", cause })),
        }
    }

    // There is none to use. Give the most helpful reason.
    if !matches!(Node::open(kernel, "/dev/rknpu"), Err(error) if error.kind() == ErrorKind::NotFound) {
        return Err(Error::Unsupported(
            "the driver was built for DMA heaps (/dev/rknpu); build it with DRM GEM".into(),
        ));
    }
    let none = "no node in /dev/dri or /dev/accel belongs to the rknpu or rocket driver";
    Err(obstacle.unwrap_or(Error::NoDevice(format!("{none}{other_node}"))))
}

/// The file in which the kernel names a node's driver and device.
fn uevent_of(path: &str) -> String {
    path.replace("/dev/dri", "/sys/class/drm").replace("/dev/accel", "/sys/class/accel") + "/device/uevent"
}

/// Whether a device node that would not open may be the NPU's, and not a GPU's. Its uevent file in `/sys` tells. Where that
/// cannot be read, it is enough that the device tree names a Rockchip chip.
fn may_be_npu(kernel: &dyn Kernel, path: &str) -> bool {
    let text = |file: &str| kernel.read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    match text(&uevent_of(path)) {
        // `rocket` makes one device, `rknn`, for all cores.
        Ok(uevent) => ["rknpu", "rknn"].iter().any(|name| uevent.contains(name)),
        Err(_) => text(DEVICE_TREE).is_ok_and(|names| Chip::named_in(&names).is_some()),
    }
}

/// The name of a DRM node's driver. It is `None` if the request fails, or the name is too long to be one of ours.
fn driver_name(node: &Node) -> Option<String> {
    let mut name = [0u8; 16];
    let request =
        abi::Version { name_len: name.len() as u64, name: abi::pointer(name.as_mut_ptr()), ..Default::default() };
    // SAFETY: the one pointer is to `name`, with its length.
    let answer = unsafe { node.call(request) }.ok()?;
    String::from_utf8(name.get(..answer.name_len as usize)?.to_vec()).ok()
}

/// Finds the chip, and refuses it or its driver unless they are supported. `is_vendor` says that the driver is `rknpu`, and
/// not `rocket`.
fn identify(node: Arc<Node>, path: String, is_vendor: bool) -> Result<Found> {
    let unsupported = |why| Err(Error::Unsupported(why));
    // Containers hide the device tree, but not the node's uevent, which names the chip under the vendor's driver.
    let files = [uevent_of(&path), DEVICE_TREE.into()];
    let named = |file: &String| Chip::named_in(&String::from_utf8_lossy(&node.kernel.read(file).ok()?));
    // Under `rocket` the uevent is skipped.
    let chip = match files[usize::from(!is_vendor)..].iter().find_map(named) {
        Some(chip) if !chip.precisions().is_empty() => chip,
        Some(chip) => return unsupported(format!("{path} is an {chip}, whose registers are not established")),
        None => {
            let needed = "an RK3588 or RK3576 is needed";
            return unsupported(format!("{} is unreadable or names no known chip; {needed}", files[1]));
        }
    };
    if !is_vendor {
        return Ok(Found { node, path, driver: Driver::Rocket, chip, clock_hz: chip.rocket_clock_hz() });
    }
    if !chip.runs_under_vendor() {
        return unsupported(format!("the {chip} is established only under the rocket driver, and {path} is rknpu's"));
    }
    let version = vendor::action(&node, vendor::DRIVER_VERSION)?;
    let driver = Driver::Vendor { version };
    if version < OLDEST_VERSION {
        return unsupported(format!(
            "the driver is {driver}, whose requests differ; update the kernel to 0.9.6 or later"
        ));
    }
    if vendor::action(&node, vendor::IOMMU_ENABLED)? == 0 {
        return unsupported("the NPU's IOMMU is off in the device tree, and large buffers need it".into());
    }
    let clock_hz = Some(vendor::action(&node, vendor::CLOCK)?).filter(|&hz| hz > 0).unwrap_or(VENDOR_CLOCK_HZ);
    Ok(Found { node, path, driver, chip, clock_hz })
}
