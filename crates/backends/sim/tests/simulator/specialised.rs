//! A GEMM with specialised warps gives the right product, and each flaw in its synchronisation is found.

mod gemm;
mod statements;
mod turns;

use ferrox_ir::ElementType;
use ferrox_kernel_ir::MmaInput::{self, Bf16, E4m3, E5m2, F16, S8, Tf32, U8};
use ferrox_sim::Cause::{self, Deadlock, Divergence, Misaligned, OutOfBounds, Race};
use ferrox_sim::Fault;

use self::gemm::Fill::{Copies, Multicast, Stores, Tensor};
use self::gemm::Flaw::*;
use self::gemm::{BLOCKS, Fill, Flaw, Gemm, LINES, ORIGIN_BYTES, SIDE, TILES};

/// An element of an operand. Floats are small integers, which every format holds, and integers take all their values.
fn element(format: MmaInput, side: usize, line: usize, k: usize) -> i64 {
    let hash = ((line * 1000 + 2 * k + side) as u32).wrapping_mul(0x9e37_79b9) >> 24;
    match format {
        S8 => (hash as i8).into(),
        U8 => hash.into(),
        _ => i64::from(hash % 15) - 7,
    }
}

fn encode(gemm: &Gemm, format: MmaInput, value: i64) -> u64 {
    let float = |element: ElementType| element.float_format().unwrap().encode(value as f64);
    match format {
        // A tensor copy rounds this back up, where the tensor cores would cut it off.
        Tf32 if matches!(gemm.fill, Tensor | Multicast) => float(ElementType::F32) - u64::from(value != 0),
        Tf32 => float(ElementType::F32),
        Bf16 => float(ElementType::Bf16),
        F16 => float(ElementType::F16),
        E4m3 => float(ElementType::F8E4M3Fn),
        E5m2 => float(ElementType::F8E5M2),
        S8 | U8 => value as u64,
    }
}

fn run(gemm: Gemm) -> Result<Vec<f64>, Fault> {
    let [mut lhs, mut rhs] = [0, 1].map(|side| {
        let (format, [rows, columns], mut bytes) = (gemm.formats[side], gemm.shape(side), vec![0x55; ORIGIN_BYTES]);
        for (row, column) in (0..rows * columns).map(|i| (i / columns, i % columns)) {
            let (line, k) = if gemm.rows_are_k[side] { (column, row) } else { (row, column) };
            bytes.extend(&encode(&gemm, format, element(format, side, line, k)).to_le_bytes()[..format.bytes()]);
        }
        bytes
    });
    let mut out = vec![0x55; 4 * TILES * SIDE * SIDE];
    ferrox_sim::launch(&gemm.kernel(), BLOCKS as u32, &mut [&mut lhs, &mut rhs, &mut out], &[])?;
    let decode = |&word| match gemm.formats[0] {
        S8 | U8 => f64::from(i32::from_le_bytes(word)),
        _ => f64::from(f32::from_le_bytes(word)),
    };
    Ok(out.as_chunks().0.iter().map(decode).collect())
}

#[track_caller]
fn multiplies(gemm: Gemm) {
    for (position, sum) in run(gemm).unwrap().into_iter().enumerate() {
        let (row, column) = (position / SIDE, position % SIDE);
        let product = |k| element(gemm.formats[0], 0, row, k) * element(gemm.formats[1], 1, column, k);
        let expected: i64 = if row < LINES[0] && column < LINES[1] { (0..gemm.k()).map(product).sum() } else { 0 };
        assert_eq!(sum, expected as f64, "row {row}, column {column} of {gemm:?}");
    }
}

#[test]
fn every_fill_takes_elements_of_every_size() {
    for fill in [Tensor, Multicast, Stores, Copies] {
        [Tf32, Bf16, S8].into_iter().for_each(|format| multiplies(Gemm::new(fill, [format; 2])));
    }
}

#[test]
fn eight_bit_formats_mix() {
    for formats in [[E4m3, E5m2], [E5m2, E4m3], [S8, U8], [U8, S8]] {
        multiplies(Gemm::new(Tensor, formats));
    }
}

#[test]
fn either_operand_may_have_k_along_its_rows() {
    for (fill, rows_are_k) in [(Tensor, [true, false]), (Multicast, [false, true]), (Copies, [true, true])] {
        multiplies(Gemm { rows_are_k, ..Gemm::new(fill, [F16; 2]) });
    }
}

