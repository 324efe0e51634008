//! Machine code on its way into a saved program, and out of one.

use std::collections::HashMap;
use std::sync::Arc;

use ferrox_program::{CompiledKernel, Cubin};
use ferrox_runtime::Result;
use itertools::Itertools;
use rayon::prelude::*;

use super::batch::{self, Batch, Source};
use super::{Kernel, KernelCache};
use crate::gpu::Gpu;

impl KernelCache {
    /// Cubins that hold these kernels and no other program's.
    pub fn cubins(&self, gpu: &'static Gpu, kernels: &[Arc<Kernel>]) -> Result<Vec<Cubin>> {
        let positions: HashMap<_, _> = kernels.iter().map(|kernel| &kernel.source().ptx).zip(0..).collect();
        let listed =
            |sources: &[Source]| sources.iter().filter_map(|source| positions.get(&source.ptx).copied()).collect_vec();
        let (mut cubins, mut rest) = (Vec::new(), Vec::new());
        for batch in kernels.iter().map(|kernel| &kernel.batch).unique_by(|batch| Arc::as_ptr(batch)) {
            let own = listed(batch.sources());
            match (own.len() == batch.sources().len()).then(|| batch.cubin()) {
                Some(Ok(image)) => cubins.push(Cubin { kernels: own, image }),
                _ => rest.extend(own),
            }
        }
        let rest = rest.into_iter().unique().map(|position| kernels[position].source().clone()).collect();
        let rest = batch::share_out(rest, self.assemblers.current_num_threads());
        let assemble =
            |sources: Vec<_>| Ok(Cubin { kernels: listed(&sources), image: batch::assemble(gpu, &sources)? });
        cubins.extend(self.assemblers.install(|| rest.into_par_iter().map(assemble).collect::<Result<Vec<_>>>())?);
        Ok(cubins)
    }

    /// Caches the kernels of `cubin`, so that a request for them assembles nothing.
    pub fn adopt(&self, gpu: &'static Gpu, kernels: &[Arc<CompiledKernel>], cubin: &Cubin) {
        let source = |&position: &usize| {
            let kernel = kernels.get(position)?;
            Some(Source::new(kernel, kernel.ptx.as_deref()?))
        };
        let Some(sources) = cubin.kernels.iter().map(source).collect() else { return };
        self.start(&mut self.generations.lock(), Batch::assembled(gpu, sources, cubin.image.clone()));
    }
}
