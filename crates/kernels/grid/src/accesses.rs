//! Loads and stores of global memory, in the widest vectors that their indices and masks allow.

use ferrox_ir::{Access, AccessKind, Node, row_major_strides};
use ferrox_kernel_ir::{Address, Binary, Builder, Comparison, Reg, Regs, Type, VECTOR_BYTES};
use itertools::{Itertools, izip};

use crate::integers::both;
use crate::spread::Spread;
use crate::values::Tile;
use crate::{Emitter, Obstacle};

#[derive(Clone, Copy, Default)]
pub struct Touched {
    is_read: bool,
    is_written: bool,
}

/// Neighbours in memory that one instruction accesses.
pub struct Vector {
    /// Where each is among the elements of the spread.
    pub members: Vec<usize>,
    /// The first one's offset in the array.
    pub offset: Reg,
    pub is_valid: Reg,
}

impl Touched {
    pub fn or(self, other: Self) -> Self {
        Self { is_read: self.is_read || other.is_read, is_written: self.is_written || other.is_written }
    }

    pub fn by(kind: AccessKind) -> Self {
        Self { is_read: kind == AccessKind::Load, is_written: kind.writes() }
    }
}

impl Emitter<'_> {
    /// Waits for the earlier accesses that another thread may have made to the same elements.
    pub(crate) fn order(&mut self, access: &Access) {
        let Touched { is_read, is_written } = self.touched[access.array];
        if is_written || (is_read && access.kind.writes()) {
            self.b.barrier();
            self.touched.fill(Touched::default());
        }
        self.touched[access.array] = self.touched[access.array].or(Touched::by(access.kind));
    }

    pub(crate) fn vectors(
        &mut self,
        frame: usize,
        node: &Node,
        access: &Access,
        spread: &Spread,
    ) -> Result<Vec<Vector>, Obstacle> {
        let (operands, dims) = (access.operands(&node.operands), &access.ty.dims);
        let mut valid = self.evaluate(Tile { frame, value: operands.mask }, spread)?;
        let indices = self.evaluate_each(frame, operands.indices, spread)?;
        let (b, integers) = (&mut self.b, &mut self.integers);
        let mut offsets = vec![b.int(Type::I32, 0); valid.len()];
        for (indices, &size, stride) in izip!(indices, dims, row_major_strides(dims)) {
            for (index, offset, valid) in izip!(indices, &mut offsets, &mut valid) {
                let (is_inside, distance) =
                    (integers.is_inside(b, index, size), integers.times(b, index, stride as i64));
                (*valid, *offset) = (both(b, *valid, is_inside), integers.add(b, *offset, distance));
            }
        }
        let keys = izip!(&valid, &offsets).map(|(&valid, &offset)| (valid, integers.split(b, offset))).collect_vec();
        let in_order = (0..keys.len()).sorted_by_key(|&at| keys[at]).collect_vec();
        let (mut rest, mut vectors) = (&in_order[..], Vec::new());
        while let Some(&first) = rest.first() {
            let (is_valid, (base, constant)) = keys[first];
            let neighbours = izip!(rest, constant..).take_while(|&(&at, next)| keys[at] == (is_valid, (base, next)));
            let limits = [VECTOR_BYTES / access.ty.element.bytes(), access.ty.count()];
            let length = limits.into_iter().fold(neighbours.count(), usize::min);
            let length = (1 << length.ilog2()).min(integers.facts(b, offsets[first]).alignment as usize);
            vectors.push(Vector { members: rest[..length].to_vec(), offset: offsets[first], is_valid });
            rest = &rest[length..];
        }
        vectors.sort_by_key(|vector| vector.members[0]);
        Ok(vectors)
    }

    /// The address of a vector that is valid. Those that share a base share their arithmetic, if that is not negative.
    pub(crate) fn address(&mut self, access: &Access, offset: Reg) -> Address {
        let (array, (base, constant)) = (self.arrays[access.array], self.integers.split(&mut self.b, offset));
        let [of_base, of_sum] = [base, offset].map(|reg| self.integers.facts(&mut self.b, reg).range);
        match of_base.least >= 0 && of_sum.least >= 0 {
            true => Address { array, index: base, offset: constant as i32 },
            false => Address { array, index: offset, offset: 0 },
        }
    }

    pub(crate) fn load(
        &mut self,
        frame: usize,
        node: &Node,
        access: &Access,
        spread: &Spread,
    ) -> Result<Vec<Reg>, Obstacle> {
        let mut elements = self.evaluate(Tile { frame, value: access.operands(&node.operands).values }, spread)?;
        for Vector { members, offset, is_valid } in self.vectors(frame, node, access, spread)? {
            let (address, length) = (self.address(access, offset), members.len());
            let others: Regs = members.iter().map(|&at| elements[at]).collect();
            let loaded = match (self.b.constant_bits(is_valid), access.kind) {
                (Some(0), _) => others,
                (Some(_), AccessKind::Read) => self.read(access, address, length),
                (Some(_), _) => load(&mut self.b, access, address, length),
                // Reading the array's first vector in place of a masked one needs no branch, so all loads start at once.
                (None, AccessKind::Read) => {
                    let first = self.b.int(Type::I32, 0);
                    let address = Address { index: self.b.select(is_valid, offset, first), offset: 0, ..address };
                    let read = self.read(access, address, length);
                    izip!(read, others).map(|(read, other)| self.b.select(is_valid, read, other)).collect()
                }
                (None, _) => self.b.choose(is_valid, |b| load(b, access, address, length), |_| others),
            };
            izip!(members, loaded).for_each(|(at, loaded)| elements[at] = loaded);
        }
        Ok(elements)
    }

    fn read(&mut self, access: &Access, address: Address, length: usize) -> Regs {
        let known = self.loaded.entry((address, length)).or_default();
        if !known.first().is_some_and(|&first| self.b.is_visible(first)) {
            *known = load(&mut self.b, access, address, length);
        }
        known.clone()
    }

    pub(crate) fn store(&mut self, frame: usize, node: &Node, access: &Access) -> Result<(), Obstacle> {
        let values = Tile { frame, value: access.operands(&node.operands).values };
        let spread = self.home(values);
        let (values, vectors) = (self.evaluate(values, &spread)?, self.vectors(frame, node, access, &spread)?);
        let is_first = self.is_first_replica(&spread);
        self.order(access);
        for Vector { members, offset, is_valid } in vectors {
            let (address, b) = (self.address(access, offset), &mut self.b);
            let stored = members.iter().map(|&at| ferrox_elementwise::to_storage(b, access.ty.element, values[at]));
            let (stored, writes) = (stored.collect_vec(), both(b, is_first, is_valid));
            b.when(writes, |b| b.store(address, &stored));
        }
        Ok(())
    }

    /// Whether this thread is the one among its replicas that writes.
    pub(crate) fn is_first_replica(&mut self, spread: &Spread) -> Reg {
        let (bits, thread) = (spread.replica_bits(), self.b.thread());
        let replica = self.b.binary_with(Binary::And, thread, bits as i64);
        if bits == 0 { self.b.truth(true) } else { self.b.compare_with(Comparison::Eq, replica, 0) }
    }
}

fn load(b: &mut Builder, access: &Access, address: Address, length: usize) -> Regs {
    let stored = b.load(address, length).into_iter();
    stored.map(|stored| ferrox_elementwise::from_storage(b, access.ty.element, stored)).collect()
}
