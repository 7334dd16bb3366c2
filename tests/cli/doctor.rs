//! `hexrock doctor`.

use crate::support::child::{Preload, built_library};
use crate::support::program::{Run, hexrock};
use serde_json::Value;
use std::process::Command;

/// The checks that did not pass, as `name:status`. Each failure and warning must come with advice.
fn findings(report: &Value) -> String {
    let others = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] != "passed");
    let describe = |check: &Value| {
        assert!(
            check["status"] == "skipped" || (check["meaning"].is_string() && check["remedy"].is_string()),
            "{check:#}"
        );
        format!("{}:{}", check["name"], check["status"]).replace('"', "")
    };
    // Whether there are device files depends on the machine.
    Vec::from_iter(others.filter(|check| check["name"] != "permissions").map(describe)).join(" ")
}

fn names(report: &Value) -> String {
    Vec::from_iter(report["checks"].as_array().unwrap().iter().map(|check| check["name"].as_str().unwrap())).join(" ")
}

/// On what it takes for a real driver.
fn on_chip(chip: &str) -> Command {
    let mut command = hexrock("doctor");
    command.preload(&["cdsprpc_sim"]).env("HEXROCK_SIM", chip);
    command
}

/// `cargo run` has that directory on the library path.
#[test]
fn what_cargo_has_built_does_not_pass_for_a_driver() {
    let built = built_library("cdsprpc_sim").with_file_name("");
    let report = hexrock("doctor").env("LD_LIBRARY_PATH", built).json_with_status(1);
    assert!(report["target"].is_null(), "{report:#}");
}

#[test]
fn every_simulator_is_healthy() {
    let hexagon = htp_libs::LIBRARIES.iter().map(|library| format!("sim:v{}", library.version));
    for target in hexagon.chain(["sim:x-elite", "sim:rk3588", "sim:rk3588-rocket", "sim:rk3576"].map(String::from)) {
        let report = hexrock(&format!("doctor --target {target}")).json();
        let engines = match target.as_str() {
            "sim:rk3576" => "cores int8",
            name if name.contains("rk") => "cores fp16 int8 w4a8",
            _ => "library transport dma hvx hmx-fp16 hmx-int8",
        };
        assert_eq!(names(&report), format!("driver permissions chip {engines} benchmark"));
        let expected = if target == "sim:v68" { "hmx-fp16:warning" } else { "" };
        assert!(
            findings(&report) == expected && report["simulated"] == true && report.to_string().contains("(modelled"),
            "{report:#}"
        );
    }
}

#[test]
fn the_transport_is_named_with_its_reason() {
    let transport = |command: &mut Command| {
        let report = command.json();
        let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == "transport");
        check.unwrap()["detail"].as_str().unwrap().to_owned()
    };
    assert_eq!(transport(&mut on_chip("v73")), "dspqueue");
    assert_eq!(transport(on_chip("x-elite").env("HEXROCK_SIM_PLATFORM", "windows")), "dspqueue");
    assert!(transport(&mut on_chip("x-elite")).starts_with("plain calls, since the firmware has a Queue Monitor"));
    assert!(
        transport(hexrock("doctor --target sim:v73").env("HEXROCK_SIM_QUEUES", "silent")).contains("did not answer")
    );
    hexrock("run --target sim:v73").env("HEXROCK_SIM_QUEUES", "deaf").fails(1, &["HEXROCK_SIM_QUEUES=deaf", "silent"]);
}

#[test]
fn either_kind_of_npu_is_found() {
    assert_eq!(on_chip("v79").json()["target"], "htp");
    let report = hexrock("doctor").preload(&["rknpu_sim_preload"]).json();
    assert!(report["target"] == "rknpu" && findings(&report).is_empty(), "{report:#}");
}

#[test]
fn a_machine_without_one_gets_both_reasons() {
    let report = hexrock("doctor").preload(&["rknpu_sim_preload"]).env("RKNPU_SIM_DRIVER", "none").json_with_status(1);
    assert!(report["target"].is_null() && findings(&report) == "driver:failed driver:failed", "{report:#}");
    hexrock("doctor --target cpu").fails(2, &["cpu"]);
}

