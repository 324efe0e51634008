//! The kernel of an [`Op::Stencil`](ferrox_ir::Op::Stencil): a block takes a tile of the grid through several steps.
//!
//! Each thread keeps its cells in registers. At the start of a step it copies them to shared memory, where the other
//! threads read their neighbours. The addresses of those do not change, so they are computed before the first step.

use std::rc::Rc;

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Value, row_major_strides};
use ferrox_kernel_ir::{Access, Array, Binary, Builder, Kernel, Reg, Regs};
use itertools::{Itertools, izip};

use super::emitter::Emitter;
use super::loops::Loops;
use super::memory::{Memory, Place};
use super::{FusedKernel, MOST_NARROW_INDEX, Sharing, greatest_index, kernel_name};
use crate::access::Within;
use crate::index::Index;
use crate::stencil::{
    Cover, MOST_COMPONENTS, MOST_UNROLLED, Stencil, cell_elements, components, grid_axes, specialises_interior,
};

/// Where a block's tile lies along one axis of the grid.
pub(super) struct TileAxis {
    cover: Cover,
    is_interior: bool,
    /// The first coordinate of the core.
    core: Index,
    /// For each of the thread's cells, its position in the tile and its coordinate in the grid.
    cells: Vec<(Index, Index)>,
}

/// What the code of interior tiles has in common with that of the others.
struct Block<'a> {
    stencil: &'a Stencil<'a>,
    steps: u64,
    covers: Vec<Cover>,
    /// For each carry, where it passes through shared memory.
    shared: Vec<Option<Array>>,
    /// The row-major position in the tile of each of the thread's cells.
    cells: Vec<Index>,
    /// The thread's number and the block's.
    numbers: [Index; 2],
}

/// A carry, with the elements that the thread holds.
struct Carry {
    value: Value,
    elements: Vec<Index>,
}

/// `None` if `body` is no stencil, or if the tile is too small for so many steps.
pub fn emit_stencil(body: &Graph, steps: u64, tile: &[usize], target: &Target) -> Option<FusedKernel> {
    let stencil = Stencil::of(body, target)?;
    let (estimate, covers) = (stencil.estimate(steps, tile, target)?, stencil.covers(steps, tile));
    let (threads, volume) = (Stencil::threads(tile), tile.iter().product::<usize>());
    let b = Builder::new(format!("stencil_{}", kernel_name(body)), threads as u32, target.has_special_functions());
    let mut e = Emitter::new(body, b, greatest_index(body) > MOST_NARROW_INDEX / 2, target);
    e.unrolled = MOST_UNROLLED;
    let storage = |value: Value| ferrox_elementwise::storage(body.ty(value).element);
    for &input in body.parameters() {
        let array = e.b.buffer(storage(input), Access::Read);
        e.places.insert(input, Place::Memory(Memory::dense(array, body.ty(input).count())));
    }
    e.outputs = body.results().iter().map(|&output| e.b.buffer(storage(output), Access::ReadWrite)).collect();

    let counts = covers.iter().map(|cover| cover.tiles()).collect_vec();
    let (blocks, thread, block) = (counts.iter().product(), e.b.thread(), e.b.block());
    let (thread, block) = (e.bind(thread, threads), e.bind(block, blocks));
    // A thread's cells follow one another along the first axis, so that some of their neighbours are its own.
    let stride = if tile.len() > 1 { threads.min(volume / tile[0]) } else { threads };
    let first = e.indices.strided(thread, [(threads / stride, (stride * volume / threads) as i64), (stride, 1)]);
    let cells = (0..volume / threads).map(|cell| first.plus((cell * stride) as i64)).collect();
    let shared = stencil.carries().iter().map(|&field| {
        let length = (volume * components(&body.ty(field).dims)) as u32;
        stencil.reach.shared.contains(&field).then(|| e.b.shared(storage(field), length))
    });
    let common = Block { stencil: &stencil, steps, covers, shared: shared.collect(), cells, numbers: [thread, block] };
    let numbers = e.indices.coordinates(block, &counts);
    if specialises_interior(&common.covers, target) {
        let among_interior = izip!(&common.covers, &numbers).map(|(cover, number)| Within {
            index: number.plus(-(cover.interior().start as i64)),
            size: cover.interior().len(),
        });
        let among_interior = among_interior.collect_vec();
        let is_interior = e.all_hold(&among_interior);
        e.b.begin_if();
        let numbers_inside = izip!(&common.covers, among_interior).map(|(cover, Within { index, size })| {
            let number = e.register(index);
            e.bind(number, size).plus(cover.interior().start as i64)
        });
        let numbers_inside = numbers_inside.collect_vec();
        e.stencil_tile(&common, &numbers_inside, true);
        let then = e.b.begin_else();
        e.stencil_tile(&common, &numbers, false);
        e.b.end_else(is_interior, then);
    } else {
        e.stencil_tile(&common, &numbers, false);
    }

    let [starts_early, is_short_running] =
        [target.early_start_seconds, target.short_kernel_seconds].map(|most| estimate.seconds < most);
    Some(FusedKernel {
        kernel: Kernel { starts_early, is_short_running, ..e.b.finish() },
        blocks: u32::try_from(blocks).ok()?,
        estimate: Some(estimate),
        sharing: vec![Sharing::Optional(Vec::new()); body.results().len()],
        scratch_bytes: Vec::new(),
    })
}

