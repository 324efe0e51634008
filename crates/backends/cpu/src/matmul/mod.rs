//! GEMMs on the CPU, and convolutions as matmuls that read their windows where they lie.
//!
//! They take the widest vectors that the processor has. Narrow operands are widened as they are read, so no matmul
//! copies a whole operand. A matmul of two 8-bit operands widens neither: see [`bytes`].

mod block;
mod bytes;
mod convolution;
mod groups;
mod microkernels;
mod partition;
mod problem;
#[cfg(test)]
mod tests;
mod vector;
mod walk;

use ferrox_ir::{Correlation, ElementType, Gemm};
use ferrox_runtime::host::HostSlice;
use ferrox_runtime::{Error, Result};
use half::{bf16, f16};

use self::microkernels::{Dispatch, Microkernels};
pub(crate) use self::partition::scratch_bytes;
use self::problem::Matmul;
use self::vector::Element;
use self::walk::{Matrix, Walk};

/// The slices hold the types of the GEMM's signature.
pub(crate) fn multiply(gemm: &Gemm, operands: &[HostSlice<()>], result: HostSlice<()>) -> Result<()> {
    use ElementType::{Bf16, F16, F32, F64, I8, I32, U8};
    match (gemm.operands, gemm.result) {
        ([F32, F32], F32) => multiply_with::<f32, f32, f32>(gemm, operands, result, fastest(), fastest()),
        ([F64, F64], F64) => multiply_with::<f64, f64, f64>(gemm, operands, result, fastest(), fastest()),
        ([Bf16, Bf16], F32) => multiply_with::<bf16, bf16, f32>(gemm, operands, result, fastest(), fastest()),
        ([F16, F16], F32) => multiply_with::<f16, f16, f32>(gemm, operands, result, fastest(), fastest()),
        ([Bf16, Bf16], Bf16) => multiply_with::<bf16, bf16, bf16>(gemm, operands, result, fastest(), fastest()),
        ([F16, F16], F16) => multiply_with::<f16, f16, f16>(gemm, operands, result, fastest(), fastest()),
        ([F32, I8], F32) => multiply_with::<f32, i8, f32>(gemm, operands, result, fastest(), fastest()),
        ([I8, F32], F32) => multiply_with::<i8, f32, f32>(gemm, operands, result, fastest(), fastest()),
        ([I8 | U8, I8 | U8], I32) => {
            bytes::multiply(gemm, operands, result, bytes::kernels().next().expect("one kernel runs on any processor"))
        }
        _ => Err(Error::invalid_argument(format!("gemm {gemm}: no library has these types"))),
    }
}

/// The slices hold the types of the correlation's signature.
pub(crate) fn convolve(correlation: &Correlation, operands: &[HostSlice<()>], results: &[HostSlice<()>]) -> Result<()> {
    let slices = [operands[0], operands[1], results[0]];
    if !are_usable(&slices, [correlation.element.bytes(); 3]) {
        return Err(Error::invalid_argument(format!("{correlation}: the arrays are misaligned, or overlap")));
    }
    // SAFETY: the runtime passes slices that are valid and large enough. They are aligned, and the result is apart.
    unsafe {
        match correlation.element {
            ElementType::F32 => convolution::compute::<f32>(correlation, slices.map(array), fastest()),
            ElementType::F64 => convolution::compute::<f64>(correlation, slices.map(array), fastest()),
            _ => return Err(Error::invalid_argument(format!("{correlation}: the CPU convolves only f32 and f64"))),
        }
    }
    Ok(())
}

fn fastest<E: Dispatch>() -> &'static Microkernels<E> {
    E::microkernels().next().expect("some microkernels run on any processor")
}

fn multiply_with<L: Element<Accumulator = E::Accumulator>, E: Element, R: Element<Accumulator = E::Accumulator>>(
    gemm: &Gemm,
    operands: &[HostSlice<()>],
    result: HostSlice<()>,
    lhs_microkernels: &'static Microkernels<L>,
    microkernels: &'static Microkernels<E>,
) -> Result<()> {
    groups::multiply_all(gemm, operands, result, &|lhs, rhs, result, batch| {
        let matmul = Matmul::<L, E, R> { lhs, rhs, result, accumulates: false, lhs_microkernels, microkernels };
        // Groups run at the same time, so partial sums for each of them would take memory without a bound.
        let may_split_k = gemm.ragged.is_none();
        // SAFETY: `multiply_all` vouches for the matrices, and only microkernels that the processor can run are ever
        // handed out.
        unsafe { matmul.compute(batch, may_split_k) }
    })
}

/// Whether each slice is aligned to its element, and the last overlaps no other.
fn are_usable(slices: &[HostSlice<()>; 3], element_bytes: [usize; 3]) -> bool {
    let [lhs, rhs, written] = slices.map(|slice| slice.pointer.addr()..slice.pointer.addr() + slice.bytes);
    slices.iter().zip(element_bytes).all(|(slice, bytes)| slice.pointer.addr().is_multiple_of(bytes))
        && [lhs, rhs].iter().all(|read| read.start >= written.end || read.end <= written.start)
}

/// The whole slice, as one row.
fn array<E>(slice: HostSlice<()>) -> Matrix<E> {
    dense(slice, 1, slice.bytes / size_of::<E>())
}

fn dense<E>(slice: HostSlice<()>, rows: usize, columns: usize) -> Matrix<E> {
    let start = slice.pointer.cast::<E>();
    let end = start.wrapping_add(slice.bytes / size_of::<E>());
    Matrix { start, end, rows: Walk::line(rows, columns), columns: Walk::line(columns, 1) }
}
