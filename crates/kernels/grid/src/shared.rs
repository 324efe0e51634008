//! Shared memory: handing out its arrays, and moving a tile from one spread to another through it.

use ferrox_kernel_ir::{Address, Array, Binary, Builder, Comparison, Reg, Storage, Type, WARP};
use itertools::{Itertools, izip};

use crate::Emitter;
use crate::spread::Spread;

/// The shared arrays. Whoever takes one must pass a barrier before writing to it.
#[derive(Default)]
pub struct Pool(Vec<Entry>);

struct Entry {
    array: Array,
    storage: Storage,
    length: usize,
    is_free: bool,
    /// The builder's depth when it was last used. Code may yet be put before the scopes that are open, and that code
    /// cannot have an array that is used in them.
    depth: usize,
}

impl Pool {
    pub fn take(&mut self, b: &mut Builder, storage: Storage, length: usize) -> Array {
        let depth = b.depth();
        let fits = |entry: &&mut Entry| entry.is_free && entry.depth <= depth && entry.storage == storage;
        let spare = self.0.iter_mut().filter(fits).filter(|entry| entry.length >= length);
        if let Some(entry) = spare.min_by_key(|entry| entry.length) {
            (entry.is_free, entry.depth) = (false, depth);
            return entry.array;
        }
        let array = b.shared(storage, length as u32);
        self.0.push(Entry { array, storage, length, is_free: false, depth });
        array
    }

    pub fn free(&mut self, array: Array) {
        self.0.iter_mut().filter(|entry| entry.array == array).for_each(|entry| entry.is_free = true);
    }

    /// Frees what was taken in the scopes that the builder has closed.
    pub fn leave_scopes(&mut self, b: &Builder) {
        for entry in self.0.iter_mut().filter(|entry| entry.depth > b.depth()) {
            (entry.is_free, entry.depth) = (true, b.depth());
        }
    }
}

/// Where an element lies on its way between threads. Whichever five bits of its index a warp's lanes differ in, they
/// mostly meet different banks.
fn scattered(index: usize) -> usize {
    let higher = std::iter::successors(Some(index / WARP), |&rest| (rest >= WARP).then_some(rest / WARP));
    higher.fold(index, |place, rest| place ^ (rest % WARP))
}

impl Emitter<'_> {
    /// The address of each element of a spread. `place` gives its distance from `start`, and must be the exclusive or of a
    /// part for each bit of the index. Those parts may overlap only within a row of banks.
    pub(crate) fn places(&mut self, start: Address, spread: &Spread, place: impl Fn(usize) -> usize) -> Vec<Address> {
        let Spread { threads, elements } = spread.map(place);
        let own = self.integers.of_thread(&mut self.b, &threads);
        let overlap = threads.iter().fold(0, |all, weight| all | weight) % WARP;
        let address = |place: usize| {
            let flipped = self.b.binary_with(Binary::Xor, own, (place & overlap) as i64);
            let offset = start.offset + (place & !overlap) as i32;
            Address { index: self.b.add(start.index, flipped), offset, ..start }
        };
        elements.into_iter().map(address).collect()
    }

    /// The registers of `to`, from those of `from`, which has the whole tile.
    pub(crate) fn exchange(&mut self, from: &Spread, registers: &[Reg], to: &Spread) -> Vec<Reg> {
        let ty = self.b.ty(registers[0]);
        let storage = if ty.bits() == 64 { Storage::I64 } else { Storage::I32 };
        let count = 1 + from.threads.iter().chain(&from.elements).fold(0, |all, bits| all | bits);
        let (array, zero) = (self.pool.take(&mut self.b, storage, count), self.b.int(Type::I32, 0));
        let [written, read] =
            [from, to].map(|spread| self.places(Address { array, index: zero, offset: 0 }, spread, scattered));
        let (is_first, b) = (self.is_first_replica(from), &mut self.b);
        let one = b.int(Type::I32, 1);
        let encode =
            |&reg| if ty == Type::Pred { b.select(reg, one, zero) } else { b.bitcast(reg, storage.register()) };
        let words = registers.iter().map(encode).collect_vec();
        b.barrier();
        b.when(is_first, |b| {
            izip!(written, words).unique_by(|pair| pair.0).for_each(|(to, word)| b.store(to, &[word]))
        });
        b.barrier();
        self.pool.free(array);
        let load = |address| match b.load(address, 1)[0] {
            word if ty == Type::Pred => b.compare(Comparison::Ne, word, zero),
            word => b.bitcast(word, ty),
        };
        read.into_iter().map(load).collect()
    }
}
