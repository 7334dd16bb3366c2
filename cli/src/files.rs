//! The cache directory, text files, and files that appear whole or not at all.

use anyhow::{Context, Result, ensure};
use std::env;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The value of an environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The directory in which programs keep their caches.
pub fn user_cache() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// A directory of our cache, created if need be.
pub fn cache_dir(name: &str) -> Result<PathBuf> {
    let cache = variable("HEXROCK_CACHE").or_else(|| Some(user_cache()?.join("hexrock")));
    let dir = std::path::absolute(cache.context("there is no home directory; set HEXROCK_CACHE")?)?.join(name);
    fs::create_dir_all(&dir)
        .with_context(|| format!("cannot create the cache {} (HEXROCK_CACHE chooses another)", dir.display()))?;
    Ok(dir)
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= limit, "it is longer than {} MiB", limit >> 20);
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads UTF-8 text, without a byte-order mark and with CRLF as LF.
pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read(path, 16 << 20)?).ok();
    let text = text.with_context(|| format!("cannot read {}: it is not UTF-8 text", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n"))
}

/// A file that gets its name only when it is complete.
///
/// On Linux it has no name at all until then, so not even a killed process leaves anything behind. Where the file
/// system cannot do that, it has a hidden temporary name.
pub enum Staged {
    #[cfg(target_os = "linux")]
    Nameless(File),
    Hidden(tempfile::NamedTempFile),
}

impl Staged {
    /// An empty file in `dir`.
    pub fn new(dir: &Path) -> Result<Self> {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{Mode, OFlags, open};
            let file = open(dir, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::from(0o644));
            if let Some(staged) = file.ok().map(|file| Self::Nameless(file.into())).filter(|it| it.path().exists()) {
                return Ok(staged);
            }
        }
        tempfile::NamedTempFile::new_in(dir)
            .map(Self::Hidden)
            .with_context(|| format!("cannot write in {}", dir.display()))
    }

    /// An empty file that can [replace](Self::replace) `path`.
    pub fn for_output(path: &Path) -> Result<Self> {
        let is_other = fs::metadata(path).is_ok_and(|found| !found.is_file());
        ensure!(!is_other && path.file_name().is_some(), "cannot write {}: it is not a file", path.display());
        Self::new(path.parent().filter(|dir| *dir != "").unwrap_or(Path::new(".")))
    }

    /// Gives it the name of a file that may exist. That one stays until this one is whole.
    pub fn replace(self, path: &Path) -> Result<()> {
        match self.file().sync_all().and_then(|()| fs::remove_file(path)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot replace {}", path.display()))
            }
            _ => self.publish(path),
        }
    }

    pub fn file(&self) -> &File {
        match self {
            #[cfg(target_os = "linux")]
            Self::Nameless(file) => file,
            Self::Hidden(file) => file.as_file(),
        }
    }

    /// A path by which this process can open it meanwhile.
    pub fn path(&self) -> PathBuf {
        match self {
            #[cfg(target_os = "linux")]
            Self::Nameless(file) => format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into(),
            Self::Hidden(file) => file.path().to_owned(),
        }
    }

    /// Gives it a name in its directory. If another process got there first, that one's file stays.
    pub fn publish(self, path: &Path) -> Result<()> {
        let named = self.file().sync_all().and_then(|()| match self {
            #[cfg(target_os = "linux")]
            Self::Nameless(_) => {
                use rustix::fs::{AtFlags, CWD, linkat};
                linkat(CWD, self.path(), CWD, path, AtFlags::SYMLINK_FOLLOW).map_err(io::Error::from)
            }
            Self::Hidden(file) => file.persist(path).map(drop).map_err(io::Error::from),
        });
        match named {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            named => named.with_context(|| format!("cannot write {}", path.display())),
        }
    }
}