impl Emitter<'_> {
    /// All the work of the tile that has these `numbers` along the axes of the grid.
    fn stencil_tile(&mut self, block: &Block, numbers: &[Index], is_interior: bool) {
        let (in_memory, tile) = (self.places.clone(), block.covers.iter().map(|cover| cover.extent).collect_vec());
        let in_tile = block.cells.iter().map(|&cell| self.indices.coordinates(cell, &tile)).collect_vec();
        let axis = |(axis, &cover, &number): (usize, &Cover, &Index)| {
            self.tile_axis(cover, number, in_tile.iter().map(|cell| cell[axis]).collect(), is_interior)
        };
        let axes: Rc<[TileAxis]> = izip!(0.., &block.covers, numbers).map(axis).collect();
        let carry = |&value: &Value| {
            let dims = &self.graph.ty(value).dims;
            let cells = if grid_axes(dims).is_empty() { 1 } else { in_tile.len() };
            let coordinates = (0..cells).map(|cell| axes.iter().map(|axis| axis.cells[cell].1).collect_vec());
            Carry {
                value,
                elements: coordinates.flat_map(|cell| cell_elements(&mut self.indices, dims, &cell)).collect(),
            }
        };
        let carries = block.stencil.carries().iter().map(carry).collect_vec();
        let initial = self.held(&carries, block.stencil.carries());
        let last =
            self.repeat(block.steps as usize, initial, |e, held, _| e.stencil_step(block, &carries, &held, &axes));
        self.store_cores(&carries, &last, &axes, block.numbers);
        self.places = in_memory;
    }

    /// For the tile of this `number` along an axis, of which the thread has the cells at `positions`.
    fn tile_axis(&mut self, cover: Cover, number: Index, positions: Vec<Index>, is_interior: bool) -> TileAxis {
        let core = self.indices.sum([(number, cover.core() as i64)]);
        let mut cells: Vec<(Index, Index)> = Vec::new();
        for position in positions {
            let unwrapped = self.indices.sum([(core, 1), (position, 1)]).plus(-(cover.halo as i64));
            let known = cells.iter().find(|cell| cell.0 == position).map(|cell| cell.1);
            let coordinate = known.or(is_interior.then_some(unwrapped)).unwrap_or_else(|| {
                // As a variable, it gives the indices that the analysis saw.
                let wrapped = self.indices.rem(unwrapped, cover.size as i64);
                let wrapped = self.register(wrapped);
                self.bind(wrapped, cover.size)
            });
            cells.push((position, coordinate));
        }
        TileAxis { cover, is_interior, core, cells }
    }

    /// The elements of `values` that the thread holds of each carry, one carry after another.
    fn held(&mut self, carries: &[Carry], values: &[Value]) -> Regs {
        let elements =
            izip!(carries, values).flat_map(|(carry, &value)| carry.elements.iter().map(move |&at| (value, at)));
        elements.map(|(value, index)| self.element(value, index)).collect()
    }

    fn stencil_step(&mut self, block: &Block, carries: &[Carry], mut held: &[Reg], axes: &Rc<[TileAxis]>) -> Regs {
        let volume = self.b.threads() * block.cells.len();
        self.elements.clear();
        for (Carry { value, elements }, shared) in izip!(carries, &block.shared) {
            let (ty, own) = (self.graph.ty(*value), held.split_off(..elements.len()).expect("each carry is held"));
            self.elements.extend(izip!(elements, own).map(|(&index, &reg)| ((*value, index), reg)));
            if grid_axes(&ty.dims).is_empty() {
                self.places.insert(*value, Place::Registers(own.into()));
            } else if let Some(array) = *shared {
                let count = components(&ty.dims);
                let place = |at: usize| block.cells[at / count].plus((at % count * volume) as i64);
                self.store_to(array, ty.element, own.iter().enumerate().map(|(at, &reg)| (place(at), reg)).collect());
                self.places.insert(*value, Place::Tile { array, axes: axes.clone() });
            } else {
                self.places.remove(value);
            }
        }
        self.b.barrier();
        let next = self.held(carries, self.graph.results());
        self.b.barrier();
        next
    }

    /// An element of a field, from the copy of the tile in shared memory. One that is not in the tile gives some other.
    pub(super) fn load_from_tile(&mut self, field: Value, array: Array, axes: &[TileAxis], index: Index) -> Reg {
        let ty = self.graph.ty(field);
        let (mut on_grid, mut component, mut place) = (axes.iter(), Index::constant(0), Vec::new());
        for (coordinate, &size) in izip!(self.indices.coordinates(index, &ty.dims), &ty.dims) {
            match (size > MOST_COMPONENTS).then(|| on_grid.next()).flatten() {
                Some(axis) => place.push(self.position_in_tile(axis, coordinate)),
                None => component = self.indices.join(component, size, coordinate),
            }
        }
        let extents = [components(&ty.dims)].into_iter().chain(axes.iter().map(|axis| axis.cover.extent)).collect_vec();
        let strides = row_major_strides(&extents).into_iter().map(|stride| stride as i64);
        let place = self.indices.sum([component].into_iter().chain(place).zip(strides));
        let address = self.address(array, place);
        let stored = self.b.load(address, 1)[0];
        ferrox_elementwise::from_storage(&mut self.b, ty.element, stored)
    }

    fn position_in_tile(
        &mut self,
        TileAxis { cover, is_interior, core, cells }: &TileAxis,
        coordinate: Index,
    ) -> Index {
        let ahead = self.indices.sum([(coordinate, 1), (*core, -1)]).plus(cover.halo as i64);
        if let Some(&(position, _)) = cells.iter().find(|cell| cell.1 == coordinate) {
            return position;
        } else if *is_interior {
            return self.indices.confine(ahead, cover.extent);
        }
        let (position, last) = (self.indices.rem(ahead, cover.size as i64), cover.extent as i64 - 1);
        let position = self.register(position);
        let position = self.b.binary_with(Binary::Min, position, last);
        self.bind(position, cover.extent)
    }

    fn store_cores(&mut self, carries: &[Carry], mut held: &[Reg], axes: &[TileAxis], [thread, block]: [Index; 2]) {
        for (output, Carry { value, elements }) in carries.iter().enumerate() {
            let (dims, own) = (&self.graph.ty(*value).dims, held.split_off(..elements.len()).expect("each is held"));
            let stores = izip!(elements.iter().copied(), own.iter().copied()).collect_vec();
            for (cell, stores) in stores.chunks(components(dims)).enumerate() {
                let mut conditions = Vec::new();
                for (TileAxis { cover, core, cells, .. }, axis) in izip!(axes, grid_axes(dims)) {
                    let in_core = cells[cell].0.plus(-(cover.halo as i64));
                    conditions.push(Within { index: in_core, size: cover.core() });
                    conditions.push(Within { index: self.indices.sum([(*core, 1), (in_core, 1)]), size: dims[axis] });
                }
                if conditions.is_empty() {
                    conditions.extend([thread, block].map(|index| Within { index, size: 1 }));
                }
                let is_own = self.all_hold(&conditions);
                self.when(is_own, |e| e.store(output, stores.to_vec()));
            }
        }
    }
}
