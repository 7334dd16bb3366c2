//! A shared-library build of ggml, with llama.cpp's unmodified `test-backend-ops`.
//!
//! Both are built once into the user's cache, as they take minutes and depend on nothing in the checkout.

use crate::{shell, sources};
use anyhow::{Context, Result};
use ggml_source::Tree;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const PROJECT: &str = r#"cmake_minimum_required(VERSION 3.14)
project(backend-ops C CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
find_package(Threads REQUIRED)
add_subdirectory("${GGML_TREE}" ggml)
add_executable(test-backend-ops "${TEST_SOURCE}")
target_compile_options(test-backend-ops PRIVATE -O1)
target_link_libraries(test-backend-ops ggml Threads::Threads)
"#;

const OPTIONS: &str = "-DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_OPENMP=OFF -DGGML_NATIVE=OFF \
    -DGGML_LLAMAFILE=OFF -DGGML_CPU_REPACK=OFF";

/// A finished build.
pub struct Build {
    /// Holds `libggml.so`, `libggml-base.so`, `libggml-cpu.so` and the test program.
    pub bin_dir: PathBuf,
}

impl Build {
    /// Builds `tree`'s libraries and the test program, unless that has been done.
    pub fn of(tree: &Tree) -> Result<Self> {
        Self::make(tree, "all")
    }

    /// Builds `tree`'s libraries without the test program, which takes as long as all the rest.
    pub fn libraries_of(tree: &Tree) -> Result<Self> {
        Self::make(tree, "ggml")
    }

    /// Builds the CMake target `target` from ggml's source `tree`, in the cache. `PROJECT` is the text of a CMake project that
    /// has ggml's shared libraries and `test-backend-ops`.
    fn make(tree: &Tree, target: &str) -> Result<Self> {
        // The test program's source is the tree's own, if it has one.
        let own_tests = [tree.dir.join("tests"), tree.dir.with_file_name("tests")];
        let test_source = match own_tests.iter().map(|dir| dir.join("test-backend-ops.cpp")).find(|file| file.exists())
        {
            Some(file) => file,
            None => sources::llama_cpp_with_tests()?.join("tests/test-backend-ops.cpp"),
        };
        let dir = dir_for(&format!("ggml-{}", tree.version), (&tree.dir, PROJECT))?;
        let _lock = lock(&dir)?;
        let build = dir.join("build");
        let project = dir.join("CMakeLists.txt");
        if !project.exists() {
            fs::write(project, PROJECT)?;
        }
        let places =
            [format!("-DGGML_TREE={}", tree.dir.display()), format!("-DTEST_SOURCE={}", test_source.display())];
        let options = OPTIONS.split_whitespace().chain(places.iter().map(String::as_str));
        cmake(&dir, &build, &Vec::from_iter(options), &[target])?;
        Ok(Self { bin_dir: build.join("bin") })
    }

    /// `test-backend-ops`, set to load the plug-in at `plugin`.
    pub fn test_backend_ops(&self, plugin: &Path) -> Command {
        let mut command = Command::new(self.bin_dir.join("test-backend-ops"));
        // ggml also loads any plug-in that it finds in the working directory.
        command.env("GGML_BACKEND_PATH", plugin).current_dir(&self.bin_dir);
        command
    }
}

/// Brings some targets of a CMake project up to date in `build`. The options count only the first time.
pub fn cmake(source: &Path, build: &Path, options: &[&str], targets: &[&str]) -> Result<()> {
    if !build.join("Makefile").exists() {
        eprintln!("Building in {}, which takes some minutes", build.display());
        shell::output(
            Command::new("cmake").args(["-G", "Unix Makefiles", "-S"]).arg(source).arg("-B").arg(build).args(options),
        )?;
    }
    let jobs = std::thread::available_parallelism()?.to_string();
    shell::output(Command::new("cmake").arg("--build").arg(build).args(["--parallel", &jobs, "--target"]).args(targets))
        .map(drop)
}

/// The place in the cache for what is made from these inputs.
pub fn dir_for(kind: &str, inputs: impl Hash) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    Ok(cache_dir()?.join(format!("{kind}-{:016x}", hasher.finish())))
}

/// Where tasks keep what they fetch and build from other projects.
pub fn cache_dir() -> Result<PathBuf> {
    Ok(hexrock_cache::root()?.join("xtask"))
}

/// Creates `dir`, and takes the lock that keeps other `cargo xtask` processes out of it, waiting if need be. The lock is held
/// until the returned file is dropped.
pub fn lock(dir: &Path) -> Result<File> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let file = File::create(dir.join("lock"))?;
    if file.try_lock().is_err() {
        eprintln!("Waiting for another task that works in {}", dir.display());
        file.lock()?;
    }
    Ok(file)
}
