//! Finds the axes of a grid along which its cells must keep their order.
//!
//! Two cells **meet** if their footprints in a written array overlap. An axis is parallel if no two cells that meet differ
//! along it. Cells that only combine values into an array, by one op, do not meet there. In a grid that was written for
//! concurrent cells, only those meet whose footprints are equal and owe nothing to data: no such kernel could work on a GPU,
//! so its author has relied on the interpreter's order.

use ferrox_ir::{AccessKind, Grid, Interval, row_major_strides};
use itertools::{Itertools, izip};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::footprints::{self, Footprint};

#[derive(Default)]
pub struct Ordered {
    pub axes: Vec<usize>,
    pub reason: Option<String>,
}

pub fn ordered_axes(grid: &Grid) -> Ordered {
    let (accesses, strides) = (grid.body.accesses(), row_major_strides(&grid.counts));
    let position = |cell: usize| izip!(&grid.counts, &strides).map(move |(count, stride)| cell / stride % count);
    let arrays = grid.written.last().map_or(0, |last| last + 1);
    let of_cell = |cell| footprints::of_cell(grid, arrays, &position(cell).collect_vec());
    let mut footprints: Vec<_> = (0..grid.cells()).into_par_iter().map(of_cell).collect();

    let mut ordered = Ordered::default();
    for &array in &grid.written {
        let kinds = accesses.iter().filter(|access| access.array == array).map(|access| access.kind);
        if matches!(kinds.clone().all_equal_value(), Ok(AccessKind::Combine(_))) {
            continue;
        }
        // A cell that reads what others combine, as with a counter or a lock, is not trusted even in a concurrent grid.
        let is_trusted = grid.is_concurrent && !kinds.clone().any(|kind| matches!(kind, AccessKind::Combine(_)));
        let own = footprints.iter_mut().enumerate().filter_map(|(cell, all)| Some((cell, all[array].take()?)));
        let mut own = own.filter(|(_, footprint)| !(is_trusted && footprint.is_opaque)).collect_vec();
        if !is_trusted {
            join_overlaps(&mut own);
        }
        let mut firsts = FxHashMap::default();
        for (cell, Footprint { ranges, is_opaque }) in &own {
            let first = *firsts.entry(ranges).or_insert(*cell);
            for axis in izip!(position(first), position(*cell)).positions(|(first, own)| first != own) {
                if !ordered.axes.contains(&axis) {
                    ordered.axes.push(axis);
                    ordered.reason.get_or_insert_with(|| match is_opaque {
                        true => format!("data decides which part of operand {array} each writes"),
                        false => format!("several may write the same part of operand {array}"),
                    });
                }
            }
        }
    }
    ordered.axes.sort_unstable();
    ordered
}

/// Widens the ranges along each axis until any two are equal or apart. Footprints then overlap only if they are equal.
fn join_overlaps(footprints: &mut [(usize, Footprint)]) {
    for axis in 0..footprints.first().map_or(0, |(_, footprint)| footprint.ranges.len()) {
        let ranges = footprints.iter().map(|(_, footprint)| footprint.ranges[axis]).sorted_unstable();
        let join = |a: Interval, b: Interval| if b.least <= a.greatest { Ok(a.hull(b)) } else { Err((a, b)) };
        let joined = ranges.coalesce(join).collect_vec();
        for range in footprints.iter_mut().map(|(_, footprint)| &mut footprint.ranges[axis]) {
            *range = joined[joined.partition_point(|joined| joined.greatest < range.least)];
        }
    }
}
