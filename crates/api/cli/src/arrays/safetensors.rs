//! Safetensors files.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use ferrox_ir::{ElementType, Literal};
use itertools::Itertools;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Array, Element};

/// The format's types of under a byte are left out, since it packs them.
const TYPES: [(Dtype, ElementType); 19] = [
    (Dtype::BOOL, ElementType::Bool),
    (Dtype::I8, ElementType::I8),
    (Dtype::I16, ElementType::I16),
    (Dtype::I32, ElementType::I32),
    (Dtype::I64, ElementType::I64),
    (Dtype::U8, ElementType::U8),
    (Dtype::U16, ElementType::U16),
    (Dtype::U32, ElementType::U32),
    (Dtype::U64, ElementType::U64),
    (Dtype::F8_E4M3, ElementType::F8E4M3Fn),
    (Dtype::F8_E4M3FNUZ, ElementType::F8E4M3Fnuz),
    (Dtype::F8_E5M2, ElementType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, ElementType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, ElementType::F8E8M0Fnu),
    (Dtype::BF16, ElementType::Bf16),
    (Dtype::F16, ElementType::F16),
    (Dtype::F32, ElementType::F32),
    (Dtype::F64, ElementType::F64),
    (Dtype::C64, ElementType::C64),
];

pub fn dtype(element: ElementType) -> Result<Dtype> {
    let known = TYPES.iter().find(|known| known.1 == element);
    known.map(|known| known.0).with_context(|| format!("safetensors cannot hold {element}; use .npz"))
}

/// In the order of their names.
pub fn read<'f>(file: &'f [u8]) -> Result<Vec<(String, Array<'f>)>> {
    let tensors = SafeTensors::deserialize(file).map_err(|error| anyhow!("it is truncated or corrupt: {error}"))?;
    let array = |(name, tensor): (&str, TensorView<'f>)| {
        let known = TYPES.iter().find(|known| known.0 == tensor.dtype());
        let element = known.with_context(|| format!("its array {name:?} has the packed type {}", tensor.dtype()))?.1;
        let (dims, bytes) = (tensor.shape().to_vec(), tensor.data());
        Ok((
            name.to_owned(),
            Array { element: Element::Known(element), dims, decode: Rc::new(move || Ok(bytes.into())) },
        ))
    };
    tensors.iter().sorted_by_key(|&(name, _)| name).map(array).collect()
}

pub fn write<'a>(arrays: impl Iterator<Item = (String, &'a Literal)>) -> Result<Vec<u8>> {
    let view = |(name, array): (String, &'a Literal)| {
        Ok((name, TensorView::new(dtype(array.ty().element)?, array.ty().dims.to_vec(), array.bytes())?))
    };
    Ok(safetensors::serialize(arrays.map(view).collect::<Result<Vec<_>>>()?, None)?)
}
