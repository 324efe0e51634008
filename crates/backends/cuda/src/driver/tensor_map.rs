//! The descriptors through which the tensor memory accelerator reads a kernel's buffers.

use std::mem::MaybeUninit;
use std::ptr;

use cudarc::driver::sys::{
    CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};
use ferrox_kernel_ir::{MmaInput, ORIGIN_BYTES, PANEL_WORDS, TensorMap};
use ferrox_runtime::Result;

use super::cuda;

/// The tensor has a third axis, along which matrices start at every aligned address. Kernels keep within the buffer.
const ORIGINS: u64 = 1 << 31;

/// `address` is that of the map's buffer.
pub fn encode(map: &TensorMap, address: u64) -> Result<CUtensorMap> {
    let element = match map.format {
        MmaInput::Tf32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        MmaInput::Bf16 | MmaInput::F16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
    };
    let (sizes, strides) = ([map.columns.into(), map.rows.into(), ORIGINS], [map.row_bytes, ORIGIN_BYTES as u64]);
    let (box_sizes, steps) = ([(PANEL_WORDS * map.format.per_fragment()) as u32, map.box_rows, 1], [1; 3]);
    let mut descriptor = MaybeUninit::uninit();
    // SAFETY: the arrays have an entry for each axis, or for all but the first, and success fills the descriptor.
    unsafe {
        cuda!(cuTensorMapEncodeTiled(
            descriptor.as_mut_ptr(),
            element,
            sizes.len() as u32,
            ptr::without_provenance_mut(address as usize),
            sizes.as_ptr(),
            strides.as_ptr(),
            box_sizes.as_ptr(),
            steps.as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
        Ok(descriptor.assume_init())
    }
}
