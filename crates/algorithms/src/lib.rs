//! Kernels that are algorithms of their own, such as sorting, rather than fusions.

use ferrox_ir::{Graph, TensorType};
use ferrox_kernel::Sequence;
use ferrox_target::Target;

pub fn sort(_operands: &[TensorType], _axis: usize, _comparator: &Graph, _target: &Target) -> Sequence {
    unimplemented!()
}
