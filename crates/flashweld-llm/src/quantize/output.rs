//! A file that appears whole or not at all.

use std::{
    fs::File,
    io::{self, ErrorKind, Seek, SeekFrom, Write},
    path::{Path, PathBuf, is_separator},
    sync::{Mutex, PoisonError},
};

use tempfile::TempPath;

use crate::{Error, Result, error::ensure};

/// It is written under another name beside its own, and removed if it is dropped unfinished.
pub(super) struct Output<'a> {
    path: &'a Path,
    len: usize,
    file: Mutex<File>,
    partial: TempPath,
}

/// Refuses a path that is one of `inputs` by any name, or that a finished file must not take the place of.
pub(super) fn require_apart(path: &Path, inputs: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let no_file = || Error::malformed(path, "is not a regular file: give the name of a file to write");
    // Renaming to a folder's name would fail only after all the work.
    ensure!(!path.to_string_lossy().ends_with(is_separator), no_file());
    let Ok(existing) = path.metadata() else { return Ok(()) };
    ensure!(existing.is_file(), no_file());
    let is_output = |input: PathBuf| input.is_file() && same_file::is_same_file(input, path).unwrap_or(false);
    ensure!(
        !inputs.into_iter().any(is_output),
        Error::malformed(path, "is a file of the model that is being quantized: give the output another name")
    );
    Ok(())
}

impl<'a> Output<'a> {
    /// Starts a file of `len` zeros.
    pub fn create(path: &'a Path, len: usize) -> Result<Self> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // Made by hand, it gets the permissions of any new file.
        let made = tempfile::Builder::new()
            .prefix(".flashweld-")
            .suffix(".partial")
            .make_in(folder, |name| File::create_new(name));
        let (file, partial) = made.map_err(|cause| failed(path, len, &cause))?.into_parts();
        reserve(&file, len as u64).map_err(|cause| failed(path, len, &cause))?;
        Ok(Self { path, len, file: Mutex::new(file), partial })
    }

    /// Where it is until it is finished.
    pub fn partial_path(&self) -> &Path {
        &self.partial
    }

    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let written = file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(bytes));
        written.map_err(|cause| failed(self.path, self.len, &cause))
    }

    /// Waits for the disk, and gives the file its name.
    pub fn finish(self) -> Result<()> {
        let synced = self.file.into_inner().unwrap_or_else(PoisonError::into_inner).sync_all();
        let named = synced.and_then(|()| self.partial.persist(self.path).map_err(|failure| failure.error));
        named.map_err(|cause| failed(self.path, self.len, &cause))
    }
}

/// Where the system can set the space aside, a disk that is too small fails now and not after minutes of work.
fn reserve(file: &File, len: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len) {
        Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::NOSYS | rustix::io::Errno::INVAL) => {}
        outcome => outcome?,
    }
    file.set_len(len)
}

fn failed(path: &Path, len: usize, cause: &io::Error) -> Error {
    let remedy = match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            format!("it needs {:.1} MB, so make room or write to another disk", len as f64 / 1e6)
        }
        _ => "choose a folder that exists and that you may write to".into(),
    };
    Error::Io {
        path: path.into(),
        cause: io::Error::new(cause.kind(), format!("cannot be written: {cause}; {remedy}")),
    }
}
