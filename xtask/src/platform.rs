//! The machines that archives are built for, and the tools that build for each.

use crate::shell;
use crate::zig::Zig;
use anyhow::{Context, Result, ensure};
use htp_linker::Toolchain;
use std::env;
use std::path::PathBuf;
use std::process::Command;

/// The oldest glibc that the Linux archives run on: that of Debian 11 and Ubuntu 20.04, which many boards' images are.
pub const GLIBC: [u32; 2] = [2, 31];
/// Android 12, which is older than every phone with a Hexagon v73.
pub const ANDROID_API: &str = "31";
/// Phones from Android 15 on may have such pages. `.cargo/config.toml` asks the same of Rust's links.
pub const ANDROID_PAGE_BYTES: u64 = 16 << 10;

/// What ggml takes for granted on x86-64, unless it is cross-compiled.
const X86_FEATURES: [&str; 6] = ["GGML_SSE42", "GGML_AVX", "GGML_AVX2", "GGML_BMI2", "GGML_FMA", "GGML_F16C"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum System {
    Linux,
    Android,
    Windows,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Platform {
    /// Rust's name for it.
    pub triple: &'static str,
    pub system: System,
}

pub const X86_64_LINUX: Platform = Platform { triple: "x86_64-unknown-linux-gnu", system: System::Linux };
pub const AARCH64_LINUX: Platform = Platform { triple: "aarch64-unknown-linux-gnu", system: System::Linux };
pub const ANDROID: Platform = Platform { triple: "aarch64-linux-android", system: System::Android };
pub const X86_64_WINDOWS: Platform = Platform { triple: "x86_64-pc-windows-gnullvm", system: System::Windows };
pub const AARCH64_WINDOWS: Platform = Platform { triple: "aarch64-pc-windows-gnullvm", system: System::Windows };

impl Platform {
    pub const ALL: [Self; 5] = [X86_64_LINUX, AARCH64_LINUX, ANDROID, X86_64_WINDOWS, AARCH64_WINDOWS];

    /// Finds the platform of a target triple, or else this machine's.
    pub fn named(triple: Option<&str>) -> Result<Self> {
        let toolchain = Toolchain::find()?;
        let triple = triple.unwrap_or(toolchain.host());
        let found = Self::ALL.into_iter().find(|platform| platform.triple == triple);
        found.with_context(|| format!("there is no archive for {triple}; choose one with --target"))
    }

    pub fn processor(self) -> &'static str {
        self.triple.split('-').next().unwrap_or_default()
    }

    /// Where its release builds go.
    pub fn release_dir(self) -> PathBuf {
        foreign_dir().join(self.triple).join("release")
    }

    /// Makes the command `cargo SUBCOMMAND` for a release build for the platform, with a C compiler and a linker for it: the
    /// NDK's for Android, and otherwise Zig's. It fails if those cannot be had.
    pub fn cargo(self, subcommand: &str) -> Result<Command> {
        if self.system == System::Android {
            let mut command = self.cargo_without_tools(subcommand)?;
            use_ndk(&mut command)?;
            return Ok(command);
        }
        let mut command = Zig::get()?.cargo();
        command.arg(if subcommand == "build" { "zigbuild" } else { subcommand });
        self.set_target(&mut command, &format!("{}{}", self.triple, self.glibc_suffix()))?;
        // cargo-zigbuild asks for debug information, which would double the time.
        command.envs(["CFLAGS", "CXXFLAGS"].map(|name| (self.c_setting(name), "-g0")));
        if self.system == System::Windows {
            // bindgen would pass Rust's name for the target, which newer versions of libclang refuse.
            command.env("BINDGEN_EXTRA_CLANG_ARGS", format!("--target={}-pc-windows-gnu", self.processor()));
        }
        // llama-cpp-sys-2 hands these to CMake.
        command.envs(self.ggml_features().iter().map(|name| (name, "ON")));
        Ok(command)
    }

    /// A cargo command for release builds, for a caller that links nothing, or brings its own tools.
    pub fn cargo_without_tools(self, subcommand: &str) -> Result<Command> {
        let mut command = shell::cargo();
        self.set_target(command.arg(subcommand), self.triple)?;
        Ok(command)
    }

    /// Makes a cargo command build for the platform. `target` is its triple, to which Zig's builds add the version of glibc.
    /// If rustup has not installed the platform's standard library, the command builds one from source.
    fn set_target(self, cargo: &mut Command, target: &str) -> Result<()> {
        cargo.args(["--release", "--locked", "--target", target, "--target-dir"]).arg(foreign_dir());
        let toolchain = Toolchain::find()?;
        if !toolchain.has_standard_library(self.triple) {
            toolchain.use_source(cargo.arg("-Zbuild-std"))?;
        }
        Ok(())
    }

    /// The options that make CMake cross-compile ggml for the platform: with the NDK for Android, and otherwise with Zig.
    pub fn cmake_options(self) -> Result<Vec<String>> {
        let mut options = Vec::from_iter(self.ggml_features().iter().map(|name| format!("-D{name}=ON")));
        if self.system == System::Android {
            let toolchain = android_ndk()?.join("build/cmake/android.toolchain.cmake");
            options.push(format!("-DCMAKE_TOOLCHAIN_FILE={}", toolchain.display()));
            options.extend(["-DANDROID_ABI=arm64-v8a".into(), format!("-DANDROID_PLATFORM=android-{ANDROID_API}")]);
            let pages = |kind| format!("-DCMAKE_{kind}_LINKER_FLAGS=-Wl,-z,max-page-size={ANDROID_PAGE_BYTES}");
            options.extend(["EXE", "SHARED", "MODULE"].map(pages));
            return Ok(options);
        }
        let system = if self.system == System::Windows { "Windows" } else { "Linux" };
        options.push(format!("-DCMAKE_SYSTEM_NAME={system}"));
        options.push(format!("-DCMAKE_SYSTEM_PROCESSOR={}", self.processor()));
        // Zig's linker cannot list what it has read.
        options.push("-DCMAKE_LINK_DEPENDS_USE_LINKER=OFF".into());
        let zig = Zig::get()?;
        let target = format!("{}-{}-gnu{}", self.processor(), system.to_lowercase(), self.glibc_suffix());
        for (setting, tool) in [("C_COMPILER", "cc"), ("CXX_COMPILER", "c++"), ("AR", "ar"), ("RANLIB", "ranlib")] {
            options.push(format!("-DCMAKE_{setting}={}", zig.tool(tool, &target)?.display()));
        }
        Ok(options)
    }

    fn ggml_features(self) -> &'static [&'static str] {
        if self.processor() == "x86_64" { &X86_FEATURES } else { &[] }
    }

    /// The end of a target's name that tells Zig the version of glibc, such as `.2.31`.
    fn glibc_suffix(self) -> String {
        if self.system == System::Linux { format!(".{}.{}", GLIBC[0], GLIBC[1]) } else { String::new() }
    }

    /// The name of cargo's variable for one of the platform's settings.
    pub fn setting(self, name: &str) -> String {
        format!("CARGO_TARGET_{}_{name}", self.triple.replace('-', "_").to_uppercase())
    }

    /// The name of the variable that the `cc` and `bindgen` crates read for one of the platform's settings.
    pub fn c_setting(self, name: &str) -> String {
        format!("{name}_{}", self.triple.replace('-', "_"))
    }
}