#[test]
fn each_ailment_is_named() {
    for (chip, variable, value, status, expected) in [
        ("v73-no-fp16-hmx", "HEXROCK_SIM_SEED", "0", 0, "hmx-fp16:warning"),
        ("v79", "HEXROCK_SIM_HMX", "0", 0, "hmx-fp16:skipped hmx-int8:skipped"),
        ("v79", "GGML_HEXAGON_ARCH", "66", 1, "chip:failed"),
        ("v73", "GGML_HEXAGON_ARCH", "many", 1, "settings:failed"),
        ("v79", "GGML_HEXAGON_LIBHTP_DIR", "/no/such/dir", 1, "library:failed"),
    ] {
        assert_eq!(findings(&on_chip(chip).env(variable, value).json_with_status(status)), expected, "{variable}");
    }
    let report = hexrock("doctor --target sim:rk3588").env("GGML_RKNPU_CORE_MASK", "9").json_with_status(1);
    assert_eq!(findings(&report), "settings:failed");
}

#[test]
fn a_setting_that_stops_a_model_fails_the_doctor() {
    for (name, value, expected) in [
        ("DEVICES", "GPU0", "settings:failed"),
        ("NDEV", "0", "settings:failed"),
        ("OPFILTER", "(", "settings:failed"),
        ("MBUF", "large", "settings:failed"),
        ("NHVX", "many", "settings:failed"),
        // The chip has one NPU, with room for four processes.
        ("DEVICES", "HTP1", "devices:failed"),
        ("DEVICES", "HTP0[0-1]", "devices:failed"),
        ("DEVICES", "5", "devices:failed"),
    ] {
        let variable = format!("GGML_HEXAGON_{name}");
        let report = on_chip("v79").env(&variable, value).json_with_status(1);
        assert_eq!(findings(&report), expected, "{variable}={value}");
    }
}

#[test]
fn every_npu_of_the_devices_is_examined() {
    const OF_AN_NPU: &str = "library transport dma hvx hmx-fp16 hmx-int8 benchmark";
    let examine = |devices| on_chip("v79").env("HEXROCK_SIM_NPUS", "2").env("GGML_HEXAGON_DEVICES", devices).json();
    for devices in ["HTP1", "HTP0[0-1:0],HTP1[0-1:1]"] {
        let report = examine(devices);
        assert_eq!(names(&report), format!("driver permissions chip {OF_AN_NPU} devices {OF_AN_NPU}"));
        let last = report["checks"].as_array().unwrap().last().unwrap();
        assert!(findings(&report).is_empty() && last["detail"].as_str().unwrap().starts_with("NPU 1: "), "{report:#}");
    }
    let report = examine("HTP0,GPU0");
    assert_eq!(names(&report), format!("driver permissions chip {OF_AN_NPU} devices"));
    assert_eq!(findings(&report), "devices:warning");
}

#[test]
fn a_crash_is_laid_to_the_check_that_met_it() {
    let crash_at = |call: usize| {
        let outcome = on_chip("v79").env("HEXROCK_SIM_INJECT", format!("crash@{call}")).arg("--json").outcome();
        let found = findings(&serde_json::from_str(&outcome.stdout).unwrap());
        assert_eq!(outcome.status, Some((!found.is_empty()).into()), "{outcome:#?}");
        found
    };
    // A process that dies while the session opens is replaced, and so is no finding.
    let mut met = Vec::from_iter((12..76).step_by(6).map(crash_at).skip_while(String::is_empty));
    met.dedup();
    assert!(met.len() >= 4 && met.iter().all(|found| found.ends_with(":failed") && !found.contains(' ')), "{met:?}");
}

#[test]
fn the_report_has_none_of_the_users_directories() {
    let home = tempfile::Builder::new().prefix("Zoë Smith").tempdir().unwrap();
    std::fs::write(home.path().join("file"), "").unwrap();
    for (variable, value) in [
        ("GGML_HEXAGON_LIBHTP_DIR", home.path().join("libraries")),
        ("GGML_HEXAGON_LIBHTP_DIR", "relative/Smith".into()),
        ("HEXROCK_CACHE", home.path().join("file")),
        ("HOME", home.path().join("file")),
    ] {
        let doctor = || {
            let mut command = hexrock("doctor --target sim:v79");
            command.env_clear().env(variable, &value).current_dir(&home);
            command
        };
        assert!(doctor().outcome().stdout.contains("Smith"), "{variable}");
        let report = doctor().json_with_status(1);
        assert!(!report.to_string().contains("Smith"), "{report:#}");
    }
}
