//! The process's handlers, by platform and name, and the types of their states.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ferrox_ir::{Convention, Foreign};
use parking_lot::Mutex;

use crate::abi::{Deleter, Handler, TypeInfo};
use crate::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Platform {
    Host,
    Cuda,
}

/// What is registered under a name.
pub struct Target {
    pub function: Function,
    /// As the registration gave them. A typed handler adds its own.
    pub traits: u32,
}

#[derive(Clone, Copy)]
pub enum Function {
    Typed(Stages),
    /// Its true type follows from the platform, and from the version that a call names.
    Untyped(Handler),
    /// It serves a typed call, but already knows the types.
    Callback(Callback),
}

#[derive(Clone, Copy)]
pub struct Stages {
    pub instantiate: Option<Handler>,
    pub prepare: Option<Handler>,
    pub initialize: Option<Handler>,
    pub execute: Handler,
}

/// Takes the stream, which is null on the host, the device's ordinal, and the address of each operand and result. Gives
/// null, or a message that lasts until the thread's next call.
pub type Callback = unsafe extern "C" fn(*mut c_void, i32, *const u64) -> *const c_char;

/// As in XLA, a name can have both a typed and an untyped target. The flag is set for the typed one.
type Key = (Platform, String, bool);

static TARGETS: Mutex<BTreeMap<Key, Arc<Target>>> = Mutex::new(BTreeMap::new());
static DELETERS: Mutex<BTreeMap<i64, Option<Deleter>>> = Mutex::new(BTreeMap::new());

/// Programs that are already loaded keep the target that this replaces.
///
/// # Safety
/// The functions must follow their convention, and be callable from any thread for as long as the target is registered
/// or used.
pub unsafe fn register(platform: Platform, name: &str, target: Target) {
    let is_typed = !matches!(target.function, Function::Untyped(_));
    TARGETS.lock().insert((platform, name.into(), is_typed), Arc::new(target));
}

/// Removes the targets of this name unless a loaded program uses one, and says whether they are gone.
pub fn forget(name: &str) -> bool {
    let mut targets = TARGETS.lock();
    let is_idle = targets.iter().all(|(key, target)| key.1 != name || Arc::strong_count(target) == 1);
    targets.retain(|key, _| !is_idle || key.1 != name);
    is_idle
}

/// The target of a call, or an error that says how to supply it.
pub fn find(platform: Platform, call: &Foreign) -> Result<Arc<Target>> {
    let (targets, is_typed) = (TARGETS.lock(), matches!(call.convention, Convention::Typed(_)));
    let get = |platform, is_typed| targets.get(&(platform, call.name.clone(), is_typed)).cloned();
    let (own, other, other_platform) = match platform {
        Platform::Host => ("cpu", "CUDA", Platform::Cuda),
        Platform::Cuda => ("CUDA", "cpu", Platform::Host),
    };
    get(platform, is_typed).ok_or_else(|| {
        let message = if get(platform, !is_typed).is_some() {
            let (registered, wanted) = if is_typed { (0, "below 4") } else { (1, "of 4") };
            format!("it was registered with api_version={registered}, so it needs a custom_call_api_version {wanted}")
        } else if get(other_platform, true).or(get(other_platform, false)).is_some() {
            format!("its handler is registered for {other}, but this device needs one for {own}")
        } else {
            format!(
                "no handler is registered for it. Import the library that has it, or call \
                 jax.ffi.register_ffi_target(name, handler, platform=\"{own}\"), before the program is compiled or loaded"
            )
        };
        Error::new(Code::NOT_FOUND, message)
    })
}

/// Gives a type an id, unless it has one.
///
/// # Safety
/// The deleter must be able to delete any state that a handler sets with this id.
pub unsafe fn register_type(id: &mut i64, info: Option<&TypeInfo>) {
    /// XLA counts its own ids from 1, and accepts any other that a type already has.
    const FIRST_ID: i64 = 1 << 40;
    let mut deleters = DELETERS.lock();
    if *id == 0 {
        *id = (FIRST_ID..).find(|id| !deleters.contains_key(id)).unwrap_or_default();
    }
    deleters.insert(*id, info.and_then(|info| info.deleter));
}

pub(crate) fn deleter(type_id: i64) -> Result<Option<Deleter>> {
    let unknown = || Error::unready("the type of its state is unknown: register it with jax.ffi.register_ffi_type");
    DELETERS.lock().get(&type_id).copied().ok_or_else(unknown)
}
