//! A kernel with matmuls. Warps accumulate tiles on the tensor cores and leave them in shared memory, and then the
//! block computes the epilogue from those.
//!
//! The tensor cores do not care in which order the lines and the positions along K come, so each thread is given
//! neighbouring ones, and loads them as vectors. The accumulator's layout then matches that of the A operand, which
//! lets one matmul feed another in registers.

use ferrox_ir::{ElementType, Op, Value};
use ferrox_kernel_ir::{Array, MmaInput, Reg, Regs, Storage, Type, WARP};
use itertools::{Itertools, iproduct};

use super::emitter::Emitter;
use super::loops::Loops;
use super::stores::Stores;
use crate::access::Within;
use crate::index::Index;
use crate::survey::{KLoop, Matmuls, Matrix, Role, Survey, mma_input};
use crate::tiling::{MatmulTiling, QUAD, QUADS};

/// A position that is in bounds, and whether it is the one that was asked for.
type Clamped = (Index, Reg);

/// A thread's part in the matmuls of its warp.
struct Share<'s> {
    k_loop: &'s KLoop,
    batch: Index,
    tall_side: usize,
    /// For each side, the lines whose operands the thread loads, and which run of each step along K.
    lines: [Vec<Clamped>; 2],
    runs: [Index; 2],
    /// For a side that is loaded in another order, the lane that has the thread's fragments.
    sources: [Option<Reg>; 2],
    /// The thread's quad in its warp, and its place in that.
    quad: Index,
    place: Index,
}

impl Share<'_> {
    /// The thread has the accumulators of its own tall lines, with twice as many short lines as it loads.
    fn accumulator_shape(&self) -> [usize; 2] {
        [self.lines[self.tall_side].len(), 2 * self.lines[1 - self.tall_side].len()]
    }

    /// Where among the thread's accumulators one is.
    fn accumulator_at(&self, matrix: usize, tall: usize, short: usize) -> usize {
        let [height, width] = self.accumulator_shape();
        (matrix * height + tall) * width + short
    }
}

