//! Tests on a card: `cargo test -p ferrox-cuda -- --ignored`, and again under `FERROX_GRAPHS=0`.

mod contexts;
mod control;
mod faults;
mod gemms;
mod memory;
mod programs;

use ferrox_runtime::ErrorKind;

#[test]
fn a_card_that_is_not_there_is_an_error_with_a_cause() {
    let error = ferrox_cuda::executor(1000).err().unwrap();
    match ferrox_cuda::device_count() {
        Ok(_) => assert!(error.message().contains("there is no card 1000"), "{error}"),
        Err(cause) => {
            assert_eq!((error.kind(), &error), (ErrorKind::Unavailable, &cause));
            assert!(error.message().contains("driver"), "{error}");
        }
    }
}
