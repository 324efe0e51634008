//! Gives the Python package its measurements, such as device time and profiles, for which PJRT has no calls.
//!
//! A scope is opened and closed on the thread that executes. Its report is JSON.

use std::ffi::{CString, c_char};
use std::{mem, ptr};

use ferrox::unstable::{self, OpenTrace, Profile, Profiler, TimeScope, catch_panic};
use ferrox::{DeviceTime, GemmCall, Shape};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::open_devices;

/// A table longer than this would scroll out of a terminal.
const TABLE_ROWS: usize = 40;

enum Scope {
    DeviceTime { time: DeviceTime, _scope: Option<TimeScope> },
    ApiTrace(OpenTrace),
    Profile(Profiler),
    Closed(Value),
}

/// Opaque to the caller.
pub struct FerroxScope(Scope);

impl Scope {
    fn open(kind: u32) -> Result<Self> {
        let device = || {
            let device = open_devices::all().first().and_then(|device| device.inner().ok().cloned());
            device.ok_or_else(|| Error::invalid("JAX is not running on Ferrox: set JAX_PLATFORMS=ferrox"))
        };
        match kind {
            0 => {
                let (scope, time) = unstable::start_device_time();
                Ok(Self::DeviceTime { time, _scope: Some(scope) })
            }
            1 => Ok(Self::ApiTrace(OpenTrace::start(&device()?))),
            2 => Ok(Self::Profile(Profiler::start())),
            _ => Err(Error::invalid(format!("there is no scope of kind {kind}"))),
        }
    }

    fn close(self) -> Result<Self> {
        Ok(match self {
            Self::DeviceTime { time, .. } => Self::DeviceTime { time, _scope: None },
            Self::ApiTrace(trace) => Self::Closed(trace.finish()?.iter().map(call_report).collect()),
            Self::Profile(profiler) => {
                let last =
                    profiler.finish().pop().ok_or_else(|| Error::invalid("the function ran nothing on Ferrox"))?;
                Self::Closed(profile_report(&Profile::new(last)))
            }
            closed => closed,
        })
    }

    fn report(&self) -> Result<Value> {
        match self {
            Self::DeviceTime { time, .. } => {
                let totals = time.totals().into_iter();
                Ok(totals.map(|(device, total)| (format!("{device:?}").to_lowercase(), total.as_secs_f64())).collect())
            }
            Self::Closed(report) => Ok(report.clone()),
            _ => Err(Error::invalid("the result is known only after the `with` block")),
        }
    }

    fn or_failure(scope: Result<Self>) -> Self {
        scope.unwrap_or_else(|error| Self::Closed(failure(error)))
    }
}

fn failure(error: Error) -> Value {
    json!({ "error": error.message })
}

fn call_report(call: &GemmCall) -> Value {
    let array = |shape: &Shape| json!([shape.dims(), shape.element().to_string(), shape.bytes()]);
    let GemmCall { kind, lhs, rhs, result, transpose_lhs, transpose_rhs, .. } = call;
    json!([kind, array(lhs), array(rhs), array(result), transpose_lhs, transpose_rhs])
}

fn profile_report(profile: &Profile) -> Value {
    json!({
        "total": profile.seconds(),
        "rows": profile.rows_as_json(),
        "table": format!("{profile:.TABLE_ROWS$}"),
        "trace": profile.trace(),
        "page": profile.page(),
    })
}

/// Opens a scope for device time (0), an API trace (1) or a profile (2). A failure shows in its report.
#[unsafe(no_mangle)]
pub extern "C" fn ferrox_scope_open(kind: u32) -> Box<FerroxScope> {
    Box::new(FerroxScope(Scope::or_failure(catch_panic(|| Scope::open(kind)))))
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrox_scope_close(scope: &mut FerroxScope) {
    let open = mem::replace(&mut scope.0, Scope::Closed(Value::Null));
    scope.0 = Scope::or_failure(catch_panic(|| open.close()));
}

/// The text goes back through `ferrox_text_free`.
#[unsafe(no_mangle)]
pub extern "C" fn ferrox_scope_report(scope: &FerroxScope) -> *mut c_char {
    answer(|| scope.0.report())
}

/// What `work` gives or why it failed, as JSON for the Python package.
pub fn answer(work: impl FnOnce() -> Result<Value>) -> *mut c_char {
    CString::new(catch_panic(work).unwrap_or_else(failure).to_string()).map_or(ptr::null_mut(), CString::into_raw)
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrox_scope_free(_scope: Box<FerroxScope>) {}

/// # Safety
/// `text` must have come from [`answer`], and not be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrox_text_free(text: *mut c_char) {
    // SAFETY: the caller's promise.
    drop(unsafe { CString::from_raw(text) });
}
