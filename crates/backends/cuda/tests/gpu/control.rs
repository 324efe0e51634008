//! Every kind of thunk but GEMM. Results are kept alive across calls, so that each call sees new addresses.

use std::sync::{Arc, mpsc};
use std::thread;

use ferrox_ir::{ElementType, Literal, TensorType};
use ferrox_kernel_ir::{Access, Address, Binary, Builder, Storage, Type};
use ferrox_program::{AllocationKind, Launch, Slice, ThunkKind};
use ferrox_runtime::{HostChannels, Result};

use crate::programs::*;

/// `times` steps of `value * 3 + 1`.
fn stepped(value: i32, times: u64) -> i32 {
    (0..times).fold(value, |value, _| value.wrapping_mul(3).wrapping_add(1))
}

#[test]
#[ignore = "needs a GPU"]
fn straight_code_follows_its_arguments_and_results() {
    const COUNT: usize = 5003;
    let mut plan = Plan::new();
    let input = plan.parameter(integers(COUNT), false);
    let (output, constant_copy, scratch) =
        (plan.result(integers(COUNT)), plan.result(integers(1)), plan.temporary(4 * COUNT));
    let constants =
        plan.allocation(260, AllocationKind::Constants(vec![(256, Literal::integer(ElementType::I32, 77))]));
    let inner = sequence([copy(scratch, output), affine(output, output, 1, -5)]);
    let program = plan.load([
        affine(input, scratch, 2, 0),
        thunk(ThunkKind::Sequential(inner)),
        copy(Slice { offset: 256, bytes: 4, ..constants }, constant_copy),
    ]);
    let values = |call: i32| (0..COUNT as i32).map(move |index| index + call);
    let inputs: Vec<_> = (0..6).map(|call| upload(&values(call).collect::<Vec<_>>())).collect();
    let results: Vec<_> = inputs.iter().map(|input| run(&program, [input.clone()])).collect();
    for (call, results) in (0..).zip(&results) {
        assert_eq!(read(&results[0]), values(call).map(|value| 2 * value - 5).collect::<Vec<_>>());
        assert_eq!(read(&results[1]), [77]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn repeats_run_their_count_in_every_form() {
    for (outer, inner, body) in [(1, 0, 1), (1, 100, 1), (1, 1009, 8), (40, 16, 6), (3, 131, 2), (1, 5, 600), (7, 9, 0)]
    {
        for in_while in [false, true] {
            let mut plan = Plan::new();
            let (value, counter) = (plan.parameter(integers(1), true), plan.parameter(integers(1), true));
            let loops = repeat(outer, [repeat(inner, vec![affine(value, value, 3, 1); body])]);
            let root = if in_while { count_up(&mut plan, counter, 2, [loops]) } else { loops };
            let program = plan.load([root]);
            let results: Vec<_> = (0..3).map(|call| run(&program, [upload(&[call]), upload(&[0])])).collect();
            let steps = outer * inner * body as u64 * if in_while { 2 } else { 1 };
            for (call, results) in (0..).zip(&results) {
                assert_eq!(read(&results[0]), [stepped(call, steps)], "{outer} x {inner} x {body}, {in_while}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn nested_while_loops_run_as_often_as_the_data_says() {
    let mut plan = Plan::new();
    let (value, outer) = (plan.parameter(integers(1), true), plan.parameter(integers(1), true));
    let inner = plan.temporary(4);
    let inner_loop = count_up(&mut plan, inner, 10, [affine(value, value, 3, 1)]);
    let outer_loop = count_up(&mut plan, outer, 10, [copy(outer, inner), inner_loop]);
    let program = plan.load([outer_loop]);
    let starts = [0, 10, 7, 12, 9];
    for (start, results) in starts.into_iter().zip(starts.map(|start| run(&program, [upload(&[1]), upload(&[start])])))
    {
        assert_eq!(read(&results[0]), [stepped(1, (start..10).map(|index| 10 - index as u64).sum())]);
        assert_eq!(read(&results[1]), [start.max(10)]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_conditional_takes_the_named_branch_or_the_last() {
    for count in [1, 300] {
        let mut plan = Plan::new();
        let (value, index) = (plan.parameter(integers(1), true), plan.parameter(integers(1), false));
        let branches =
            vec![sequence([affine(value, value, 1, 1)]), sequence([]), sequence([affine(value, value, 1, 100)])];
        let program = plan.load([repeat(count, [thunk(ThunkKind::Conditional { index, branches })])]);
        let cases = [(0, 1), (1, 0), (2, 100), (3, 100), (-1, 100), (0, 1)];
        let results = cases.map(|(index, _)| run(&program, [upload(&[0]), upload(&[index])]));
        assert_eq!(results.map(|results| read(&results[0])[0]), cases.map(|(_, step)| step * count as i32));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn many_kernels_of_one_name_stay_apart() {
    let mut plan = Plan::new();
    let value = plan.parameter(integers(1), true);
    let steps = (0..200).map(|term| {
        let mut builder = Builder::new("step", 1, true);
        let (array, index) = (builder.buffer(Storage::I32, Access::ReadWrite), builder.int(Type::I32, 0));
        let address = Address { array, index, offset: 0 };
        let old = builder.load(address, 1)[0];
        let tripled = builder.binary_with(Binary::Mul, old, 3);
        let new = builder.binary_with(Binary::Add, tripled, term);
        builder.store(address, &[new]);
        let kernel = plan.kernel(builder.finish());
        thunk(ThunkKind::Kernel(Launch { kernel, blocks: 1, buffers: vec![value], scalars: Vec::new() }))
    });
    let steps: Vec<_> = steps.collect();
    let expected = (0..200).fold(1i32, |value, term| value.wrapping_mul(3).wrapping_add(term));
    assert_eq!(read(&run(&plan.load(steps), [upload(&[1])])[0]), [expected]);
}

/// Answers each value with the next one, which it computes on the card.
struct Successor(mpsc::Sender<Vec<u8>>, parking_lot::Mutex<mpsc::Receiver<Vec<u8>>>);

impl HostChannels for Successor {
    fn send(&self, _channel: i64, value: Literal) -> Result<()> {
        let mut plan = Plan::new();
        let number = plan.parameter(integers(1), true);
        let results = run(&plan.load([affine(number, number, 1, 1)]), [upload(&[value.integer_at(0) as i32])]);
        self.0.send(results[0].to_vec()?).unwrap();
        Ok(())
    }

    fn receive(&self, _channel: i64, _ty: &TensorType) -> Result<Vec<u8>> {
        Ok(self.1.lock().recv().unwrap())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_loop_may_call_the_host_which_may_use_the_card() {
    let mut plan = Plan::new();
    let (value, counter) = (plan.parameter(integers(1), true), plan.parameter(integers(1), true));
    let mut body = [1, 3, 1].map(|factor| affine(value, value, factor, 0)).to_vec();
    body.push(thunk(ThunkKind::HostSend { channel: 1, ty: integers(1), source: value }));
    body.push(thunk(ThunkKind::HostRecv { channel: 2, ty: integers(1), destination: value }));
    let root = count_up(&mut plan, counter, 5, body);
    let program = plan.load([root]);
    for start in 0..3 {
        let (sender, receiver) = mpsc::channel();
        let channels = Arc::new(Successor(sender, receiver.into()));
        let results = program.execute(&mut vec![upload(&[start]), upload(&[0])], Some(channels)).unwrap().results;
        assert_eq!(read(&results[0]), [stepped(start, 5)]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn many_threads_share_a_program() {
    let mut plan = Plan::new();
    let (value, scratch) = (plan.parameter(integers(1), true), plan.temporary(4));
    let program = plan.load([copy(value, scratch), affine(scratch, scratch, 3, 0), affine(scratch, value, 1, 1)]);
    thread::scope(|scope| {
        for start in 0..8 {
            let program = &program;
            scope.spawn(move || {
                let results = (0..200).fold(vec![upload(&[start])], |arguments, _| run(program, arguments));
                let (sender, receiver) = mpsc::channel();
                results[0].ready().on_ready(move |outcome| sender.send(outcome).unwrap());
                assert_eq!(receiver.recv().unwrap(), Ok(()));
                assert!(results[0].ready().is_ready());
                assert_eq!(read(&results[0]), [stepped(start, 200)]);
            });
        }
    });
}
