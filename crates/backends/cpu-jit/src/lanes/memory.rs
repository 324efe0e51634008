//! Loads and stores: of whole vectors where the threads' elements are neighbours or [near](super::window), and
//! otherwise one by one.

use ferrox_kernel_ir::{Address, Array, Comparison, Reg, Storage, Type};

use super::{Held, Lanes};
use crate::arithmetic::SHIFT_RIGHT;
use crate::builder::{Builder, integer};
use crate::ir::{Access, Addressing, Op, Value, Values, signed};

/// A place in an array, whose elements are moved as integers of their width.
#[derive(Clone, Copy)]
pub(super) struct Elements {
    pointer: Value,
    offset: i64,
    pub storage: Storage,
}

impl Elements {
    pub fn ty(self) -> Type {
        self.storage.register()
    }

    pub fn skip(self, count: usize) -> Self {
        Self { offset: self.offset + (count * self.storage.bytes()) as i64, ..self }
    }

    /// The low 32 bits of the address of the element at a scalar `index`.
    pub fn low_address(self, b: &mut Builder, index: Value) -> Value {
        let [pointer, index] = [self.pointer, index].map(|value| match b.node(value).ty {
            Type::I64 => b.op(Op::Resize { signed: true }, Type::I32, &[value]),
            _ => value,
        });
        let base = b.with(Op::Add, Type::I32, pointer, self.offset as u64);
        let bytes = b.with(Op::ShiftLeft, Type::I32, index, self.storage.bytes().ilog2().into());
        b.op(Op::Add, Type::I32, &[bytes, base])
    }

    /// `rest` is the access's mask, and the value to store.
    fn access(self, b: &mut Builder, addressing: Addressing, index: Value, rest: &[Value]) -> (Access, Values) {
        let Self { mut pointer, mut offset, storage } = self;
        let mut index = index;
        if !b.is_vector(index) {
            let ty = b.node(index).ty;
            if let Some(bits) = b.known(index, ty) {
                offset = offset.wrapping_add(signed(bits, ty).wrapping_mul(storage.bytes() as i64));
                index = b.scalar(Type::I64, 0);
            } else if ty == Type::I32 {
                index = b.op(Op::Resize { signed: true }, Type::I64, &[index]);
            }
        }
        // A back end may take an access in two halves.
        if offset.unsigned_abs() > 1 << 30 {
            pointer = b.with(Op::Add, Type::I64, pointer, std::mem::take(&mut offset) as u64);
        }
        (Access { storage, addressing, offset: offset as i32 }, [pointer, index].iter().chain(rest).copied().collect())
    }

    pub fn load(
        self,
        b: &mut Builder,
        addressing: Addressing,
        is_vector: bool,
        index: Value,
        mask: Option<Value>,
    ) -> Value {
        let (access, operands) = self.access(b, addressing, index, mask.as_slice());
        b.effect(Op::Load(access), self.ty(), is_vector, &operands)
    }

    fn store(self, b: &mut Builder, addressing: Addressing, index: Value, rest: &[Value]) {
        let (access, operands) = self.access(b, addressing, index, rest);
        b.effect(Op::Store(access), self.ty(), b.is_vector(rest[0]), &operands);
    }
}

