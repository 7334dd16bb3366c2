//! Runs the build script of `hexagon-sdk-sys` as cargo would, with `HEXAGON_SDK_ROOT` naming the stand-in headers or a spoiled
//! copy. This package is the one that turns its check on.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// The script's errors and warnings, after replacing `from` with `to` in the headers.
fn check_with(from: &str, to: &str) -> String {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("incs")).unwrap();
    for header in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../hexagon-sdk-sys/stand-in/incs")).unwrap().flatten()
    {
        let text = fs::read_to_string(header.path()).unwrap().replace(from, to);
        fs::write(root.path().join("incs").join(header.file_name()), text).unwrap();
    }
    let host = env!("SDK_CHECK_HOST");
    let output = Command::new(env!("SDK_CHECK_SCRIPT"))
        .envs([("HEXAGON_SDK_ROOT", root.path()), ("OUT_DIR", root.path())])
        .envs([("HOST", host), ("TARGET", host), ("OPT_LEVEL", "0"), ("DEBUG", "false")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let said = String::from_utf8_lossy(&output.stdout);
    said.lines().filter(|line| line.starts_with("cargo::error=") || line.starts_with("cargo::warning=")).collect()
}

#[test]
fn the_stand_ins_agree_with_every_declaration() {
    assert_eq!(check_with("", ""), "");
}

#[test]
fn each_kind_of_wrong_header_is_caught_on_each_side() {
    for (from, to, expected) in [
        ("uint32_t flags, size_t size", "uint32_t flags, int size", "host: rpcmem_alloc2 is"),
        ("qurt_sleep(unsigned long long", "qurt_sleep(unsigned", "DSP: qurt_sleep is fn(int64) here, fn(int32) there"),
        ("hmx_lock(unsigned id)", "hmx_lock(unsigned id, void *p)", "DSP: compute_resource_hmx_lock is"),
        ("const char *file, int line);", "const char *file, int line, ...);", "DSP: HAP_debug is"),
        ("FASTRPC_GET_URI = 15", "FASTRPC_GET_URI = 16", "host: FASTRPC_GET_URI is 0xf here, 0x10 there"),
        ("HAP_power_set_HMX = 13", "HAP_power_set_HMX = 11", "DSP: HAP_power_set_HMX is"),
        ("0x80000400", "0x80000800", "DSP: AEE_EBADPARM is"),
        ("attribute_ID, capability", "capability, attribute_ID", "offsetof(struct remote_dsp_capability, capability)"),
        ("uint32 reserved[3]", "uint32 reserved[4]", "offsetof(HAP_power_dcvs_v3_payload, set_bus_params)"),
        ("uint64 opaque[32]", "uint64 opaque[33]", "sizeof(compute_res_attr_t)"),
        ("#include \"qurt_hvx.h\"", "#include \"missing.h\"", "missing.h"),
    ] {
        let said = check_with(from, to);
        assert!(said.starts_with("cargo::error=") && said.contains(expected), "{to}: {said}");
    }
}

#[test]
fn a_name_that_the_headers_lack_is_only_a_warning() {
    let said = check_with("int qurt_hvx_unlock(void);", "");
    assert_eq!(said, "cargo::warning=not in the SDK's headers, so not checked: qurt_hvx_unlock");
}
