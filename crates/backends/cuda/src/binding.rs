//! Loads the functions of NVIDIA's libraries, with signatures that the compiler checks against `cudarc`'s.
//!
//! `cudarc`'s own functions for these libraries are never called. They search for a library by their own rules, panic
//! if it or a symbol is missing, and return the status as a Rust enum, for which a newer value is undefined behaviour.

#![expect(unsafe_code, reason = "loads libraries")]

use std::error::Error as _;
use std::marker::PhantomData;
use std::ops::Deref;
use std::path::Path;

use ferrox_ir::ElementType;
use ferrox_runtime::{Error, ErrorKind, Result};
use libloading::Library;

use crate::shutdown;

/// Declares a struct of a library's functions, and its `load`:
///
/// ```text
/// functions! {
///     Functions from sys;
///     create = cusolverDnCreate(*mut cusolverDnHandle_t) -> Status;
///     geev: Optional = cusolverDnXgeev(...) -> Status;
///     getrf: PerElement = cusolverDnSgetrf | cusolverDnDgetrf | cusolverDnCgetrf | cusolverDnZgetrf(...) -> Status;
/// }
/// ```
///
/// A field is a [`Function`], unless it is marked [`Optional`] or [`PerElement`]. The declaration compiles only if each
/// type can be [`PassedAs`] the one that the function of that name has in the `cudarc` module `sys`.
macro_rules! functions {
    (
        $name:ident from $sys:ident;
        $($field:ident $(: $kind:ident)? = $($symbol:ident)|+ ($($parameter:ty),*) -> $result:ty;)*
    ) => {
        pub struct $name {
            $(pub $field: functions!(@field unsafe extern "C" fn($($parameter),*) -> $result $(, $kind)?),)*
        }

        impl $name {
            pub fn load(path: &std::path::Path) -> ferrox_runtime::Result<Self> {
                let library = $crate::binding::SharedObject::open(path)?;
                // SAFETY: each field has its function's type, as is checked below.
                unsafe { Ok(Self { $($field: $crate::binding::Bind::bind(&library, [$(stringify!($symbol)),+])?,)* }) }
            }
        }

        $(functions!(@check $sys [$($symbol)+] ($($parameter),*) $result);)*
    };
    (@field $pointer:ty) => { $crate::binding::Function<$pointer> };
    (@field $pointer:ty, $kind:ident) => { $crate::binding::$kind<$pointer> };
    (@check $sys:ident [$($symbol:ident)+] $parameters:tt $result:ty) => {
        $(functions!(@check $sys $symbol $parameters $result);)+
    };
    (@check $sys:ident $symbol:ident ($($parameter:ty),*) $result:ty) => {
        const _: fn() = || {
            // SAFETY: this is only type-checked. Nothing can name the constant, so it never runs.
            let call = || unsafe { $sys::$symbol($($crate::binding::parameter::<$parameter, _>()),*) };
            $crate::binding::returns::<$result, _>(call)
        };
    };
}
pub(crate) use functions;

/// A place in the card's memory.
pub type Address = u64;

/// The number that a library gives for one of the enum `E`, which may be one that `E` lacks. Zero is success.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Status<E>(pub u32, PhantomData<E>);

/// Says that `Self` may stand where a C function is declared with the type `Declared`.
///
/// # Safety
///
/// The two must be passed and returned in the same way.
pub unsafe trait PassedAs<Declared> {}

// SAFETY: the types are the same.
unsafe impl<T> PassedAs<T> for T {}
// SAFETY: CUDA runs only where a pointer is passed as a 64-bit integer is.
unsafe impl<T> PassedAs<*mut T> for Address {}
// SAFETY: as above.
unsafe impl<T> PassedAs<*const T> for Address {}
// SAFETY: the libraries' enums have 32 bits.
unsafe impl<E> PassedAs<E> for Status<E> {}
// SAFETY: as above.
unsafe impl<E> PassedAs<*mut E> for *mut Status<E> {}

/// For the type check in [`functions`].
pub fn parameter<Ours: PassedAs<Declared>, Declared>() -> Declared {
    unreachable!("the check never runs")
}

