//! The commands that the manual shows must agree on their dependencies' features, or each compiles them again.

use std::collections::BTreeSet;
use std::process::Command;

/// A line for each crate that cargo would compile for a `selection` of packages, with its features. A crate that build scripts
/// use with other features has two.
fn crates_with_features(selection: &[&str]) -> BTreeSet<String> {
    let output = Command::new(env!("CARGO"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["tree", "--locked", "--prefix=none", "--format={p} with [{f}]"])
        .args(selection)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    // A star marks a crate whose dependencies were listed earlier.
    tree.lines().map(|line| line.trim_end_matches(" (*)").to_owned()).collect()
}

#[test]
fn single_packages_reuse_what_the_whole_workspace_compiles() {
    let of_tests = crates_with_features(&["--workspace", "--edges=normal,build,dev"]);
    let (program, with_tests) = ("--edges=normal,build", "--edges=normal,build,dev");
    for (package, edges) in
        [("hexrock", program), ("xtask", program), ("htp-host", with_tests), ("hexagon-sim", with_tests)]
    {
        let of_package = crates_with_features(&["--package", package, edges]);
        assert!(of_package.iter().any(|line| line.starts_with("workspace-hack ")), "{of_package:#?}");
        let again = Vec::from_iter(of_package.difference(&of_tests));
        assert!(
            again.is_empty(),
            "{package} has these with fewer features; add the rest to workspace-hack: {again:#?}"
        );
    }
}
