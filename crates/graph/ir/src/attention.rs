//! Defines the fused attention op, which computes attention or its gradients without storing the matrix of scores.

use std::fmt;
use std::hash::{Hash, Hasher};

use itertools::Itertools;

use crate::{Dims, ElementType, Region, TensorType};

/// For each index of `batch`, with `s = Q Kᵀ`, and with regions applied to each element:
///
/// ```text
/// p  = softmax(scale · logits(s))                            O  = weights(p) V
/// ds = gradient(p · (weights(dO Vᵀ) - correction))           dQ = ds K,  dK = dsᵀ Q,  dV = weights(p)ᵀ dO
/// ```
///
/// Each region takes an f32, then the score, then an element of every [`Role::Term`], and returns an f32. `weights`
/// and `gradient` are linear in the first. Nothing here depends on how a back end cuts the work into tiles.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: Dims,
    pub queries: usize,
    pub keys: usize,
    pub key_features: usize,
    pub value_features: usize,
    /// Of all matrices: bf16, f16, or f32 that has been rounded to TF32.
    pub element: ElementType,
    /// Positive.
    pub scale: Scale,
    pub logits: Region,
    pub weights: Region,
    pub gradient: Region,
    /// One for each operand.
    pub inputs: Vec<AttentionInput>,
    /// O, which [`Role::RowMax`] and [`Role::LogSum`] follow as results; or dQ; or dK, dV or both.
    pub outputs: Vec<AttentionOutput>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Matrix {
    Query,
    Key,
    Value,
    /// That of the result, dO.
    Cotangent,
}

/// What an operand is, and which axes it has after those of the batch. The op's **rows** are those of its outputs,
/// queries or keys, and its **columns** are the other of the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Queries or keys, and dense features. Every row is aligned to 16 bytes.
    Matrix(Matrix),
    /// In f32, a second copy of a matrix that is summed over columns: features, and [padded](Attention::PADDING)
    /// columns. Of each eight, the even ones come first.
    Transposed(Matrix),
    /// For each query, a number that is at most a little below the greatest of its logits.
    RowMax,
    /// For each query, the base-2 logarithm of the sum of `exp(scale · (logit - row_max))`.
    LogSum,
    /// For each query, the dot product of its rows of O and dO. FlashAttention calls it D.
    Correction,
    /// Rows and columns. Booleans are packed in u32, the first lowest, and their columns are padded.
    Term,
    /// For each [span](Attention::SPAN) of rows, the first span of columns in which `p` is not all zero, as an s32.
    Start,
    /// The span after the last such.
    End,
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
    /// Nothing, for O.
    pub gradient_of: Option<Matrix>,
    /// The op's element, or f32.
    pub element: ElementType,
    /// Applied before rounding.
    pub scale: Scale,
    /// Where among the axes of the batch that of the rows is. The features come last.
    pub row_axis: usize,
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
    /// How many rows or columns the unit of [`Role::Start`] and [`Role::End`] is.
    pub const SPAN: usize = 64;
    /// Padded columns are a multiple of this many.
    pub const PADDING: usize = 128;

    pub fn is_forward(&self) -> bool {
        self.outputs[0].gradient_of.is_none()
    }

    pub fn rows_are_keys(&self) -> bool {
        matches!(self.outputs[0].gradient_of, Some(Matrix::Key | Matrix::Value))
    }

    pub fn rows_and_columns(&self) -> [usize; 2] {
        if self.rows_are_keys() { [self.keys, self.queries] } else { [self.queries, self.keys] }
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
        if self.outputs.iter().any(|output| matches!(output.gradient_of, Some(Matrix::Query | Matrix::Key))) {
            pairs.push([Matrix::Cotangent, Matrix::Value]);
        }
        if self.rows_are_keys() {
            pairs.iter_mut().for_each(|pair| pair.reverse());
        }
        pairs
    }

    /// The form in which a matrix is summed over the columns.
    pub fn summed_role(&self, matrix: Matrix) -> Role {
        if self.element == ElementType::F32 { Role::Transposed(matrix) } else { Role::Matrix(matrix) }
    }

    /// What the op must be told of each query.
    pub fn statistics(&self) -> &'static [Role] {
        if self.is_forward() { &[] } else { &[Role::RowMax, Role::LogSum, Role::Correction][..=self.factors().len()] }
    }

    /// The inputs that the op needs, besides its terms. [`Role::Start`] and [`Role::End`] are optional.
    pub fn roles(&self) -> Vec<Role> {
        let factors = self.factors().into_iter().flatten().map(Role::Matrix);
        let summed = self.outputs.iter().map(|output| self.summed_role(output.summed()));
        factors.chain(summed).unique().chain(self.statistics().iter().copied()).collect()
    }

    /// The elements of the terms, as the regions take them.
    pub fn terms(&self) -> impl Iterator<Item = ElementType> {
        self.logits.parameters()[2..].iter().map(|&parameter| self.logits.ty(parameter).element)
    }

    pub fn output_type(&self, output: &AttentionOutput) -> TensorType {
        let mut dims = self.batch.clone();
        dims.insert(output.row_axis, self.rows_and_columns()[0]);
        dims.push(self.features(output.summed()));
        TensorType::new(output.element, &dims)
    }

    pub fn result_types(&self) -> impl Iterator<Item = TensorType> {
        let statistic = TensorType::new(ElementType::F32, &[&self.batch[..], &[self.queries]].concat());
        let statistics = std::iter::repeat_n(statistic, if self.is_forward() { 2 } else { 0 });
        self.outputs.iter().map(|output| self.output_type(output)).chain(statistics)
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = self.inputs.iter().map(|input| format!("{:?}@{}{:?}", input.role, input.offset, input.strides));
        let outputs = self.outputs.iter().map(|output| {
            let name = output.gradient_of.map_or("Output".into(), |matrix| format!("d{matrix:?}"));
            format!("{name}*{}", output.scale.0 as f32)
        });
        write!(f, "({}) -> ({}) scale={}", inputs.format(", "), outputs.format(", "), self.scale.0 as f32)
    }
}

impl AttentionOutput {
    /// The matrix whose rows this is a weighted sum of.
    pub fn summed(&self) -> Matrix {
        match self.gradient_of {
            None | Some(Matrix::Cotangent) => Matrix::Value,
            Some(Matrix::Query) => Matrix::Key,
            Some(Matrix::Key) => Matrix::Query,
            Some(Matrix::Value) => Matrix::Cotangent,
        }
    }
}
