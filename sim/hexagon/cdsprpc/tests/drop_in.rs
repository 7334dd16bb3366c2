//! The shared library, loaded as a FastRPC program would. Each case reruns this program with its own environment.

use std::process::Command;

use serde_json::Value;

const CHILD: &str = "DROP_IN_TEST_CHILD";

/// Prints the status of the architecture query, and its answer.
fn query() {
    let path = std::env::current_exe().unwrap().with_file_name(libloading::library_filename("cdsprpc_sim"));
    let mut request = [3u32, 6, 0];
    // SAFETY: this is the function's signature, and request 2 takes these 12 bytes.
    let status = unsafe {
        let library = libloading::Library::new(path).unwrap();
        let control = library.get::<unsafe extern "C" fn(u32, *mut [u32; 3], u32) -> i32>(b"remote_handle_control");
        control.unwrap()(2, &mut request, 12)
    };
    eprintln!("status {status}, v{:x}", request[2] & 0xFF);
}

fn run(settings: &[(&str, &str)]) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("HEXROCK_SIM")) {
        command.env_remove(name);
    }
    let output = command.arg("--nocapture").env(CHILD, "1").envs(settings.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_environment_chooses_the_chip_and_the_report() {
    if std::env::var_os(CHILD).is_some() {
        return query();
    }
    assert_eq!(run(&[]), "status 0, v79\n");

    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("stats.json");
    let settings = [("HEXROCK_SIM", "v73-no-fp16-hmx"), ("HEXROCK_SIM_STATS", path.to_str().unwrap())];
    assert_eq!(run(&settings), "status 0, v73\n");
    let report: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert!(report["chip"] == "v73-no-fp16-hmx" && report["packets"] == 0 && report["calibrated"] == false, "{report}");

    let refusals = [
        ("HEXROCK_SIM", "v99", "unknown chip"),
        ("HEXROCK_SIM_SEED", "-1", "HEXROCK_SIM_SEED=-1"),
        ("HEXROCK_SIM_WARN", "scalar-vtcm,other", "unknown check \"other\""),
        ("HEXROCK_SIM_HVX", "40", "hvx_units is 40"),
    ];
    for (name, value, why) in refusals {
        let text = run(&[(name, value)]);
        assert!(text.contains(why) && text.contains("status -1"), "{text}");
    }
}
