//! The work order of a persistent kernel: which block takes which tiles of the result, and in which order.
//!
//! Cluster `c` of `n` takes the tiles `c`, `c + n`, `c + 2n` and so on. Nothing depends on timing, so every warp of a
//! block can work out the sequence by itself, and a result is summed in the same order on every run.
//!
//! Tiles are numbered down the rows of a *band*, then across its columns, and then band by band. The tiles that run at
//! one time then form a patch that is nearly square, whose operands stay in the L2 cache.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Variable};

use crate::gemm::{Client, Ragged};
use crate::{Coordinate, divide};

/// The rows of the result in a band. 132 tiles of 128 × 256 then cover about as many rows as columns.
const BAND_ROWS: usize = 2048;

#[derive(Clone, Copy)]
pub struct Order {
    pub batches: usize,
    /// The rows and columns of the result, and those of a tile.
    pub lines: [usize; 2],
    pub tile: [usize; 2],
    /// Whether the tiles above the diagonal are left out. A cluster's tiles must then form a square.
    pub is_triangular: bool,
    /// The tiles of a cluster, along each side.
    pub cluster: [usize; 2],
    pub ragged: Option<Ragged>,
    /// In the launch.
    pub blocks: usize,
}

/// One tile of the result.
#[derive(Clone, Copy)]
pub struct Work {
    pub batch: Reg,
    /// With [`Ragged::Rows`], the group that the rows belong to. The rows after the last group count as one more.
    pub group: Reg,
    /// Its first row and column. In a cluster, they may be beyond the last.
    pub corner: [Coordinate; 2],
    /// With [`Ragged::Rows`], the row at which the group ends.
    pub row_end: Option<Reg>,
    /// False for the rows after the last group, which are zeros.
    pub has_operands: Reg,
    /// With [`Ragged::K`], the part of K that it sums over.
    pub k_range: [Reg; 2],
}

/// The group that a block has reached.
struct Groups {
    group: Variable,
    rows: [Variable; 2],
    /// The number of its first tile.
    first_tile: Variable,
}

impl Order {
    /// How many clusters' worth of tiles lie along each side.
    fn grid(&self) -> [usize; 2] {
        [0, 1].map(|side| self.lines[side].div_ceil(self.tile[side] * self.cluster[side]))
    }

    pub fn cluster_blocks(&self) -> usize {
        self.cluster[0] * self.cluster[1]
    }

    /// The most tiles that there may be. Each group of rows starts a tile of its own.
    pub fn most_tiles(&self) -> usize {
        let [rows, columns] = self.grid();
        if self.is_triangular {
            return self.batches * rows * (rows + 1) / 2 * self.cluster_blocks();
        }
        let unfilled = if let Some(Ragged::Rows(groups)) = self.ragged { groups.min(self.lines[0]) } else { 0 };
        self.batches * (rows + unfilled) * columns * self.cluster_blocks()
    }

    /// The block's place in its cluster.
    pub fn rank(&self, b: &mut Builder) -> Reg {
        let block = b.block();
        divide(b, block, self.cluster_blocks()).1
    }

    /// Emits a loop over the block's tiles.
    pub fn for_each_tile<C: Client>(&self, client: &mut C, body: impl FnOnce(&mut C, Work)) {
        let (b, size) = (client.builder(), self.cluster_blocks());
        let (block, zero, end) = (b.block(), b.int(Type::I32, 0), b.int(Type::I32, (self.most_tiles() / size) as i64));
        let first = divide(b, block, size).0;
        let groups = matches!(self.ragged, Some(Ragged::Rows(_))).then(|| {
            let before_first = b.int(Type::I32, -1);
            Groups {
                group: b.variable(before_first),
                rows: [(); 2].map(|()| b.variable(zero)),
                first_tile: b.variable(zero),
            }
        });
        let (counter, number) = b.begin_range(first, end);
        let work = match (self.ragged, groups) {
            (Some(Ragged::Rows(count)), Some(groups)) => self.in_groups(client, &groups, count, number),
            _ => self.in_batches(client, number),
        };
        body(client, work);
        client.builder().end_range(counter, (self.blocks / size) as i64);
    }

    fn in_batches(&self, client: &mut impl Client, number: Reg) -> Work {
        let (b, each) = (client.builder(), self.most_tiles() / self.cluster_blocks() / self.batches);
        let ((batch, number), rows) = (divide(b, number, each), b.int(Type::I32, self.grid()[0] as i64));
        let (corner, zero, has_operands) = (self.corner(b, number, rows), b.int(Type::I32, 0), b.truth(true));
        let next = b.binary_with(Binary::Add, batch, 1);
        let k_range = match self.ragged {
            Some(Ragged::K) => [batch, next].map(|group| client.group_offset(group)),
            _ => [zero; 2],
        };
        Work { batch, group: zero, corner, row_end: None, has_operands, k_range }
    }

