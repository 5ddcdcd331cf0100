//! The folder of what flashweld keeps between runs, all of which is safe to delete.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, DirEntry},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tempfile::NamedTempFile;

/// Replaces the user's cache folder.
pub const FOLDER_VARIABLE: &str = "FLASHWELD_CACHE";
/// How the name of a file starts until it is whole.
const PARTIAL_PREFIX: &str = ".partial-";
/// A write takes milliseconds, so the writer of a partial file of this age was killed.
const ABANDONED_AFTER: Duration = Duration::from_mins(10);

/// The folder, unless the user has none. It may not exist yet.
pub fn folder() -> Option<PathBuf> {
    let chosen = env::var_os(FOLDER_VARIABLE).filter(|value| !value.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("flashweld")))
}

/// Writes a file under another name and renames it, so that no reader sees half of it. Makes its folder if need be.
/// A process's first write to a folder removes what killed writers have left there.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    if SWEPT.lock().unwrap_or_else(PoisonError::into_inner).insert(folder.into()) {
        // Another process may be removing them too.
        let abandoned = fs::read_dir(folder).into_iter().flatten().flatten().filter(is_abandoned);
        abandoned.for_each(|file| _ = fs::remove_file(file.path()));
    }
    let mut file = NamedTempFile::with_prefix_in(PARTIAL_PREFIX, folder)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

fn is_abandoned(file: &DirEntry) -> bool {
    let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
    file.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX) && age().is_some_and(|age| age > ABANDONED_AFTER)
}

#[cfg(test)]
mod tests {
    use std::{fs::File, thread, time::SystemTime};

    use super::*;

    fn names(folder: &Path) -> BTreeSet<String> {
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn only_abandoned_partial_files_are_removed() {
        let (folder, now) = (tempfile::tempdir().unwrap(), SystemTime::now());
        let long_ago = now - 2 * ABANDONED_AFTER;
        for (name, time) in [(".partial-killed", long_ago), (".partial-running", now), ("old", long_ago)] {
            File::create(folder.path().join(name)).unwrap().set_modified(time).unwrap();
        }
        replace(&folder.path().join("new"), b"whole").unwrap();
        assert_eq!(names(folder.path()), [".partial-running", "new", "old"].map(String::from).into());
    }

    /// Windows refuses to replace a file that is being replaced.
    #[test]
    #[cfg(unix)]
    fn a_reader_among_writers_sees_only_whole_files() {
        let folder = tempfile::tempdir().unwrap();
        let (path, contents) = (&folder.path().join("entry"), |writer: u8| vec![writer; usize::from(writer) << 14]);
        thread::scope(|scope| {
            for writer in 1..=4 {
                scope.spawn(move || {
                    for _ in 0..25 {
                        replace(path, &contents(writer)).unwrap();
                        let seen = fs::read(path).unwrap();
                        assert!(seen == contents(seen[0]), "{} bytes of writer {}", seen.len(), seen[0]);
                    }
                });
            }
        });
        assert_eq!(names(folder.path()), ["entry".to_owned()].into());
    }
}
