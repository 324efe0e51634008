//! The table of functions through which a typed handler reports errors, keeps state and asks for resources.
//!
//! Each takes one structure: a header, its arguments, and room for its results. The types of the fields hold what the
//! interface demands of a handler, such as that a context is the one in its frame.

use std::ffi::{CStr, c_char, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::sync::Arc;

use crate::abi::{Bytes, Dictionary, Header, Stage, TypeInfo, VERSION, Version};
use crate::future::{Future, pool};
use crate::site::Context;
use crate::state::Slot;
use crate::{Code, Error, Result, registry};

type Status = Option<Box<Error>>;
type Out<T> = MaybeUninit<T>;

/// How many functions later versions may add, or XLA's internal table may have, before a call of one would crash.
const SPARE: usize = 64;

#[repr(C)]
pub struct Api {
    header: Header,
    version: Version,
    internal: &'static [extern "C" fn() -> Status; SPARE],
    create_error: extern "C" fn(&CreateError) -> Box<Error>,
    describe_error: unsafe extern "C" fn(*mut DescribeError),
    destroy_error: extern "C" fn(&mut Plain<Status>),
    register_handler: extern "C" fn() -> Status,
    stream: extern "C" fn(&mut Query<usize>) -> Status,
    register_type: extern "C" fn(&mut RegisterType) -> Status,
    user_data: extern "C" fn() -> Status,
    set_state: extern "C" fn(*mut State) -> Status,
    get_state: extern "C" fn(*mut State) -> Status,
    allocate: extern "C" fn(&mut Allocate) -> Status,
    free: extern "C" fn(&Free) -> Status,
    schedule: extern "C" fn(&Schedule) -> Status,
    threads: extern "C" fn(&mut Query<usize>) -> Status,
    create_future: extern "C" fn(&mut Plain<Out<*const Future>>) -> Status,
    finish_future: extern "C" fn(&Plain<*const Future>) -> Status,
    fail_future: extern "C" fn(&mut FailFuture) -> Status,
    run_id: extern "C" fn(&mut Query<i64>) -> Status,
    ordinal: extern "C" fn(&mut Query<i32>) -> Status,
    find_extension: extern "C" fn(&mut FindExtension) -> Status,
    custom_options: extern "C" fn(&mut Query<*const Dictionary>) -> Status,
    logical_device: extern "C" fn(&mut Query<[i32; 4]>) -> Status,
    later: [extern "C" fn() -> Status; SPARE],
}

// SAFETY: nothing writes it, and its pointers are null or lead to functions.
unsafe impl Sync for Api {}

pub static API: Api = Api {
    header: Header::new(offset_of!(Api, later)),
    version: VERSION,
    internal: &[internal; SPARE],
    create_error,
    describe_error,
    destroy_error,
    register_handler,
    stream,
    register_type,
    user_data,
    set_state,
    get_state,
    allocate,
    free,
    schedule,
    threads,
    create_future,
    finish_future,
    fail_future,
    run_id,
    ordinal,
    find_extension,
    custom_options,
    logical_device,
    later: [later; SPARE],
};

fn status(work: impl FnOnce() -> Result<()>) -> Status {
    work().err().map(Box::new)
}

fn refusal(message: &str) -> Status {
    Some(Box::new(Error::unimplemented(message)))
}

/// Most of these functions give an error, so a handler that was built into XLA mostly fails with this message.
extern "C" fn internal() -> Status {
    refusal("the handler uses XLA's internal interface, and runs only inside XLA: build it on xla/ffi/api/ffi.h")
}

extern "C" fn later() -> Status {
    refusal("the handler uses a function that is newer than this release of Ferrox: upgrade Ferrox")
}

extern "C" fn register_handler() -> Status {
    refusal("a handler cannot register another: use jax.ffi.register_ffi_target")
}

extern "C" fn user_data() -> Status {
    refusal("Ferrox gives handlers no user data: pass it as an attribute")
}

/// A structure with one field.
#[repr(C)]
struct Plain<T>(Header, T);

/// A structure with one result, which follows from the context.
#[repr(C)]
struct Query<'a, T>(Header, &'a Context<'a>, Out<T>);

impl<T> Query<'_, T> {
    fn answer(&mut self, answer: impl FnOnce(&Context) -> Result<T>) -> Status {
        status(|| answer(self.1).map(|value| _ = self.2.write(value)))
    }
}

extern "C" fn stream(query: &mut Query<usize>) -> Status {
    let missing = "there is a stream only on a GPU, in the initialize and execute stages";
    query.answer(|context| context.environment.stream.ok_or_else(|| Error::unready(missing)))
}

extern "C" fn run_id(query: &mut Query<i64>) -> Status {
    query.answer(|context| Ok(context.run()?.id))
}

extern "C" fn ordinal(query: &mut Query<i32>) -> Status {
    query.answer(|context| Ok(context.environment.ordinal as i32))
}

/// The replica and the partition, and then how many there are of each.
extern "C" fn logical_device(query: &mut Query<[i32; 4]>) -> Status {
    query.answer(|context| context.run().map(|run| [0, run.partition as i32, 1, run.partitions as i32]))
}

extern "C" fn custom_options(query: &mut Query<*const Dictionary>) -> Status {
    const NONE: &Dictionary = &Dictionary::EMPTY;
    query.answer(|_| Ok(NONE))
}

#[repr(C)]
struct FindExtension {
    header: Header,
    context: *const c_void,
    kind: i64,
    extension: Out<Option<&'static ()>>,
}

extern "C" fn find_extension(arguments: &mut FindExtension) -> Status {
    arguments.extension.write(None);
    None
}

