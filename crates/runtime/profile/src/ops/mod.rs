//! Measures the latency and throughput of Ferrox's own code for each elementwise op.

mod probe;

use std::sync::Arc;

use ferrox_device_model::{Architecture, OpProfile, OpTiming, Target};
use ferrox_ir::{BinaryOp, ElementType, Literal, Op, TensorType, UnaryOp};
use ferrox_program::{Allocation, AllocationKind, CompiledKernel, Launch, Program};
use ferrox_program::{SequentialThunk, Slice, Thunk, ThunkInfo, ThunkKind};
use ferrox_runtime::profile::Profiler;
use ferrox_runtime::{Device, Error, Result};

use self::probe::{LATENCY, Layout, OPERAND_BYTES, Probe, THROUGHPUT};

const ITERATIONS: i64 = 1024;
const RUNS: usize = 3;
/// An op that seems quicker than this has been folded into the instruction after it, and gets no row.
const GREATEST_THROUGHPUT: f64 = 400.0;

const FLOATS: [ElementType; 4] = [ElementType::Bf16, ElementType::F16, ElementType::F32, ElementType::F64];
const INTEGERS: [ElementType; 8] = {
    use ElementType::*;
    [I8, I16, I32, I64, U8, U16, U32, U64]
};

/// The table for a GPU. It takes some seconds, most of them to assemble the kernels.
pub fn measure_ops(device: &Device) -> Result<OpProfile> {
    let cases = cases();
    let mut probes = Vec::new();
    for probe in cases.iter().flat_map(|(_, op, element)| Probe::all(op, *element)) {
        if !probes.contains(&probe) {
            probes.push(probe);
        }
    }
    let seconds = run(device, program(&probes, device.target(), ITERATIONS)?)?;
    let time = |probe: &Probe| probes.iter().position(|other| other == probe).map_or(0.0, |index| seconds[index]);
    let row = |(opcode, op, element): &(_, Op, _)| {
        let [latency, idle_latency, throughput, idle_throughput] = Probe::all(op, *element).map(|probe| time(&probe));
        Some(((*opcode, *element), timing(latency - idle_latency, throughput - idle_throughput, device.target())?))
    };
    Ok(cases.iter().filter_map(row).collect())
}

/// Each op whose result has the type of its operands, with its opcode.
fn cases() -> Vec<(&'static str, Op, ElementType)> {
    let is_for = |op: &Op, element: ElementType| {
        use {BinaryOp::*, UnaryOp::*};
        match op {
            Op::Unary(Real | Imag | IsFinite) | Op::Binary(Complex) => false,
            Op::Unary(Abs | Neg | Sign) | Op::Binary(Add | Sub | Mul | Div | Rem | Pow | Min | Max) => true,
            Op::Unary(Not | Popcount | CountLeadingZeros) => element.is_integer(),
            Op::Unary(_) | Op::Binary(Atan2) => element.is_float(),
            _ => element.is_integer(),
        }
    };
    let unary = UnaryOp::ALL.iter().map(|&op| (op.name(), Op::Unary(op)));
    let ops = unary.chain(BinaryOp::ALL.iter().map(|&op| (op.name(), Op::Binary(op))));
    let all =
        ops.flat_map(|(name, op)| FLOATS.into_iter().chain(INTEGERS).map(move |element| (name, op.clone(), element)));
    all.filter(|(_, op, element)| is_for(op, *element)).collect()
}

/// From the seconds that the op adds to each kind of probe.
fn timing(latency_seconds: f64, throughput_seconds: f64, target: &Target) -> Option<OpTiming> {
    let ops = |layout: Layout| (layout.ops_per_iteration() as i64 * ITERATIONS) as f64;
    let latency = latency_seconds * target.clock_hz / ops(LATENCY);
    let threads = f64::from(THROUGHPUT.threads) * f64::from(THROUGHPUT.blocks(target)) / target.processors as f64;
    let throughput = ops(THROUGHPUT) * threads / (throughput_seconds * target.clock_hz);
    let rounded = format!("{throughput:.2e}").parse().ok();
    let timing = OpTiming { clock_cycles: (2.0 * latency).round().max(1.0) as i64, throughput: rounded };
    (0.0..GREATEST_THROUGHPUT).contains(&throughput).then_some(timing)
}

