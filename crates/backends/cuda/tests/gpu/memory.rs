//! Allocation, transfers and donation.

use ferrox_runtime::ErrorKind;

use crate::programs::*;

#[test]
#[ignore = "needs a GPU"]
fn arrays_of_every_size_come_back_as_they_went() {
    for count in [0, 1, 16384, 16385, 1 << 20, (9 << 20) + 3] {
        let values: Vec<i32> = (0..count).map(|index: i32| index.wrapping_mul(7919)).collect();
        let copy = upload(&values).copy_to(&device()).unwrap();
        assert!(read(&copy) == values, "{count} elements");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_donated_argument_is_overwritten_only_if_nothing_else_has_it() {
    let mut plan = Plan::new();
    let value = plan.parameter(integers(2), true);
    let program = plan.load([affine(value, value, 2, 0)]);
    let argument = upload(&[1, 2]);
    let (address, copied) = (argument.address(), run(&program, [argument.clone()]));
    assert_eq!((read(&argument), read(&copied[0])), (vec![1, 2], vec![2, 4]));
    let consumed = run(&program, [argument]);
    assert_eq!((consumed[0].address(), read(&consumed[0])), (address, vec![2, 4]));
}

#[test]
#[ignore = "needs a GPU"]
fn running_out_of_memory_is_an_error_at_once_and_does_no_harm() {
    let capacity = device().memory_stats().bytes_limit;
    let with_arena = |bytes| {
        let mut plan = Plan::new();
        let (output, arena) = (plan.result(integers(1)), plan.temporary(bytes));
        plan.load([affine(arena, output, 0, 5)]).execute(&mut Vec::new(), None).map(|run| read(&run.results[0]))
    };
    for bytes in [capacity, 2 * capacity] {
        let error = with_arena(bytes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.message().contains(&bytes.to_string()), "{error}");
    }
    // The second fits only once the first, which lies idle, has been given back.
    for bytes in [capacity / 100 * 55, capacity / 100 * 56] {
        assert_eq!(with_arena(bytes), Ok(vec![5]));
    }
    device().release_memory().unwrap();
}
