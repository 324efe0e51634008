//! Imports a custom call to a function that another library registers, such as a target of `jax.ffi`.
//!
//! Ordinary ops around the call put each array in the form that the function expects: in its layout, and as
//! [`Foreign::stored`] describes.

mod attributes;

use ferrox_ir::{Alias, Callee, Dims, ElementType, Foreign, Literal, Op, PadAxis, Signature, SliceAxis, TensorType};
use ferrox_ir::{Value, Values};
use itertools::{Itertools, chain, izip};

use super::emitter::Emitter;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::tree::Attribute;

/// The beginnings of the names of targets that are part of XLA, or are given its C++ objects, with what to do instead.
const NEED_XLA: &[(&[&str], &str)] = &[
    (&["mosaic_gpu", "__gpu$xla.gpu.triton"], "lower the Pallas kernel under Ferrox, and not for XLA"),
    (&["triton_kernel_call_ffi"], "write the kernel in Pallas, or register it with jax.ffi"),
    (&["__cudnn$", "__cublas$", "__op$"], "lower the program under Ferrox, which has its own kernels for these"),
    (
        &["xla_ffi_python_", "xla_ffi_partitioned_python_", "xla_buffer_python_", "xla_python_"],
        "lower the callback under Ferrox, and for no other platform at once",
    ),
];

