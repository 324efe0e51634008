//! The runtime on a toy back end, whose kernels are chosen by their first scalar.

#![expect(unsafe_code, reason = "its toy back end writes to raw slices")]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ferrox_device_model::Target;
use ferrox_ir::{
    Alias, BinaryOp, Callee, Collective, ElementType, Exchange, Foreign, Gemm, Literal, PartitionSpec, Partitioning,
    Precision, Signature, TensorType,
};
use ferrox_kernel_ir::{Access, Builder, Storage};
use ferrox_program::*;
use ferrox_runtime::device_time::{DeviceType, Key, Measurement};
use ferrox_runtime::host::{self, HostBackend, HostSlice, Shadow};
use ferrox_runtime::trace::{GemmCall, GemmKind, LOG_GEMM};
use ferrox_runtime::{Buffer, Call, Device, Error, ErrorKind, HostChannels, LoadedProgram, Member, Result, Team};
use parking_lot::Mutex;

const INCREMENT: i64 = 0;
const DECREMENT: i64 = 1;
const PANIC: i64 = 2;
const GEMM: Gemm = Gemm {
    batch: 1,
    m: 1,
    n: 1,
    k: 1,
    transpose_lhs: false,
    transpose_rhs: false,
    ragged: None,
    operands: [ElementType::F32; 2],
    result: ElementType::F32,
    precision: Precision::Default,
};

struct Toy;

/// Whether the allocation has been written.
struct Written(AtomicBool);

impl Shadow for Written {
    fn new(_bytes: usize) -> Self {
        Self(false.into())
    }

    fn written(&self, _range: Range<usize>) {
        self.0.store(true, Relaxed);
    }

    fn copied(&self, _range: Range<usize>, source: &Self, _offset: usize) {
        self.0.store(source.0.load(Relaxed), Relaxed);
    }

    fn check_read(&self, _range: Range<usize>) -> Result<()> {
        if self.0.load(Relaxed) { Ok(()) } else { Err(Error::device_fault("uninitialised")) }
    }
}

impl HostBackend for Toy {
    type Kernels = ();
    type Shadow = Written;

    fn load(&self, _program: &Arc<Program>) -> Result<()> {
        Ok(())
    }

    fn launch(&self, _kernels: &(), launch: &Launch, buffers: &[HostSlice<Written>]) -> Result<()> {
        assert_ne!(launch.scalars[0], PANIC, "the toy broke");
        // SAFETY: every slice in these tests is an aligned s32, which nothing else uses during a launch.
        unsafe { *buffers[0].pointer.cast::<i32>() += if launch.scalars[0] == INCREMENT { 1 } else { -1 } };
        Ok(())
    }

    fn gemm(&self, _gemm: &Gemm, _operands: &[HostSlice<Written>], _result: HostSlice<Written>) -> Result<()> {
        Ok(())
    }
}

/// Gives the program what the test sends, and the test what the program sends.
struct Pipe(Mutex<mpsc::Receiver<i32>>, mpsc::Sender<i32>);

impl HostChannels for Pipe {
    fn send(&self, _channel: i64, value: Literal) -> Result<()> {
        self.1.send(value.integer_at(0) as i32).map_err(|_| Error::new(ErrorKind::Callback, "nobody listens"))
    }

    fn receive(&self, _channel: i64, _ty: &TensorType) -> Result<Vec<u8>> {
        Ok(self.0.lock().recv().unwrap().to_le_bytes().into())
    }
}

fn device() -> Device {
    host::device(Toy, Target::cpu(), 0).unwrap()
}

fn scalar() -> TensorType {
    TensorType::scalar(ElementType::I32)
}

fn upload(device: &Device, value: i32) -> Buffer {
    device.upload(scalar(), &value.to_le_bytes()).unwrap()
}

fn read(buffer: &Buffer) -> Result<i32> {
    buffer.to_vec().map(|bytes| i32::from_le_bytes(bytes.try_into().unwrap()))
}

