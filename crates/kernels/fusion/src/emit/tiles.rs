//! A kernel of products: warps sum tiles on the tensor cores, and the block computes the outputs from those sums.
//!
//! The tensor cores do not care in which order lines and depths come, so each thread is given neighbouring ones, and
//! loads them as vectors. Its sums then lie just as it needs an operand to, which lets one product feed another.

use ferrox_ir::{ElementType, Value};
use ferrox_kernel_ir::{Array, MmaInput, Reg, Regs, Storage, Type, WARP};
use itertools::{Itertools, iproduct};

use super::Emitter;
use super::outputs::Stores;
use crate::access::Within;
use crate::index::Index;
use crate::survey::{Matrix, Products, Role, Survey, Sweep};
use crate::tiling::{MatmulTiling, QUAD, QUADS};

/// A position that is in bounds, and whether it is the one that was asked for.
type Clamped = (Index, Reg);

/// A thread's part in the products of its warp.
struct Share<'s> {
    sweep: &'s Sweep,
    batch: Index,
    tall_side: usize,
    /// For each side, the lines whose operands the thread loads, and which run of each step's depth.
    lines: [Vec<Clamped>; 2],
    runs: [Index; 2],
    /// For a side that is loaded in another order, the lane that has the thread's fragments.
    sources: [Option<Reg>; 2],
    /// The thread's quad in its warp, and its place in that.
    quad: Index,
    place: Index,
}

impl Share<'_> {
    /// The thread has the sums of its own tall lines, with twice as many short lines as it loads.
    fn sum_shape(&self) -> [usize; 2] {
        [self.lines[self.tall_side].len(), 2 * self.lines[1 - self.tall_side].len()]
    }

    /// Where among the thread's sums one is.
    fn sum_at(&self, matrix: usize, tall: usize, short: usize) -> usize {
        let [height, width] = self.sum_shape();
        (matrix * height + tall) * width + short
    }
}

