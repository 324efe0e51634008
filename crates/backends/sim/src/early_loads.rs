//! Finds early loads that race with the work before them.
//!
//! With programmatic dependent launch, a kernel may load its [`Access::EarlyRead`] buffers while its predecessor is
//! still running. Everything before the predecessor has finished by then. So an early load is wrong if the predecessor,
//! or the kernel itself, may write those bytes. The simulator runs thunks one at a time and would see the right values
//! anyway, so it checks every order in which a program's thunks can run, when it loads the program.
//!
//! The predecessor is the thunk that ran last, which in control flow is as the CUDA back end builds its graphs:
//! - Entering a loop waits for all earlier work, so that the body may load the loop's invariants early.
//! - From the second iteration on, the last thunk of a body precedes the first of a `Repeat`'s body, or the first of a
//!   `While`'s condition. The last thunk of a `Repeat` also precedes whatever follows the loop.
//! - Testing a predicate or choosing a branch waits for all earlier work, and so does leaving a `While` or a branch.
//!
//! Copies and library calls are predecessors like any other. The CUDA back end lets nothing overlap them, but the
//! compiler may not rely on that.

use ferrox_kernel_ir::Access;
use ferrox_program::{Launch, Program, SequentialThunk, Slice, Thunk, ThunkKind};

use crate::memory::overlap;
use crate::{Cause, Fault};

pub(crate) fn check(program: &Program) -> Result<(), Fault> {
    check_sequence(program, &program.root, None)
}

/// `running` is the thunk that may still be running when `sequence` starts.
fn check_sequence<'a>(
    program: &Program,
    sequence: &'a SequentialThunk,
    mut running: Option<&'a Thunk>,
) -> Result<(), Fault> {
    for thunk in &sequence.thunks {
        match &thunk.kind {
            ThunkKind::Kernel(launch) => check_launch(program, thunk, launch, running)?,
            ThunkKind::Sequential(body) => check_sequence(program, body, running)?,
            ThunkKind::Repeat { count: 2.., body } => check_sequence(program, body, running_after_all(None, body))?,
            ThunkKind::While { condition, body, .. } => {
                check_sequence(program, body, None)?;
                check_sequence(program, condition, running_after_all(None, body))?;
            }
            _ => thunk.children().into_iter().try_for_each(|child| check_sequence(program, child, None))?,
        }
        running = running_after(running, thunk);
    }
    Ok(())
}

/// The thunk that may still be running when the one after `thunk` starts, if `before` was when `thunk` started.
fn running_after<'a>(before: Option<&'a Thunk>, thunk: &'a Thunk) -> Option<&'a Thunk> {
    match &thunk.kind {
        ThunkKind::Sequential(body) => running_after_all(before, body),
        ThunkKind::Repeat { count: 0, .. } => before,
        ThunkKind::Repeat { body, .. } => running_after_all(None, body),
        ThunkKind::While { .. } | ThunkKind::Conditional { .. } => None,
        _ => Some(thunk),
    }
}

fn running_after_all<'a>(before: Option<&'a Thunk>, sequence: &'a SequentialThunk) -> Option<&'a Thunk> {
    sequence.thunks.iter().fold(before, running_after)
}

fn check_launch(program: &Program, thunk: &Thunk, launch: &Launch, predecessor: Option<&Thunk>) -> Result<(), Fault> {
    let kernel = &program.kernels[launch.kernel].ir;
    let buffers = kernel.buffers.iter().zip(&launch.buffers).enumerate();
    for (index, (_, slice)) in buffers.filter(|(_, (buffer, _))| buffer.access == Access::EarlyRead) {
        let writes = |writer: &Thunk| writer.written(&program.kernels).iter().any(|other| share_bytes(slice, other));
        let writer = match predecessor {
            _ if writes(thunk) => "it may write itself".into(),
            Some(other) if writes(other) => format!("thunk {} may still be writing", other.info.id),
            _ => continue,
        };
        let Slice { allocation, offset, bytes } = slice;
        let buffer = format!("g{index} (bytes {offset}..{} of allocation {allocation})", offset + bytes);
        let message = format!("thunk {}, kernel {}, loads {buffer} early, which {writer}", thunk.info.id, kernel.name);
        return Err(Fault::new(Cause::Race, message));
    }
    Ok(())
}

fn share_bytes(a: &Slice, b: &Slice) -> bool {
    a.allocation == b.allocation && overlap(&(a.offset..a.offset + a.bytes), &(b.offset..b.offset + b.bytes))
}
