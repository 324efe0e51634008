//! Kernels that are assembled as one module.
//!
//! The assembler takes about 15 ms to start, which is more than most kernels take, so each thread starts it once.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use ferrox_program::CompiledKernel;
use ferrox_runtime::{Error, Result, catch_panic};

use crate::driver::code::{self, Function, Image};
use crate::gpu::Gpu;

const ENTRY: &str = ".visible .entry ";

/// A module whose one entry is `name`.
#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub ptx: Arc<str>,
    /// What each launch is given.
    pub shared_bytes: u32,
}

impl Source {
    pub fn new(kernel: &CompiledKernel, ptx: &str) -> Self {
        Self { name: kernel.ir.name.clone(), ptx: ptx.into(), shared_bytes: kernel.ir.dynamic_shared_bytes() as u32 }
    }

    /// All that precedes the entry, which kernels must agree on to share a module.
    fn header(&self) -> &str {
        self.ptx.split_once(ENTRY).map_or("", |(header, _)| header)
    }
}

pub struct Batch {
    gpu: &'static Gpu,
    sources: Vec<Source>,
    /// From a saved program, or the cache on disk.
    given: Option<Arc<[u8]>>,
    loaded: OnceLock<Result<Loaded>>,
}

struct Loaded {
    functions: Vec<Function>,
    image: Image,
    cubin: Arc<[u8]>,
}

/// At most `threads` batches for each kind of header.
pub fn share_out(mut sources: Vec<Source>, threads: usize) -> Vec<Vec<Source>> {
    sources.sort_by(|a, b| b.header().cmp(a.header()));
    sources.chunk_by(|a, b| a.header() == b.header()).flat_map(|alike| balance(alike.to_vec(), threads)).collect()
}

/// At most `threads` batches, of about equal length.
fn balance(mut sources: Vec<Source>, threads: usize) -> Vec<Vec<Source>> {
    let mut batches = vec![(0, Vec::new()); threads.min(sources.len())];
    sources.sort_by_key(|source| Reverse(source.ptx.len()));
    for source in sources {
        let (bytes, batch) = batches.iter_mut().min_by_key(|(bytes, _)| *bytes).expect("there is a thread");
        *bytes += source.ptx.len();
        batch.push(source);
    }
    batches.into_iter().map(|(_, batch)| batch).collect()
}

/// The cubin of a batch of `sources`, which is not loaded.
pub fn assemble(gpu: &Gpu, sources: &[Source]) -> Result<Arc<[u8]>> {
    let _span = tracing::debug_span!("assemble", kernels = sources.len()).entered();
    let _active = gpu.context.activate()?;
    let cubin: Arc<[u8]> = code::assemble(&merge(sources)?)?.into();
    let (assembler, sources, saved) = (gpu.kernels.assembler, sources.to_vec(), cubin.clone());
    ferrox_cache::write_later(move |store| assembler.save(store, &sources, &saved));
    Ok(cubin)
}

impl Batch {
    pub fn new(gpu: &'static Gpu, sources: Vec<Source>) -> Self {
        Self { gpu, sources, given: None, loaded: OnceLock::new() }
    }

    /// `cubin` is that of an earlier batch of the same sources. If this driver refuses it, they are assembled again.
    pub fn assembled(gpu: &'static Gpu, sources: Vec<Source>, cubin: Arc<[u8]>) -> Self {
        Self { gpu, sources, given: Some(cubin), loaded: OnceLock::new() }
    }

