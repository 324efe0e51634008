//! The compilation cache: a key-value store on disk, bounded in size and shared between processes.
//!
//! The crate `ferrox` keeps compiled programs in it, and the CUDA back end keeps kernels' machine code. This crate sees
//! only keys and bytes.
//!
//! Nothing that goes wrong here fails a compilation: what cannot be read is missing, and what cannot be written is lost.

mod settings;
mod store;
mod writer;

use std::sync::OnceLock;

pub use store::{Key, Store, Usage};
pub use writer::write_later;

static CURRENT: OnceLock<Result<Option<Store>, String>> = OnceLock::new();

/// The store that the environment names, unless it is turned off. The first call decides for the whole process.
pub fn open() -> Result<Option<&'static Store>, &'static str> {
    let store = CURRENT.get_or_init(|| settings::store(|name| std::env::var_os(name)));
    store.as_ref().map(Option::as_ref).map_err(String::as_str)
}

/// The store, if [`open`] has given one.
pub fn current() -> Option<&'static Store> {
    CURRENT.get()?.as_ref().ok()?.as_ref()
}

/// Has [`open`], which must not have been called, give no store.
pub fn turn_off() {
    CURRENT.get_or_init(|| Ok(None));
}
