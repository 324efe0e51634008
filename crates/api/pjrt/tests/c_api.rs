//! Loads the shared library, and uses it as a C program would. Arguments are spelled out word by word, so that nothing
//! is shared with the plugin's own declarations.

#![expect(unsafe_code, reason = "calls a C interface")]

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::sync::LazyLock;

use libloading::Library;

const ERROR_DESTROY: usize = 0;
const ERROR_MESSAGE: usize = 1;
const ERROR_GET_CODE: usize = 2;
const PLUGIN_INITIALIZE: usize = 3;
const EVENT_DESTROY: usize = 5;
const EVENT_AWAIT: usize = 8;
const CLIENT_CREATE: usize = 10;
const CLIENT_DESTROY: usize = 11;
const CLIENT_PLATFORM_NAME: usize = 12;
const CLIENT_COMPILE: usize = 20;
const CLIENT_BUFFER_FROM_HOST_BUFFER: usize = 22;
const EXECUTABLE_DESTROY: usize = 40;
const LOADED_EXECUTABLE_DESTROY: usize = 50;
const LOADED_EXECUTABLE_GET_EXECUTABLE: usize = 51;
const LOADED_EXECUTABLE_EXECUTE: usize = 55;
const BUFFER_DESTROY: usize = 58;
const BUFFER_IS_DELETED: usize = 68;
const BUFFER_TO_HOST_BUFFER: usize = 70;
const EXECUTABLE_GET_COMPILED_MEMORY_STATS: usize = 96;
const TOPOLOGY_DESCRIPTION_GET_MEMORY_SPACE_KIND_IDS: usize = 137;

const INVALID_ARGUMENT: usize = 3;
const UNIMPLEMENTED: usize = 12;
const S32: usize = 4;

const SUBTRACT: &str = "
func.func @main(%x: tensor<2x3xi32> {tf.aliasing_output = 0 : i32}, %y: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %z = stablehlo.subtract %x, %y : tensor<2x3xi32>
  return %z : tensor<2x3xi32>
}";

/// The words of the `PJRT_Api`.
static API: LazyLock<&[usize]> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}ferrox_pjrt{DLL_SUFFIX}"));
    // SAFETY: the library is never unloaded, and its table is static and starts with its own size.
    unsafe {
        let library = Box::leak(Box::new(Library::new(&path).unwrap()));
        let api = library.get::<extern "C" fn() -> *const usize>("GetPjrtApi").unwrap()();
        std::slice::from_raw_parts(api, *api / size_of::<usize>())
    }
});

type Outcome<T> = Result<T, (usize, String)>;

fn address<T>(items: &[T]) -> usize {
    items.as_ptr().expose_provenance()
}

fn room<T>(items: &mut [T]) -> usize {
    items.as_mut_ptr().expose_provenance()
}

fn text(start: usize, len: usize) -> String {
    // SAFETY: the tests pass only strings that the plugin has just lent.
    String::from_utf8(unsafe { std::slice::from_raw_parts(start as *const u8, len) }.to_vec()).unwrap()
}

/// A versioned struct that has these fields.
fn versioned(fields: &[usize]) -> Vec<usize> {
    [&[size_of_val(fields) + 16, 0], fields].concat()
}

/// Gives the fields as the function left them, or the error's code and message.
fn call(slot: usize, fields: &[usize]) -> Outcome<Vec<usize>> {
    let mut arguments = versioned(fields);
    // SAFETY: the functions follow five words of header, and the tests pass each the fields that the C API lists.
    let error =
        unsafe { std::mem::transmute::<usize, extern "C" fn(usize) -> usize>(API[5 + slot])(room(&mut arguments)) };
    if error == 0 {
        return Ok(arguments.split_off(2));
    }
    let message = call(ERROR_MESSAGE, &[error, 0, 0])?;
    let failure = (call(ERROR_GET_CODE, &[error, 0])?[1], text(message[1], message[2]));
    call(ERROR_DESTROY, &[error])?;
    Err(failure)
}

fn wait(event: usize) -> Outcome<()> {
    call(EVENT_AWAIT, &[event])?;
    call(EVENT_DESTROY, &[event]).map(drop)
}

struct Client(usize);

impl Client {
    fn new() -> Self {
        Self(call(CLIENT_CREATE, &[0; 9]).unwrap()[6])
    }

    fn compile(&self, source: &str) -> Outcome<usize> {
        let program = versioned(&[address(source.as_bytes()), source.len(), address(b"mlir"), 4]);
        Ok(call(CLIENT_COMPILE, &[self.0, address(&program), 0, 0, 0])?[4])
    }

    fn upload(&self, dims: &[i64], values: &[i32]) -> Outcome<usize> {
        let fields = [self.0, address(values), S32, address(dims), dims.len(), 0, 0, 0, 0, 0, 0, 0, 0];
        let fields = call(CLIENT_BUFFER_FROM_HOST_BUFFER, &fields)?;
        wait(fields[11]).map(|()| fields[12])
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        call(CLIENT_DESTROY, &[self.0]).unwrap();
    }
}

