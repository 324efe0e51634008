//! NVTX ranges, which Nsight shows above the work that they cover.

use std::env;
use std::marker::PhantomData;
use std::sync::LazyLock;

/// A tool attaches itself by naming its library in this variable.
static IS_WATCHED: LazyLock<bool> = LazyLock::new(|| env::var_os("NVTX_INJECTION64_PATH").is_some());

/// Marks its thread's work until it is dropped.
pub struct Range(PhantomData<*const ()>);

/// Without a tool, `name` is not even called.
#[must_use]
pub fn range(name: impl FnOnce() -> String) -> Option<Range> {
    IS_WATCHED.then(|| {
        nvtx::range_push!("{}", name().replace('\0', "?"));
        Range(PhantomData)
    })
}

impl Drop for Range {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