    /// A new batch of one of this one's kernels.
    pub fn only(&self, index: usize) -> Self {
        Self::new(self.gpu, vec![self.sources[index].clone()])
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Loads the batch, or waits for the thread that is doing so.
    pub fn functions(&self) -> Result<&[Function]> {
        Ok(&self.loaded()?.functions)
    }

    /// Waits as [`functions`](Self::functions) does.
    pub fn cubin(&self) -> Result<Arc<[u8]>> {
        Ok(self.loaded()?.cubin.clone())
    }

    fn loaded(&self) -> Result<&Loaded> {
        let load = || match self.given.clone().map(|cubin| self.load(cubin)) {
            Some(Ok(loaded)) => Ok(loaded),
            _ => self.load(assemble(self.gpu, &self.sources)?),
        };
        self.loaded.get_or_init(|| catch_panic(load)).as_ref().map_err(Clone::clone)
    }

    fn load(&self, cubin: Arc<[u8]>) -> Result<Loaded> {
        let _span = tracing::debug_span!("load a cubin").entered();
        let _active = self.gpu.context.activate()?;
        let image = Image::load(&cubin)?;
        let function =
            |(name, source): (String, &Source)| image.function(&name)?.with_shared_bytes(source.shared_bytes);
        let functions = entry_names(&self.sources).zip(&self.sources).map(function).collect::<Result<_>>()?;
        Ok(Loaded { functions, image, cubin })
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let Some(Ok(Loaded { image, .. })) = self.loaded.take() else { return };
        let _active = self.gpu.context.activate();
        // A launch may be in flight. If waiting fails, none is.
        let _ = self.gpu.stream.synchronize();
        drop(image);
    }
}

/// What each of `sources` is called in their module. No kernel's own name has a dollar sign.
fn entry_names(sources: &[Source]) -> impl Iterator<Item = String> {
    let mut taken = HashSet::new();
    let names = sources.iter().map(|source| &source.name).enumerate();
    names.map(move |(index, name)| if taken.insert(name) { name.clone() } else { format!("{name}${index}") })
}

/// One module with the entries of all `sources`.
fn merge(sources: &[Source]) -> Result<String> {
    if let [Source { ptx, .. }] = sources {
        return Ok(ptx.to_string());
    }
    let (mut module, mut common_header) = (String::new(), None);
    for (Source { name, ptx, .. }, entry_name) in sources.iter().zip(entry_names(sources)) {
        let parts =
            ptx.split_once(ENTRY).and_then(|(header, entry)| Some((header, entry.strip_prefix(name.as_str())?)));
        let parts = parts.filter(|(header, _)| common_header.get_or_insert(*header) == header);
        let (header, definition) = parts.ok_or_else(|| Error::internal("the modules differ in more than an entry"))?;
        module.extend([if module.is_empty() { header } else { "\n" }, ENTRY, &entry_name, definition]);
    }
    Ok(module)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(header: &str, name: &str, body: &str) -> Source {
        Source { name: name.into(), ptx: format!("{header}\n{ENTRY}{name}() {{{body}}}").into(), shared_bytes: 0 }
    }

    #[test]
    fn merged_entries_share_a_header_and_no_name() {
        let sources = [source("h", "f", "1"), source("h", "g", "2"), source("h", "f", "3")];
        let module = merge(&sources).unwrap();
        assert_eq!(entry_names(&sources).collect::<Vec<_>>(), ["f", "g", "f$2"]);
        assert_eq!(module, format!("h\n{ENTRY}f() {{1}}\n{ENTRY}g() {{2}}\n{ENTRY}f$2() {{3}}"));
        assert!(merge(&[source("h", "f", ""), source("other", "g", "")]).is_err());
    }

    #[test]
    fn kernels_with_different_headers_never_share_a_batch() {
        let batches = share_out(["a", "b", "c", "a"].map(|header| source(header, "f", "")).to_vec(), 1);
        assert!(batches.len() == 3 && batches.iter().all(|batch| merge(batch).is_ok()));
    }

    #[test]
    fn a_long_kernel_has_a_thread_to_itself() {
        let sources = [1, 1, 500, 1, 1].map(|length| source("", "f", &"x".repeat(length))).to_vec();
        let sizes = |threads| share_out(sources.clone(), threads).iter().map(Vec::len).collect::<Vec<_>>();
        assert_eq!((sizes(3), sizes(8)), (vec![1, 2, 2], vec![1; 5]));
    }
}
