//! The calling convention of the PJRT C API.
//!
//! Every C function takes one struct: a size, an extension list, and then its inputs and outputs. Here each is a safe
//! Rust function whose parameters are those fields in order, so its signature is also the declaration of the struct.
//! A pointer and the length after it are one slice, and a field that the plugin fills is an [`Out`].

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use crate::error::{Error, Result};

/// How every versioned struct starts.
#[repr(C)]
pub struct Header {
    size: usize,
    extensions: Address<()>,
}

impl Header {
    pub const fn of<T>(extensions: Address<()>) -> Self {
        Self { size: size_of::<T>(), extensions }
    }
}

/// A pointer that is handed to the caller, or back to it, and that safe code cannot follow.
#[repr(transparent)]
pub struct Address<T>(pub *const T);

// SAFETY: an address is only a number until unsafe code follows it.
unsafe impl<T> Send for Address<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Address<T> {}

impl<T> Clone for Address<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Address<T> {}

impl<T> Address<T> {
    pub const NULL: Self = Self(ptr::null());

    pub const fn of(value: &T) -> Self {
        Self(value)
    }

    pub const fn erased(self) -> Address<()> {
        Address(self.0.cast())
    }

    pub fn non_null(self) -> Result<NonNull<T>> {
        NonNull::new(self.0.cast_mut()).ok_or_else(null_field)
    }

    /// Writes `items` from here on, over whatever was there.
    ///
    /// # Safety
    /// The address must be null, or have room for them all.
    pub unsafe fn fill(self, items: impl IntoIterator<Item = T>) -> Result<()> {
        for (index, item) in items.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { self.non_null()?.add(index).write(item) };
        }
        Ok(())
    }
}

/// A pointer and a length, lent to the caller for as long as their owner lives.
#[repr(C)]
pub struct List<T> {
    pub start: Address<T>,
    pub len: usize,
}

impl<T> List<T> {
    pub const fn of(items: &[T]) -> Self {
        Self { start: Address(items.as_ptr()), len: items.len() }
    }

    /// # Safety
    /// Unless it is empty, the list must be valid for `'a`.
    pub unsafe fn items<'a>(&self) -> Result<&'a [T]> {
        match self.len {
            0 => Ok(&[]),
            _ if self.start.0.is_null() => Err(null_field()),
            // SAFETY: the caller's promise.
            len => Ok(unsafe { std::slice::from_raw_parts(self.start.0, len) }),
        }
    }
}

pub type Text = List<u8>;

/// A field for the plugin to fill.
pub struct Out<'call, T>(&'call mut MaybeUninit<T>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) {
        self.0.write(value);
    }
}

impl<T> Out<'_, List<T>> {
    pub fn lend(self, items: &[T]) {
        self.set(List::of(items));
    }
}

/// The fields after lent data, with which the caller frees it.
#[repr(C)]
pub struct Deleter(Address<()>, extern "C" fn(Address<()>));

impl Deleter {
    /// For data that its owner frees.
    pub const NOTHING: Self = {
        extern "C" fn keep(_: Address<()>) {}
        Self(Address::NULL, keep)
    };

    /// Keeps `bytes` where they are until the caller is done with them.
    pub fn owning(bytes: Vec<u8>) -> Self {
        extern "C" fn free(bytes: Address<()>) {
            // SAFETY: the caller gives back the address below, once.
            drop(unsafe { Box::from_raw(bytes.0.cast::<Vec<u8>>().cast_mut()) });
        }
        Self(Address(Box::into_raw(Box::new(bytes)).cast()), free)
    }
}

/// A pointer field that is ignored, and may be uninitialised.
pub type Unused<'call> = Out<'call, usize>;

/// A parameter of an entry point.
pub trait Field: Sized {
    /// The field's C type.
    type Raw;

    /// What stands for the field in a struct that ends before it, if that is allowed.
    const IF_ABSENT: Option<Self> = None;

    /// # Safety
    /// `raw` must point to a field that obeys the C API's contract for as long as the result is used.
    unsafe fn read(raw: NonNull<Self::Raw>) -> Result<Self>;
}

macro_rules! fields_read_as_they_are {
    ($([$($generics:tt)*] $ty:ty,)*) => {$(
        impl<$($generics)*> Field for $ty {
            type Raw = Self;

            unsafe fn read(raw: NonNull<Self>) -> Result<Self> {
                // SAFETY: the type has the layout of the C field, and the caller vouches for its value.
                Ok(unsafe { raw.read() })
            }
        }
    )*};
}

fields_read_as_they_are! {
    [] i32,
    [] i64,
    [] usize,
    [T] Address<T>,
    [T] Option<&T>,
    [T] Option<Box<T>>,
    [A, B] Option<unsafe extern "C" fn(A, B)>,
}

impl<'call, T> Field for &'call T {
    type Raw = Option<&'call T>;

