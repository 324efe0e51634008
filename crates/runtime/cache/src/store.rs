//! Keeps the cache as a folder with a file for each entry. No process ever holds a lock.
//!
//! An entry appears by a rename, starts with a checksum, and has the time of its last use as that of its last change.
//! So that a write need not list the folder, it makes a tally file one byte longer for each block that it takes.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// The folder may hold other files too, and those are never touched.
const SUFFIX: &str = ".ferrox-entry";
const TALLY: &str = "ferrox-tally";
const BLOCK_BYTES: u64 = 4096;
const CHECKSUM_BYTES: usize = 16;

/// A hash of everything that an entry depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u128);

pub struct Store {
    folder: PathBuf,
    limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub entries: usize,
    pub bytes: u64,
}

struct Entry {
    path: PathBuf,
    used: SystemTime,
    blocks: u64,
}

impl Key {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Xxh3::new();
        for part in parts {
            hasher.update(&xxh3_128(part).to_le_bytes());
        }
        Self(hasher.digest128())
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.0.to_le_bytes()
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(u128::from_le_bytes(bytes))
    }

    /// It covers the key, so that one entry never passes for another.
    fn checksum(self, contents: &[u8]) -> [u8; CHECKSUM_BYTES] {
        Self::of(&[&self.to_bytes(), contents]).to_bytes()
    }
}

impl Store {
    /// The folder is made by the first write. `limit` is in bytes.
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self { folder, limit }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether an entry of this size would be kept. A larger one would push out too many others.
    pub fn admits(&self, bytes: usize) -> bool {
        bytes as u64 <= self.limit / 8
    }

    /// `None` if the entry is missing or damaged.
    pub fn get(&self, key: Key) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(key)).ok()?;
        let (mut checksum, mut contents) = ([0; CHECKSUM_BYTES], Vec::new());
        file.read_exact(&mut checksum).and_then(|()| file.read_to_end(&mut contents)).ok()?;
        // A folder that is read-only still serves.
        let _ = file.set_modified(SystemTime::now());
        (checksum == key.checksum(&contents)).then_some(contents)
    }

    /// Adds or replaces an entry, and removes those least recently used if the store is then too large.
    pub fn put(&self, key: Key, contents: &[u8]) -> io::Result<()> {
        if !self.admits(contents.len()) {
            return Ok(());
        }
        // Entries are code, so they are for their owner alone.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut tally = File::options().append(true).create(true).open(self.folder.join(TALLY))?;
        let blocks = blocks((CHECKSUM_BYTES + contents.len()) as u64);
        tally.write_all(&vec![0; blocks as usize])?;

        // With the same suffix, what a killed process leaves behind is in time removed like any entry.
        let mut file = tempfile::Builder::new().prefix("new-").suffix(SUFFIX).tempfile_in(&self.folder)?;
        file.write_all(&key.checksum(contents))?;
        file.write_all(contents)?;
        match file.persist(self.path(key)) {
            // Another process has cleared the store meanwhile.
            Err(failure) if failure.error.kind() == io::ErrorKind::NotFound => return Ok(()),
            renamed => renamed?.set_modified(SystemTime::now())?,
        }

        let counted = tally.metadata()?.len();
        let is_new_tally = counted == blocks;
        if is_new_tally || counted > self.limit / BLOCK_BYTES {
            let kept = self.shrink_to(self.limit / BLOCK_BYTES * 3 / 4)?;
            tally.set_len(kept + tally.metadata()?.len().saturating_sub(counted))?;
        }
        Ok(())
    }

    pub fn usage(&self) -> io::Result<Usage> {
        let entries = self.entries()?;
        Ok(Usage { entries: entries.len(), bytes: entries.iter().map(|entry| entry.blocks * BLOCK_BYTES).sum() })
    }

    pub fn clear(&self) -> io::Result<()> {
        self.shrink_to(0)?;
        remove(&self.folder.join(TALLY))
    }

    /// Returns how many blocks are left.
    fn shrink_to(&self, most_blocks: u64) -> io::Result<u64> {
        let mut entries = self.entries()?;
        entries.sort_unstable_by_key(|entry| entry.used);
        let mut blocks = entries.iter().map(|entry| entry.blocks).sum();
        for entry in entries {
            if blocks <= most_blocks {
                break;
            }
            remove(&entry.path)?;
            blocks -= entry.blocks;
        }
        Ok(blocks)
    }

    fn entries(&self) -> io::Result<Vec<Entry>> {
        let listing = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        let entry = |file: fs::DirEntry| {
            file.file_name().to_str()?.strip_suffix(SUFFIX)?;
            let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
            Some(Entry { path: file.path(), used: metadata.modified().ok()?, blocks: blocks(metadata.len()) })
        };
        Ok(listing.flatten().filter_map(entry).collect())
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{:032x}{SUFFIX}", key.0))
    }
}

