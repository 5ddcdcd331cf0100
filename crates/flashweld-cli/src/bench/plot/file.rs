//! The file that `--plot` names.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A path that could be written when it was checked. What it holds stays until [`SvgFile::write`] has succeeded.
pub struct SvgFile(PathBuf);

impl SvgFile {
    /// Refuses now what would otherwise fail after the minutes of a benchmark.
    pub fn check(path: &Path) -> Result<Self> {
        let check = || {
            // This also keeps a misplaced argument from replacing a model.
            let is_svg = path.to_string_lossy().to_lowercase().ends_with(".svg");
            ensure!(is_svg, "a plot's name must end in .svg");
            let file = match fs::canonicalize(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Self(std::path::absolute(path)?),
                existing => {
                    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
                    File::options().append(true).open(path)?;
                    Self(existing?)
                }
            };
            file.start()?;
            Ok(file)
        };
        check().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn write(&self, svg: &str) -> Result<()> {
        let write = || {
            let mut partial = self.start()?;
            partial.write_all(svg.as_bytes())?;
            anyhow::Ok(partial.persist(&self.0).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", self.0.display()))
    }

    /// A file beside this one, with the permissions of any new file, which is removed when it is dropped.
    fn start(&self) -> Result<NamedTempFile> {
        let folder = self.0.parent().context("it is in no folder")?;
        Ok(tempfile::Builder::new().prefix(".flashweld-").make_in(folder, |name| File::create_new(name))?)
    }
}
