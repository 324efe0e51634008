//! Defines the fused attention op, which computes attention or its gradients without storing the matrix of scores.

use std::fmt;
use std::hash::{Hash, Hasher};

use itertools::Itertools;

use crate::{Dims, ElementType, Region, TensorType};

/// For each index of `batch`, which is called a **head**, with `s = Q Kᵀ`, and with regions applied to each element:
///
/// ```text
/// p  = softmax(scale · logits(s))                  O  = weights(p) V        dV = weights(p)ᵀ dO
/// dl = p · (weights(dO Vᵀ) - correction)           dQ = gradient(dl) K      dK = gradient(dl)ᵀ Q
/// ```
///
/// Each region takes an f32, then the score, then an element of every [`Term`], and returns an f32. All but `logits` are
/// linear in the first.
///
/// The op's **rows** are the queries and its **columns** the keys, or the reverse. If the columns have several
/// [segments](AttentionTiling::segment), the op is computed for each by itself, and whoever reads it combines them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: Dims,
    pub queries: usize,
    pub keys: usize,
    pub key_features: usize,
    pub value_features: usize,
    pub rows_are_keys: bool,
    /// Of all matrices: bf16, f16, or f32 that has been rounded to TF32.
    pub element: ElementType,
    /// Positive.
    pub scale: Scale,
    pub logits: Region,
    pub weights: Region,
    pub gradient: Region,
    pub terms: Vec<Term>,
    pub tiling: AttentionTiling,
    /// One for each operand.
    pub inputs: Vec<AttentionInput>,
    /// O, which [`Role::RowMax`] and [`Role::LogSum`] follow as results; or any of the other parts.
    pub outputs: Vec<AttentionOutput>,
}

/// How a kernel cuts the work. A block takes one tile of rows and one segment, for each head of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AttentionTiling {
    /// The rows and the columns of a tile of scores.
    pub tile: [usize; 2],
    /// The tiles of columns in a segment.
    pub segment: usize,
    /// The heads in a run.
    pub run: usize,
    /// The rest decides only the speed: the tiles of columns in shared memory, and the blocks on a multiprocessor.
    pub stages: usize,
    pub residents: usize,
    /// Whether an extra warp starts the copies. Otherwise the first warps do so between their matmuls.
    pub has_producer: bool,
    /// Whether a tile's matmul for O, or for a dQ of the columns, is put off until the next tile, so that nothing waits for it.
    pub lags: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Matrix {
    Query,
    Key,
    Value,
    /// That of the result, dO.
    Cotangent,
}

/// What a region can read beside the score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub source: TermSource,
    /// Whether it matters only where [`TermSource::IsUnmasked`] is false.
    pub is_of_mask: bool,
}

/// The first four take the next input that is a [`Role::Term`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TermSource {
    Elements,
    /// The columns are padded to whole tiles, and lie at their [interleaved](Attention::interleaved) places.
    Interleaved,
    /// Booleans, packed in u32s with the first lowest. The columns are padded to whole tiles and words.
    Bits,
    /// One element for each diagonal, at `column - row + rows - 1`. Its input has that one axis after the batch.
    Diagonals,
    /// The index of the row, or of the column, as an s32.
    Row,
    Column,
    /// What [`Role::Tiles`] says of the tile. The regions give the same results if it is taken to be false.
    IsUnmasked,
}

/// What an operand is, and which axes it has after those of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Queries or keys, and dense features. Every row is aligned to 16 bytes.
    Matrix(Matrix),
    /// In f32, a second copy of a matrix that is summed over columns: features, and columns that are padded to whole
    /// tiles. Of each eight, the even ones come first.
    Transposed(Matrix),
    /// For a matrix that lies in pages of this many rows: how far each page is from the matrix's offset, as an s32 that
    /// counts 16 bytes. There is one page, or a page's rows divide a tile's columns or are a multiple of them.
    Pages(Matrix, usize),
    /// For each query, the greatest of its logits, or the least finite number if that is greater.
    RowMax,
    /// For each query, the base-2 logarithm of the sum of `exp(scale · (logit - row_max))`.
    LogSum,
    /// For each query, the number that FlashAttention calls D.
    Correction,
    /// Rows and columns.
    Term,
    /// Lists the **live** tiles, outside which `p` is zero. For each tile of rows, and each `c` from zero to the number
    /// of tiles of columns, an s32: twice the last live tile before `c`, plus one unless it is unmasked; or negative.
    Tiles,
    /// The same with rows and columns swapped. It gives the order of the sum in [`AttentionPart::Gradient`].
    TransposedTiles,
    /// An s32 for each head. Where it is zero, every tile is live and masked, whatever those two say.
    SkipsTiles,
}

