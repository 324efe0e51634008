//! Copies a host array with arbitrary strides into a dense, row-major one.

use std::borrow::Cow;
use std::ops::Range;

use crate::error::{Code, Error, Result};

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: isize,
}

/// Where the elements of an array lie, relative to the first. Strides are in bytes, and may be negative or zero.
pub struct Strided {
    /// Without axes of size 1, and with neighbours merged where they step alike.
    axes: Vec<Axis>,
    /// The length of the pieces that are contiguous.
    run: usize,
    /// The bytes that the array touches.
    pub extent: Range<isize>,
}

impl Strided {
    /// `axes` gives each one's size and stride, outermost first. No size is zero.
    pub fn new(element_bytes: usize, axes: impl Iterator<Item = (usize, isize)>) -> Result<Self> {
        let overflow = || Error::invalid("the strides of a host array reach beyond the address space");
        let mut layout = Self { axes: Vec::new(), run: element_bytes, extent: 0..element_bytes as isize };
        for (size, stride) in axes.filter(|&(size, _)| size > 1) {
            let span = stride.checked_mul(size as isize).ok_or_else(overflow)?;
            let end = if stride < 0 { &mut layout.extent.start } else { &mut layout.extent.end };
            *end = end.checked_add(span - stride).ok_or_else(overflow)?;
            match layout.axes.last_mut() {
                Some(outer) if outer.stride == span => *outer = Axis { size: outer.size * size, stride },
                _ => layout.axes.push(Axis { size, stride }),
            }
        }
        layout.extent.end.checked_sub(layout.extent.start).ok_or_else(overflow)?;
        if let Some(inner) = layout.axes.pop_if(|axis| axis.stride == element_bytes as isize) {
            layout.run *= inner.size;
        }
        Ok(layout)
    }

    /// Whether the elements lie side by side, in row-major order.
    pub fn is_dense(&self) -> bool {
        self.axes.is_empty()
    }

    /// The elements in row-major order. `source` is the bytes of `extent`.
    pub fn gather<'a>(&self, source: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        if self.is_dense() {
            return Ok(source.into());
        }
        let bytes = self.axes.iter().fold(self.run, |bytes, axis| bytes * axis.size);
        let mut dense = Vec::new();
        dense
            .try_reserve_exact(bytes)
            .map_err(|_| Error::new(Code::ResourceExhausted, format!("out of host memory for {bytes} bytes")))?;
        self.append(&self.axes, source, -self.extent.start, &mut dense);
        Ok(dense.into())
    }

    fn append(&self, axes: &[Axis], source: &[u8], first: isize, dense: &mut Vec<u8>) {
        let (axis, inner) = (axes[0], &axes[1..]);
        let offsets = (0..axis.size as isize).map(|index| first + index * axis.stride);
        if !inner.is_empty() {
            return offsets.for_each(|offset| self.append(inner, source, offset, dense));
        }
        // With a constant length the copy becomes one move, not a call.
        match self.run {
            1 => append_runs(1, offsets, source, dense),
            2 => append_runs(2, offsets, source, dense),
            4 => append_runs(4, offsets, source, dense),
            8 => append_runs(8, offsets, source, dense),
            run => append_runs(run, offsets, source, dense),
        }
    }
}

#[inline(always)]
fn append_runs(run: usize, offsets: impl Iterator<Item = isize>, source: &[u8], dense: &mut Vec<u8>) {
    for offset in offsets {
        dense.extend_from_slice(&source[offset as usize..][..run]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gather(first: isize, axes: &[(usize, isize)]) -> Vec<u8> {
        let memory: Vec<u8> = (0..12).collect();
        let layout = Strided::new(1, axes.iter().copied()).ok().unwrap();
        let source = &memory[(first + layout.extent.start) as usize..(first + layout.extent.end) as usize];
        layout.gather(source).ok().unwrap().into_owned()
    }

    #[test]
    fn follows_any_strides() {
        assert_eq!(gather(0, &[(2, 3), (1, 99), (3, 1)]), [0, 1, 2, 3, 4, 5]);
        assert_eq!(gather(0, &[(3, 1), (2, 3)]), [0, 3, 1, 4, 2, 5]);
        assert_eq!(gather(5, &[(2, -3), (3, -1)]), [5, 4, 3, 2, 1, 0]);
        assert_eq!(gather(6, &[(2, -6), (2, 0), (2, 1)]), [6, 7, 6, 7, 0, 1, 0, 1]);
        assert_eq!(gather(0, &[(3, 1), (2, 1)]), [0, 1, 1, 2, 2, 3]);
    }

    #[test]
    fn refuses_strides_that_overflow() {
        assert!(Strided::new(4, [(3, isize::MAX / 2)].into_iter()).is_err());
    }
}
