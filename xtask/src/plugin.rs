//! Our plug-ins, built and laid out as a user would install them, each with its simulator.

use crate::{dsp, shell};
use anyhow::{Context, Result, bail};
use htp_linker::Arch;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// What a llama.cpp program needs in order to use a simulated NPU.
pub struct Plugin {
    /// The shared object, for `GGML_BACKEND_PATH`.
    pub path: PathBuf,
    /// The name of its ggml device.
    pub device: String,
    /// The variables that put the simulator in the driver's place.
    pub environment: Vec<(&'static str, OsString)>,
}

impl Plugin {
    /// Builds the plug-in and the simulator for a target such as `sim:v79`, into `target/release/plugins`.
    pub fn for_target(target: &str) -> Result<Self> {
        let dir = shell::release_dir().join("plugins");
        match target.strip_prefix("sim:") {
            Some("rk3588") => rockchip(&dir, "rknpu"),
            Some("rk3588-rocket") => rockchip(&dir, "rocket"),
            Some("rk3576") => rockchip(&dir, "rocket-rk3576"),
            Some(chip) => hexagon(&dir, chip),
            None => bail!("{target} is not a simulated target such as sim:v79"),
        }
    }

    /// The same Hexagon backend, on another simulated SoC. It must have that one's library.
    pub fn on_soc(&self, soc: &str) -> Self {
        let mut environment = self.environment.clone();
        // The later of two values counts.
        environment.push(("HEXROCK_SIM", soc.into()));
        Self { path: self.path.clone(), device: self.device.clone(), environment }
    }

    /// Has the Hexagon plug-in join `npus` simulated NPUs into one ggml device, whose name gives their range, as `HTP0[0-3]`
    /// does. With one NPU, or for the Rockchip plug-in, nothing changes.
    pub fn on_npus(mut self, npus: u8) -> Self {
        if npus > 1 && self.device == "HTP0" {
            self.device = format!("HTP0[0-{}]", npus - 1);
            let variables = [("GGML_HEXAGON_DEVICES", self.device.clone()), ("HEXROCK_SIM_NPUS", npus.to_string())];
            self.environment.extend(variables.map(|(name, value)| (name, value.into())));
        }
        self
    }
}

/// Builds the Hexagon plug-in, its DSP libraries and the simulated driver into `dir`. `chip` is a target's name without
/// `sim:`, which is a version such as `v79` or an SoC such as `x-elite`.
fn hexagon(dir: &Path, chip: &str) -> Result<Plugin> {
    // A name that starts with a version needs only that DSP library. Which version an SoC has is the simulator's knowledge, so
    // any other name gets them all. The simulator refuses it later if it is no SoC's.
    let named = chip.split('-').next().and_then(|version| version.parse().ok());
    let archs = named.map_or(Arch::ALL.to_vec(), |arch| vec![arch]);
    let path = dir.join("libggml-hexagon.so");
    let driver_dir = dir.join("simulator");
    build_libraries(&[("ggml-hexagon-plugin", &path), ("cdsprpc-sim", &driver_dir.join("libcdsprpc.so"))])?;
    dsp::builder()?.build_all(&archs, dir)?;
    let environment = vec![("LD_LIBRARY_PATH", driver_dir.into()), ("HEXROCK_SIM", chip.into())];
    Ok(Plugin { path, device: "HTP0".into(), environment })
}

/// Builds the Rockchip plug-in and its simulator into `dir`. `driver` names the kernel driver and board to simulate. The NPU
/// is made to take every product that it can, decode included.
fn rockchip(dir: &Path, driver: &str) -> Result<Plugin> {
    let path = dir.join("libggml-rknpu.so");
    let board = dir.join("simulator/librknpu_sim_preload.so");
    build_libraries(&[("ggml-rknpu-plugin", &path), ("rknpu-sim-preload", &board)])?;
    let environment =
        vec![("LD_PRELOAD", board.into()), ("RKNPU_SIM_DRIVER", driver.into()), ("GGML_RKNPU_PLACEMENT", "npu".into())];
    Ok(Plugin { path, device: "RKNPU".into(), environment })
}

/// For each pair of a cargo package and a path, builds the package's shared object and copies it to that path.
pub fn build_libraries(libraries: &[(&str, &Path)]) -> Result<()> {
    let packages = libraries.iter().flat_map(|&(package, _)| ["--package", package]);
    let mut cargo = shell::cargo();
    cargo.args(["build", "--release", "--quiet"]).args(packages);
    // With `hexrock` in the set, dependencies get the features that they have in the tests, and are not built again.
    cargo.arg("--package=hexrock");
    shell::run(&mut cargo)?;
    for (package, path) in libraries {
        let built = shell::release_dir().join(format!("lib{}.so", package.replace('-', "_")));
        // A program may still have the old file mapped, so it is replaced and not overwritten.
        let fresh = path.with_extension(std::process::id().to_string());
        fs::create_dir_all(path.with_file_name(""))?;
        fs::copy(&built, &fresh).with_context(|| format!("cannot copy {}", built.display()))?;
        fs::rename(fresh, path)?;
    }
    Ok(())
}
