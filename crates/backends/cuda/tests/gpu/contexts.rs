//! Contexts and their map.

use std::sync::Arc;
use std::thread;

use ferrox_cuda::{Context, ContextMap};

use crate::faults::in_own_process;
use crate::programs::*;

#[test]
#[ignore = "needs a GPU"]
fn a_card_has_one_context_which_owns_its_memory() {
    let (buffer, context) = (upload(&[1]), Context::create(0).unwrap());
    assert!(Arc::ptr_eq(&context, &Context::create(0).unwrap()));
    assert!(Arc::ptr_eq(&context, &ContextMap::global().owner_of(buffer.address()).unwrap()));
    assert!(ContextMap::global().owner_of(8).is_err());
    context.synchronize().unwrap();
    let on_new_thread = move || {
        assert_eq!(Context::create(0).unwrap().is_active(), Ok(false));
        let outer = context.activate().unwrap();
        drop(context.activate().unwrap());
        assert_eq!(context.is_active(), Ok(true));
        drop(outer);
        assert_eq!(context.is_active(), Ok(true));
    };
    thread::spawn(on_new_thread).join().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_context_leaves_the_map() {
    in_own_process(|| {
        let context = Context::create(0).unwrap();
        let handle = context.handle();
        assert!(ContextMap::global().has(handle));
        drop(context);
        assert!(!ContextMap::global().has(handle));
    });
}
