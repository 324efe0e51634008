//! Kernels that are assembled as one module.
//!
//! The assembler takes about 15 ms to start, which is more than most kernels take, so each thread starts it once.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use ferrox_runtime::{Error, Result, catch_panic};

use crate::driver::code::{self, Function, Image};
use crate::executor::Gpu;

const ENTRY: &str = ".visible .entry ";

/// A module whose one entry is `name`.
#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub ptx: Arc<str>,
}

pub struct Batch {
    gpu: &'static Gpu,
    sources: Vec<Source>,
    loaded: OnceLock<Result<(Vec<Function>, Image)>>,
}

/// At most `threads` batches, of about equal length.
pub fn share_out(mut sources: Vec<Source>, threads: usize) -> Vec<Vec<Source>> {
    let mut batches = vec![(0, Vec::new()); threads.min(sources.len())];
    sources.sort_by_key(|source| Reverse(source.ptx.len()));
    for source in sources {
        let (bytes, batch) = batches.iter_mut().min_by_key(|(bytes, _)| *bytes).expect("there is a thread");
        *bytes += source.ptx.len();
        batch.push(source);
    }
    batches.into_iter().map(|(_, batch)| batch).collect()
}

impl Batch {
    pub fn new(gpu: &'static Gpu, sources: Vec<Source>) -> Self {
        Self { gpu, sources, loaded: OnceLock::new() }
    }

    /// A new batch of one of this one's kernels.
    pub fn only(&self, index: usize) -> Self {
        Self::new(self.gpu, vec![self.sources[index].clone()])
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.loaded.get(), Some(Err(_)))
    }

    /// Loads the batch, or waits for the thread that is doing so.
    pub fn functions(&self) -> Result<&[Function]> {
        match self.loaded.get_or_init(|| catch_panic(|| self.load())) {
            Ok((functions, _)) => Ok(functions),
            Err(error) => Err(error.clone()),
        }
    }

    fn load(&self) -> Result<(Vec<Function>, Image)> {
        let _span = tracing::debug_span!("assemble", kernels = self.sources.len()).entered();
        let (ptx, names) = merge(&self.sources)?;
        let _active = self.gpu.context.activate()?;
        let cubin = code::assemble(&ptx)?;
        let image = Image::load(&cubin)?;
        let functions = names.iter().map(|name| image.function(name)).collect::<Result<_>>()?;
        Ok((functions, image))
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let Some(Ok((_, image))) = self.loaded.take() else { return };
        let _active = self.gpu.context.activate();
        // A launch may be in flight. If waiting fails, none is.
        let _ = self.gpu.stream.synchronize();
        drop(image);
    }
}

/// One module with the entries of all `sources`, and their names in it.
fn merge(sources: &[Source]) -> Result<(String, Vec<String>)> {
    if let [Source { name, ptx }] = sources {
        return Ok((ptx.to_string(), vec![name.clone()]));
    }
    let (mut module, mut names, mut taken, mut common_header) = (String::new(), Vec::new(), HashSet::new(), None);
    for (index, Source { name, ptx }) in sources.iter().enumerate() {
        let parts =
            ptx.split_once(ENTRY).and_then(|(header, entry)| Some((header, entry.strip_prefix(name.as_str())?)));
        let parts = parts.filter(|(header, _)| common_header.get_or_insert(*header) == header);
        let (header, definition) = parts.ok_or_else(|| Error::internal("the modules differ in more than an entry"))?;
        // No kernel's own name has a dollar sign.
        let name = if taken.insert(name) { name.clone() } else { format!("{name}${index}") };
        module.extend([if index == 0 { header } else { "\n" }, ENTRY, &name, definition]);
        names.push(name);
    }
    Ok((module, names))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(header: &str, name: &str, body: &str) -> Source {
        Source { name: name.into(), ptx: format!("{header}\n{ENTRY}{name}() {{{body}}}").into() }
    }

    #[test]
    fn merged_entries_share_a_header_and_no_name() {
        let (module, names) = merge(&[source("h", "f", "1"), source("h", "g", "2"), source("h", "f", "3")]).unwrap();
        assert_eq!(names, ["f", "g", "f$2"]);
        assert_eq!(module, format!("h\n{ENTRY}f() {{1}}\n{ENTRY}g() {{2}}\n{ENTRY}f$2() {{3}}"));
        assert!(merge(&[source("h", "f", ""), source("other", "g", "")]).is_err());
    }

    #[test]
    fn a_long_kernel_has_a_thread_to_itself() {
        let sources = [1, 1, 500, 1, 1].map(|length| source("", "f", &"x".repeat(length))).to_vec();
        let sizes = |threads| share_out(sources.clone(), threads).iter().map(Vec::len).collect::<Vec<_>>();
        assert_eq!((sizes(3), sizes(8)), (vec![1, 2, 2], vec![1; 5]));
    }
}