/// An array that lies within an operand, in units of that operand's elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionInput {
    pub role: Role,
    pub offset: usize,
    pub strides: Dims,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionOutput {
    pub part: AttentionPart,
    /// The op's element, or f32.
    pub element: ElementType,
    /// Applied before rounding.
    pub scale: Scale,
    /// For a matrix, the order of its axes before the features. Those of the batch are numbered first, and then its rows.
    pub axes: Dims,
}

/// See [`Attention::output_type`] for the axes of each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AttentionPart {
    Output,
    /// Where the rows are keys, dQ is a sum over the tiles of rows. If there are several, their blocks add to it by turns.
    Gradient(Matrix),
    /// The sum of this region of `dl` along each row.
    RowSums(Region),
    /// Its sum over each run of heads, for segments of one tile.
    RunSums(Region),
}

/// A finite number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale(pub f64);

impl Eq for Scale {}

impl Hash for Scale {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0 + 0.0).to_bits().hash(state);
    }
}

impl Attention {
    /// The bytes in which [`Role::Pages`] counts.
    pub const PAGE_UNIT: usize = 16;
    /// The queries and the features in each piece of a dQ that is summed by turns.
    pub const PIECE: [usize; 2] = [16, 8];
    /// The columns that are [interleaved](Self::interleaved) with one another.
    pub const INTERLEAVED: usize = 32;

    /// Where a column of an interleaved term lies. The eight that a thread needs become neighbours.
    pub fn interleaved(column: usize) -> usize {
        column - column % Self::INTERLEAVED + column % 8 / 2 * 8 + column % Self::INTERLEAVED / 8 * 2 + column % 2
    }

    pub fn is_forward(&self) -> bool {
        self.outputs[0].part == AttentionPart::Output
    }

    pub fn heads(&self) -> usize {
        self.batch.iter().product()
    }

    pub fn rows_and_columns(&self) -> [usize; 2] {
        if self.rows_are_keys { [self.keys, self.queries] } else { [self.queries, self.keys] }
    }

