//! The licences of the crates that an archive's binaries link.

use crate::shell;
use anyhow::{Context, Result};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

/// What the names of files with a licence or a notice start with.
const FILE_NAMES: [&str; 4] = ["LICENSE", "LICENCE", "COPYING", "NOTICE"];

/// Makes one text with the licences of all the outside crates that `packages` link on the platform `triple`. A licence file
/// that several crates have is given once, under all their names.
pub fn of_crates(packages: &[&str], triple: &str) -> Result<String> {
    let mut tree = shell::cargo();
    tree.args([
        "tree",
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p}",
        "--target",
        triple,
    ]);
    let tree = shell::output(tree.args(packages.iter().flat_map(|package| ["--package", package])))?;
    // Each line starts with a name and a version.
    let linked = BTreeSet::from_iter(tree.lines().map(|line| Vec::from_iter(line.split(' ').take(2)).join(" ")));

    let metadata = shell::output(shell::cargo().args(["metadata", "--locked", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut list = String::new();
    let mut owners_by_text = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |key: &str| package[key].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        // The workspace's own crates have no `source`.
        if field("source").is_empty() || !linked.contains(&name) {
            continue;
        }
        writeln!(list, "{name}: {}; {}", field("license"), field("repository"))?;
        for text in texts_in(&Path::new(field("manifest_path")).with_file_name(""))? {
            owners_by_text.entry(text).or_default().push(name.clone());
        }
    }

    let mut whole = format!("hexrock's binaries link these crates. The texts of their licences follow.\n\n{list}");
    for (text, owners) in owners_by_text {
        write!(whole, "\n{}\n{}\n\n{text}", "=".repeat(80), owners.join(", "))?;
    }
    Ok(whole)
}

/// Reads the licence and notice files in a crate's folder. They are known by the starts of their names, in any case.
fn texts_in(folder: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        if path.is_file() && FILE_NAMES.iter().any(|start| name.starts_with(start)) {
            texts.push(std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?);
        }
    }
    Ok(texts)
}

#[cfg(test)]
mod tests {
    #[test]
    fn linked_crates_are_credited_and_build_tools_are_not() {
        let text = super::of_crates(&["fastrpc-idl"], "x86_64-unknown-linux-gnu").unwrap();
        assert!(text.contains("\nbytemuck v1.") && text.contains("Permission is hereby granted"), "{text}");
        assert!(!text.contains("\nsyn v") && !text.contains("\nfastrpc-idl v"), "{text}");
    }
}