impl Emitter<'_> {
    /// `number` differs for each call in the program.
    pub(in crate::import) fn foreign_call(
        &mut self,
        name: &str,
        number: usize,
        [takes_tuple, returns_tuple]: [bool; 2],
    ) -> Result<Values> {
        self.refuse_impossible(name, takes_tuple)?;
        let declared = Signature { operands: self.builder.types(self.operands), results: self.declared.to_vec() };
        let operand_orders = self.orders("operand_layouts", &declared.operands)?;
        let result_orders = self.orders("result_layouts", &declared.results)?;
        let arrays = || chain(&declared.operands, &declared.results);
        // Tokens order a call among the others that have effects.
        let has_effects = self.op.flag("has_side_effect")? || arrays().any(|ty| ty.element == ElementType::Token);
        let foreign = Foreign {
            aliases: self.aliases(&declared)?,
            convention: attributes::convention(self.op, returns_tuple || declared.results.len() != 1)?,
            effect: has_effects.then_some(number),
            batch_axes: self.batch_axes(arrays().zip(chain(&operand_orders, &result_orders))).unwrap_or(0),
            ..Foreign::new(name, declared.clone())
        };

        let (mut operands, mut tokens) = (Values::new(), Values::new());
        for (&operand, ty, order) in izip!(self.operands, &declared.operands, operand_orders) {
            match foreign.stored(ty) {
                Some(stored) => operands.push(self.store(operand, order, &stored)?),
                None => tokens.extend((ty.element == ElementType::Token).then_some(operand)),
            }
        }
        let mut stored = self.push(Callee::Foreign(foreign).into(), &operands)?.into_iter();
        let result = |(ty, order): (&TensorType, Dims)| match ty.element {
            ElementType::Token => self.value(Op::AfterAll, &tokens),
            element if ty.count() == 0 => Ok(self.builder.filled(Literal::integer(element, 0), &ty.dims)),
            _ => self.load(stored.next().expect("the signature has each result that is stored"), &order, ty),
        };
        declared.results.iter().zip(result_orders).map(result).collect()
    }

    fn refuse_impossible(&self, name: &str, takes_tuple: bool) -> Result<()> {
        let refuse = |reason: &str| Err(unsupported!("the custom call {name:?} is not supported{reason}"));
        let needs_xla = NEED_XLA.iter().find(|(starts, _)| starts.iter().any(|start| name.starts_with(start)));
        let calls = self.op.attribute("called_computations").and_then(Attribute::as_array).unwrap_or_default();
        match needs_xla {
            Some((_, advice)) => refuse(&format!(", because it runs only inside XLA: {advice}")),
            None if name.starts_with("ferrox.") => refuse(" by this release: upgrade Ferrox"),
            None if name == "CustomSPMDPartitioning" => refuse(": lower custom_partitioning for the platform ferrox"),
            None if !calls.is_empty() => refuse(", because only XLA can give a handler a computation"),
            None if takes_tuple => refuse(" with a tuple as an operand: pass its arrays one by one"),
            None => Ok(()),
        }
    }

    /// For each array, its axes in the order in which they lie in memory, the major one first.
    fn orders(&self, name: &str, types: &[TensorType]) -> Result<Vec<Dims>> {
        let layouts = self.op.attribute(name).and_then(Attribute::as_array).unwrap_or_default();
        if layouts.is_empty() {
            return Ok(types.iter().map(|ty| (0..ty.rank()).collect()).collect());
        }
        ensure!(layouts.len() == types.len(), "{name} must have {} entries", types.len());
        let order = |(layout, ty): (&Attribute<'_>, &TensorType)| {
            let Attribute::Dense(layout) = layout else { return None };
            let minor_first: Dims = layout.integers()?.map(|axis| axis as usize).collect();
            minor_first.iter().copied().sorted().eq(0..ty.rank()).then(|| minor_first.into_iter().rev().collect())
        };
        let orders: Option<_> = layouts.iter().zip(types).map(order).collect();
        orders.ok_or_else(|| invalid!("each of {name} must list its array's axes once"))
    }

    fn aliases(&self, Signature { operands, results }: &Signature) -> Result<Vec<Alias>> {
        let listed = self.op.attribute("output_operand_aliases").and_then(Attribute::as_array).unwrap_or_default();
        let read = |alias: &Attribute<'_>| {
            let index = |attribute: &Attribute<'_>| usize::try_from(attribute.as_integer()?).ok();
            let result = match alias.get("output_tuple_indices").and_then(Attribute::as_array).unwrap_or_default() {
                [] if results.len() == 1 => 0,
                [result] => index(result)?,
                _ => return None,
            };
            let operand = index(alias.get("operand_index")?)?;
            (operands.get(operand)? == results.get(result)?).then_some(Alias { operand, result })
        };
        let aliases: Vec<_> = (listed.iter().map(read).collect::<Option<_>>())
            .ok_or_else(|| invalid!("each alias must name an operand and a result of one type"))?;
        let is_stored = |ty: &&TensorType| ty.bytes() > 0;
        let among_stored = |Alias { operand, result }| Alias {
            operand: operands[..operand].iter().filter(is_stored).count(),
            result: results[..result].iter().filter(is_stored).count(),
        };
        Ok(aliases.into_iter().filter(|alias| is_stored(&&operands[alias.operand])).map(among_stored).collect())
    }

    /// Those that the call declares, if every array has them first in memory.
    fn batch_axes<'t>(&self, arrays: impl Iterator<Item = (&'t TensorType, &'t Dims)>) -> Option<usize> {
        let declared = self.op.attribute("mhlo.frontend_attributes").filter(|_| !self.operands.is_empty());
        let count = declared?.get("num_batch_dims")?.as_str()?.parse().ok()?;
        let batches = arrays.map(|(ty, order)| {
            let is_plain = ty.bytes() > 0 && Foreign::packed_per_byte(ty.element).is_none();
            (is_plain && order.iter().copied().take(count).eq(0..count)).then(|| &ty.dims[..count])
        });
        batches.collect::<Option<Vec<_>>>()?.iter().all_equal().then_some(count)
    }

    fn store(&mut self, operand: Value, order: Dims, stored: &TensorType) -> Result<Value> {
        let ty = self.builder.ty(operand).clone();
        let mut array = if order.is_sorted() { operand } else { self.value(Op::Transpose(order), &[operand])? };
        if let Some(per_byte) = Foreign::packed_per_byte(ty.element) {
            let spare = PadAxis { low: 0, high: (stored.count() * per_byte - ty.count()) as i64, interior: 0 };
            let zero = self.builder.constant(Literal::integer(ty.element, 0));
            array = self.reshape(array, &[ty.count()])?;
            array = self.value(Op::Pad([spare].into_iter().collect()), &[array, zero])?;
            array = self.reshape(array, &[stored.count(), per_byte])?;
        }
        if ty.element != stored.element {
            array = self.value(Op::Bitcast(stored.element), &[array])?;
        }
        self.reshape(array, &stored.dims)
    }

    fn load(&mut self, mut array: Value, order: &[usize], ty: &TensorType) -> Result<Value> {
        let dims = ty.sizes_of(order);
        if ty.element.is_complex() {
            array = self.reshape(array, &[&dims[..], &[2]].concat())?;
        }
        if ty.element != self.builder.element(array) {
            array = self.value(Op::Bitcast(ty.element), &[array])?;
        }
        if Foreign::packed_per_byte(ty.element).is_some() {
            array = self.reshape(array, &[self.builder.ty(array).count()])?;
            array = self.value(Op::Slice([SliceAxis::range(0, ty.count())].into_iter().collect()), &[array])?;
        }
        array = self.reshape(array, &dims)?;
        let inverse = (0..order.len()).sorted_by_key(|&position| order[position]).collect();
        if order.is_sorted() { Ok(array) } else { self.value(Op::Transpose(inverse), &[array]) }
    }

    fn reshape(&mut self, array: Value, dims: &[usize]) -> Result<Value> {
        self.value(Op::Reshape(dims.into()), &[array])
    }
}