    /// How many there are along the rows, and along the columns.
    pub fn tiles(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.rows_and_columns()[axis].div_ceil(self.tiling.tile[axis]))
    }

    pub fn segments(&self) -> usize {
        self.tiles()[1].div_ceil(self.tiling.segment)
    }

    pub fn features(&self, matrix: Matrix) -> usize {
        match matrix {
            Matrix::Query | Matrix::Key => self.key_features,
            Matrix::Value | Matrix::Cotangent => self.value_features,
        }
    }

    /// For the scores, and for their cotangents if those are needed: the matrix of the rows, and that of the columns.
    pub fn factors(&self) -> Vec<[Matrix; 2]> {
        let mut pairs = vec![[Matrix::Query, Matrix::Key]];
        if self.outputs.iter().any(|output| output.part.reads_logit_gradients()) {
            pairs.push([Matrix::Cotangent, Matrix::Value]);
        }
        if self.rows_are_keys {
            pairs.iter_mut().for_each(|pair| pair.reverse());
        }
        pairs
    }

    /// Whether `output` is a dQ whose rows are the op's columns.
    pub fn is_across(&self, output: &AttentionOutput) -> bool {
        self.rows_are_keys && output.part == AttentionPart::Gradient(Matrix::Query)
    }

    pub fn is_summed_by_turns(&self, output: &AttentionOutput) -> bool {
        self.is_across(output) && self.tiles()[0] > 1
    }

    /// The form in which an output reads the matrix that it is a weighted sum of.
    pub fn summed_role(&self, output: &AttentionOutput) -> Option<Role> {
        output.part.summed().map(if self.element == ElementType::F32 { Role::Transposed } else { Role::Matrix })
    }

    /// What the op must be told of each query.
    pub fn statistics(&self) -> &'static [Role] {
        if self.is_forward() { &[] } else { &[Role::RowMax, Role::LogSum, Role::Correction][..=self.factors().len()] }
    }

    /// The matrices and the statistics that the op needs.
    pub fn roles(&self) -> Vec<Role> {
        let factors = self.factors().into_iter().flatten().map(Role::Matrix);
        let summed = self.outputs.iter().filter_map(|output| self.summed_role(output));
        factors.chain(summed).unique().chain(self.statistics().iter().copied()).collect()
    }

    /// Each term, with its element as the regions take it, and its place among the inputs if it has one.
    pub fn typed_terms(&self) -> impl Iterator<Item = (Term, ElementType, Option<usize>)> {
        let mut inputs = self.inputs.iter().positions(|input| input.role == Role::Term);
        self.terms.iter().zip(&self.logits.parameters()[2..]).map(move |(&term, &parameter)| {
            let is_stored = !matches!(term.source, TermSource::Row | TermSource::Column | TermSource::IsUnmasked);
            (term, self.logits.ty(parameter).element, if is_stored { inputs.next() } else { None })
        })
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        let factors = self.outputs.iter().filter_map(|output| match &output.part {
            AttentionPart::RowSums(factor) | AttentionPart::RunSums(factor) => Some(factor),
            _ => None,
        });
        [&self.logits, &self.weights, &self.gradient].into_iter().chain(factors)
    }

    pub fn regions_mut(&mut self) -> impl Iterator<Item = &mut Region> {
        let factors = self.outputs.iter_mut().filter_map(|output| match &mut output.part {
            AttentionPart::RowSums(factor) | AttentionPart::RunSums(factor) => Some(factor),
            _ => None,
        });
        [&mut self.logits, &mut self.weights, &mut self.gradient].into_iter().chain(factors)
    }

    /// | Output | Its axes |
    /// | --- | --- |
    /// | A matrix of the rows | Segments, the batch and the rows in [some order](AttentionOutput::axes), and features |
    /// | A dQ of the columns | The same, with one segment |
    /// | A dQ that is summed by turns | Heads, the [pieces](Self::PIECE) along the padded queries and features, and a piece |
    /// | Sums of rows | Segments, the batch and rows |
    /// | Sums of runs | Runs, rows, and columns that are padded to whole tiles |
    pub fn output_type(&self, output: &AttentionOutput) -> TensorType {
        let ([rows, columns], padded) = (self.rows_and_columns(), self.tiles()[1] * self.tiling.tile[1]);
        let dims = match (&output.part, output.part.summed()) {
            _ if self.is_summed_by_turns(output) => {
                let [height, width] = Self::PIECE;
                vec![self.heads(), padded / height, self.padded_key_features() / width, height, width]
            }
            (_, Some(matrix)) => {
                let (segments, length) = if self.is_across(output) { (1, columns) } else { (self.segments(), rows) };
                output.index(segments, &self.batch, length).chain([self.features(matrix)]).collect()
            }
            (AttentionPart::RunSums(_), _) => vec![self.heads() / self.tiling.run, rows, padded],
            _ => return self.type_of_rows(),
        };
        TensorType::new(output.element, &dims)
    }

    /// Those of a dQ of the columns. Warpgroups share them out by 64.
    pub fn padded_key_features(&self) -> usize {
        self.key_features.next_multiple_of(if self.key_features > 64 { 64 } else { 16 })
    }

    pub fn result_types(&self) -> impl Iterator<Item = TensorType> {
        let statistics = std::iter::repeat_n(self.type_of_rows(), if self.is_forward() { 2 } else { 0 });
        self.outputs.iter().map(|output| self.output_type(output)).chain(statistics)
    }

    fn type_of_rows(&self) -> TensorType {
        TensorType::new(
            ElementType::F32,
            &[&[self.segments()], &self.batch[..], &self.rows_and_columns()[..1]].concat(),
        )
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = self.inputs.iter().map(|input| format!("{:?}@{}{:?}", input.role, input.offset, input.strides));
        let outputs = self.outputs.iter().map(|output| {
            let name = match output.part {
                AttentionPart::Output => "Output".into(),
                AttentionPart::Gradient(matrix) => format!("d{matrix:?}"),
                AttentionPart::RowSums(_) => "RowSums".into(),
                AttentionPart::RunSums(_) => "RunSums".into(),
            };
            format!("{name}*{}", output.scale.0 as f32)
        });
        write!(f, "({}) -> ({}) scale={}", inputs.format(", "), outputs.format(", "), self.scale.0 as f32)?;
        let (terms, AttentionTiling { tile, run, .. }) = (self.terms.iter().map(|term| term.source), self.tiling);
        write!(f, " terms={:?} tile={tile:?} segments={} run={run}", terms.collect_vec(), self.segments())
    }
}

impl AttentionOutput {
    /// Puts what belongs to a matrix's segments, its batch and its rows in the order of its axes.
    pub fn index<T: Copy>(&self, segment: T, batch: &[T], row: T) -> impl Iterator<Item = T> {
        std::iter::once(segment).chain(self.axes.iter().map(move |&axis| batch.get(axis).copied().unwrap_or(row)))
    }
}

impl AttentionPart {
    /// The matrix whose rows this is a weighted sum of.
    pub fn summed(&self) -> Option<Matrix> {
        match self {
            Self::Output | Self::Gradient(Matrix::Cotangent) => Some(Matrix::Value),
            Self::Gradient(Matrix::Query) => Some(Matrix::Key),
            Self::Gradient(Matrix::Key) => Some(Matrix::Query),
            Self::Gradient(Matrix::Value) => Some(Matrix::Cotangent),
            Self::RowSums(_) | Self::RunSums(_) => None,
        }
    }

    /// Whether it is made of `dl`, and not of `p`.
    pub fn reads_logit_gradients(&self) -> bool {
        !matches!(self, Self::Output | Self::Gradient(Matrix::Value))
    }
}
