//! Asynchronous copies and matmuls give no result before they are awaited, and race like any other access.

use ferrox_kernel_ir::{Access, Binary, Builder, MmaInput, SharedTile, Storage, Type};
use ferrox_sim::{Cause, Fault};

use crate::at;

#[derive(Clone, Copy)]
enum Step {
    Copy,
    AwaitCopy,
    Barrier,
    Multiply,
    AwaitMatmul,
}

/// Copies 64 rows of ones and multiplies them with themselves, over 8 words. Returns each thread's first sum.
fn run(steps: &[Step]) -> Result<Vec<f32>, Fault> {
    let mut b = Builder::new("example", 128, true);
    b.use_tiles(1);
    let (ones, out) = (b.buffer(Storage::I32, Access::Read), b.buffer(Storage::F32, Access::ReadWrite));
    let (shared, thread, zero) = (b.shared(Storage::I32, 2048), b.thread(), b.int(Type::I32, 0));
    let (index, always, mut accumulator) = (b.binary_with(Binary::Mul, thread, 4), b.truth(true), Vec::new());
    for step in steps {
        match step {
            Step::Copy => {
                (0..4).for_each(|part| b.start_copy(at(shared, index, 512 * part), at(ones, zero, 0), 4, always));
                b.group_copies();
            }
            Step::AwaitCopy => b.await_copies(0),
            Step::Barrier => b.barrier(),
            Step::Multiply => {
                accumulator = b.start_matmul(
                    [MmaInput::Tf32; 2],
                    1,
                    [SharedTile { start: at(shared, zero, 0), height: 64, rows_are_k: false }; 2],
                    16,
                );
            }
            Step::AwaitMatmul => b.await_matmuls(0),
        }
    }
    let sum = b.get(accumulator[0]);
    b.store(at(out, thread, 0), &[sum]);
    let (mut ones, mut out) = (1f32.to_le_bytes().repeat(4), vec![0; 4 * 128]);
    ferrox_sim::launch(&b.finish(), 1, &mut [&mut ones, &mut out], &[])?;
    Ok(out.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect())
}

#[test]
fn every_wait_is_needed() {
    use Step::*;
    assert_eq!(run(&[Copy, AwaitCopy, Barrier, Multiply, AwaitMatmul]).unwrap(), [8.0; 128]);
    let racing: [&[Step]; 4] = [
        &[Copy, AwaitCopy, Multiply, AwaitMatmul],
        &[Copy, Barrier, Multiply, AwaitMatmul, AwaitCopy],
        &[Copy, AwaitCopy, Barrier, Multiply],
        &[Copy, AwaitCopy, Barrier, Multiply, Barrier, Copy, AwaitCopy, AwaitMatmul],
    ];
    for steps in racing {
        assert_eq!(run(steps).unwrap_err().cause, Cause::Race);
    }
}