/// Has a cargo command for Android take its compilers, its linker and bindgen's system headers from the NDK.
fn use_ndk(cargo: &mut Command) -> Result<()> {
    let ndk = android_ndk()?;
    let tools = ndk.join("toolchains/llvm/prebuilt/linux-x86_64");
    let clang = format!("{}{ANDROID_API}-clang", ANDROID.triple);
    let [cc, cxx, ar] = [&clang, &format!("{clang}++"), "llvm-ar"].map(|name| tools.join("bin").join(name));
    ensure!(shell::is_installed(&cxx), "{} is missing; is ANDROID_NDK an NDK for Linux?", cxx.display());

    cargo.env("ANDROID_NDK", &ndk).env("ANDROID_API_LEVEL", ANDROID_API).env(ANDROID.setting("LINKER"), &cc);
    cargo.envs([("CC", cc), ("CXX", cxx), ("AR", ar)].map(|(name, path)| (ANDROID.c_setting(name), path)));
    let headers = format!("--sysroot='{}'", tools.join("sysroot").display());
    cargo.env(ANDROID.c_setting("BINDGEN_EXTRA_CLANG_ARGS"), headers);
    Ok(())
}

fn android_ndk() -> Result<PathBuf> {
    let ndk = ["ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"].into_iter().find_map(env::var_os);
    Ok(ndk.context("a build for Android needs the NDK; set ANDROID_NDK to its directory")?.into())
}

/// The target directory for all platforms' builds. Building the standard library changes what build scripts see, so it would undo
/// the ordinary build if they shared a place.
fn foreign_dir() -> PathBuf {
    shell::release_dir().with_file_name("foreign")
}
