//! Finds memory for a slice's larger values: shared memory while that lasts, and then scratch in global memory.

use ferrox_device_model::{Architecture, Target};
use ferrox_ir::{ElementType, Node, NodeId, TensorType, Value};
use ferrox_kernel_ir::{Access, Array, SharedArray, VECTOR_BYTES, WARP};
use itertools::Itertools;

use super::spread::matrix_sides;
use super::values::Region;
use super::{Obstacle, Slices};
use crate::emit::memory::{Memory, Place};
use crate::index::Index;
use crate::schedule::{MOST_SHARED_BYTES, Schedule};

/// Shared memory has this many bytes of banks. If rows are a multiple of that, all of a column lies in one bank.
const BANKS_BYTES: usize = 128;
/// A block takes no more shared memory than leaves room for a warp on each of a multiprocessor's four schedulers.
const LEAST_RESIDENT_THREADS: usize = 4 * WARP;

/// An array, with the type and the number of the elements that it holds for each slice.
pub(super) type Spare = (Array, (ElementType, usize));

#[derive(Clone)]
pub(super) struct Arrays {
    /// Those that hold nothing that is needed.
    spare: Vec<Spare>,
    /// The shared memory that they take, and what they would take if it were given at launch.
    shared_bytes: usize,
    dynamic_bytes: usize,
    /// What a block may take without asking for it at launch, and what it may take at all.
    usual_bytes: usize,
    most_bytes: usize,
    /// Using an array again may cost a barrier, so it waits until this much is taken.
    ample_bytes: usize,
    pub scratch_bytes: Vec<usize>,
}

impl Arrays {
    pub fn new(schedule: &Schedule, target: &Target) -> Self {
        let (usual_bytes, most_bytes, own_bytes) = match target.architecture {
            Architecture::Gpu(capability) => {
                let residents = schedule.blocks().div_ceil(target.processors);
                let least_residents = residents.min(LEAST_RESIDENT_THREADS.div_ceil(schedule.threads()));
                let [most, own] = [least_residents, residents].map(|blocks| capability.shared_bytes_per_block(blocks));
                (MOST_SHARED_BYTES, most.max(MOST_SHARED_BYTES), own.min(MOST_SHARED_BYTES))
            }
            Architecture::Cpu => [MOST_SHARED_BYTES * schedule.slots; 3].into(),
        };
        let (spare, shared_bytes, dynamic_bytes, scratch_bytes) = Default::default();
        Self { spare, shared_bytes, dynamic_bytes, usual_bytes, most_bytes, ample_bytes: own_bytes / 3, scratch_bytes }
    }

    /// Counts one more shared array, if there is room for it.
    pub fn reserve(&mut self, element: ElementType, length: usize) -> Option<SharedArray> {
        let array = SharedArray { storage: ferrox_elementwise::storage(element), length: length.try_into().ok()? };
        let shared_bytes = self.shared_bytes + (length * element.bytes()).next_multiple_of(VECTOR_BYTES);
        let dynamic_bytes = self.dynamic_bytes + array.dynamic_bytes();
        (shared_bytes <= self.usual_bytes || dynamic_bytes <= self.most_bytes).then(|| {
            (self.shared_bytes, self.dynamic_bytes) = (shared_bytes, dynamic_bytes);
            array
        })
    }
}

impl Slices<'_> {
    /// Memory for a value. Where each thread has a slice, neighbouring threads have neighbouring elements of it.
    pub(super) fn fresh(&mut self, region: &mut Region, like: Value) -> Result<Memory, Obstacle> {
        let ty = self.e.graph.ty(like);
        let (row, pitch) = self.row_and_pitch(ty);
        let length = ty.count() / row * pitch;
        let shape = (ty.element, length);
        let spare = self.arrays.spare.iter().position(|spare| spare.1 == shape);
        let is_ample = self.arrays.shared_bytes <= self.arrays.ample_bytes;
        let array = if (spare.is_none() || is_ample)
            && let Some(array) = self.arrays.reserve(ty.element, length.saturating_mul(self.slots))
        {
            self.e.b.shared(array.storage, array.length)
        } else if let Some(position) = spare {
            self.arrays.spare.remove(position).0
        } else {
            self.scratch(ty.element, length)?
        };
        region.take((array, shape), like);
        let (base, spacing) = match array {
            Array::Shared(_) => (self.slot, self.slots),
            Array::Global(_) if self.threads == 1 => (self.slice, self.count),
            Array::Global(_) => (self.e.indices.join(self.slice, length, Index::constant(0)), 1),
        };
        let axes = vec![(ty.count() / row, (pitch * spacing) as i64), (row, spacing as i64)];
        Ok(Memory { array, base, axes, changes: true })
    }

    /// The elements in a row, and from one row to the next. A gap of one vector spreads a column over the banks.
    fn row_and_pitch(&self, ty: &TensorType) -> (usize, usize) {
        match matrix_sides(ty) {
            Some([_, row]) if self.has_warps() && (row * ty.element.bytes()).is_multiple_of(BANKS_BYTES) => {
                (row, row + VECTOR_BYTES / ty.element.bytes())
            }
            _ => (ty.count(), ty.count()),
        }
    }

    /// Scratch that outgrew the L2 cache would be no faster than the arrays between a kernel for each step.
    fn scratch(&mut self, element: ElementType, length: usize) -> Result<Array, Obstacle> {
        self.arrays.scratch_bytes.push(length.saturating_mul(element.bytes()).saturating_mul(self.count));
        let total = self.arrays.scratch_bytes.iter().fold(0, |total: usize, &bytes| total.saturating_add(bytes));
        match self.e.target.has_warps() && total <= self.e.target.last_level_cache_bytes {
            true => Ok(self.e.b.buffer(ferrox_elementwise::storage(element), Access::ReadWrite)),
            false => Err("its values fit in neither shared memory nor the cache"),
        }
    }

    /// Copies the slice's own small matrices to shared memory, with all the loads in flight together. A step that read a
    /// row from global memory would wait for it, and one that read a column would take a cache line for each element.
    pub(super) fn stage_matrices(&mut self, region: &mut Region) -> Result<(), Obstacle> {
        let graph = self.e.graph;
        let is_own_matrix = |&value: &Value| {
            let is_own = |memory: &Memory| !memory.changes && (self.count == 1 || memory.base.as_constant().is_none());
            self.has_warps() && matrix_sides(graph.ty(value)).is_some() && self.memory_of(value).is_some_and(is_own)
        };
        for matrix in graph.parameters().iter().copied().filter(is_own_matrix).collect_vec() {
            if self.arrays.shared_bytes + graph.ty(matrix).bytes() <= self.arrays.most_bytes / 2 {
                let copy = self.copy(region, matrix)?;
                self.e.places.insert(matrix, Place::Memory(copy));
                self.e.elements.retain(|&(value, _), _| value != matrix);
            }
        }
        Ok(())
    }

    /// Frees the arrays of the values that `node` was the last to need, unless its results lie there now.
    pub(super) fn release_after(&mut self, region: &mut Region, id: NodeId, node: &Node) {
        for result in node.results() {
            if let Some(memory) = self.memory_of(result) {
                region.pass_on(memory.array, result);
            }
        }
        self.arrays.spare.extend(region.give_up(id));
    }

    pub(super) fn release_all(&mut self, region: Region) {
        self.arrays.spare.extend(region.into_arrays());
    }
}