    /// Moves on to the group that has the tile, and leaves the loop over tiles if none does.
    fn in_groups(&self, client: &mut impl Client, groups: &Groups, count: usize, number: Reg) -> Work {
        let row_tiles = |b: &mut Builder| {
            let [start, end] = groups.rows.map(|row| b.get(row));
            let rows = b.sub(end, start);
            let rounded_up = b.binary_with(Binary::Add, rows, self.tile[0] as i64 - 1);
            divide(b, rounded_up, self.tile[0]).0
        };
        let b = client.builder();
        b.begin_loop();
        let (group, first_tile, rows) = (b.get(groups.group), b.get(groups.first_tile), row_tiles(b));
        let next_tile = crate::offset(b, first_tile, &[(rows, self.grid()[1])]);
        let (is_found, is_past) = (b.compare(Comparison::Lt, number, next_tile), is_above(b, group, count));
        let stops = b.or(is_found, is_past);
        b.break_if(stops);
        let (group, start) = (b.binary_with(Binary::Add, group, 1), b.get(groups.rows[1]));
        let following = b.binary_with(Binary::Add, group, 1);
        let (is_rest, listed) = (is_above(b, following, count), b.binary_with(Binary::Min, following, count as i64));
        let end = client.group_offset(listed);
        let b = client.builder();
        let all = b.int(Type::I32, self.lines[0] as i64);
        let end = b.select(is_rest, all, end);
        for (variable, value) in
            [(groups.group, group), (groups.first_tile, next_tile), (groups.rows[0], start), (groups.rows[1], end)]
        {
            b.set(variable, value);
        }
        b.end_loop();

        let (group, first_tile, [start, end]) =
            (b.get(groups.group), b.get(groups.first_tile), groups.rows.map(|row| b.get(row)));
        let is_past = is_above(b, group, count);
        b.break_if(is_past);
        let (number, rows) = (b.sub(number, first_tile), row_tiles(b));
        let [row, column] = self.corner(b, number, rows);
        let row = row.register(b);
        let row = Coordinate::new(b.add(start, row), self.lines[0], 1);
        let (zero, has_operands) = (b.int(Type::I32, 0), b.compare_with(Comparison::Lt, group, count as i64));
        let group = b.binary_with(Binary::Min, group, count as i64 - 1);
        Work { batch: zero, group, corner: [row, column], row_end: Some(end), has_operands, k_range: [zero; 2] }
    }

    /// The corner of the block's tile, in the `number`th cluster of a matrix that has `rows` rows of clusters.
    fn corner(&self, b: &mut Builder, number: Reg, rows: Reg) -> [Coordinate; 2] {
        let place = if self.is_triangular { self.in_triangle(b, number) } else { self.in_bands(b, number, rows) };
        let (grid, rank) = (self.grid(), self.rank(b));
        [0, 1].map(|side| {
            let first = Coordinate::new(place[side], grid[side], self.tile[side] * self.cluster[side]);
            first.plus(b, Coordinate::new(rank, self.cluster[side], self.tile[side]))
        })
    }

    /// A short row of the triangle and a long one together have one more tile than the longest.
    fn in_triangle(&self, b: &mut Builder, number: Reg) -> [Reg; 2] {
        let size = self.grid()[0];
        let ((short_row, place), last) = (divide(b, number, size + 1), b.int(Type::I32, size as i64 - 1));
        let (is_in_short, long_row) = (b.compare(Comparison::Le, place, short_row), b.sub(last, short_row));
        let beyond = b.sub(place, short_row);
        let beyond = b.binary_with(Binary::Sub, beyond, 1);
        [b.select(is_in_short, short_row, long_row), b.select(is_in_short, place, beyond)]
    }

    fn in_bands(&self, b: &mut Builder, number: Reg, rows: Reg) -> [Reg; 2] {
        let (grid, full_height) = (self.grid(), BAND_ROWS / (self.tile[0] * self.cluster[0]));
        let full_height = full_height.min(grid[0]);
        let (band, number) = divide(b, number, full_height * grid[1]);
        let above = b.binary_with(Binary::Mul, band, full_height as i64);
        let (column, row) = if b.constant_bits(rows).is_some_and(|rows| (rows as usize).is_multiple_of(full_height)) {
            divide(b, number, full_height)
        } else {
            let left = b.sub(rows, above);
            let height = b.binary_with(Binary::Min, left, full_height as i64);
            let column = b.binary(Binary::DivUnsigned, number, height);
            let before = b.mul(column, height);
            (column, b.sub(number, before))
        };
        [b.add(above, row), column]
    }
}

fn is_above(b: &mut Builder, number: Reg, limit: usize) -> Reg {
    let limit = b.int(Type::I32, limit as i64);
    b.compare(Comparison::Lt, limit, number)
}
