//! Describes the copies between a device's memory and the host's, by which a program offloads arrays.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{ElementType, Signature, Space, TensorType};

/// A copy that runs beside the device's kernels. Its operands may lie in either memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Transfer {
    /// Takes an array, and gives a copy of it.
    Whole { ty: TensorType, to: Space },
    /// Takes an array, and gives a copy of some of its rows.
    Read { rows: Rows, to: Space },
    /// Takes an array and new contents for some of its rows, and updates the array where it lies.
    Write(Rows),
    /// Gives host memory for an array that is written before it is read.
    Reserve(TensorType),
}

/// Neighbouring positions along an array's first axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rows {
    pub array: TensorType,
    pub count: usize,
    pub first: FirstRow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FirstRow {
    /// A last operand, which is an integer of this type. The host must wait for it before it can start the copy.
    Operand(ElementType),
    /// As in a [`Part`](crate::Part), `step` is added in each iteration of a loop that is yet to be unrolled.
    Known { row: i64, step: i64 },
}

impl Transfer {
    pub fn name(&self) -> &'static str {
        match (self, self.to()) {
            (Self::Reserve(_), _) => "host-memory",
            (_, Space::Device) => "copy-to-device",
            (_, Space::Host) => "copy-to-host",
        }
    }

    /// The memory that the result is meant to lie in.
    pub fn to(&self) -> Space {
        match *self {
            Self::Whole { to, .. } | Self::Read { to, .. } => to,
            Self::Write(_) | Self::Reserve(_) => Space::Host,
        }
    }

    pub fn rows(&self) -> Option<&Rows> {
        if let Self::Read { rows, .. } | Self::Write(rows) = self { Some(rows) } else { None }
    }

    pub fn rows_mut(&mut self) -> Option<&mut Rows> {
        if let Self::Read { rows, .. } | Self::Write(rows) = self { Some(rows) } else { None }
    }

    /// The type of what is copied.
    pub fn moved(&self) -> TensorType {
        match self {
            Self::Whole { ty, .. } | Self::Reserve(ty) => ty.clone(),
            Self::Read { rows, .. } | Self::Write(rows) => rows.ty(),
        }
    }

    /// The position of the operand that is copied from.
    pub fn source(&self) -> usize {
        usize::from(matches!(self, Self::Write(_)))
    }

    /// The bytes of the [source](Self::source) and of the result between which the copy is made. `index` is the value
    /// of a [`FirstRow::Operand`].
    pub fn ranges(&self, index: Option<i128>) -> [Range<usize>; 2] {
        let whole = 0..self.moved().bytes();
        match self {
            Self::Read { rows, .. } => [rows.range(index), whole],
            Self::Write(rows) => [whole, rows.range(index)],
            Self::Whole { .. } | Self::Reserve(_) => [whole.clone(), whole],
        }
    }

    pub(crate) fn signature(&self) -> Option<Signature> {
        let (mut operands, result) = match self {
            Self::Whole { ty, .. } => (vec![ty.clone()], ty.clone()),
            Self::Read { rows, .. } => (vec![rows.array.clone()], rows.ty()),
            Self::Write(rows) => (vec![rows.array.clone(), rows.ty()], rows.array.clone()),
            Self::Reserve(ty) => (Vec::new(), ty.clone()),
        };
        if let Some(Rows { array, count, first }) = self.rows() {
            (count <= array.dims.first()?).then_some(())?;
            if let FirstRow::Operand(element) = *first {
                operands.push(element.is_integer().then(|| TensorType::scalar(element))?);
            }
        }
        Some(Signature { operands, results: vec![result] })
    }
}

impl Rows {
    fn ty(&self) -> TensorType {
        let mut ty = self.array.clone();
        ty.dims.iter_mut().take(1).for_each(|rows| *rows = self.count);
        ty
    }

    /// As in a dynamic slice, the first row is clamped so that all lie inside the array.
    fn range(&self, index: Option<i128>) -> Range<usize> {
        let first = if let FirstRow::Known { row, .. } = self.first { row.into() } else { index.unwrap_or(0) };
        let first = first.clamp(0, (self.array.dims[0] - self.count) as i128) as usize;
        let row_bytes = self.array.bytes() / self.array.dims[0];
        first * row_bytes..(first + self.count) * row_bytes
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name(), self.moved())
    }
}
