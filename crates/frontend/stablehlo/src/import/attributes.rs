//! Typed access to the attributes of an operation.

use ferrox_ir::{Dims, Indexing, MAX_RANK, PadAxis, WindowAxis};
use smallvec::{SmallVec, smallvec};

use crate::error::{Result, ensure, invalid};
use crate::limits::MAX_INTEGERS;
use crate::tree::{Attribute, Block, Operation};

pub type Integers = SmallVec<[i64; 8]>;

impl<'a> Operation<'a> {
    pub(super) fn region(&self, index: usize) -> Result<&Block<'a>> {
        self.regions.get(index).ok_or_else(|| invalid!("it needs {} regions", index + 1))
    }

    pub(super) fn required<'s, T>(
        &'s self,
        name: &str,
        convert: impl FnOnce(&'s Attribute<'a>) -> Option<T>,
    ) -> Result<T> {
        let attribute = self.attribute(name).ok_or_else(|| invalid!("the attribute {name} is missing"))?;
        convert(attribute).ok_or_else(|| invalid!("the attribute {name} has a value that it cannot take"))
    }

    pub(super) fn string(&self, name: &str) -> Result<&str> {
        self.required(name, Attribute::as_str)
    }

    /// The value that `cases` pairs with the attribute.
    pub(super) fn case<T: Copy>(&self, name: &str, cases: &[(&str, T)]) -> Result<T> {
        self.required(name, |attribute| Some(cases.iter().find(|case| attribute.as_str() == Some(case.0))?.1))
    }

    pub(super) fn integer(&self, name: &str) -> Result<i64> {
        self.required(name, Attribute::as_integer)
    }

    pub(super) fn integer_or(&self, name: &str, default: i64) -> Result<i64> {
        if self.attribute(name).is_some() { self.integer(name) } else { Ok(default) }
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.integer_or(name, 0)? != 0)
    }

    pub(super) fn size(&self, name: &str) -> Result<usize> {
        self.required(name, |attribute| attribute.as_integer()?.try_into().ok())
    }

    /// The elements of an array in row-major order; none if it is absent.
    pub(super) fn integers(&self, name: &str) -> Result<Integers> {
        fn collect(attribute: &Attribute<'_>, values: &mut Integers) -> Option<()> {
            match attribute {
                Attribute::Dense(dense) => values.extend(dense.integers()?),
                Attribute::Array(rows) if rows.len() <= 2 * MAX_RANK => {
                    rows.iter().try_for_each(|row| collect(row, values))?
                }
                number => values.push(number.as_integer()?),
            }
            (values.len() <= MAX_INTEGERS).then_some(())
        }
        let mut values = Integers::new();
        if self.attribute(name).is_some() {
            self.required(name, |attribute| collect(attribute, &mut values))?;
        }
        Ok(values)
    }

    pub(super) fn sizes(&self, name: &str) -> Result<Dims> {
        let sizes = self.integers(name)?.into_iter().map(usize::try_from);
        sizes.collect::<Result<_, _>>().map_err(|_| invalid!("the attribute {name} has a negative entry"))
    }

    /// A window of `sizes`, given the names of the attributes that dilate the operand and the window.
    pub(super) fn window(&self, sizes: &[usize], operand_dilations: &str, dilations: &str) -> Result<Vec<WindowAxis>> {
        let rank = sizes.len();
        let factors = |name: &str| -> Result<Dims> {
            let given = self.sizes(name)?;
            let factors = if given.is_empty() { smallvec![1; rank] } else { given };
            ensure!(factors.len() == rank && !factors.contains(&0), "{name} must have {rank} positive entries");
            Ok(factors)
        };
        let (strides, spread, dilations) =
            (factors("window_strides")?, factors(operand_dilations)?, factors(dilations)?);
        let edges = Some(self.integers("padding")?).filter(|edges| !edges.is_empty());
        let edges = edges.unwrap_or_else(|| smallvec![0; 2 * rank]);
        ensure!(edges.len() == 2 * rank, "padding must have {rank} pairs");
        let axis = |axis: usize| WindowAxis {
            size: sizes[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            padding: PadAxis { low: edges[2 * axis], high: edges[2 * axis + 1], interior: spread[axis] - 1 },
        };
        Ok((0..rank).map(axis).collect())
    }

    /// The dimension numbers of a gather or a scatter, given their names in the order of [`Indexing`]'s fields.
    pub(super) fn indexing(&self, names: [&str; 5]) -> Result<Box<Indexing>> {
        Ok(Box::new(Indexing {
            window_axes: self.sizes(names[0])?,
            collapsed_axes: self.sizes(names[1])?,
            operand_batch_axes: self.sizes(names[2])?,
            index_batch_axes: self.sizes(names[3])?,
            indexed_axes: self.sizes(names[4])?,
            index_vector_axis: self.attribute("index_vector_dim").map_or(Ok(0), |_| self.size("index_vector_dim"))?,
        }))
    }
}