impl Lanes<'_> {
    pub(super) fn load(&mut self, address: Address, position: usize) -> Held {
        let (elements, storage) = (self.elements(address).skip(position), self.kernel.storage(address.array));
        let decoded = |b: &mut Builder, value| match storage {
            Storage::Bf16 => b.with(Op::ShiftLeft, Type::I32, value, 16),
            _ => value,
        };
        if let Some(index) = self.shared_scalar(address.index) {
            let value = elements.load(
                &mut self.b,
                Addressing::One,
                matches!(storage, Storage::F32 | Storage::F64),
                index,
                None,
            );
            return Held::Uniform(decoded(&mut self.b, value));
        }
        let (ty, step) = (elements.ty(), self.get(address.index).usual_step());
        let anyhow = |lanes: &mut Self| lanes.gather(elements, address.index);
        let parts = match step {
            // The first thread's index is sure to be valid only if that thread is running.
            Some(0) if self.mask.is_none() => self.if_strided(address.index, elements, anyhow, |lanes, first| {
                let value = elements.load(&mut lanes.b, Addressing::One, elements.storage.bytes() >= 4, first, None);
                Values::from_elem(lanes.b.splat(value), lanes.part_count(ty))
            }),
            Some(1) => self.if_strided(address.index, elements, anyhow, |lanes, first| {
                let mask = lanes.mask_for_access(elements);
                lanes.load_contiguous(elements, first, mask)
            }),
            _ => match self.window_of(address.index, elements) {
                Some(reach) => self.load_from_windows(elements, address.index, reach, anyhow),
                None => anyhow(self),
            },
        };
        let parts = parts.into_iter().map(|part| decoded(&mut self.b, part)).collect();
        Held::Lanes { parts, usual_step: step.filter(|&step| step == 0) }
    }

    pub(super) fn store(&mut self, address: Address, position: usize, value: Reg) {
        let (elements, storage) = (self.elements(address).skip(position), self.kernel.storage(address.array));
        let encoded = |b: &mut Builder, value| match storage {
            Storage::Bf16 => b.with(SHIFT_RIGHT, Type::I32, value, 16),
            _ => value,
        };
        let ty = elements.ty();
        if let (Some(index), &Held::Uniform(value)) = (self.shared_scalar(address.index), self.get(value)) {
            let value = if storage.bytes() < 4 { self.b.first(value, ty) } else { value };
            let value = encoded(&mut self.b, value);
            return elements.store(&mut self.b, Addressing::One, index, &[value]);
        }
        let parts: Values = self.parts(value, ty).into_iter().map(|part| encoded(&mut self.b, part)).collect();
        let anyhow = |lanes: &mut Self| {
            let index_type = lanes.ty(address.index);
            let operands = [(index_type, lanes.parts(address.index, index_type)), (ty, parts.clone())];
            lanes.lane_by_lane(&operands, ty, |b, scalars| {
                elements.store(b, Addressing::One, scalars[0], &scalars[1..]);
                None
            })
        };
        match self.get(address.index).usual_step() {
            Some(1) => self.if_strided(address.index, elements, anyhow, |lanes, first| {
                let mask = lanes.mask_for_access(elements);
                lanes.store_contiguous(elements, first, mask, &parts);
                Values::new()
            }),
            _ => anyhow(self),
        };
    }

    fn elements(&self, Address { array, offset, .. }: Address) -> Elements {
        let storage = match self.kernel.storage(array) {
            Storage::Bf16 => Storage::U16,
            Storage::F32 => Storage::I32,
            Storage::F64 => Storage::I64,
            integer => integer,
        };
        let (pointer, start) = match array {
            Array::Global(index) => (self.arguments[index as usize], 0),
            Array::Shared(index) => (self.scratch, self.shared[index as usize] as i64),
        };
        Elements { pointer, offset: start + i64::from(offset) * storage.bytes() as i64, storage }
    }

    fn can_mask(&self, elements: Elements) -> bool {
        self.vectors.has_masks && elements.storage.bytes() >= 4
    }

    /// Where the processor cannot mask the access, [`Self::if_strided`] has made sure that all threads are running.
    fn mask_for_access(&mut self, elements: Elements) -> Option<Values> {
        self.mask_for(elements.ty()).filter(|_| self.can_mask(elements))
    }

    /// Tests at run time whether every running thread's index is `first + thread * usual_step`. If so it runs
    /// `fast_path`, which is given `first`.
    fn if_strided(
        &mut self,
        index: Reg,
        elements: Elements,
        otherwise: impl FnOnce(&mut Self) -> Values,
        fast_path: impl FnOnce(&mut Self, Value) -> Values,
    ) -> Values {
        let (ty, first, mut mismatches) = (self.ty(index), self.first(index), Values::new());
        if let Held::Lanes { parts, usual_step: Some(step) } = self.get(index).clone() {
            let (start, running) =
                (self.b.permute(parts[0], |word| word % (ty.bits() as usize / 32)), self.running(ty));
            for (position, (part, running)) in parts.into_iter().zip(running).enumerate() {
                let ramp = self.ramp(ty, position, step);
                let expected = self.b.op(Op::Add, ty, &[start, ramp]);
                let difference = self.b.op(Op::Xor, ty, &[part, expected]);
                mismatches.push(self.b.op(Op::And, ty, &[difference, running]));
            }
        }
        if let Some(mask) = self.mask_for(Type::I32).filter(|_| !self.can_mask(elements)) {
            mismatches.extend(mask.into_iter().map(|running| self.b.not(running)));
        }
        let Some(mismatches) = mismatches.into_iter().reduce(|x, y| self.b.op(Op::Or, Type::I32, &[x, y])) else {
            return fast_path(self, first);
        };
        let (zero, all) = (self.b.like(mismatches, Type::I32, 0), self.b.scalar(Type::I32, self.b.all_bits()));
        let is_match = self.b.compare(Comparison::Eq, Type::I32, mismatches, zero);
        let matches = self.b.bits(is_match);
        let is_strided = self.b.compare(Comparison::Eq, Type::I32, matches, all);
        let mut fork = self.b.begin_if(is_strided);
        let values = fast_path(self, first);
        self.b.begin_else(&mut fork, values.into_vec(), true);
        let values = otherwise(self);
        self.b.end_if(fork, values.into_vec()).into()
    }

    fn load_contiguous(&mut self, elements: Elements, first: Value, mask: Option<Values>) -> Values {
        let (lanes, count) = (self.lanes_in_part(elements.ty()), self.part_count(elements.ty()));
        let addressing = if mask.is_some() { Addressing::Masked } else { Addressing::Contiguous };
        let load = |part: usize| {
            elements.skip(part * lanes).load(&mut self.b, addressing, true, first, mask.as_ref().map(|mask| mask[part]))
        };
        (0..count).map(load).collect()
    }

    fn store_contiguous(&mut self, elements: Elements, first: Value, mask: Option<Values>, parts: &[Value]) {
        for (position, &part) in parts.iter().enumerate() {
            let elements = elements.skip(position * self.lanes_in_part(elements.ty()));
            match &mask {
                Some(mask) => elements.store(&mut self.b, Addressing::Masked, first, &[mask[position], part]),
                None => elements.store(&mut self.b, Addressing::Contiguous, first, &[part]),
            }
        }
    }

    fn gather(&mut self, elements: Elements, index: Reg) -> Values {
        let (ty, index_type) = (elements.ty(), self.ty(index));
        if !self.can_mask(elements) || index_type.bits() > ty.bits() {
            let operands = [(index_type, self.parts(index, index_type))];
            return self.lane_by_lane(&operands, ty, |b, index| {
                Some(elements.load(b, Addressing::One, false, index[0], None))
            });
        }
        let parts = self.parts(index, ty).into_iter().zip(self.running(ty));
        parts.map(|(index, mask)| elements.load(&mut self.b, Addressing::Gathered, true, index, Some(mask))).collect()
    }

    /// Calls `body` in a loop, with the scalars of each running thread in turn, and collects any result of type `ty`.
    pub(super) fn lane_by_lane(
        &mut self,
        operands: &[(Type, Values)],
        ty: Type,
        body: impl FnOnce(&mut Builder, &[Value]) -> Option<Value>,
    ) -> Values {
        let (scratch, stages, zero) = (self.scratch, self.stages, self.b.scalar(Type::I64, 0));
        let stage = |position: usize, ty: Type| {
            let storage = if integer(ty) == Type::I64 { Storage::I64 } else { Storage::I32 };
            Elements { pointer: scratch, offset: stages[position] as i64, storage }
        };
        for (position, (ty, parts)) in operands.iter().enumerate() {
            self.store_contiguous(stage(position, *ty), zero, None, parts);
        }
        let running = self.running_bits();
        let (mut open_loop, carried) = self.b.begin_loop(vec![running]);
        let lane = self.b.op(Op::TrailingZeros, Type::I64, &carried);
        let scalar = |(position, (ty, _)): (usize, &(Type, Values))| {
            stage(position, *ty).load(&mut self.b, Addressing::One, false, lane, None)
        };
        let scalars: Values = operands.iter().enumerate().map(scalar).collect();
        // An operand of another width would overlap the results of other lanes.
        let results = stage(usize::from(operands[0].0.bits() != ty.bits()), ty);
        let result = body(&mut self.b, &scalars);
        result.inspect(|&result| results.store(&mut self.b, Addressing::One, lane, &[result]));
        let below = self.b.with(Op::Sub, Type::I64, carried[0], 1);
        let rest = self.b.op(Op::And, Type::I64, &[carried[0], below]);
        let is_done = self.b.compare(Comparison::Eq, Type::I64, rest, zero);
        self.b.break_if(&mut open_loop, is_done, Vec::new());
        self.b.end_loop(open_loop, vec![rest]);
        result.map_or_else(Values::new, |_| self.load_contiguous(results, zero, None))
    }

    /// A bit for each running thread.
    fn running_bits(&mut self) -> Value {
        let Some(mask) = self.mask_for(Type::I32) else {
            return self.b.scalar(Type::I64, u64::MAX >> (64 - self.kernel.threads));
        };
        let zero = self.b.scalar(Type::I64, 0);
        mask.into_iter().enumerate().fold(zero, |all, (position, part)| {
            let bits = self.b.bits(part);
            let bits = self.b.op(Op::Resize { signed: false }, Type::I64, &[bits]);
            let placed = self.b.with(Op::ShiftLeft, Type::I64, bits, (position * self.lanes_in_part(Type::I32)) as u64);
            self.b.op(Op::Or, Type::I64, &[placed, all])
        })
    }
}