fn at(allocation: usize) -> Slice {
    Slice { allocation, offset: 0, bytes: 4 }
}

fn step(action: i64, allocation: usize) -> ThunkKind {
    ThunkKind::Kernel(Launch { kernel: 0, blocks: 1, buffers: vec![at(allocation)], scalars: vec![action] })
}

fn sequence<const N: usize>(kinds: [ThunkKind; N]) -> SequentialThunk {
    SequentialThunk { thunks: kinds.map(|kind| Thunk { info: ThunkInfo::default(), kind }).into() }
}

/// Allocation 0 is a donated s32, which is also the result; 1 is an arena, and 2 the constant 3.
fn program(root: SequentialThunk) -> Program {
    let mut builder = Builder::new("toy", 1, false);
    builder.buffer(Storage::I32, Access::ReadWrite);
    builder.scalar();
    let constants = AllocationKind::Constants(vec![(0, Literal::integer(ElementType::I32, 3))]);
    let kinds = [AllocationKind::Parameter { donated: true }, AllocationKind::Arena, constants];
    Program {
        name: "toy".into(),
        partitioning: None,
        formats: Default::default(),
        remarks: Vec::new(),
        target: Target::cpu(),
        parameters: vec![scalar()],
        results: vec![Output { ty: scalar(), allocation: 0 }],
        allocations: kinds.map(|kind| Allocation::on_device(4, kind)).into(),
        kernels: vec![Arc::new(CompiledKernel { ir: builder.finish(), ptx: None })],
        root,
    }
}

fn load<const N: usize>(device: &Device, kinds: [ThunkKind; N]) -> LoadedProgram {
    device.load(Arc::new(program(sequence(kinds)))).unwrap()
}

fn run(program: &LoadedProgram, argument: Buffer) -> Buffer {
    program.execute(&mut vec![argument], None).unwrap().results.remove(0)
}

#[test]
fn loops_and_branches_follow_the_data() {
    let device = device();
    let twice = ThunkKind::Repeat { count: 2, body: sequence([step(INCREMENT, 0)]) };
    let countdown =
        ThunkKind::While { condition: sequence([step(DECREMENT, 1)]), predicate: at(1), body: sequence([twice]) };
    let program = load(&device, [ThunkKind::Copy { source: at(2), destination: at(1) }, countdown]);
    assert_eq!(read(&run(&program, upload(&device, 10))), Ok(14));

    let branches = vec![sequence([step(INCREMENT, 0)]), sequence([]), sequence([step(DECREMENT, 0)])];
    let program = load(&device, [ThunkKind::Conditional { index: at(0), branches }]);
    assert_eq!([0, 1, 2, 9, -4].map(|index| read(&run(&program, upload(&device, index))).unwrap()), [1, 1, 1, 8, -5]);
}

#[test]
fn only_an_argument_without_other_handles_is_consumed() {
    let device = device();
    let (program, argument) = (load(&device, [step(INCREMENT, 0)]), upload(&device, 1));
    let (address, copied) = (argument.address(), run(&program, argument.clone()));
    assert_eq!(read(&argument), Ok(1));
    let consumed = run(&program, argument);
    assert_eq!((read(&copied), read(&consumed), consumed.address()), (Ok(2), Ok(2), address));
}

#[test]
fn a_panic_reaches_all_that_depends_on_it_and_nothing_else() {
    let device = device();
    let (good, bad) = (load(&device, [step(INCREMENT, 0)]), load(&device, [step(PANIC, 0)]));
    let error = read(&run(&good, run(&bad, upload(&device, 1))).copy_to(&device).unwrap()).unwrap_err();
    assert!(error.kind() == ErrorKind::Internal && error.message().contains("the toy broke"), "{error}");
    assert_eq!(read(&run(&good, upload(&device, 1))), Ok(2));
}

#[test]
fn the_shadow_follows_copies() {
    let device = device();
    let program = load(&device, [ThunkKind::Copy { source: at(1), destination: at(0) }]);
    assert_eq!(read(&run(&program, upload(&device, 1))).unwrap_err().kind(), ErrorKind::DeviceFault);
}