#[track_caller]
fn finds(fill: Fill, flaw: Flaw, cause: Cause, text: &str) {
    let fault = run(Gemm { flaw: Some(flaw), ..Gemm::new(fill, [Bf16; 2]) }).map(drop).unwrap_err();
    assert!(fault.cause == cause && fault.to_string().contains(text), "{fill:?}, {flaw:?}: {fault:?}");
}

#[test]
fn a_stage_is_read_only_after_its_barrier_is_awaited() {
    finds(Tensor, ConsumerDoesNotWait, Race, "which a tensor copy in phase 0 of barrier object 0 wrote");
    finds(Stores, ConsumerDoesNotWait, Race, "which lane 0 of warp 0 wrote, and warp 4 has not waited");
    finds(Copies, ConsumerDoesNotWait, Race, "which a copy by lane 0 of warp 0 wrote, and warp 4 has not waited");
}

#[test]
fn a_stage_is_overwritten_only_after_its_matmuls_are_awaited() {
    for fill in [Tensor, Multicast, Stores, Copies] {
        finds(fill, ReleasesUnfinishedStage, Race, "which matmul 0 of warp 7");
    }
    finds(Tensor, TooFewArrivalsDeclared, Race, "which matmul 0 of warp 7 read");
    finds(Multicast, ReleasesOnlyInOwnBlock, Race, "of block 1 wrote, and warp 0 of block 0 has not waited");
    finds(Copies, ProducerDoesNotWait, Race, "which a copy by lane 0 of warp 0 wrote");
}

#[test]
fn a_fence_lies_between_a_store_or_copy_and_a_matmul() {
    for (fill, flaw) in [(Stores, NoFence), (Copies, NoFence), (Copies, FenceBeforeWait)] {
        finds(fill, flaw, Race, "with no FenceTiles since");
    }
}

#[test]
fn loads_and_stores_race_unless_an_arrival_releases_them() {
    finds(Tensor, EpilogueDoesNotWait, Race, "which lane 0 of warp 4 wrote, and warp 8 has not waited");
    finds(Multicast, StagesWithoutRelease, Race, "which lane 0 of warp 4 of block 0 wrote");
    finds(Multicast, StagingIsNotAwaited, Race, "which lane 0 of warp 8 of block 0 read");
    finds(Tensor, LanesShareStaging, Race, "which lane 0 of warp 4 wrote, and warp 4 has not waited");
    finds(Tensor, BlocksShareResults, Race, "which another block wrote");
    finds(Multicast, BlocksShareResults, Race, "of block 0 wrote, and warp 8 of block 1 has not waited");
}

#[test]
fn an_accumulator_is_read_only_after_its_matmuls_are_awaited() {
    finds(Tensor, ReadsUnfinishedAccumulator, Race, "which an unfinished matmul is writing");
}

#[test]
fn everything_belongs_to_one_phase() {
    finds(Tensor, ProducerDoesNotWait, Race, "barrier object 0 may get too many arrivals in phase 0");
    finds(Multicast, ProducerDoesNotWait, Race, "gets too many arrivals in phase 0");
    finds(Tensor, ExpectsTooLittle, Race, "gets too many bytes in phase 0, by 128");
    finds(Tensor, IdleWarpsWait, Race, "a wait of warp 1, which can miss a phase");
}

#[test]
fn a_deadlock_says_what_each_warp_waits_for() {
    finds(Tensor, KeepsLastStage, Deadlock, "warp 0 waits for phase 1 of barrier object 2, which lacks 4 of 4");
    finds(Multicast, ExpectsTooMuch, Deadlock, "object 0 of block 1, which lacks 0 of 1 arrivals and 128 bytes");
}

#[test]
fn warps_and_warpgroups_act_as_one() {
    finds(Tensor, ParityDiffersByLane, Divergence, "differs between lanes 0 and 1");
    finds(Tensor, OneWarpSkipsMatmul, Divergence, "waits for the rest of its warpgroup");
}

#[test]
fn a_block_outlives_its_copies() {
    finds(Tensor, CopiesOneStageMore, Race, "no warp awaits phase 3");
    finds(Copies, CopiesOneStageMore, Race, "warp 0 ends with copies in flight");
}

#[test]
fn copies_are_aligned_and_within_their_buffers() {
    finds(Tensor, MisalignedColumn, Misaligned, "column -7");
    finds(Copies, MisalignedColumn, Misaligned, "copies 8 U16");
    finds(Tensor, MisalignedStage, Misaligned, "where no tile may start");
    finds(Tensor, OriginTooLate, OutOfBounds, "row 47 is outside");
}
