//! `cargo xtask encodings`: writes the Hexagon decoder's tables from LLVM's.

mod departures;
mod line;
mod tablegen;

use crate::{shell, sources};
use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use tablegen::Sources;

const DIRECTORY: &str = "sim/hexagon/core/src/decode/encodings";

const HEADER: &str = "\
# Derived from the Hexagon target of LLVM 22, part of the LLVM Project; see NOTICE.
# SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
# Do not edit: `cargo xtask encodings` writes this file. ../table.rs explains the columns.
";

#[derive(clap::Args)]
pub struct Args {
    /// A checkout of llvm-project, or its llvm/lib/Target/Hexagon. By default, Debian's source of LLVM 22 is fetched.
    #[arg(long, value_name = "DIR")]
    llvm: Option<PathBuf>,
    /// Write nothing, and fail if a table would change.
    #[arg(long)]
    check: bool,
}

/// Makes the Hexagon decoder's tables of encodings from LLVM's source, prints the lines that differ from those in the
/// checkout, and writes them there. With `--check` it writes nothing, and fails if any differ.
pub fn run(args: &Args) -> Result<()> {
    let hexagon = match &args.llvm {
        Some(dir) if dir.join(sources::LLVM_HEXAGON).is_dir() => dir.join(sources::LLVM_HEXAGON),
        Some(dir) => dir.clone(),
        None => sources::llvm_hexagon()?,
    };
    let tables = tables(&hexagon).with_context(|| format!("cannot make the tables from {}", hexagon.display()))?;

    let dir = shell::workspace_root().join(DIRECTORY);
    let mut changed = 0;
    for (name, lines) in &tables {
        let path = dir.join(name);
        let new = format!("{HEADER}{}\n", Vec::from_iter(lines.iter().map(String::as_str)).join("\n"));
        let old = fs::read_to_string(&path).unwrap_or_default();
        println!("{name}: {} encodings, {}", lines.len(), if old == new { "the same" } else { "different" });
        if old != new {
            changed += 1;
            print_lines_only_in(&old, &new, '-');
            print_lines_only_in(&new, &old, '+');
            if !args.check {
                fs::write(&path, new).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
    }
    ensure!(!args.check || changed == 0, "{changed} of the tables would change; run `cargo xtask encodings`");
    Ok(())
}

/// Makes the decoder's tables from `hexagon`, the directory of LLVM's Hexagon target. It gives each table's lines, one for
/// each instruction, by the name of its file.
fn tables(hexagon: &Path) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let sources = Sources::read(hexagon)?;
    let itineraries = line::VERSIONS.map(|version| sources.itineraries(version));
    let itineraries = itineraries.into_iter().collect::<Result<Vec<_>>>()?;

    // Every table starts empty, so that one for which LLVM's files have no instruction is noticed below.
    let mut tables = BTreeMap::from(line::TABLES.map(|name| (name, BTreeSet::new())));
    for instruction in sources.instructions()?.iter().filter(|instruction| !departures::is_left_out(instruction)) {
        let context = || format!("cannot make a line for {}", instruction.name);
        let table = line::table(instruction).with_context(context)?;
        tables.entry(table).or_default().insert(line::line(instruction, &itineraries).with_context(context)?);
    }
    let file = |(name, lines): (&str, BTreeSet<String>)| {
        ensure!(!lines.is_empty(), "no instruction belongs in the table {name}");
        Ok((format!("{name}.txt"), lines))
    };
    tables.into_iter().map(file).collect()
}

fn print_lines_only_in(text: &str, other: &str, mark: char) {
    let other = BTreeSet::from_iter(other.lines());
    text.lines().filter(|line| !other.contains(line)).for_each(|line| println!("{mark} {line}"));
}
