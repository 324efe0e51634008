//! A kernel may load early only what neither it nor its predecessor writes.

use ferrox_program::{SequentialThunk, Slice, Thunk, ThunkInfo, ThunkKind};

use super::{BYTES, Copier, FIRST, INPUT, OUTPUT, SECOND, copy, fails, launch, run, square};

const RACE: &str = "may still be writing";

/// Loads `FIRST` early, and copies it to the output.
fn reader() -> ThunkKind {
    launch(Copier::Early, 1, FIRST, OUTPUT)
}

fn writer() -> ThunkKind {
    launch(Copier::ReadOnly, 1, INPUT, FIRST)
}

/// Writes the bytes just after `FIRST`.
fn bystander() -> ThunkKind {
    launch(Copier::ReadOnly, 1, INPUT, SECOND)
}

fn sequence(kinds: impl IntoIterator<Item = ThunkKind>) -> SequentialThunk {
    SequentialThunk { thunks: kinds.into_iter().map(|kind| Thunk { info: ThunkInfo::default(), kind }).collect() }
}

fn repeat(count: u64, body: impl IntoIterator<Item = ThunkKind>) -> ThunkKind {
    ThunkKind::Repeat { count, body: sequence(body) }
}

#[track_caller]
fn passes(thunks: impl IntoIterator<Item = ThunkKind>) {
    assert_eq!(run(thunks).unwrap(), [7; BYTES]);
}

#[test]
fn only_the_predecessor_may_still_be_running() {
    let message = "thunk 1, kernel copy, loads g0 (bytes 0..256 of allocation 2) early, which thunk 0 may still be";
    fails(message, [writer(), reader()]);
    fails(RACE, [ThunkKind::Sequential(sequence([writer()])), ThunkKind::Sequential(sequence([reader()]))]);
    passes([writer(), bystander(), reader()]);
    passes([writer(), launch(Copier::ReadOnly, 1, FIRST, SECOND), reader()]);
    passes([writer(), launch(Copier::Early, 1, INPUT, OUTPUT)]);
}

#[test]
fn a_kernel_is_concurrent_with_its_own_early_loads() {
    let overlapping = Slice { offset: BYTES - 16, ..FIRST };
    fails("it may write itself", [writer(), bystander(), launch(Copier::Early, 1, FIRST, overlapping)]);
}

#[test]
fn copies_and_library_calls_are_predecessors() {
    fails(RACE, [copy(INPUT, FIRST), reader()]);
    fails(RACE, [square(INPUT, FIRST), reader()]);
    passes([writer(), copy(FIRST, SECOND), reader()]);
    passes([writer(), square(FIRST, SECOND), reader()]);
}

#[test]
fn an_iteration_follows_the_one_before_it() {
    passes([writer(), repeat(3, [reader()])]);
    passes([writer(), repeat(1, [reader(), writer()])]);
    passes([writer(), repeat(3, [reader(), writer(), bystander()])]);
    passes([writer(), repeat(3, [repeat(2, [reader()]), writer()])]);
    fails(RACE, [writer(), repeat(2, [reader(), writer()])]);
    fails(RACE, [writer(), repeat(2, [reader(), repeat(2, [writer()])])]);
    fails(RACE, [repeat(2, [writer()]), reader()]);
    fails(RACE, [writer(), repeat(0, [bystander()]), reader()]);
}

#[test]
fn a_condition_follows_the_body() {
    // The square of the input's tiny floats is zero, so the loop ends at once.
    let stopped = |condition: ThunkKind, body: Vec<ThunkKind>| {
        let (condition, body) = (sequence([condition]), sequence(body));
        [square(INPUT, SECOND), writer(), ThunkKind::While { condition, predicate: SECOND, body }]
    };
    passes(stopped(reader(), vec![writer(), bystander()]));
    passes(stopped(writer(), vec![reader()]).into_iter().chain([reader()]));
    fails(RACE, stopped(reader(), vec![writer()]));
    fails(RACE, stopped(bystander(), vec![writer(), reader()]));
}

#[test]
fn every_branch_is_checked() {
    // The index is out of range, so the last branch runs.
    let choose = |branches: [Vec<ThunkKind>; 2]| ThunkKind::Conditional {
        index: INPUT,
        branches: branches.map(sequence).into(),
    };
    passes([writer(), choose([vec![writer()], vec![reader()]])]);
    fails(RACE, [writer(), choose([vec![writer(), reader()], vec![reader()]])]);
}