#[test]
fn wrong_arguments_and_programs_are_refused() {
    let (device, other) = (device(), device());
    let loaded = load(&device, []);
    let empty = device.upload(TensorType::new(ElementType::I32, &[0]), &[]).unwrap();
    assert_eq!(empty.copy_to(&device).unwrap().to_vec(), Ok(Vec::new()));
    for (mut arguments, text) in [(vec![], "takes 1"), (vec![empty], "is s32[0]"), (vec![upload(&other, 1)], "another")]
    {
        let error = loaded.execute(&mut arguments, None).err().unwrap();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(text), "{error}");
    }
    let outside = ThunkKind::Copy { source: Slice { offset: 1, ..at(1) }, destination: at(0) };
    for wrong in [program(sequence([outside])), Program { target: Target::h100(), ..program(sequence([])) }] {
        assert_eq!(device.load(Arc::new(wrong)).err().unwrap().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn a_lack_of_memory_is_reported_at_once_and_keeps_the_arguments() {
    let device = device();
    let mut huge = program(sequence([]));
    huge.allocations[1].bytes = 1 << 47;
    let (loaded, mut arguments) = (device.load(Arc::new(huge)).unwrap(), vec![upload(&device, 7)]);
    assert_eq!(loaded.execute(&mut arguments, None).err().unwrap().kind(), ErrorKind::OutOfMemory);
    assert_eq!(read(&arguments[0]), Ok(7));
    drop((loaded, arguments));
    let stats = device.memory_stats();
    assert_eq!((stats.bytes_in_use, stats.peak_bytes_in_use), (0, 8));
}

#[test]
fn execution_returns_before_the_host_answers() {
    let device = device();
    let receive = ThunkKind::HostRecv { channel: 1, ty: scalar(), destination: at(0) };
    let program =
        load(&device, [receive, step(INCREMENT, 0), ThunkKind::HostSend { channel: 2, ty: scalar(), source: at(0) }]);
    let ((to_program, input), (output, from_program), (notify, notified)) =
        (mpsc::channel(), mpsc::channel(), mpsc::channel());
    let execution = program.execute(&mut vec![upload(&device, 0)], Some(Arc::new(Pipe(input.into(), output)))).unwrap();
    execution.done.on_ready(move |outcome| notify.send(outcome).unwrap());
    let downloaded = execution.results[0].download([0; 4]);
    assert!(!execution.done.is_ready() && !downloaded.is_ready());
    to_program.send(41).unwrap();
    assert_eq!((from_program.recv(), notified.recv(), downloaded.wait()), (Ok(42), Ok(Ok(())), Ok(())));
    assert_eq!(read(&run(&program, upload(&device, 0))).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_handler_may_use_the_device() {
    struct Nested(LoadedProgram);
    impl HostChannels for Nested {
        fn send(&self, _channel: i64, _value: Literal) -> Result<()> {
            Err(Error::invalid_argument("nothing is sent"))
        }

        fn receive(&self, _channel: i64, _ty: &TensorType) -> Result<Vec<u8>> {
            run(&self.0, upload(self.0.device(), 5)).to_vec()
        }
    }
    let device = device();
    let program = load(&device, [ThunkKind::HostRecv { channel: 1, ty: scalar(), destination: at(0) }]);
    let nested = Arc::new(Nested(load(&device, [step(INCREMENT, 0)])));
    assert_eq!(read(&program.execute(&mut vec![upload(&device, 0)], Some(nested)).unwrap().results[0]), Ok(6));
}

#[test]
fn threads_share_a_program_and_its_arena() {
    let device = device();
    let copy = |from, to| ThunkKind::Copy { source: at(from), destination: at(to) };
    let program = load(&device, [copy(0, 1), step(INCREMENT, 1), copy(1, 0)]);
    let count_from = |start| read(&(0..300).fold(upload(&device, start), |value, _| run(&program, value)));
    let totals = thread::scope(|scope| {
        [0, 1000, 2000].map(|start| scope.spawn(move || count_from(start))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(totals, [Ok(300), Ok(1300), Ok(2300)]);
}

#[test]
fn gemms_are_traced_while_the_mode_is_on() {
    let device = device();
    let gemm = ThunkKind::Call { callee: Callee::Gemm(GEMM), operands: vec![at(2); 2], results: vec![at(1)] };
    let (program, trace) =
        (load(&device, [ThunkKind::Repeat { count: 2, body: sequence([gemm]) }]), device.api_trace());
    for mode in [0, LOG_GEMM, 2] {
        trace.set_mode(mode);
        run(&program, upload(&device, 0));
    }
    trace.record((&GEMM).into());
    device.synchronize().unwrap();
    assert_eq!(
        trace.extract(),
        [GemmCall { kind: GemmKind::BlasLt, flags: 0, lhs_bytes: 4, rhs_bytes: 4, gemm: GEMM }; 2]
    );
    assert_eq!((trace.extract(), trace.mode()), (Vec::new(), 2));
}

#[test]
fn a_foreign_call_is_checked_against_its_aliases_and_then_refused_by_name() {
    let signature = Signature { operands: vec![scalar()], results: vec![scalar()] };
    let aliases = vec![Alias { operand: 0, result: 0 }];
    let foreign = Foreign { aliases, ..Foreign::new("my_kernel", signature) };
    let refusal = |result| {
        let call =
            ThunkKind::Call { callee: Callee::Foreign(foreign.clone()), operands: vec![at(0)], results: vec![result] };
        let root = sequence([ThunkKind::Repeat { count: 2, body: sequence([call]) }]);
        device().load(Arc::new(program(root))).err().unwrap()
    };
    assert_eq!(refusal(at(1)).message(), "the program toy is malformed: thunk 0 does not fit its slices");
    let missing = refusal(at(0));
    assert_eq!(missing.kind(), ErrorKind::Unavailable);
    assert!(missing.message().starts_with("the custom call \"my_kernel\": no handler is registered"), "{missing}");
}

#[test]
fn measurements_nest_and_leave_out_other_threads() {
    let device = device();
    let program = load(&device, [ThunkKind::Repeat { count: 1000, body: sequence([step(INCREMENT, 0)]) }]);
    let work = || drop(run(&program, upload(&device, 0)));
    let (outer, inner) = (Measurement::new(), Measurement::new());
    let outer_scope = outer.key().enter();
    thread::scope(|scope| drop(scope.spawn(work)));
    assert_eq!(outer.totals(), [(DeviceType::Tpu, Duration::ZERO), (DeviceType::Gpu, Duration::ZERO)].into());
    let inner_scope = inner.key().enter();
    assert_eq!(Key::current(), Some(inner.key()));
    work();
    drop(inner_scope);
    work();
    drop(outer_scope);
    assert!(
        Duration::ZERO < inner.total(DeviceType::Cpu) && inner.total(DeviceType::Cpu) < outer.total(DeviceType::Cpu)
    );

    let vanished = Measurement::new().key();
    [outer.key(), vanished]
        .into_iter()
        .for_each(|key| key.record(Duration::from_secs(1), DeviceType::of_platform("CUDA")));
    assert_eq!((outer.total(DeviceType::Gpu), Key::current()), (Duration::from_secs(1), None));
}

/// Sums allocation 0 over three devices.
fn sum() -> ThunkKind {
    let (exchange, groups) = (Exchange::AllReduce(BinaryOp::Add), vec![vec![0, 1, 2]]);
    let callee = Callee::Collective(Collective { exchange, groups, pieces: vec![(ElementType::I32, 1)] });
    ThunkKind::Call { callee, operands: vec![at(0)], results: vec![at(0)] }
}

/// Device 0 runs `first`, and the others `rest`.
fn by_device(first: SequentialThunk, rest: SequentialThunk) -> [ThunkKind; 2] {
    let index = ThunkKind::Call { callee: Callee::DeviceIndex, operands: vec![], results: vec![at(1)] };
    [index, ThunkKind::Conditional { index: at(1), branches: vec![first, rest] }]
}

fn team<const N: usize>(devices: [&Device; 3], kinds: [ThunkKind; N]) -> Team {
    let whole = vec![PartitionSpec(Default::default())];
    let unreduced = [vec![vec![]], vec![vec![]]];
    let partitioning =
        Partitioning { devices: 3, parameters: whole.clone(), results: whole, unreduced, gathered: vec![] };
    let program = Program { partitioning: Some(partitioning), ..program(sequence(kinds)) };
    let members = (10..).zip(devices).map(|(id, device)| Member { id, device: Some(device.clone()) });
    Team::new(&devices[0].load(program.into()).unwrap(), members.collect(), None).unwrap()
}

fn run_on_all(team: &Team, arguments: [Buffer; 3]) -> [Buffer; 3] {
    let executions = team.execute(&mut arguments.map(|argument| Call { arguments: vec![argument], channels: None }));
    let executions = executions.unwrap();
    std::array::from_fn(|index| executions[index].results[0].clone())
}

#[test]
fn teams_in_any_order_of_devices_share_them_from_many_threads() {
    let [a, b, c] = &[device(), device(), device()];
    let power_of_three = |devices: [&Device; 3]| {
        let team = team(devices, [sum()]);
        let start = devices.map(|device| upload(device, 1));
        let pass_on = |values: [Buffer; 3]| [0, 1, 2].map(|to| values[(to + 1) % 3].copy_to(devices[to]).unwrap());
        (0..200).fold(start, |values, _| pass_on(run_on_all(&team, values))).each_ref().map(read)
    };
    let totals = thread::scope(|scope| {
        let threads = [[a, b, c], [c, b, a], [b, c, a]].map(|devices| scope.spawn(move || power_of_three(devices)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(totals.iter().flatten().all(|total| *total == Ok(3i32.wrapping_pow(200))), "{totals:?}");
}

#[test]
fn no_device_waits_for_one_that_has_failed_or_finished() {
    let devices = [device(), device(), device()];
    let devices = devices.each_ref();
    let outcomes = |team: &Team| run_on_all(team, devices.map(|device| upload(device, 1))).each_ref().map(read);
    let broken = team(devices, by_device(sequence([step(PANIC, 0)]), sequence([sum()])));
    let [_, second, third] = outcomes(&broken).map(|outcome| outcome.unwrap_err().to_string());
    assert!(
        [&second, &third].iter().all(|text| text.contains("device 10") && text.contains("the toy broke")),
        "{second}"
    );

    let [first, second, _] = outcomes(&team(devices, by_device(sequence([]), sequence([sum()]))));
    assert!(first == Ok(1) && second.unwrap_err().message().contains("device 10 has finished"));

    let sound = team(devices, by_device(sequence([step(INCREMENT, 0), sum()]), sequence([sum()])));
    let mut arguments = devices.map(|device| upload(device, 1));
    arguments[2] = run(&load(devices[2], [step(PANIC, 0)]), upload(devices[2], 1));
    assert!(read(&run_on_all(&sound, arguments)[0]).unwrap_err().message().contains("device 12"));
    assert_eq!(outcomes(&sound), [Ok(4), Ok(4), Ok(4)]);
}

#[test]
fn a_team_starts_on_all_devices_or_on_none() {
    let [a, b, c] = &[device(), device(), device()];
    let mut calls = [a, b, a].map(|device| Call { arguments: vec![upload(device, 5)], channels: None });
    let error = team([a, b, c], [sum()]).execute(&mut calls).err().unwrap();
    assert!(error.message().contains("is on another device"), "{error}");
    assert!(calls.iter().all(|call| read(&call.arguments[0]) == Ok(5)));
}
