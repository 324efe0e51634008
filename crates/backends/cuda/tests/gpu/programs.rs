//! Hand-built programs over arrays of s32.

use std::sync::Arc;

use ferrox_device_model::Architecture;
use ferrox_ir::{ElementType, TensorType};
use ferrox_kernel_ir::{Access, Address, Binary, Builder, Comparison, Kernel, Reg, Storage, Type};
use ferrox_program::*;
use ferrox_runtime::{Buffer, Device, LoadedProgram};

const THREADS: u32 = 128;

pub fn device() -> Device {
    ferrox_cuda::executor(0).unwrap()
}

pub fn integers(count: usize) -> TensorType {
    TensorType::new(ElementType::I32, &[count])
}

pub fn upload(values: &[i32]) -> Buffer {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    device().upload(integers(values.len()), &bytes).unwrap()
}

pub fn read(buffer: &Buffer) -> Vec<i32> {
    buffer.to_vec().unwrap().as_chunks().0.iter().copied().map(i32::from_le_bytes).collect()
}

pub fn run(program: &LoadedProgram, arguments: impl Into<Vec<Buffer>>) -> Vec<Buffer> {
    program.execute(&mut arguments.into(), None).unwrap().results
}

pub struct Plan(pub Program);

impl Plan {
    pub fn new() -> Self {
        let mut plan = Self(Program {
            name: "test".into(),
            partitioning: None,
            formats: Default::default(),
            remarks: Vec::new(),
            target: device().target().clone(),
            parameters: Vec::new(),
            results: Vec::new(),
            allocations: Vec::new(),
            kernels: Vec::new(),
            root: SequentialThunk::default(),
        });
        plan.kernel(affine_kernel("affine"));
        plan.kernel(below_kernel());
        plan
    }

    pub fn kernel(&mut self, ir: Kernel) -> usize {
        let Architecture::Gpu(capability) = self.0.target.architecture else { panic!("not a GPU") };
        let ptx = Some(ferrox_ptx::emit(&ir, capability.major, capability.minor));
        self.0.kernels.push(Arc::new(CompiledKernel { ir, ptx }));
        self.0.kernels.len() - 1
    }

    pub fn allocation(&mut self, bytes: usize, kind: AllocationKind) -> Slice {
        self.0.allocations.push(Allocation::on_device(bytes, kind));
        Slice { allocation: self.0.allocations.len() - 1, offset: 0, bytes }
    }

    pub fn parameter(&mut self, ty: TensorType, donated: bool) -> Slice {
        self.0.parameters.push(ty.clone());
        let slice = self.allocation(ty.bytes(), AllocationKind::Parameter { donated });
        self.0.results.extend(donated.then_some(Output { ty, allocation: slice.allocation }));
        slice
    }

    pub fn result(&mut self, ty: TensorType) -> Slice {
        let slice = self.allocation(ty.bytes(), AllocationKind::Result);
        self.0.results.push(Output { ty, allocation: slice.allocation });
        slice
    }

    pub fn temporary(&mut self, bytes: usize) -> Slice {
        self.allocation(bytes, AllocationKind::Arena)
    }

    pub fn load(mut self, thunks: impl Into<Vec<Thunk>>) -> LoadedProgram {
        self.0.root = sequence(thunks);
        device().load(Arc::new(self.0)).unwrap()
    }
}

pub fn thunk(kind: ThunkKind) -> Thunk {
    Thunk { info: ThunkInfo::default(), kind }
}

pub fn sequence(thunks: impl Into<Vec<Thunk>>) -> SequentialThunk {
    SequentialThunk { thunks: thunks.into() }
}

/// `to = from * factor + term`.
pub fn affine(from: Slice, to: Slice, factor: i64, term: i64) -> Thunk {
    let count = to.bytes / 4;
    let (blocks, scalars) = (count.div_ceil(THREADS as usize).max(1) as u32, vec![count as i64, factor, term]);
    thunk(ThunkKind::Kernel(Launch { kernel: 0, blocks, buffers: vec![from, to], scalars }))
}

pub fn copy(source: Slice, destination: Slice) -> Thunk {
    thunk(ThunkKind::Copy { source, destination })
}

pub fn repeat(count: u64, body: impl Into<Vec<Thunk>>) -> Thunk {
    thunk(ThunkKind::Repeat { count, body: sequence(body) })
}

/// Runs `body` and adds one to `counter`, while that is below `limit`.
pub fn count_up(plan: &mut Plan, counter: Slice, limit: i64, body: impl Into<Vec<Thunk>>) -> Thunk {
    let predicate = plan.temporary(1);
    let test = Launch { kernel: 1, blocks: 1, buffers: vec![counter, predicate], scalars: vec![limit] };
    let body = sequence([body.into(), vec![affine(counter, counter, 1, 1)]].concat());
    thunk(ThunkKind::While { condition: sequence([thunk(ThunkKind::Kernel(test))]), predicate, body })
}

fn narrow_scalar(builder: &mut Builder) -> Reg {
    let scalar = builder.scalar();
    builder.convert(scalar, Type::I32, true)
}

/// Multiplies by its factor, and adds its term.
pub fn affine_kernel(name: &str) -> Kernel {
    let mut builder = Builder::new(name, THREADS, true);
    let [from, to] = [(); 2].map(|()| builder.buffer(Storage::I32, Access::ReadWrite));
    let [count, factor, term] = [(); 3].map(|()| narrow_scalar(&mut builder));
    let (block, thread) = (builder.block(), builder.thread());
    let first = builder.binary_with(Binary::Mul, block, THREADS.into());
    let index = builder.binary(Binary::Add, first, thread);
    let inside = builder.compare(Comparison::Lt, index, count);
    builder.when(inside, |builder| {
        let value = builder.load(Address { array: from, index, offset: 0 }, 1)[0];
        let scaled = builder.binary(Binary::Mul, value, factor);
        let sum = builder.binary(Binary::Add, scaled, term);
        builder.store(Address { array: to, index, offset: 0 }, &[sum]);
    });
    builder.finish()
}

fn below_kernel() -> Kernel {
    let mut builder = Builder::new("below", 1, true);
    let (counter, predicate) =
        (builder.buffer(Storage::I32, Access::Read), builder.buffer(Storage::U8, Access::ReadWrite));
    let limit = narrow_scalar(&mut builder);
    let (index, one) = (builder.int(Type::I32, 0), builder.int(Type::I32, 1));
    let value = builder.load(Address { array: counter, index, offset: 0 }, 1)[0];
    let below = builder.compare(Comparison::Lt, value, limit);
    let byte = builder.select(below, one, index);
    builder.store(Address { array: predicate, index, offset: 0 }, &[byte]);
    builder.finish()
}