/// Thunk `i` runs probe `i`.
fn program(probes: &[Probe], target: &Target, iterations: i64) -> Result<Program> {
    let Architecture::Gpu(capability) = target.architecture else {
        return Err(Error::invalid_argument("ops can be profiled only on a GPU"));
    };
    let compile = |probe: &Probe| {
        let ir = probe.kernel();
        Arc::new(CompiledKernel { ptx: Some(ferrox_ptx::emit(&ir, capability.major, capability.minor)), ir })
    };
    let outputs = Slice { allocation: 1, offset: 0, bytes: THROUGHPUT.output_bytes(target) };
    let thunk = |(id, probe): (usize, &Probe)| {
        let buffers = vec![Slice { allocation: 0, offset: id * OPERAND_BYTES, bytes: OPERAND_BYTES }, outputs];
        let launch = Launch { kernel: id, blocks: probe.layout.blocks(target), buffers, scalars: vec![iterations] };
        Thunk { info: ThunkInfo { id, ..ThunkInfo::default() }, kind: ThunkKind::Kernel(launch) }
    };
    let operands: Vec<_> = probes.iter().flat_map(Probe::operands).collect();
    let bytes = operands.len();
    let operands = Literal::new(TensorType::new(ElementType::U8, &[bytes][..]), operands);
    Ok(Program {
        name: "profile_ops".into(),
        partitioning: None,
        formats: Default::default(),
        remarks: Vec::new(),
        target: target.clone(),
        parameters: Vec::new(),
        results: Vec::new(),
        allocations: vec![
            Allocation::on_device(bytes, AllocationKind::Constants(vec![(0, operands)])),
            Allocation::on_device(outputs.bytes, AllocationKind::Arena),
        ],
        kernels: probes.iter().map(compile).collect(),
        root: SequentialThunk { thunks: probes.iter().enumerate().map(thunk).collect() },
    })
}

/// The least time that each thunk took.
fn run(device: &Device, program: Program) -> Result<Vec<f64>> {
    let mut least = vec![f64::INFINITY; program.root.thunks.len()];
    let (loaded, profiler) = (device.load(Arc::new(program))?, Profiler::start());
    (0..RUNS).try_for_each(|_| loaded.execute(&mut Vec::new(), None)?.done.wait())?;
    for (id, timing) in profiler.finish().into_iter().flat_map(|recording| recording.timings) {
        least[id] = least[id].min(timing.seconds);
    }
    Ok(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_probe_runs_on_the_simulator() {
        let device = ferrox_sim::executor(0).unwrap();
        let all = cases().into_iter().flat_map(|(_, op, element)| Probe::all(&op, element));
        let mut probes: Vec<_> = all.filter(|probe| probe.layout == LATENCY).collect();
        probes.extend(Probe::all(&Op::Binary(BinaryOp::Div), ElementType::F16));
        let target = Target { processors: 1, ..device.target().clone() };
        let seconds = run(&device, program(&probes, &target, 1).unwrap()).unwrap();
        assert!(seconds.iter().all(|seconds| seconds.is_finite()));
    }

    #[test]
    fn seconds_become_cycles_and_results_a_cycle() {
        let target = Target::h100();
        let seconds = |layout: Layout, cycles: f64| {
            cycles * (layout.ops_per_iteration() as i64 * ITERATIONS) as f64 / target.clock_hz
        };
        let measured = timing(seconds(LATENCY, 4.0), seconds(THROUGHPUT, 8.0), &target);
        assert_eq!(measured, Some(OpTiming { clock_cycles: 8, throughput: Some(128.0) }));
        assert_eq!([-1e-9, 0.0, 1e-9].map(|folded| timing(0.0, folded, &target)), [None; 3]);
    }
}
