//! Compiled kernels on disk. An entry is named by the hash of all that went into it, and starts with a checksum.

use std::{fs, io, path::PathBuf};

use flashweld_core::cache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

pub(super) struct Cache {
    folder: PathBuf,
}

fn checksum(key: &str, image: &[u8]) -> [u8; 16] {
    xxh3_128_with_seed(image, xxh3_64(key.as_bytes())).to_le_bytes()
}

impl Cache {
    pub fn for_user() -> Option<Self> {
        Some(Self { folder: cache::folder()?.join("kernels") })
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{:032x}", xxh3_128(key.as_bytes())))
    }

    /// The entry, unless it is missing or damaged.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(key)).ok()?;
        let (stored, image) = entry.split_first_chunk()?;
        (*stored == checksum(key, image)).then(|| image.to_vec())
    }

    pub fn put(&self, key: &str, image: &[u8]) -> io::Result<()> {
        cache::replace(&self.path(key), &[&checksum(key, image), image].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache { folder: root.path().join("kernels") };
        assert_eq!(cache.get("key"), None);
        cache.put("other", b"other image").unwrap();
        cache.put("key", b"image").unwrap();
        let good = fs::read(cache.path("key")).unwrap();
        let mut flipped = good.clone();
        *flipped.last_mut().unwrap() ^= 1;
        let misplaced = fs::read(cache.path("other")).unwrap();
        for damaged in [&[][..], &good[..good.len() - 1], &flipped, &misplaced] {
            fs::write(cache.path("key"), damaged).unwrap();
            assert_eq!(cache.get("key"), None);
            cache.put("key", b"image").unwrap();
            assert_eq!(cache.get("key").unwrap(), b"image");
        }
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 2);
    }
}
