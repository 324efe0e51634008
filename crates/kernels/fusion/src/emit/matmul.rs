//! A kernel with matmuls. Warps accumulate tiles with the tile layer's [`direct`] matmul and leave them in shared
//! memory, and then the block computes the epilogue from those.

use ferrox_ir::{ElementType, Op, Value};
use ferrox_kernel_ir::{Array, MmaInput, Reg, Regs, Storage, Type, WARP};
use ferrox_tile::Layout;
use ferrox_tile::direct::{self, QUAD, QUADS, WarpMatmul};
use itertools::{Itertools, iproduct};
use num_integer::Integer;

use super::emitter::Emitter;
use super::loops::Loops;
use super::rows::emit_prologue;
use super::stores::Stores;
use crate::access::Within;
use crate::index::Index;
use crate::survey::{KLoop, Matmuls, Matrix, Role, Survey, mma_input};
use crate::tiling::MatmulTiling;

/// A position that is in bounds, and whether it is the one that was asked for.
type Clamped = (Index, Reg);

/// A thread's part in the matmuls of its warp.
struct Share<'s> {
    k_loop: &'s KLoop,
    batch: Index,
    thread: Index,
    warp: WarpMatmul,
    /// The side that is the A operand.
    tall_side: usize,
    /// For each side, the lines whose operands the thread loads, and where its run starts in each step along K.
    lines: [Vec<Clamped>; 2],
    runs: [Index; 2],
    /// How many steps in turn take neighbouring runs for the thread, so that one load serves them.
    joined: usize,
    /// The order in which the positions of a run are taken.
    order: &'s [usize],
    /// For a side that is regrouped, the lane that has the thread's fragments.
    sources: [Option<Reg>; 2],
}

impl Share<'_> {
    /// How many accumulators the thread has for each matrix.
    fn accumulators(&self) -> usize {
        self.warp.accumulator_shape().iter().product()
    }
}