impl Emitter<'_> {
    pub(super) fn tile_kernel(&mut self, survey: &Survey, products: &Products, tiling: &MatmulTiling) {
        let (domain, [grid_rows, grid_columns], tile) = (products.domain, tiling.grid(products), tiling.tile());
        let (thread, block) = (self.b.thread(), self.b.block());
        let (thread, block) = (self.bind(thread, tiling.threads()), self.bind(block, tiling.blocks(products)));
        // Blocks that run together read the same part of the larger operand.
        let [batch, row, column] = match domain.lines[0] > domain.lines[1] {
            true => self.unravel(block, [domain.batches, grid_rows, grid_columns]),
            false => {
                let [batch, column, row] = self.unravel(block, [domain.batches, grid_columns, grid_rows]);
                [batch, row, column]
            }
        };
        let corner = [self.indices.sum([(row, tile[0] as i64)]), self.indices.sum([(column, tile[1] as i64)])];
        let [slice, warp_row, warp_column, quad, place] =
            self.unravel(thread, [tiling.slices, tiling.warps[0], tiling.warps[1], QUADS, WARP / QUADS]);
        let warp = [warp_row, warp_column];
        let first_line = |emitter: &mut Self, side: usize, (of_warp, spacing): (Index, usize)| {
            let count = tiling.per_thread[side] as i64;
            emitter.indices.sum([(warp[side], QUADS as i64 * count), (of_warp, spacing as i64 * count)])
        };
        let lane = self.indices.rem(thread, WARP as i64);
        let [regrouped_run, regrouped_quad] = self.unravel(lane, [QUAD, QUADS]);
        let source = self.indices.join(place, QUADS, quad);
        let source = self.register(source);
        let source = self.b.convert(source, Type::I32, true);
        let first_sum =
            [0, 1].map(|side| first_line(self, side, if side == tiling.tall_side { (quad, 1) } else { (place, 2) }));

        let mut shared = Vec::new();
        for sweep in &products.sweeps {
            let sources = [0, 1].map(|side| tiling.regroups(sweep, side).then_some(source));
            let runs = sources.map(|source| source.map_or(place, |_| regrouped_run));
            let lines = [0, 1].map(|side| {
                let first = first_line(self, side, (sources[side].map_or(quad, |_| regrouped_quad), 1));
                let first = self.indices.sum([(corner[side], 1), (first, 1)]);
                self.neighbours(first, tiling.per_thread[side], domain.lines[side])
            });
            let share = Share { sweep, batch, tall_side: tiling.tall_side, lines, runs, sources, quad, place };
            let sums = self.sweep(&share, products, tiling.trips(products, sweep.depth), (slice, tiling.slices));
            for (number, &matrix) in sweep.matrices.iter().enumerate() {
                let array = self.b.shared(Storage::F32, tiling.shared_length(products) as u32);
                let sum =
                    |lines: [usize; 2]| sums[share.sum_at(number, lines[share.tall_side], lines[1 - share.tall_side])];
                let counts = [0, 1].map(|side| share.sum_shape()[side ^ share.tall_side]);
                self.share_sums((products, tiling), (array, slice), (first_sum, counts), sum);
                shared.push((matrix, array));
            }
        }
        self.b.barrier();

        let outputs = |emitter: &mut Self, nothing: Regs, trip: Index| {
            let number = emitter.indices.join(trip, tiling.threads(), thread);
            let stores = emitter.tiled_outputs(survey, (products, tiling), &shared, (batch, corner), number);
            emitter.flush(stores);
            nothing
        };
        self.repeat(tiling.output_trips(products), Regs::new(), outputs);
        self.store_short_outputs_in_first_block(survey, thread, block);
    }

    /// The element of a product that the element being computed needs.
    pub(super) fn product_element(&self, product: Value, index: Index) -> Reg {
        // The survey has shown `index` to be one of those at hand, and they differ by constants.
        let sample = |index| self.indices.evaluate(index, &|_| 0);
        let found = self.at_hand.iter().find(|&&(value, own, _)| value == product && sample(own) == sample(index));
        found.expect("the survey met every product").2
    }

    /// The sums over the thread's slice of the depth.
    fn sweep(
        &mut self,
        share: &Share,
        products: &Products,
        [trips, unroll]: [usize; 2],
        slice: (Index, usize),
    ) -> Regs {
        let (run, zero) = (products.run(), self.b.float(Type::F32, 0.0));
        let zeros = Regs::from_elem(zero, share.sum_at(share.sweep.matrices.len(), 0, 0));
        self.repeat(trips, zeros, |emitter, sums, trip| {
            let first = emitter.indices.sum([(trip, (slice.1 * unroll) as i64), (slice.0, unroll as i64)]);
            (0..unroll as i64).fold(sums, |sums, step| {
                let start = emitter.indices.join(first.plus(step), QUAD * run, Index::constant(0));
                emitter.step(share, products, start, sums)
            })
        })
    }

    /// Adds the products over the `QUAD` runs of the depth from `start`.
    fn step(&mut self, share: &Share, products: &Products, start: Index, mut sums: Regs) -> Regs {
        let (sweep, run, tall) = (share.sweep, products.run(), share.tall_side);
        let depths = share.runs.map(|number| {
            let first = self.indices.sum([(start, 1), (number, run as i64)]);
            self.neighbours(first, run, sweep.depth)
        });
        let inner = sweep.inner.as_ref().map(|(_, inner)| {
            let first = self.indices.sum([(start, 1), (share.quad, run as i64 / 2)]);
            let lines = [share.lines[tall].clone(), self.neighbours(first, run / 2, sweep.depth)];
            let inner =
                Share { sweep: inner, tall_side: 0, lines, runs: [share.place; 2], sources: [None; 2], ..*share };
            let sums = self.sweep(&inner, products, [1, products.steps(inner.sweep.depth)], (Index::constant(0), 1));
            (inner, sums)
        });
        for (number, matrix) in sweep.matrices.iter().enumerate() {
            let input = self.input_of(matrix);
            let lhs = self.fragments(share, matrix, tall, &depths[tall], inner.as_ref());
            let rhs = self.fragments(share, matrix, 1 - tall, &depths[1 - tall], None);
            for (word, row, column) in iproduct!([0, 2], (0..lhs.len()).step_by(2), 0..rhs.len()) {
                let places = [0, 1, 2, 3].map(|at| share.sum_at(number, row + at / 2, at % 2 * rhs.len() + column));
                let factors = [0, 1, 2, 3].map(|at| lhs[row + at % 2][word + at / 2]);
                let results =
                    self.b.mma(input, factors, [0, 1].map(|at| rhs[column][word + at]), places.map(|at| sums[at]));
                places.into_iter().zip(results).for_each(|(at, sum)| sums[at] = sum);
            }
        }
        sums
    }

    /// The four fragments of each of the thread's lines of one side. Past the end of the depth they are zeros.
    fn fragments(
        &mut self,
        share: &Share,
        matrix: &Matrix,
        side: usize,
        depths: &[Clamped],
        inner: Option<&(Share, Regs)>,
    ) -> Vec<Regs> {
        let (graph, input) = (self.graph, self.input_of(matrix));
        let (dims, operands) = (&graph.ty(matrix.product).dims, &graph.producer(matrix.product).operands);
        let (zero, zeros) =
            (ferrox_elementwise::constant(&mut self.b, graph.ty(operands[0]).element, 0), self.b.int(Type::I32, 0));
        let line = |(row, &(line, _)): (usize, &Clamped)| {
            let element = |(column, &(depth, exists)): (usize, &Clamped)| {
                if let Some((inner, sums)) = inner {
                    let matrices = inner.sweep.matrices.iter().enumerate();
                    let sums = matrices.map(|(number, &matrix)| (matrix, sums[inner.sum_at(number, row, column)]));
                    self.take_in_hand(sums.collect(), share.batch, [line, depth]);
                }
                let (operand, index) = matrix.operand(&mut self.indices, dims, share.batch, side, [line, depth]);
                (self.element(operands[operand], index), exists)
            };
            let elements = depths.iter().enumerate().map(element).collect_vec();
            let fragment = |parts: &[(Reg, Reg)]| {
                let (exists, last) = (parts[0].1, parts[parts.len() - 1]);
                let high = if last.1 == exists { last.0 } else { self.b.select(last.1, last.0, zero) };
                let word = self.b.fragment(input, &[parts[0].0, high]);
                let word = self.b.select(exists, word, zeros);
                share.sources[side].map_or(word, |lane| self.b.shuffle_from(word, lane))
            };
            elements.chunks(input.per_fragment()).map(fragment).collect()
        };
        share.lines[side].iter().enumerate().map(line).collect()
    }

    /// Stores the thread's sums of one matrix, which are `counts` lines of each side from `first`, in its slice's tile.
    fn share_sums(
        &mut self,
        (products, tiling): (&Products, &MatmulTiling),
        (array, slice): (Array, Index),
        (first, counts): ([Index; 2], [usize; 2]),
        sum: impl Fn([usize; 2]) -> Reg,
    ) {
        let (minor, size) = (MatmulTiling::minor_side(products), tiling.kept_lines(products));
        for major in 0..counts[1 - minor].min(size) {
            let exists = self.holds(Within { index: first[1 - minor].plus(major as i64), size });
            let element = |offset| {
                let offsets = if minor == 1 { [major, offset] } else { [offset, major] };
                let lines = [0, 1].map(|side| first[side].plus(offsets[side] as i64));
                (self.place_in_tile(products, tiling, slice, lines), sum(offsets))
            };
            let elements = (0..counts[minor]).map(element).collect();
            self.when(exists, |emitter| emitter.store_to(array, ElementType::F32, elements));
        }
    }

    /// The run of each output that is the tile's `number`th.
    fn tiled_outputs(
        &mut self,
        survey: &Survey,
        (products, tiling): (&Products, &MatmulTiling),
        shared: &[(Matrix, Array)],
        (batch, corner): (Index, [Index; 2]),
        number: Index,
    ) -> Stores {
        let (domain, tile, width) = (products.domain, tiling.tile(), tiling.output_width(products));
        let (minor, size) = (
            MatmulTiling::minor_side(products),
            tiling.kept_lines(products) * tile[MatmulTiling::minor_side(products)] / width,
        );
        let (mut exists, number) = (self.holds(Within { index: number, size }), self.indices.confine(number, size));
        let [major, run] = self.unravel(number, [tiling.kept_lines(products), tile[minor] / width]);
        let mut in_tile = [major; 2];
        in_tile[minor] = self.indices.join(run, width, Index::constant(0));
        let lines = [0, 1].map(|side| {
            let first = self.indices.sum([(corner[side], 1), (in_tile[side], 1)]);
            let lines = self.neighbours(first, if side == minor { width } else { 1 }, domain.lines[side]);
            exists = self.b.and(exists, lines[0].1);
            lines
        });
        let sums = shared.iter().map(|&(_, array)| {
            let slices = (0..tiling.slices as i64).map(|slice| {
                let place = self.place_in_tile(products, tiling, Index::constant(slice), in_tile);
                let address = self.address(array, place);
                self.b.load(address, width)
            });
            let slices = slices.collect_vec();
            let add = |a: Regs, b: Regs| a.into_iter().zip(b).map(|(a, b)| self.b.add(a, b)).collect();
            slices.into_iter().tree_reduce(add).expect("there is a slice")
        });
        let sums = sums.collect_vec();

        let tiled = survey.roles.iter().positions(|role| *role == Role::Tiled);
        let mut outputs = tiled.map(|position| (position, Vec::new())).collect_vec();
        for (offset, (&(row, _), &(column, _))) in iproduct!(&lines[0], &lines[1]).enumerate() {
            let sums = shared.iter().zip(&sums).map(|(&(matrix, _), sums)| (matrix, sums[offset]));
            self.take_in_hand(sums.collect(), batch, [row, column]);
            let index = self.indices.sum([batch, row, column].into_iter().zip(domain.strides));
            outputs.iter_mut().for_each(|(position, elements)| elements.push(self.output_element(*position, index)));
        }
        Stores { condition: exists, outputs }
    }

    fn take_in_hand(&mut self, sums: Vec<(Matrix, Reg)>, batch: Index, lines: [Index; 2]) {
        let element = |(matrix, sum): (Matrix, Reg)| {
            (matrix.product, matrix.index(&mut self.indices, &self.graph.ty(matrix.product).dims, batch, lines), sum)
        };
        self.at_hand = sums.into_iter().map(element).collect();
    }

    fn place_in_tile(&mut self, products: &Products, tiling: &MatmulTiling, slice: Index, lines: [Index; 2]) -> Index {
        let minor = MatmulTiling::minor_side(products);
        let line = self.indices.join(slice, tiling.kept_lines(products), lines[1 - minor]);
        self.indices.join(line, tiling.pitch(products), lines[minor])
    }

    /// `count` positions from `first`, on an axis of `size`.
    fn neighbours(&mut self, first: Index, count: usize, size: usize) -> Vec<Clamped> {
        let clamped = |index| (self.indices.confine(index, size), self.holds(Within { index, size }));
        (0..count as i64).map(|offset| first.plus(offset)).map(clamped).collect()
    }

    fn unravel<const RANK: usize>(&mut self, index: Index, dims: [usize; RANK]) -> [Index; RANK] {
        let coordinates = self.indices.coordinates(index, &dims);
        std::array::from_fn(|axis| coordinates[axis])
    }

    fn input_of(&self, matrix: &Matrix) -> MmaInput {
        match self.graph.ty(self.graph.producer(matrix.product).operands[0]).element {
            ElementType::Bf16 => MmaInput::Bf16,
            ElementType::F16 => MmaInput::F16,
            _ => MmaInput::Tf32,
        }
    }
}
