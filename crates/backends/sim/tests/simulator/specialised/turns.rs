//! Three blocks add to one sum by turns.

use ferrox_kernel_ir::WarpStatement::{Add, ChangeTurn, FenceTiles};
use ferrox_kernel_ir::{Access, Addend, Binary, Builder, Comparison, Storage, Turn, Type};
use ferrox_sim::{Cause, Fault};

use crate::at;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    NoWait,
    WaitsForItself,
    NoFence,
    EarlyOverwrite,
    NoFirst,
}

fn run(flaw: Option<Flaw>) -> Result<Vec<f32>, Fault> {
    let mut b = Builder::new("turns", 32, true);
    b.specialise(1);
    let (shared, thread, block, zero) = (b.shared(Storage::F32, 32), b.thread(), b.block(), b.int(Type::I32, 0));
    let [sum, flags] = [Storage::F32, Storage::I32].map(|storage| b.buffer(storage, Access::ReadWrite));
    let (own, turn) = (b.binary_with(Binary::Add, block, 1), |number| Turn { flag: at(flags, zero, 0), number });
    let addend = b.mul(own, thread);
    let addend = b.convert(addend, Type::F32, true);
    b.store(at(shared, thread, 0), &[addend]);
    if flaw != Some(Flaw::NoFence) {
        b.warp(FenceTiles);
    }
    let awaited = match flaw {
        Some(Flaw::NoWait) => zero,
        Some(Flaw::WaitsForItself) => own,
        _ => block,
    };
    b.warp(ChangeTurn { ended: turn(zero), awaited: turn(awaited) });
    let is_first = b.compare_with(Comparison::Eq, block, if flaw == Some(Flaw::NoFirst) { -1 } else { 0 });
    b.warp(Add(Addend { from: at(shared, zero, 0), to: at(sum, zero, 0), length: 32, is_first }));
    if flaw == Some(Flaw::EarlyOverwrite) {
        b.store(at(shared, thread, 0), &[addend]);
    }
    b.warp(ChangeTurn { ended: turn(own), awaited: turn(zero) });
    b.store(at(shared, thread, 0), &[addend]);
    let mut bytes = vec![0x55; 4 * 32];
    ferrox_sim::launch(&b.finish(), 3, &mut [&mut bytes, &mut [0; 4]], &[])?;
    Ok(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect())
}

#[test]
fn the_first_turn_overwrites_and_the_others_add() {
    assert_eq!(run(None).unwrap(), Vec::from_iter((0..32).map(|thread| 6.0 * thread as f32)));
}

#[test]
fn each_flaw_is_found() {
    for (flaw, cause, text) in [
        (Flaw::NoWait, Cause::Race, "has not waited for the turn before"),
        (Flaw::WaitsForItself, Cause::Deadlock, "waits for turn 1, but the flag says 0"),
        (Flaw::NoFence, Cause::Race, "with no FenceTiles since"),
        (Flaw::EarlyOverwrite, Cause::Race, "a copy by lanes of warp 0 read"),
        (Flaw::NoFirst, Cause::Uninitialised, "has had no first turn"),
    ] {
        let fault = run(Some(flaw)).unwrap_err();
        assert!(fault.cause == cause && fault.to_string().contains(text), "{fault:?}");
    }
}