fn download(buffer: usize, minor_to_major: [i64; 2]) -> Outcome<[i32; 6]> {
    let layout = versioned(&[versioned(&[address(&minor_to_major), 2, 0, 0, 0]), vec![0]].concat());
    let mut values = [0; 6];
    wait(call(BUFFER_TO_HOST_BUFFER, &[buffer, address(&layout), room(&mut values), 24, 0])?[4])?;
    Ok(values)
}

fn execute(executable: usize, arguments: &[usize], non_donatable: &[i64]) -> Outcome<usize> {
    let options = versioned(&[0, 0, 0, 0, 0, address(non_donatable), non_donatable.len()]);
    let (mut result, mut event) = ([0], [0]);
    let (inputs, outputs) = ([address(arguments)], [room(&mut result)]);
    let (count, events) = (arguments.len(), room(&mut event));
    call(
        LOADED_EXECUTABLE_EXECUTE,
        &[executable, address(&options), address(&inputs), 1, count, address(&outputs), events, 0],
    )?;
    wait(event[0]).map(|()| result[0])
}

#[test]
fn a_program_runs_and_consumes_only_what_it_may() -> Outcome<()> {
    let client = Client::new();
    let name = call(CLIENT_PLATFORM_NAME, &[client.0, 0, 0])?;
    assert_eq!(text(name[1], name[2]), "ferrox");
    let subtract = client.compile(SUBTRACT)?;
    let (x, y) = (client.upload(&[2, 3], &[10, 20, 30, 40, 50, 60])?, client.upload(&[2, 3], &[1, 2, 3, 4, 5, 6])?);
    let is_deleted = |buffer| call(BUFFER_IS_DELETED, &[buffer, 0]).unwrap()[1] == 1;

    assert_eq!(execute(subtract, &[x, x], &[]).unwrap_err().0, INVALID_ARGUMENT);
    assert_eq!(execute(subtract, &[x], &[]).unwrap_err().0, INVALID_ARGUMENT);
    let first = execute(subtract, &[x, y], &[0])?;
    assert!(!is_deleted(x));
    let second = execute(subtract, &[x, y], &[])?;
    assert!(is_deleted(x) && !is_deleted(y));
    assert_eq!(execute(subtract, &[x, y], &[]).unwrap_err().0, INVALID_ARGUMENT);

    assert_eq!(download(first, [1, 0])?, [9, 18, 27, 36, 45, 54]);
    assert_eq!(download(second, [1, 0])?, [9, 18, 27, 36, 45, 54]);
    for buffer in [x, y, first, second] {
        call(BUFFER_DESTROY, &[buffer])?;
    }
    call(LOADED_EXECUTABLE_DESTROY, &[subtract]).map(drop)
}

#[test]
fn a_download_follows_the_host_layout() -> Outcome<()> {
    let client = Client::new();
    let buffer = client.upload(&[2, 3], &[1, 2, 3, 4, 5, 6])?;
    assert_eq!(download(buffer, [0, 1])?, [1, 4, 2, 5, 3, 6]);
    assert_eq!(download(buffer, [1, 1]).unwrap_err().0, INVALID_ARGUMENT);
    call(BUFFER_DESTROY, &[buffer]).map(drop)
}

#[test]
fn every_memory_statistic_that_the_caller_has_room_for_is_set() -> Outcome<()> {
    let client = Client::new();
    let loaded = client.compile(SUBTRACT)?;
    let executable = call(LOADED_EXECUTABLE_GET_EXECUTABLE, &[loaded, 0])?[1];
    for count in [12, 15] {
        let fields = [vec![executable], vec![usize::MAX; count]].concat();
        assert!(!call(EXECUTABLE_GET_COMPILED_MEMORY_STATS, &fields)?.contains(&usize::MAX));
    }
    call(EXECUTABLE_DESTROY, &[executable])?;
    call(LOADED_EXECUTABLE_DESTROY, &[loaded]).map(drop)
}

#[test]
fn mistakes_get_errors() {
    call(PLUGIN_INITIALIZE, &[]).unwrap();
    let client = Client::new();
    assert_eq!(client.compile(&SUBTRACT[..60]).unwrap_err().0, INVALID_ARGUMENT);
    assert_eq!(client.upload(&[-1], &[]).unwrap_err().0, INVALID_ARGUMENT);
    assert_eq!(client.upload(&[1 << 40, 1 << 40], &[]).unwrap_err().0, INVALID_ARGUMENT);
    assert_eq!(call(BUFFER_IS_DELETED, &[0, 0]).unwrap_err().0, INVALID_ARGUMENT);
    assert_eq!(call(CLIENT_PLATFORM_NAME, &[client.0]).unwrap_err().0, INVALID_ARGUMENT);
}

#[test]
fn the_table_is_that_of_its_version() {
    assert_eq!(API[4], 112 << 32);
    assert_eq!(API.len(), 5 + TOPOLOGY_DESCRIPTION_GET_MEMORY_SPACE_KIND_IDS + 1);
    let (code, message) = call(TOPOLOGY_DESCRIPTION_GET_MEMORY_SPACE_KIND_IDS, &[0; 3]).unwrap_err();
    assert_eq!(code, UNIMPLEMENTED);
    assert!(message.ends_with("PJRT_TopologyDescription_GetMemorySpaceKindIds"), "{message}");
}
