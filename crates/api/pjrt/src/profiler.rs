//! Implements PJRT's profiler extension, through which `jax.profiler` adds the devices' timelines to its trace.
//!
//! Its functions do not follow the convention of `abi`: their structs have no extension list, and callers leave the
//! size unset.

use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrox::unstable::{self, Timeline, Tracing, catch_panic};

use crate::abi::{Address, List, Text};
use crate::error::{Code, Error, Result};
use crate::layouts::LAYOUTS;
use crate::open_devices;

/// `PJRT_Extension_Type_Profiler`.
const KIND: i32 = 1;

#[repr(C)]
pub struct Extension {
    size: usize,
    kind: i32,
    next: Address<()>,
    functions: &'static Functions,
    /// Links the caller's events to the plugin's own on the host, of which there are none.
    context: i64,
}

pub static PROFILER: Extension = Extension {
    size: size_of::<Extension>(),
    kind: KIND,
    next: Address::of(&LAYOUTS).erased(),
    functions: &FUNCTIONS,
    context: 0,
};

/// The arguments of a function, after their size.
#[repr(C)]
struct Arguments<A, B = ()>(MaybeUninit<usize>, A, B);

/// Those of a function of errors have one more word first.
#[repr(C)]
struct ErrorArguments<A, B = ()>(MaybeUninit<[usize; 2]>, A, B);

type Failure = Option<Box<Error>>;
type Owned<T> = Option<Box<T>>;

#[repr(C)]
struct Functions {
    size: AtomicUsize,
    private: Address<()>,
    destroy_error: extern "C" fn(&mut ErrorArguments<Owned<Error>>),
    error_message: extern "C" fn(&mut ErrorArguments<&Error, MaybeUninit<Text>>),
    error_code: extern "C" fn(&mut ErrorArguments<&Error, MaybeUninit<Code>>) -> Failure,
    create: extern "C" fn(&mut Arguments<MaybeUninit<Text>, MaybeUninit<Box<Profiler>>>) -> Failure,
    destroy: extern "C" fn(&mut Arguments<Owned<Profiler>>) -> Failure,
    start: extern "C" fn(&mut Arguments<&mut Profiler>) -> Failure,
    stop: extern "C" fn(&mut Arguments<&mut Profiler>) -> Failure,
    collect: extern "C" fn(&mut Arguments<&mut Profiler, MaybeUninit<Text>>) -> Failure,
    /// Those that hand a trace over in pieces, while it is being recorded.
    streaming: [extern "C" fn(Address<()>) -> Failure; 3],
}

static FUNCTIONS: Functions = {
    extern "C" fn destroy_error(arguments: &mut ErrorArguments<Owned<Error>>) {
        arguments.1 = None;
    }
    extern "C" fn error_message(ErrorArguments(_, error, text): &mut ErrorArguments<&Error, MaybeUninit<Text>>) {
        text.write(List::of(error.message.as_bytes()));
    }
    extern "C" fn error_code(
        ErrorArguments(_, error, code): &mut ErrorArguments<&Error, MaybeUninit<Code>>,
    ) -> Failure {
        code.write(error.code);
        None
    }
    extern "C" fn create(arguments: &mut Arguments<MaybeUninit<Text>, MaybeUninit<Box<Profiler>>>) -> Failure {
        arguments.2.write(Box::default());
        None
    }
    extern "C" fn destroy(arguments: &mut Arguments<Owned<Profiler>>) -> Failure {
        failure(|| crate::table::destroy(arguments.1.take()))
    }
    extern "C" fn start(arguments: &mut Arguments<&mut Profiler>) -> Failure {
        failure(|| arguments.1.start())
    }
    extern "C" fn stop(arguments: &mut Arguments<&mut Profiler>) -> Failure {
        failure(|| arguments.1.stop())
    }
    /// Callers ask once, and read the trace where it lies.
    extern "C" fn collect(Arguments(_, profiler, trace): &mut Arguments<&mut Profiler, MaybeUninit<Text>>) -> Failure {
        let outcome = failure(|| {
            profiler.encoded = unstable::xspace(&std::mem::take(&mut profiler.timelines));
            Ok(())
        });
        trace.write(List::of(&profiler.encoded));
        outcome
    }
    extern "C" fn refuse(_: Address<()>) -> Failure {
        Some(Box::new(Error::unimplemented("continuous profiling")))
    }

    Functions {
        size: AtomicUsize::new(size_of::<Functions>()),
        private: Address::NULL,
        destroy_error,
        error_message,
        error_code,
        create,
        destroy,
        start,
        stop,
        collect,
        streaming: [refuse; 3],
    }
};

/// Ends the table of functions where a jaxlib before 0.11 expects it to. jaxlib crashes as a trace starts, unless the
/// table has exactly the size that it knows.
#[unsafe(no_mangle)]
extern "C" fn ferrox_hide_streaming_profiler() {
    FUNCTIONS.size.store(offset_of!(Functions, streaming), Ordering::Relaxed);
}

fn failure(work: impl FnOnce() -> Result<()>) -> Failure {
    catch_panic(work).err().map(Box::new)
}

/// Each device is known by its place among those of this process.
#[derive(Default)]
struct Profiler {
    running: Vec<Tracing>,
    timelines: Vec<(usize, Timeline)>,
    encoded: Vec<u8>,
}

impl Profiler {
    fn start(&mut self) -> Result<()> {
        let devices = open_devices::all();
        let own = devices.iter().filter_map(|device| device.inner().ok());
        self.running = own.map(unstable::start_tracing).collect::<ferrox::Result<_>>()?;
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        for (number, tracing) in self.running.drain(..).enumerate() {
            self.timelines.push((number, unstable::finish_tracing(tracing)?));
        }
        Ok(())
    }
}
