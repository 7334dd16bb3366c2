//! The shared objects that other programs load: in an unpacked archive, or where cargo has built them.

use anyhow::{Context, Result, ensure};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A shared object's place in an archive's `lib`, and cargo's name for it.
#[derive(Clone, Copy)]
pub struct Library(pub &'static str, pub &'static str);

/// The directories to look in.
pub struct Plugins(Vec<PathBuf>);

impl Plugins {
    /// `dir`, or else the places around this program.
    pub fn find(dir: Option<&Path>) -> Result<Self> {
        Ok(Self(match dir {
            Some(dir) => vec![std::path::absolute(dir)?],
            None => {
                let own = env::current_exe()
                    .context("cannot find this program's own file; give --plugins")?
                    .with_file_name("");
                vec![own.with_file_name("lib"), own]
            }
        }))
    }

    /// The file of a library.
    pub fn path(&self, Library(shipped, built): Library) -> Result<PathBuf> {
        let mut places = self.0.iter().flat_map(|dir| [dir.join(shipped), dir.join(built)]);
        places.find(|path| path.is_file()).with_context(|| {
            format!(
                "there is no {shipped} in {}. In hexrock's source, `cargo xtask dist --llama-cpp DIR` builds an archive for \
                 the llama.cpp in DIR: use the hexrock in that, or give its `lib` as --plugins",
                self.0[0].display()
            )
        })
    }

    /// Has a program load a library before all others. That list cannot have a path with a space, so it gets a bare name.
    pub fn preload(&self, library: Library, command: &mut Command) -> Result<()> {
        let path = self.path(library)?;
        let dir = path.with_file_name("");
        ensure!(
            !dir.to_string_lossy().contains([':', ';']),
            "the system's loader cannot take {}, whose name has `:` or `;`",
            dir.display()
        );
        prepend(command, "LD_LIBRARY_PATH", &dir);
        prepend(command, "LD_PRELOAD", path.file_name().unwrap_or_default().as_ref());
        Ok(())
    }
}

/// Puts an entry at the front of one of the loader's lists.
fn prepend(command: &mut Command, variable: &str, entry: &Path) {
    let mut list = entry.as_os_str().to_owned();
    let set = command.get_envs().find(|(name, _)| *name == variable).and_then(|(_, list)| list.map(PathBuf::from));
    list.extend(
        set.or_else(|| crate::files::variable(variable))
            .into_iter()
            .flat_map(|rest| [":".into(), rest.into_os_string()]),
    );
    command.env(variable, list);
}