impl Emitter<'_> {
    pub(super) fn matmul_kernel(&mut self, survey: &Survey, matmuls: &Matmuls, tiling: &MatmulTiling) {
        let (domain, [grid_rows, grid_columns], tile) = (matmuls.domain, tiling.grid(matmuls), tiling.tile());
        let (thread, block) = (self.b.thread(), self.b.block());
        let (thread, block) = (self.bind(thread, tiling.threads()), self.bind(block, tiling.blocks(matmuls)));
        if let Some(prologue) = &matmuls.prologue {
            emit_prologue(self, prologue, tiling.prologue_schedule(prologue, self.target), thread, block);
        }
        // Blocks that run together read the same part of the larger operand.
        let [batch, row, column] = match domain.lines[0] > domain.lines[1] {
            true => self.unravel(block, [domain.batches, grid_rows, grid_columns]),
            false => {
                let [batch, column, row] = self.unravel(block, [domain.batches, grid_columns, grid_rows]);
                [batch, row, column]
            }
        };
        let corner = [self.indices.sum([(row, tile[0] as i64)]), self.indices.sum([(column, tile[1] as i64)])];
        let [k_split, warp_row, warp_column, _] =
            self.unravel(thread, [tiling.k_splits, tiling.warps[0], tiling.warps[1], WARP]);
        let first_line = |emitter: &mut Self, side: usize, in_warp: Index| {
            let warp_lines = (QUADS * tiling.per_thread[side]) as i64;
            emitter.indices.sum([([warp_row, warp_column][side], warp_lines), (in_warp, 1)])
        };
        let tall_side = tiling.tall_side;
        let warp =
            WarpMatmul { lines: [0, 1].map(|operand| tiling.per_thread[operand ^ tall_side]), run: matmuls.run() };
        let (source, own) = (direct::source_lane(&mut self.b), self.corner_in(&warp.accumulator(), thread));
        let first_accumulator = [0, 1].map(|side| first_line(self, side, own[side ^ tall_side]));

        let mut shared = Vec::new();
        for k_loop in &matmuls.k_loops {
            let sources = [0, 1].map(|side| tiling.regroups(k_loop, side).then_some(source));
            let own =
                [0, 1].map(|side| self.corner_in(&warp.operand(side ^ tall_side, sources[side].is_some()), thread));
            let lines = [0, 1].map(|side| {
                let first = first_line(self, side, own[side][0]);
                let first = self.indices.sum([(corner[side], 1), (first, 1)]);
                self.neighbours(first, tiling.per_thread[side], domain.lines[side])
            });
            let order = &matmuls.run_order(k_loop);
            let trips = tiling.trips(matmuls, k_loop.k);
            let joined = matmuls.joined_steps().gcd(&trips[1]);
            let runs = own.map(|[_, k]| self.indices.sum([(k, joined as i64)]));
            let share = Share { k_loop, order, joined, batch, thread, warp, tall_side, lines, runs, sources };
            let accumulators = self.k_loop(&share, matmuls, trips, (k_split, tiling.k_splits));
            for (&matrix, accumulators) in k_loop.matrices.iter().zip(accumulators.chunks(share.accumulators())) {
                let array = self.b.shared(Storage::F32, tiling.shared_length(matmuls) as u32);
                let shape = warp.accumulator_shape();
                let accumulator = |lines: [usize; 2]| accumulators[lines[tall_side] * shape[1] + lines[1 - tall_side]];
                let counts = [0, 1].map(|side| shape[side ^ tall_side]);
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
        let zeros = Regs::from_elem(zero, share.k_loop.matrices.len() * share.accumulators());
        self.repeat(trips, zeros, |emitter, accumulators, trip| {
            let first = emitter.indices.sum([(trip, (k_split.1 * unroll) as i64), (k_split.0, unroll as i64)]);
            (0..unroll as i64).fold(accumulators, |accumulators, step| {
                let within = step % share.joined as i64;
                let start =
                    emitter.indices.join(first.plus(step - within), QUAD * run, Index::constant(within * run as i64));
                emitter.step(share, matmuls, start, accumulators)
            })
        })
    }

    /// Accumulates one step: `QUAD` runs of K, from `start`.
    fn step(&mut self, share: &Share, matmuls: &Matmuls, start: Index, mut accumulators: Regs) -> Regs {
        let (k_loop, run, tall) = (share.k_loop, matmuls.run(), share.tall_side);
        let ks = share.runs.map(|own| {
            let first = self.indices.sum([(start, 1), (own, 1)]);
            let ks = self.neighbours(first, run, k_loop.k);
            share.order.iter().map(|&place| ks[place]).collect_vec()
        });
        let inner = k_loop.inner.as_ref().map(|(_, inner)| {
            let warp = share.warp.inner();
            let [line, k] = self.corner_in(&warp.operand(1, false), share.thread);
            let first = self.indices.sum([(start, 1), (line, 1)]);
            let lines = [share.lines[tall].clone(), self.neighbours(first, warp.lines[1], k_loop.k)];
            let inner = Share { k_loop: inner, warp, tall_side: 0, lines, runs: [k; 2], sources: [None; 2], ..*share };
            let accumulators =
                self.k_loop(&inner, matmuls, [1, matmuls.steps(inner.k_loop.k)], (Index::constant(0), 1));
            (inner, accumulators)
        });
        for (matrix, accumulator) in k_loop.matrices.iter().zip(accumulators.chunks_mut(share.accumulators())) {
            let lhs = self.fragments(share, matrix, tall, &ks[tall], inner.as_ref());
            let rhs = self.fragments(share, matrix, 1 - tall, &ks[1 - tall], None);
            let input = self.input_of(matrix);
            share.warp.multiply(&mut self.b, input, [lhs, rhs], accumulator);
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
        let outer = [share.batch, Index::constant(0)];
        let line = |(row, &(line, _)): (usize, &Clamped)| {
            let element = |(column, &(k, exists)): (usize, &Clamped)| {
                if let Some((inner, accumulators)) = inner {
                    let sums = accumulators.chunks(inner.accumulators()).map(|sums| sums[row * ks.len() + column]);
                    self.provide_sums(
                        inner.k_loop.matrices.iter().copied().zip(sums).collect(),
                        share.batch,
                        [line, k],
                    );
                }
                let (operand, index) = matrix.operand(graph, &mut self.indices, outer, side, [line, k]);
                (self.element(operand, index), exists)
            };
            let elements = ks.iter().enumerate().map(element).collect_vec();
            direct::fragments(&mut self.b, input, &elements, share.sources[side])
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

    /// [`Layout::corner`] as indices, whose ranges and alignments are known.
    fn corner_in(&mut self, layout: &Layout, mut thread: Index) -> [Index; 2] {
        let mut corner = [Index::constant(0); 2];
        for digit in &layout.threads {
            let value = self.indices.rem(thread, digit.size as i64);
            corner[digit.axis] = self.indices.sum([(corner[digit.axis], 1), (value, digit.step as i64)]);
            thread = self.indices.div(thread, digit.size as i64);
        }
        corner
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
