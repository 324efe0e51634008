//! Factorisations through cuSOLVER, and through the cuBLAS that it loads.

#![expect(unsafe_code, reason = "calls cuSOLVER")]

mod cublas;
mod cusolver;
mod factors;
mod spectral;

use std::ffi::c_int;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cudarc::cublas::sys::cublasContext;
use cudarc::cusolver::sys::{cublasFillMode_t, cudaDataType, cusolverDnContext, cusolverDnParams, syevjInfo};
use ferrox_ir::{Callee, ElementType, Method, Solver};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::driver::memory::copy;
use crate::driver::{Handle, Version};
use crate::gpu::Gpu;
use crate::libraries::OnDemand;
use crate::memory::Block;
use crate::shutdown;

const LOWER: cublasFillMode_t = cublasFillMode_t::CUBLAS_FILL_MODE_LOWER;
/// The most matrices for one call. Kernels lay them along an axis of the grid that ends at 65,535.
const MOST_MATRICES: usize = 1 << 15;
/// The most numbers for one call on a batch, since kernels reckon their offsets in 32 bits.
const MOST_NUMBERS: usize = i32::MAX as usize;

/// Calls one of cuSOLVER's 64-bit functions with the workspaces that `query` asks for. The arguments are those between
/// its options and its workspaces, then its status, then any that follow in both functions, and after a semicolon any
/// that `query` lacks.
macro_rules! call_with_workspace {
    ($job:expr, $function:expr, $query:expr, ($($argument:expr),*), $status:expr $(, $last:expr)? $(; $own:expr)?) => {{
        let (function, solver, options) = ($function, $job.library.solver.0, $job.library.options.0);
        let (mut bytes, mut host_bytes) = (0, 0);
        $query.checked(|f| f(solver, options, $($argument,)* &raw mut bytes, &raw mut host_bytes $(, $last)?))?;
        let (workspace, mut host) = ($job.scratch(bytes)?, vec![0u128; host_bytes.div_ceil(16)]);
        let (address, host_address) = (workspace.address(), host.as_mut_ptr().cast());
        let issued = function.checked(|f| {
            f(solver, options, $($argument,)* address, bytes, host_address, host_bytes, $status $(, $last)? $(, $own)?)
        });
        // Even a call that fails may have issued work that uses the host's workspace.
        issued.and(if host_bytes > 0 { $job.gpu.stream.synchronize() } else { Ok(()) })
    }};
}
use call_with_workspace;

/// cuSOLVER, which is loaded when a program first calls it. Its handles serve one thread at a time.
pub struct SolverLibrary(OnDemand<Mutex<Cusolver>>);

/// An operand or result, on the card.
#[derive(Clone, Copy)]
struct Array {
    address: u64,
    bytes: usize,
}

/// The libraries, with handles that issue work to the compute stream.
struct Cusolver {
    cusolver: cusolver::Functions,
    cublas: cublas::Functions,
    solver: Handle<cusolverDnContext>,
    blas: Handle<cublasContext>,
    options: Handle<cusolverDnParams>,
    eigh_options: Handle<syevjInfo>,
}

/// One routine being issued. The sizes are those of its [`Solver`].
struct Job<'a> {
    library: &'a Cusolver,
    gpu: &'static Gpu,
    element: ElementType,
    batch: usize,
    rows: c_int,
    columns: c_int,
}

impl SolverLibrary {
    /// Looks for the file, and does not load it.
    pub fn find(driver: Version) -> Self {
        Self(OnDemand::find("cusolver", driver))
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.0.path.clone()
    }

    /// Loads the library ahead of the first call, in which a failure recurs.
    pub fn warm(&self, gpu: &Gpu) {
        drop(gpu.context.activate().and_then(|_active| self.loaded(gpu)));
    }

    /// Issues the call to the compute stream, given the addresses of its operands and then its results. The context
    /// must be active.
    pub fn run(&self, gpu: &'static Gpu, solver: &Solver, addresses: &[u64]) -> Result<()> {
        let callee = Callee::Solver(*solver);
        let signature = callee.signature().ok_or_else(|| Error::invalid_argument(format!("there is no {callee}")))?;
        let types = signature.operands.iter().chain(&signature.results);
        let arrays: Vec<_> =
            addresses.iter().zip(types).map(|(&address, ty)| Array { address, bytes: ty.bytes() }).collect();
        let ((operands, results), library) = (arrays.split_at(signature.operands.len()), self.loaded(gpu)?);
        shutdown::guarded(|| library.lock().run(gpu, solver, operands, results))
    }

    fn loaded(&self, gpu: &Gpu) -> Result<&Mutex<Cusolver>> {
        self.0.get(|path| Cusolver::load(gpu, path).map(Mutex::new))
    }
}

impl Cusolver {
    fn load(gpu: &Gpu, path: &Path) -> Result<Self> {
        let (cusolver, cublas) = (cusolver::Functions::load(path)?, cublas::Functions::load(path)?);
        // SAFETY: each function that creates a handle writes one, and the stream lasts as long as the handles do.
        unsafe {
            let solver = Handle::from_call(|handle| cusolver.create.checked(|f| f(handle)))?;
            let blas = Handle::from_call(|handle| cublas.create.checked(|f| f(handle)))?;
            let options = Handle::from_call(|handle| cusolver.create_params.checked(|f| f(handle)))?;
            let eigh_options = Handle::from_call(|handle| cusolver.create_syevj_info.checked(|f| f(handle)))?;
            cusolver.set_stream.checked(|f| f(solver.0, gpu.stream.raw().cast()))?;
            cublas.set_stream.checked(|f| f(blas.0, gpu.stream.raw().cast()))?;
            Ok(Self { cusolver, cublas, solver, blas, options, eigh_options })
        }
    }