    unsafe fn read(raw: NonNull<Self::Raw>) -> Result<Self> {
        // SAFETY: the field is null or a valid handle.
        unsafe { raw.read() }.ok_or_else(null_field)
    }
}

impl<T> Field for &[T] {
    type Raw = List<T>;

    unsafe fn read(raw: NonNull<List<T>>) -> Result<Self> {
        // SAFETY: the fields describe an array that outlives the call.
        unsafe { raw.as_ref().items() }
    }
}

/// A field that is both read and written.
impl<T> Field for &mut T {
    type Raw = T;

    unsafe fn read(mut raw: NonNull<T>) -> Result<Self> {
        // SAFETY: the field is initialised, and no other parameter covers it.
        Ok(unsafe { raw.as_mut() })
    }
}

impl<T> Field for Out<'_, T> {
    type Raw = T;

    unsafe fn read(raw: NonNull<T>) -> Result<Self> {
        // SAFETY: the field is writable, and no other parameter covers it.
        Ok(Self(unsafe { raw.cast().as_mut() }))
    }
}

/// A last field, which older callers lack.
impl<T> Field for Option<Out<'_, T>> {
    type Raw = T;

    const IF_ABSENT: Option<Self> = Some(None);

    unsafe fn read(raw: NonNull<T>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Out::read(raw) }.map(Some)
    }
}

fn null_field() -> Error {
    Error::invalid("a required pointer in the arguments of a PJRT call is null")
}

/// Walks the fields of a versioned struct, placing each as C would.
pub struct Fields<'call> {
    start: NonNull<u8>,
    offset: usize,
    size: usize,
    lifetime: PhantomData<&'call Header>,
}

impl Fields<'_> {
    /// # Safety
    /// `header` must be null, or start a struct that has the fields that will be asked for.
    pub unsafe fn new(header: *const Header) -> Result<Self> {
        let header = Address(header).non_null()?;
        // SAFETY: the caller's promise. Only the size is read, since callers leave the extensions uninitialised.
        let size = unsafe { header.cast::<usize>().read() };
        Ok(Self { start: header.cast(), offset: size_of::<Header>(), size, lifetime: PhantomData })
    }

    /// A newer caller's struct may be longer than expected; an older one's must hold all but optional fields.
    #[inline]
    pub fn take<F: Field>(&mut self) -> Result<F> {
        let offset = self.offset.next_multiple_of(align_of::<F::Raw>());
        self.offset = offset + size_of::<F::Raw>();
        if self.offset > self.size {
            let lack = || Error::invalid(format!("the {}-byte arguments of a PJRT call lack a field", self.size));
            return F::IF_ABSENT.ok_or_else(lack);
        }
        // SAFETY: the field lies inside the struct, and `new`'s caller promised its type.
        unsafe { F::read(self.start.add(offset).cast()) }
    }
}

/// A function whose parameters are all fields.
pub trait Handler<Parameters> {
    fn call(self, fields: Fields<'_>) -> Result<()>;
}

macro_rules! handlers {
    ($first:ident $($rest:ident)*) => {
        impl<Function, $first: Field, $($rest: Field),*> Handler<($first, $($rest),*)> for Function
        where
            Function: FnOnce($first, $($rest),*) -> Result<()>,
        {
            fn call(self, mut fields: Fields<'_>) -> Result<()> {
                self(fields.take()?, $(fields.take::<$rest>()?),*)
            }
        }
        handlers!($($rest)*);
    };
    () => {
        impl<Function: FnOnce() -> Result<()>> Handler<()> for Function {
            fn call(self, _: Fields<'_>) -> Result<()> {
                self()
            }
        }
    };
}

handlers!(A B C D E F G H I J K);

pub type Slot = unsafe extern "C" fn(*mut Header) -> Option<Box<Error>>;

/// Makes a C function of a [`Handler`]. No panic leaves it.
macro_rules! slot {
    ($handler:expr) => {{
        use $crate::abi::{Fields, Handler, Header, Slot};
        unsafe extern "C" fn entry(arguments: *mut Header) -> Option<Box<$crate::error::Error>> {
            // SAFETY: the C API gives this slot a struct whose fields are the handler's parameters.
            let call = || Handler::call($handler, unsafe { Fields::new(arguments) }?);
            ferrox::unstable::catch_panic(call).err().map(Box::new)
        }
        entry as Slot
    }};
}

pub(crate) use slot;

/// How an extension's table of functions starts.
#[repr(C)]
pub struct Extension<const SLOTS: usize> {
    size: usize,
    kind: i32,
    next: Address<()>,
    slots: [Slot; SLOTS],
}

impl<const SLOTS: usize> Extension<SLOTS> {
    pub const fn new(kind: i32, next: Address<()>, slots: [Slot; SLOTS]) -> Self {
        Self { size: size_of::<Self>(), kind, next, slots }
    }
}
