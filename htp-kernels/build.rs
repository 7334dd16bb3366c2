//! Has `htp-packer` write the inner loops of quantised products.

use std::path::PathBuf;
use std::{env, fs, io};

/// Writes the packer's loops into `OUT_DIR`, from where `hvx/loops.rs` and `hvx/sweeps.rs` include them. On any target
/// but Hexagon the crate is empty, and needs none.
fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "hexagon") {
        let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
        fs::write(folder.join("loops.rs"), htp_packer::source())?;
        fs::write(folder.join("sweeps.rs"), htp_packer::source_of_sweeps())?;
    }
    Ok(())
}