#[repr(C)]
struct CreateError {
    header: Header,
    message: *const c_char,
    code: Code,
}

extern "C" fn create_error(&CreateError { message, code, .. }: &CreateError) -> Box<Error> {
    // SAFETY: a message is a C string.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
    Box::new(Error::new(code, message.unwrap_or_default().to_bytes()))
}

#[repr(C)]
struct DescribeError {
    header: Header,
    error: *const Error,
    message: *const c_char,
    /// Before version 0.4 the structure ends without it.
    code: Code,
}

unsafe extern "C" fn describe_error(arguments: *mut DescribeError) {
    // SAFETY: the error is one of ours, and no field is used that the caller's structure lacks.
    unsafe {
        let error = &*(*arguments).error;
        (*arguments).message = error.message.as_ptr();
        if (*arguments).header.size > offset_of!(DescribeError, code) {
            (*arguments).code = error.code;
        }
    }
}

extern "C" fn destroy_error(Plain(_, error): &mut Plain<Status>) {
    *error = None;
}

#[repr(C)]
struct RegisterType<'a> {
    header: Header,
    name: Bytes,
    id: &'a mut i64,
    info: Option<&'a TypeInfo>,
}

extern "C" fn register_type(arguments: &mut RegisterType) -> Status {
    // SAFETY: the handler answers for its own deleter.
    unsafe { registry::register_type(arguments.id, arguments.info) };
    None
}

#[repr(C)]
struct State<'a> {
    header: Header,
    context: &'a Context<'a>,
    /// Older headers lack this field, and so have a pointer here, which is never a stage's number.
    stage: u32,
    type_id: *const i64,
    object: *mut c_void,
}

extern "C" fn set_state(arguments: *mut State) -> Status {
    // SAFETY: `locate` has shown that the structure has all its fields.
    status(|| locate(arguments).and_then(|(slot, type_id)| slot.set(type_id, unsafe { (*arguments).object })))
}

extern "C" fn get_state(arguments: *mut State) -> Status {
    status(|| {
        let (slot, type_id) = locate(arguments)?;
        let object = slot.get(type_id)?;
        // SAFETY: as above.
        unsafe { (*arguments).object = object };
        Ok(())
    })
}

fn locate<'a>(arguments: *const State<'a>) -> Result<(&'a Slot, i64)> {
    // SAFETY: the structure of every version reaches this far.
    let (context, stage) = unsafe { ((*arguments).context, (*arguments).stage) };
    let slots = [
        (Stage::Instantiate, &context.site.instantiated),
        (Stage::Prepare, &context.state.prepared),
        (Stage::Initialize, &context.state.initialized),
    ];
    let unknown = "its state belongs to no stage that has one: build it with the headers in jax.ffi.include_dir()";
    let (_, slot) = slots.into_iter().find(|slot| slot.0 as u32 == stage).ok_or_else(|| Error::unready(unknown))?;
    // SAFETY: a structure that has the stage has the type's id after it.
    Ok((slot, unsafe { *(*arguments).type_id }))
}

#[repr(C)]
struct Allocate<'a> {
    header: Header,
    context: &'a Context<'a>,
    bytes: usize,
    alignment: usize,
    address: Out<u64>,
}

extern "C" fn allocate(arguments: &mut Allocate) -> Status {
    let (Context { site, environment, .. }, alignment) = (arguments.context, arguments.alignment.max(1));
    status(|| {
        let scratch = (environment.allocate)(arguments.bytes.max(1).saturating_add(alignment - 1))?;
        let address = *arguments.address.write(scratch.address.next_multiple_of(alignment as u64));
        site.scratch.lock().insert(address, scratch);
        Ok(())
    })
}

#[repr(C)]
struct Free<'a> {
    header: Header,
    context: &'a Context<'a>,
    bytes: usize,
    address: u64,
}

extern "C" fn free(&Free { context, address, .. }: &Free) -> Status {
    let unknown = || Error::new(Code::INVALID_ARGUMENT, format!("the handler has no memory at {address:#x}"));
    status(|| context.site.scratch.lock().remove(&address).map(drop).ok_or_else(unknown))
}

#[repr(C)]
struct Schedule {
    header: Header,
    context: *const c_void,
    task: unsafe extern "C" fn(usize),
    data: usize,
}

extern "C" fn schedule(&Schedule { task, data, .. }: &Schedule) -> Status {
    // SAFETY: the handler has asked for this call, on another thread.
    status(|| pool().map(|pool| pool.spawn(move || unsafe { task(data) })))
}

extern "C" fn threads(query: &mut Query<usize>) -> Status {
    query.answer(|_| Ok(pool()?.current_num_threads()))
}

/// The pointer counts twice: for whoever sets the future, and for the frame in which the handler returns it.
extern "C" fn create_future(Plain(_, future): &mut Plain<Out<*const Future>>) -> Status {
    let shared = Arc::<Future>::default();
    std::mem::forget(shared.clone());
    future.write(Arc::into_raw(shared));
    None
}

extern "C" fn finish_future(&Plain(_, future): &Plain<*const Future>) -> Status {
    // SAFETY: a future comes from `create_future`, and is set once.
    unsafe { Arc::from_raw(future) }.set(Ok(()));
    None
}

#[repr(C)]
struct FailFuture {
    header: Header,
    future: *const Future,
    error: Status,
}

extern "C" fn fail_future(arguments: &mut FailFuture) -> Status {
    let error = arguments.error.take().map_or_else(|| Error::new(Code::UNKNOWN, "its future failed"), |error| *error);
    // SAFETY: as above.
    unsafe { Arc::from_raw(arguments.future) }.set(Err(error));
    None
}
