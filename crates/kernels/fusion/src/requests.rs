//! Counts the cache lines and the sectors that a kernel's warps ask for, which is more than their bytes suggest wherever
//! neighbouring threads lie apart. The L1 cache serves a load one line at a time, and passes on a store one sector at a
//! time, however little of either is wanted.

use ferrox_device_model::{Multiprocessor, Target};
use ferrox_ir::{Graph, Value};
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use itertools::Itertools;
use num_integer::Integer;

use crate::schedule::Schedule;
use crate::survey::{Role, Survey, Traffic};

/// An input is *reread* if the warps ask for each of its sectors more often than this, on average.
const MOST_READS: f64 = 2.0;
/// So few sectors cost less than a wait for them. On Hopper, limits of 256 and 8,192 gave the same times within 2%.
const FEW_SECTORS: f64 = 8192.0;

/// The lines that all the warps load, where a schedule leaves their order to the indices.
pub fn loaded_lines(survey: &Survey, schedule: &Schedule, sm: &Multiprocessor) -> f64 {
    match schedule.rearranges() {
        true => 0.0,
        false => vectors(survey).map(|load| requests(load, sm.line_bytes, schedule)).sum(),
    }
}

/// The same for the sectors that they store.
pub fn stored_sectors(survey: &Survey, schedule: &Schedule, target: &Target) -> f64 {
    let accesses = |store: &Traffic, role: Role| match role {
        _ if schedule.rearranges() => 0,
        Role::Narrow(count) if schedule.lanes == 1 && schedule.jam == 1 => {
            count / count.gcd(&(VECTOR_BYTES / store.element_bytes))
        }
        Role::Wide(..) => 1,
        _ => 0,
    };
    let sectors = |(store, &role)| accesses(store, role) as f64 * requests(store, target.sector_bytes, schedule);
    survey.stores.iter().zip(&survey.roles).map(sectors).sum()
}

/// The inputs that need the L1 cache, such as a table, a broadcast, or short rows of which each load takes one column.
pub fn reread_inputs(graph: &Graph, survey: &Survey, schedule: &Schedule, target: &Target) -> Vec<Value> {
    let sectors = vectors(survey).map(|load| (load.value, requests(load, target.sector_bytes, schedule)));
    let is_reread = |&(value, sectors): &(Value, f64)| {
        sectors > (MOST_READS * (graph.ty(value).bytes() / target.sector_bytes) as f64).max(FEW_SECTORS)
    };
    sectors.into_grouping_map().sum().into_iter().filter(is_reread).map(|(value, _)| value).sorted().collect()
}

/// The loads, with one for all the aligned neighbours that come in a vector.
fn vectors(survey: &Survey) -> impl Iterator<Item = &Traffic> {
    survey.loads.iter().unique_by(|load| {
        let length = survey.indices.step(load.index).gcd(&((VECTOR_BYTES / load.element_bytes) as i64));
        (load.value, load.index.terms, load.index.constant.div_euclid(length))
    })
}

/// How many units of `unit_bytes` the warps touch, summed over all their accesses of one kind.
fn requests(traffic: &Traffic, unit_bytes: usize, schedule: &Schedule) -> f64 {
    let runs = [(traffic.row_stride, schedule.jam), (traffic.column_stride, schedule.width)];
    // A thread's run of rows or of columns takes one access if it repeats an element, or is a vector.
    let [rows_in_access, columns_in_access] = runs.map(|(stride, run)| match stride {
        0.0 => run,
        ..=1.0 => run.min(VECTOR_BYTES / traffic.element_bytes),
        _ => 1,
    });
    let [row_step, column_step] =
        runs.map(|(stride, run)| stride * (run * traffic.element_bytes) as f64 / unit_bytes as f64);
    let lanes = schedule.lanes_in_warp();
    let in_row = 1.0 + (lanes - 1) as f64 * column_step.min(1.0);
    let in_warp = in_row + (WARP / lanes - 1) as f64 * row_step.min(in_row);
    let in_each_row = match traffic.frequency.spread {
        true => traffic.frequency.per_row as f64 / columns_in_access as f64,
        false => traffic.frequency.per_row as f64 * schedule.lanes as f64,
    };
    traffic.share * in_warp * in_each_row * (schedule.rows / rows_in_access) as f64 / WARP as f64
}