    /// The arrays must fit the routine's signature.
    fn run(&self, gpu: &'static Gpu, solver: &Solver, operands: &[Array], results: &[Array]) -> Result<()> {
        let &Solver { method, element, batch, rows, columns } = solver;
        let job = Job { library: self, gpu, element, batch, rows: rows as c_int, columns: columns as c_int };
        // The libraries overwrite their input, so they are given the first result, or scratch, with a copy of it.
        let input = operands[usize::from(matches!(method, Method::TriangularSolve(_)))];
        let scratch = matches!(method, Method::Svd(_) | Method::Eig { .. }).then(|| job.scratch(input.bytes));
        let scratch = scratch.transpose()?;
        let matrices = Array { address: scratch.as_ref().map_or(results[0].address, Block::address), ..input };
        copy(&gpu.stream, input.address, matrices.address, input.bytes)?;
        match method {
            Method::Cholesky => job.cholesky(matrices, results[1]),
            Method::TriangularSolve(solve) => job.triangular_solve(solve, operands[0], matrices),
            Method::Lu => job.lu(matrices, results[1]),
            Method::Qr => job.qr(matrices, results[1]),
            Method::HouseholderProduct { reflectors } => job.householder_product(matrices, operands[1], reflectors),
            Method::Eigh => job.eigh(matrices, results[1], results[2]),
            Method::Svd(vectors) => job.svd(vectors, matrices, results),
            Method::Eig { .. } => job.eig(matrices, results),
            Method::Schur => Err(Error::internal("cuSOLVER has no Schur decomposition")),
        }
    }
}

impl Job<'_> {
    /// Whether a function for a whole batch, which gives each matrix few threads, beats one call for each.
    fn is_many(&self) -> bool {
        self.batch > 1 && self.rows.max(self.columns) as usize / self.batch <= 128
    }

    /// Calls `issue` with the addresses of each matrix's share of the arrays.
    fn each<const N: usize>(&self, arrays: [Array; N], mut issue: impl FnMut([u64; N]) -> Result<()>) -> Result<()> {
        (0..self.batch).try_for_each(|index| issue(arrays.map(|array| self.share(array, index))))
    }

    /// Calls `issue` for each run of matrices that one call can take, with where the run starts in each array, and its
    /// length. The matrices of a run have at most `most_numbers` numbers, unless there is only one.
    fn in_runs<const N: usize>(
        &self,
        arrays: [Array; N],
        most_numbers: usize,
        mut issue: impl FnMut([u64; N], c_int) -> Result<()>,
    ) -> Result<()> {
        let side = self.rows.max(self.columns) as usize;
        runs(self.batch, most_numbers / (side * side))
            .try_for_each(|run| issue(arrays.map(|array| self.share(array, run.start)), run.len() as c_int))
    }

    fn share(&self, array: Array, index: usize) -> u64 {
        array.address + (array.bytes / self.batch * index) as u64
    }

    /// The address of each matrix, on the card, with the block that holds them.
    fn pointers(&self, matrices: Array) -> Result<(Array, Block)> {
        let bytes: Vec<u8> = (0..self.batch).flat_map(|index| self.share(matrices, index).to_le_bytes()).collect();
        let block = self.scratch(bytes.len())?;
        self.gpu.transfers.upload(&self.gpu.stream, &bytes, block.address())?;
        Ok((Array { address: block.address(), bytes: bytes.len() }, block))
    }

    fn scratch(&self, bytes: usize) -> Result<Block> {
        Block::new(self.gpu, bytes).map_err(|error| error.within("cuSOLVER's workspace"))
    }

    /// The workspace of a 32-bit function, and its number of elements, which `query` writes.
    fn workspace(&self, query: impl FnOnce(*mut c_int) -> Result<()>) -> Result<(Block, c_int)> {
        let mut count: c_int = 0;
        query(&raw mut count)?;
        let overflow =
            |_| Error::new(ErrorKind::Unimplemented, "its workspace is too large for cuSOLVER's 32-bit sizes");
        Ok((self.scratch(usize::try_from(count).map_err(overflow)? * self.element.bytes())?, count))
    }
}

/// `0..batch` in pieces of at most `most`, which one call can take.
fn runs(batch: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let length = most.clamp(1, MOST_MATRICES);
    (0..batch).step_by(length).map(move |first| first..batch.min(first + length))
}

fn data_type(element: ElementType) -> cudaDataType {
    match element {
        ElementType::F32 => cudaDataType::CUDA_R_32F,
        ElementType::F64 => cudaDataType::CUDA_R_64F,
        ElementType::C64 => cudaDataType::CUDA_C_32F,
        _ => cudaDataType::CUDA_C_64F,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_cut_to_fit_a_grid() {
        assert!(runs(70_000, usize::MAX).eq([0..32_768, 32_768..65_536, 65_536..70_000]));
        assert!(runs(5, 3).eq([0..3, 3..5]) && runs(2, 0).eq([0..1, 1..2]));
    }
}
