//! The folder of what flashweld keeps between runs, all of which is safe to delete.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// Replaces the user's cache folder.
pub const FOLDER_VARIABLE: &str = "FLASHWELD_CACHE";

/// The folder, unless the user has none. It may not exist yet.
pub fn folder() -> Option<PathBuf> {
    let chosen = env::var_os(FOLDER_VARIABLE).filter(|value| !value.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("flashweld")))
}

/// Writes a file under another name and renames it, so that no reader sees half of it. Makes its folder if need be.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}