impl Emitter<'_> {
    pub(super) fn matmul_kernel(&mut self, survey: &Survey, matmuls: &Matmuls, tiling: &MatmulTiling) {
        let (domain, [grid_rows, grid_columns], tile) = (matmuls.domain, tiling.grid(matmuls), tiling.tile());
        let (thread, block) = (self.b.thread(), self.b.block());
        let (thread, block) = (self.bind(thread, tiling.threads()), self.bind(block, tiling.blocks(matmuls)));
        // Blocks that run together read the same part of the larger operand.
        let [batch, row, column] = match domain.lines[0] > domain.lines[1] {
            true => self.unravel(block, [domain.batches, grid_rows, grid_columns]),
            false => {
                let [batch, column, row] = self.unravel(block, [domain.batches, grid_columns, grid_rows]);
                [batch, row, column]
            }
        };
        let corner = [self.indices.sum([(row, tile[0] as i64)]), self.indices.sum([(column, tile[1] as i64)])];
        let [k_split, warp_row, warp_column, quad, place] =
            self.unravel(thread, [tiling.k_splits, tiling.warps[0], tiling.warps[1], QUADS, WARP / QUADS]);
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
        let first_accumulator =
            [0, 1].map(|side| first_line(self, side, if side == tiling.tall_side { (quad, 1) } else { (place, 2) }));

        let mut shared = Vec::new();
        for k_loop in &matmuls.k_loops {
            let sources = [0, 1].map(|side| tiling.regroups(k_loop, side).then_some(source));
            let runs = sources.map(|source| source.map_or(place, |_| regrouped_run));
            let lines = [0, 1].map(|side| {
                let first = first_line(self, side, (sources[side].map_or(quad, |_| regrouped_quad), 1));
                let first = self.indices.sum([(corner[side], 1), (first, 1)]);
                self.neighbours(first, tiling.per_thread[side], domain.lines[side])
            });
            let share = Share { k_loop, batch, tall_side: tiling.tall_side, lines, runs, sources, quad, place };
            let accumulators =
                self.k_loop(&share, matmuls, tiling.trips(matmuls, k_loop.k), (k_split, tiling.k_splits));
            for (number, &matrix) in k_loop.matrices.iter().enumerate() {
                let array = self.b.shared(Storage::F32, tiling.shared_length(matmuls) as u32);
                let accumulator = |lines: [usize; 2]| {
                    accumulators[share.accumulator_at(number, lines[share.tall_side], lines[1 - share.tall_side])]
                };
                let counts = [0, 1].map(|side| share.accumulator_shape()[side ^ share.tall_side]);
                self.share_accumulators((matmuls, tiling), (array, k_split), (first_accumulator, counts), accumulator);
                shared.push((matrix, array));
            }
        }
        self.b.barrier();

        let outputs = |emitter: &mut Self, nothing: Regs, trip: Index| {
            let number = emitter.indices.join(trip, tiling.threads(), thread);
            let stores = emitter.tiled_outputs(survey, (matmuls, tiling), &shared, (batch, corner), number);
            emitter.flush(stores);
            nothing
        };
        self.repeat(tiling.output_trips(matmuls), Regs::new(), outputs);
        self.store_short_outputs_in_first_block(survey, thread, block);
    }

    /// The element of a matmul that the element being computed needs. It must have been provided.
    pub(super) fn matmul_element(&self, matmul: Value, index: Index) -> Reg {
        // The survey has shown `index` to be one of those provided, and they differ by constants.
        let sample = |index| self.indices.evaluate(index, &|_| 0);
        let found =
            self.provided.matmuls.iter().find(|&&(value, own, _)| value == matmul && sample(own) == sample(index));
        found.expect("the survey met every matmul").2
    }

    /// The accumulators over the warp's part of K.
    fn k_loop(
        &mut self,
        share: &Share,
        matmuls: &Matmuls,
        [trips, unroll]: [usize; 2],
        k_split: (Index, usize),
    ) -> Regs {
        let (run, zero) = (matmuls.run(), self.b.float(Type::F32, 0.0));
        let zeros = Regs::from_elem(zero, share.accumulator_at(share.k_loop.matrices.len(), 0, 0));
        self.repeat(trips, zeros, |emitter, accumulators, trip| {
            let first = emitter.indices.sum([(trip, (k_split.1 * unroll) as i64), (k_split.0, unroll as i64)]);
            (0..unroll as i64).fold(accumulators, |accumulators, step| {
                let start = emitter.indices.join(first.plus(step), QUAD * run, Index::constant(0));
                emitter.step(share, matmuls, start, accumulators)
            })
        })
    }

    /// Accumulates one step: `QUAD` runs of K, from `start`.
    fn step(&mut self, share: &Share, matmuls: &Matmuls, start: Index, mut accumulators: Regs) -> Regs {
        let (k_loop, run, tall) = (share.k_loop, matmuls.run(), share.tall_side);
        let ks = share.runs.map(|number| {
            let first = self.indices.sum([(start, 1), (number, run as i64)]);
            self.neighbours(first, run, k_loop.k)
        });
        let inner = k_loop.inner.as_ref().map(|(_, inner)| {
            let first = self.indices.sum([(start, 1), (share.quad, run as i64 / 2)]);
            let lines = [share.lines[tall].clone(), self.neighbours(first, run / 2, k_loop.k)];
            let inner =
                Share { k_loop: inner, tall_side: 0, lines, runs: [share.place; 2], sources: [None; 2], ..*share };
            let accumulators =
                self.k_loop(&inner, matmuls, [1, matmuls.steps(inner.k_loop.k)], (Index::constant(0), 1));
            (inner, accumulators)
        });
        for (number, matrix) in k_loop.matrices.iter().enumerate() {
            let input = self.input_of(matrix);
            let lhs = self.fragments(share, matrix, tall, &ks[tall], inner.as_ref());
            let rhs = self.fragments(share, matrix, 1 - tall, &ks[1 - tall], None);
            for (word, row, column) in iproduct!([0, 2], (0..lhs.len()).step_by(2), 0..rhs.len()) {
                let places =
                    [0, 1, 2, 3].map(|at| share.accumulator_at(number, row + at / 2, at % 2 * rhs.len() + column));
                let factors = [0, 1, 2, 3].map(|at| lhs[row + at % 2][word + at / 2]);
                let results = self.b.mma(
                    input,
                    factors,
                    [0, 1].map(|at| rhs[column][word + at]),
                    places.map(|at| accumulators[at]),
                );
                places.into_iter().zip(results).for_each(|(at, accumulator)| accumulators[at] = accumulator);
            }
        }
        accumulators
    }

    /// The four fragments of each of the thread's lines of one side. Past the end of K they are zeros.
    fn fragments(
        &mut self,
        share: &Share,
        matrix: &Matrix,
        side: usize,
        ks: &[Clamped],
        inner: Option<&(Share, Regs)>,
    ) -> Vec<Regs> {
        let (graph, input) = (self.graph, self.input_of(matrix));
        let (outer, operands) = ([share.batch, Index::constant(0)], &graph.producer(matrix.matmul).operands);
        let (zero, zeros) =
            (ferrox_elementwise::constant(&mut self.b, graph.ty(operands[0]).element, 0), self.b.int(Type::I32, 0));
        let line = |(row, &(line, _)): (usize, &Clamped)| {
            let element = |(column, &(k, exists)): (usize, &Clamped)| {
                if let Some((inner, accumulators)) = inner {
                    let matrices = inner.k_loop.matrices.iter().enumerate();
                    let accumulators = matrices
                        .map(|(number, &matrix)| (matrix, accumulators[inner.accumulator_at(number, row, column)]));
                    self.provide_sums(accumulators.collect(), share.batch, [line, k]);
                }
                let (operand, index) = matrix.operand(graph, &mut self.indices, outer, side, [line, k]);
                (self.element(operand, index), exists)
            };
            let elements = ks.iter().enumerate().map(element).collect_vec();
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

    /// Stores the thread's accumulators of one matrix in the shared tile for its part of K. They are `counts` lines of
    /// each side, from `first`.
    fn share_accumulators(
        &mut self,
        (matmuls, tiling): (&Matmuls, &MatmulTiling),
        (array, k_split): (Array, Index),
        (first, counts): ([Index; 2], [usize; 2]),
        accumulator: impl Fn([usize; 2]) -> Reg,
    ) {
        let (minor, size) = (MatmulTiling::minor_side(matmuls), tiling.kept_lines(matmuls));
        for major in 0..counts[1 - minor].min(size) {
            let exists = self.holds(Within { index: first[1 - minor].plus(major as i64), size });
            let element = |offset| {
                let offsets = if minor == 1 { [major, offset] } else { [offset, major] };
                let lines = [0, 1].map(|side| first[side].plus(offsets[side] as i64));
                (self.place_in_tile(matmuls, tiling, k_split, lines), accumulator(offsets))
            };
            let elements = (0..counts[minor]).map(element).collect();
            self.when(exists, |emitter| emitter.store_to(array, ElementType::F32, elements));
        }
    }

    /// The run of each output that is the tile's `number`th.
    fn tiled_outputs(
        &mut self,
        survey: &Survey,
        (matmuls, tiling): (&Matmuls, &MatmulTiling),
        shared: &[(Matrix, Array)],
        (batch, corner): (Index, [Index; 2]),
        number: Index,
    ) -> Stores {
        let (domain, tile, width) = (matmuls.domain, tiling.tile(), tiling.output_width(matmuls));
        let (minor, size) = (
            MatmulTiling::minor_side(matmuls),
            tiling.kept_lines(matmuls) * tile[MatmulTiling::minor_side(matmuls)] / width,
        );
        let (mut exists, number) = (self.holds(Within { index: number, size }), self.indices.confine(number, size));
        let [major, run] = self.unravel(number, [tiling.kept_lines(matmuls), tile[minor] / width]);
        let mut in_tile = [major; 2];
        in_tile[minor] = self.indices.join(run, width, Index::constant(0));
        let lines = [0, 1].map(|side| {
            let first = self.indices.sum([(corner[side], 1), (in_tile[side], 1)]);
            let lines = self.neighbours(first, if side == minor { width } else { 1 }, domain.lines[side]);
            exists = self.b.and(exists, lines[0].1);
            lines
        });
        let accumulators = shared.iter().map(|&(_, array)| {
            let k_splits = (0..tiling.k_splits as i64).map(|k_split| {
                let place = self.place_in_tile(matmuls, tiling, Index::constant(k_split), in_tile);
                let address = self.address(array, place);
                self.b.load(address, width)
            });
            let k_splits = k_splits.collect_vec();
            let add = |a: Regs, b: Regs| a.into_iter().zip(b).map(|(a, b)| self.b.add(a, b)).collect();
            k_splits.into_iter().tree_reduce(add).expect("there is a k_split")
        });
        let accumulators = accumulators.collect_vec();

        let tiled = survey.roles.iter().positions(|role| *role == Role::Tiled);
        let mut outputs = tiled.map(|position| (position, Vec::new())).collect_vec();
        for (offset, (&(row, _), &(column, _))) in iproduct!(&lines[0], &lines[1]).enumerate() {
            let accumulators =
                shared.iter().zip(&accumulators).map(|(&(matrix, _), accumulators)| (matrix, accumulators[offset]));
            self.provide_sums(accumulators.collect(), batch, [row, column]);
            let index = self.indices.sum([batch, row, column].into_iter().zip(domain.strides));
            outputs.iter_mut().for_each(|(position, elements)| elements.push(self.output_element(*position, index)));
        }
        Stores { condition: exists, outputs }
    }

    /// Provides matmuls' elements from their accumulators, which have yet to be rounded.
    pub(super) fn provide_sums(&mut self, mut sums: Vec<(Matrix, Reg)>, batch: Index, lines: [Index; 2]) {
        for (matrix, sum) in &mut sums {
            let convert = Op::Convert(self.graph.ty(matrix.matmul).element);
            *sum = ferrox_elementwise::lower(&mut self.b, &convert, &[(ElementType::F32, *sum)]);
        }
        self.provide_matmul_elements(sums, batch, lines);
    }

    pub(super) fn provide_matmul_elements(
        &mut self,
        accumulators: Vec<(Matrix, Reg)>,
        batch: Index,
        lines: [Index; 2],
    ) {
        let element = |(matrix, accumulator): (Matrix, Reg)| {
            (
                matrix.matmul,
                matrix.index(&mut self.indices, &self.graph.ty(matrix.matmul).dims, batch, lines),
                accumulator,
            )
        };
        self.provided.matmuls = accumulators.into_iter().map(element).collect();
    }

    fn place_in_tile(&mut self, matmuls: &Matmuls, tiling: &MatmulTiling, k_split: Index, lines: [Index; 2]) -> Index {
        let minor = MatmulTiling::minor_side(matmuls);
        let line = self.indices.join(k_split, tiling.kept_lines(matmuls), lines[1 - minor]);
        self.indices.join(line, tiling.pitch(matmuls), lines[minor])
    }

    /// `count` positions from `first`, on an axis of `size`.
    fn neighbours(&mut self, first: Index, count: usize, size: usize) -> Vec<Clamped> {
        let clamped = |index| (self.indices.confine(index, size), self.holds(Within { index, size }));
        (0..count as i64).map(|offset| first.plus(offset)).map(clamped).collect()
    }

    pub(super) fn unravel<const RANK: usize>(&mut self, index: Index, dims: [usize; RANK]) -> [Index; RANK] {
        let coordinates = self.indices.coordinates(index, &dims);
        std::array::from_fn(|axis| coordinates[axis])
    }

    fn input_of(&self, matrix: &Matrix) -> MmaInput {
        let element = self.graph.ty(self.graph.producer(matrix.matmul).operands[0]).element;
        mma_input(element).expect("the tensor cores take a matmul's operands")
    }
}
