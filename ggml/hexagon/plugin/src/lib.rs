//! `libggml-hexagon.so`: the `HTP` backend on the system's FastRPC driver.
//!
//! It is a crate of its own so that programs can link several backends, of which each plug-in exports one symbol.

use ggml_backend::Registry;
use ggml_hexagon::{Devices, Htp, LOG_PREFIX, REGISTRY_NAME};
use htp_host::{Driver, Error, Options};
use std::path::{Path, PathBuf};

ggml_backend::plugin!(LOG_PREFIX, registry);

fn registry() -> Registry {
    match open() {
        // ggml may use a plug-in's devices until the process ends.
        Ok(htp) => Box::leak(Box::new(htp)).registry(),
        Err(error) => {
            log::warn!("no device: {error}");
            Registry::new(REGISTRY_NAME, Vec::new())
        }
    }
}

fn open() -> Result<Htp, Error> {
    let mut options = Options::from_env()?;
    if let Some(dir) = own_path().as_deref().and_then(Path::parent) {
        let beside = [dir.to_owned(), dir.join("lib"), dir.with_file_name("lib")];
        options.library_dirs.extend(beside.into_iter().filter(|dir| dir.is_dir()));
    }
    Htp::open(Driver::load()?, options, &Devices::from_env()?)
}

#[cfg(unix)]
fn own_path() -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: zeros are a valid `Dl_info`, and on success the name is the loader's own terminated string.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_path as *const libc::c_void, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    std::path::absolute(OsStr::from_bytes(name.to_bytes())).ok()
}

/// On Windows, llama.cpp's libraries lie beside its programs.
#[cfg(not(unix))]
fn own_path() -> Option<PathBuf> {
    std::env::current_exe().ok()
}