/// For the type check in [`functions`].
pub fn returns<Ours: PassedAs<Declared>, Declared>(_call: impl FnOnce() -> Declared) {}

/// A function that the library must have. It dereferences to its pointer.
#[derive(Clone, Copy)]
pub struct Function<F> {
    name: &'static str,
    pointer: F,
}

/// A function that only newer versions of the library have.
pub struct Optional<F>(Result<Function<F>>);

/// A function for each of f32, f64, c64 and c128: S, D, C and Z in LAPACK's names.
pub struct PerElement<F>([Function<F>; 4]);

/// A status enum whose library gives no text for its values.
pub trait Failures {
    /// The statuses that a user can act on. Any other is an internal error.
    const KNOWN: &[(u32, ErrorKind, &str)];
}

impl<E> Status<E> {
    pub const SUCCESS: Self = Self(0, PhantomData);
}

impl<F> Deref for Function<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.pointer
    }
}

impl<F> Function<F> {
    /// Gives the pointer to `call`, and turns a status of failure into an error that names the function.
    pub fn checked<E: Failures>(self, call: impl FnOnce(F) -> Status<E>) -> Result<()> {
        let Status(status @ 1.., _) = call(self.pointer) else { return Ok(()) };
        let known = E::KNOWN.iter().find(|known| known.0 == status);
        let (kind, text) = known.map_or((ErrorKind::Internal, "the call failed"), |&(_, kind, text)| (kind, text));
        Err(Error::new(kind, format!("{}: {text} (status {status})", self.name)))
    }
}

impl<F: Copy> Optional<F> {
    pub fn get(&self) -> Result<Function<F>> {
        self.0.clone()
    }
}

impl<F: Copy> PerElement<F> {
    pub fn of(&self, element: ElementType) -> Function<F> {
        let [single, double, complex, double_complex] = self.0;
        match element {
            ElementType::F32 => single,
            ElementType::F64 => double,
            ElementType::C64 => complex,
            _ => double_complex,
        }
    }
}

/// A library that stays loaded for the rest of the process's life. Its symbols include those of its dependencies.
pub struct SharedObject<'a> {
    library: &'static Library,
    path: &'a Path,
}

impl<'a> SharedObject<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        // SAFETY: the initialisers of NVIDIA's libraries may run on any thread.
        let library = unsafe { Library::new(path) }.map_err(|error| unusable(path, &error))?;
        shutdown::install();
        Ok(Self { library: Box::leak(Box::new(library)), path })
    }
}

/// A field of a struct of [`functions`], which is made from `SYMBOLS` symbols.
pub trait Bind<const SYMBOLS: usize>: Sized {
    /// # Safety
    ///
    /// The field's type of pointer must be that of each function.
    unsafe fn bind(library: &SharedObject, names: [&'static str; SYMBOLS]) -> Result<Self>;
}

impl<F: Copy> Bind<1> for Function<F> {
    unsafe fn bind(SharedObject { library, path }: &SharedObject, [name]: [&'static str; 1]) -> Result<Self> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { library.get::<F>(name) }.map_err(|error| unusable(path, &error))?;
        Ok(Self { name, pointer: *symbol })
    }
}

impl<F: Copy> Bind<1> for Optional<F> {
    unsafe fn bind(library: &SharedObject, [name]: [&'static str; 1]) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        let function = unsafe { Function::bind(library, [name]) };
        Ok(Self(function.map_err(|_| Error::unavailable(format!("the library is too old to have {name}")))))
    }
}

impl<F: Copy> Bind<4> for PerElement<F> {
    unsafe fn bind(library: &SharedObject, names: [&'static str; 4]) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        let [s, d, c, z] = names.map(|name| unsafe { Function::bind(library, [name]) });
        Ok(Self([s?, d?, c?, z?]))
    }
}

/// The error for a library that does not load, or lacks a function.
fn unusable(path: &Path, error: &libloading::Error) -> Error {
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    Error::unavailable(format!("cannot load {}: {cause}", path.display()))
}