fn blocks(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK_BYTES).max(1)
}

/// Another process may have been first.
fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn store(blocks: u64) -> (tempfile::TempDir, Store) {
        let parent = tempfile::tempdir().unwrap();
        let store = Store::new(parent.path().join("cache"), blocks * BLOCK_BYTES);
        (parent, store)
    }

    fn key(number: u8) -> Key {
        Key::of(&[&[number]])
    }

    #[test]
    fn a_key_knows_where_its_parts_end() {
        assert_ne!(Key::of(&[b"ab", b"c"]), Key::of(&[b"a", b"bc"]));
    }

    #[test]
    fn a_damaged_entry_is_missing_until_it_is_written_again() {
        let (_parent, store) = store(16);
        store.put(key(0), b"other").unwrap();
        let other = fs::read(store.path(key(0))).unwrap();
        store.put(key(1), b"contents").unwrap();
        let whole = fs::read(store.path(key(1))).unwrap();
        let altered = [&whole[..whole.len() - 1], b"?"].concat();
        for damaged in [&[][..], &whole[..20], &altered, &other] {
            store.put(key(1), b"contents").unwrap();
            assert_eq!(store.get(key(1)).unwrap(), b"contents");
            fs::write(store.path(key(1)), damaged).unwrap();
            assert_eq!(store.get(key(1)), None);
        }
    }

    #[test]
    fn the_least_recently_used_go_first() {
        let (_parent, store) = store(16);
        for number in 0..100 {
            store.put(key(number), &[number]).unwrap();
            assert!(store.get(key(0)).is_some() && store.usage().unwrap().bytes <= store.limit());
        }
        assert_eq!([1, 80, 90, 99].map(|number| store.get(key(number)).is_some()), [false, false, true, true]);
        store.put(key(100), &[0; 3 * BLOCK_BYTES as usize]).unwrap();
        assert_eq!(store.get(key(100)), None);
    }

    #[test]
    fn clearing_spares_other_files() {
        let (_parent, store) = store(16);
        store.clear().unwrap();
        store.put(key(0), b"").unwrap();
        fs::write(store.folder().join("notes"), "").unwrap();
        assert_eq!(store.usage().unwrap(), Usage { entries: 1, bytes: BLOCK_BYTES });
        store.clear().unwrap();
        let names: Vec<_> = fs::read_dir(store.folder()).unwrap().map(|file| file.unwrap().file_name()).collect();
        assert_eq!(names, ["notes"]);
    }

    #[test]
    fn writers_that_race_and_evict_never_give_a_wrong_entry() {
        let (_parent, store) = store(16);
        let work = || {
            for number in (0..20).cycle().take(200) {
                store.put(key(number), &[number; 5000]).unwrap();
                assert!(store.get(key(number / 2)).is_none_or(|contents| contents == [number / 2; 5000]));
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert!(store.usage().unwrap().bytes <= 2 * store.limit());
    }
}
