//! Defines the protobuf messages of a whole program: its buffer plan, constants and kernels.

use std::sync::Arc;

use ferrox_ir::{Literal, Space, TensorType};
use prost::{Message, Oneof};

use super::{Malformed, Result, Sequential, Type, pack, unpack};
use crate::{AllocationKind, CompiledKernel, SequentialThunk};

#[derive(Clone, PartialEq, Message)]
pub struct Program {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(bytes, tag = 2)]
    target: Vec<u8>,
    #[prost(message, repeated, tag = 3)]
    parameters: Vec<Type>,
    #[prost(message, repeated, tag = 4)]
    results: Vec<Output>,
    #[prost(message, repeated, tag = 5)]
    allocations: Vec<Allocation>,
    #[prost(message, repeated, tag = 6)]
    kernels: Vec<Kernel>,
    #[prost(message, required, tag = 7)]
    root: Sequential,
    #[prost(bytes, tag = 8)]
    partitioning: Vec<u8>,
    #[prost(bytes, tag = 9)]
    remarks: Vec<u8>,
    #[prost(bytes, tag = 10)]
    formats: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct Output {
    #[prost(message, required, tag = 1)]
    ty: Type,
    #[prost(uint64, tag = 2)]
    allocation: u64,
}

#[derive(Clone, PartialEq, Message)]
struct Allocation {
    #[prost(uint64, tag = 1)]
    bytes: u64,
    #[prost(oneof = "Role", tags = "2, 3, 4, 5")]
    role: Option<Role>,
    #[prost(bool, tag = 6)]
    is_on_host: bool,
}

#[derive(Clone, PartialEq, Oneof)]
enum Role {
    /// Whether it is donated.
    #[prost(bool, tag = 2)]
    Parameter(bool),
    #[prost(message, tag = 3)]
    Result(()),
    #[prost(message, tag = 4)]
    Constants(Constants),
    #[prost(message, tag = 5)]
    Arena(()),
}

#[derive(Clone, PartialEq, Message)]
struct Constants {
    #[prost(message, repeated, tag = 1)]
    constants: Vec<Constant>,
}

#[derive(Clone, PartialEq, Message)]
struct Constant {
    #[prost(uint64, tag = 1)]
    offset: u64,
    #[prost(message, required, tag = 2)]
    ty: Type,
    #[prost(bytes, tag = 3)]
    elements: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct Kernel {
    #[prost(bytes, tag = 1)]
    ir: Vec<u8>,
    #[prost(string, optional, tag = 2)]
    ptx: Option<String>,
}

impl crate::Program {
    pub fn to_proto(&self) -> Program {
        let Self { name, target, parameters, results, formats, allocations, kernels, root, partitioning, remarks } =
            self;
        let output = |output: &crate::Output| Output { ty: (&output.ty).into(), allocation: output.allocation as u64 };
        Program {
            name: name.clone(),
            target: pack(target),
            parameters: parameters.iter().map(Into::into).collect(),
            results: results.iter().map(output).collect(),
            allocations: allocations.iter().map(Into::into).collect(),
            kernels: kernels.iter().map(|kernel| Kernel { ir: pack(&kernel.ir), ptx: kernel.ptx.clone() }).collect(),
            root: root.to_proto(),
            partitioning: pack(partitioning),
            remarks: pack(remarks),
            formats: pack(formats),
        }
    }

    pub fn from_proto(proto: Program) -> Result<Self> {
        let Program { name, target, parameters, results, formats, allocations, kernels, root, partitioning, remarks } =
            proto;
        let output = |Output { ty, allocation }| Ok(crate::Output { ty: ty.try_into()?, allocation: allocation as _ });
        let kernel = |Kernel { ir, ptx }| Ok(Arc::new(CompiledKernel { ir: unpack(&ir, "a kernel")?, ptx }));
        Ok(Self {
            name,
            target: unpack(&target, "the target")?,
            parameters: parameters.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            results: results.into_iter().map(output).collect::<Result<_>>()?,
            allocations: allocations.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            kernels: kernels.into_iter().map(kernel).collect::<Result<_>>()?,
            root: SequentialThunk::from_proto(root, crate::Thunk::from_proto)?,
            partitioning: unpack(&partitioning, "the partitioning")?,
            remarks: unpack(&remarks, "the remarks")?,
            formats: unpack(&formats, "the formats")?,
        })
    }
}

impl From<&crate::Allocation> for Allocation {
    fn from(allocation: &crate::Allocation) -> Self {
        let constant = |(offset, literal): &(usize, Literal)| Constant {
            offset: *offset as u64,
            ty: literal.ty().into(),
            elements: literal.bytes().to_vec(),
        };
        let role = match &allocation.kind {
            AllocationKind::Parameter { donated } => Role::Parameter(*donated),
            AllocationKind::Result => Role::Result(()),
            AllocationKind::Constants(all) => {
                Role::Constants(Constants { constants: all.iter().map(constant).collect() })
            }
            AllocationKind::Arena => Role::Arena(()),
        };
        Self { bytes: allocation.bytes as u64, role: Some(role), is_on_host: allocation.space == Space::Host }
    }
}

impl TryFrom<Allocation> for crate::Allocation {
    type Error = Malformed;

    fn try_from(Allocation { bytes, role, is_on_host }: Allocation) -> Result<Self> {
        let constant = |Constant { offset, ty, elements }| {
            let ty = TensorType::try_from(ty)?;
            if ty.bytes() != elements.len() {
                return Err(Malformed(format!("a constant {ty} has {} bytes", elements.len())));
            }
            Ok((offset as usize, Literal::new(ty, elements)))
        };
        let kind = match role.ok_or_else(|| Malformed("an allocation has no role".into()))? {
            Role::Parameter(donated) => AllocationKind::Parameter { donated },
            Role::Result(()) => AllocationKind::Result,
            Role::Constants(Constants { constants }) => {
                AllocationKind::Constants(constants.into_iter().map(constant).collect::<Result<_>>()?)
            }
            Role::Arena(()) => AllocationKind::Arena,
        };
        Ok(Self { bytes: bytes as usize, kind, space: if is_on_host { Space::Host } else { Space::Device } })
    }
}
