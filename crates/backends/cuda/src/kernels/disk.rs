//! Machine code in the cache on disk, by the text of each kernel.
//!
//! A batch is stored under the key of its first kernel, and the entry of each other kernel holds that key.

use std::{fs, io};

use ferrox_cache::{Key, Store};
use itertools::{Itertools, izip};
use prost::Message;

use super::batch::Source;
use crate::driver::Version;

/// Its first line has the driver's exact release, which the driver's API does not give.
const DRIVER_RELEASE: &str = "/proc/driver/nvidia/version";

/// All but the text that decides a kernel's machine code.
#[derive(Clone, Copy)]
pub struct Assembler(Key);

#[derive(Message)]
struct Entry {
    #[prost(bytes = "vec", optional, tag = 1)]
    elsewhere: Option<Vec<u8>>,
    #[prost(string, repeated, tag = 2)]
    names: Vec<String>,
    #[prost(string, repeated, tag = 3)]
    texts: Vec<String>,
    #[prost(bytes = "vec", tag = 4)]
    cubin: Vec<u8>,
    #[prost(uint32, repeated, tag = 5)]
    shared_bytes: Vec<u32>,
}

impl Assembler {
    pub fn new(card: &str, driver: Version) -> Self {
        let identity = format!("kernel {} {card} {}.{}", env!("CARGO_PKG_VERSION"), driver.0, driver.1);
        let release = fs::read_to_string(DRIVER_RELEASE).unwrap_or_default();
        Self(Key::of(&[identity.as_bytes(), release.lines().next().unwrap_or_default().as_bytes()]))
    }

    /// The sources and the cubin of a batch that has this kernel.
    pub fn find(self, store: &Store, ptx: &str) -> Option<(Vec<Source>, Vec<u8>)> {
        let read = |key| Entry::decode(&store.get(key)?[..]).ok();
        let mut entry = read(self.key(ptx))?;
        if let Some(key) = entry.elsewhere {
            entry = read(Key::from_bytes(key.try_into().ok()?))?;
        }
        // Another batch with the same first kernel may have taken the place of the one that was meant.
        entry.texts.iter().find(|text| *text == ptx)?;
        let sources = izip!(entry.names, entry.texts, entry.shared_bytes).map(|(name, ptx, shared_bytes)| Source {
            name,
            ptx: ptx.into(),
            shared_bytes,
        });
        Some((sources.collect(), entry.cubin))
    }

    pub fn save(self, store: &Store, sources: &[Source], cubin: &[u8]) -> io::Result<()> {
        let Some((first, others)) = sources.split_first() else { return Ok(()) };
        let (names, texts, shared_bytes) = sources
            .iter()
            .map(|source| (source.name.clone(), source.ptx.to_string(), source.shared_bytes))
            .multiunzip();
        let key = self.key(&first.ptx);
        store.put(key, &Entry { elsewhere: None, names, texts, cubin: cubin.into(), shared_bytes }.encode_to_vec())?;
        let reference = Entry { elsewhere: Some(key.to_bytes().into()), ..Entry::default() }.encode_to_vec();
        others.iter().try_for_each(|source| store.put(self.key(&source.ptx), &reference))
    }

    fn key(self, ptx: &str) -> Key {
        Key::of(&[&self.0.to_bytes(), ptx.as_bytes()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kernel_finds_its_batch_on_the_same_card_and_driver() {
        let folder = tempfile::tempdir().unwrap();
        let (store, ours) = (Store::new(folder.path().into(), 1 << 20), Assembler::new("H100", Version(13, 0)));
        let sources = |texts: [&str; 2]| texts.map(|ptx| Source { name: "f".into(), ptx: ptx.into(), shared_bytes: 0 });
        let cubin = |assembler: Assembler, ptx| assembler.find(&store, ptx).map(|(_, cubin)| cubin[0]);

        ours.save(&store, &sources(["a", "b"]), &[1]).unwrap();
        assert_eq!(["a", "b", "c"].map(|ptx| cubin(ours, ptx)), [Some(1), Some(1), None]);
        assert!(ours.find(&store, "b").unwrap().0.iter().map(|source| &*source.ptx).eq(["a", "b"]));
        assert_eq!(cubin(Assembler::new("A100", Version(13, 0)), "a"), None);
        assert_eq!(cubin(Assembler::new("H100", Version(12, 8)), "a"), None);

        ours.save(&store, &sources(["a", "c"]), &[2]).unwrap();
        assert_eq!(["a", "b", "c"].map(|ptx| cubin(ours, ptx)), [Some(2), None, Some(2)]);
    }
}
