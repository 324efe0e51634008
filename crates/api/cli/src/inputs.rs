//! A program's arguments.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferrox::{Buffer, Device, ElementType, Executable, Shape};
use ferrox_ir::{ElementKind, Literal, TensorType};
use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::arrays::{self, Array, Entry};
use crate::{files, note};

#[derive(clap::Args)]
pub struct Inputs {
    /// The arguments, in order: .npy, .npz or safetensors files. FILE:NAME,NAME picks arrays by name
    #[arg(value_name = "INPUT")]
    inputs: Vec<OsString>,
    /// Fill the parameters that no file fills with random values from this seed [default: 0, if no file is given]
    #[arg(long)]
    seed: Option<u64>,
}

impl Inputs {
    /// An argument for each of the program's parameters.
    pub fn upload(&self, device: &Device, executable: &Executable) -> Result<Vec<Buffer>> {
        self.arguments(executable.parameters(), |shape, bytes| Ok(device.upload_bytes(shape, bytes)?))
    }

    /// The same arguments, in the host's memory.
    pub fn read(&self, parameters: &[TensorType]) -> Result<Vec<Literal>> {
        let shapes: Vec<_> = parameters.iter().map(|ty| Shape::new(ty.element, &ty.dims)).try_collect()?;
        self.arguments(&shapes, |shape, bytes| {
            Ok(Literal::new(TensorType::new(shape.element(), shape.dims()), bytes.into()))
        })
    }

    /// What `make` gives for the bytes of each argument. Only one is decoded at a time.
    fn arguments<T>(&self, parameters: &[Shape], make: impl Fn(&Shape, &[u8]) -> Result<T>) -> Result<Vec<T>> {
        let inputs = self.inputs.iter().map(|input| split(input)).collect_vec();
        let contents: Vec<_> = inputs.iter().map(|(path, _)| files::read(path)).try_collect()?;
        let given = inputs.into_iter().zip(&contents).map(|((path, names), contents)| pick(path, names, contents));
        let given: Vec<_> = given.flatten_ok().try_collect()?;
        let wanted = parameters.iter().filter(|shape| shape.element() != ElementType::Token).collect_vec();
        if given.len() > wanted.len() || given.len() < wanted.len() && !self.inputs.is_empty() && self.seed.is_none() {
            let advice = if given.len() < wanted.len() { "; --seed N fills the rest with random values" } else { "" };
            let given = given.iter().map(|(_, array)| array).format(", ");
            bail!("the program takes ({}), but the inputs hold ({given}){advice}", wanted.iter().format(", "));
        }
        if self.inputs.is_empty() && self.seed.is_none() && !wanted.is_empty() {
            note("no input was given, so the arguments are random, from seed 0");
        }

        let mut given = given.into_iter();
        let mut random = SmallRng::seed_from_u64(self.seed.unwrap_or(0));
        let argument = |(index, shape): (usize, &Shape)| {
            if shape.element() == ElementType::Token {
                return make(shape, &[]);
            }
            let Some((label, array)) = given.next() else {
                return make(shape, random_array(shape, &mut random)?.bytes());
            };
            let fits = array.element.stands_for(shape.element()) && array.dims == shape.dims();
            ensure!(fits, "parameter {index} is {shape}, but {label} is {array}");
            make(shape, &array.bytes().with_context(|| format!("cannot read {label}"))?)
        };
        parameters.iter().enumerate().map(argument).collect()
    }
}

/// The arrays of a file, or those that `names` lists, each with what to call it in a message.
fn pick<'f>(path: &Path, names: Option<String>, contents: &'f [u8]) -> Result<Vec<(String, Array<'f>)>> {
    let file = path.display();
    let mut arrays = arrays::list(contents).with_context(|| format!("cannot read {file}"))?;
    let listed = arrays.iter().map(|(name, _)| name).join(",");
    let is_alone = arrays.len() == 1;
    if let Some(names) = names {
        let find = |name: &str| {
            let found = arrays.iter().find(|(known, _)| known == name).cloned();
            found.with_context(|| format!("{file} has no array {name:?}; it has {listed}"))
        };
        arrays = names.split(',').map(find).try_collect()?;
    } else if !is_alone && arrays.iter().any(|(name, _)| arrays::number(name).is_none()) {
        note(format_args!("taking the arrays in the order {file}:{listed}"));
    }
    let labelled = |(name, array): Entry<'f>| match array {
        Ok(array) => Ok((if is_alone { file.to_string() } else { format!("{file}:{name}") }, array)),
        Err(cause) => Err(anyhow!("cannot read {file}: {cause}")),
    };
    arrays.into_iter().map(labelled).collect()
}

/// Both a path and a name may hold colons, so the path is the longest part that exists.
fn split(input: &OsStr) -> (&Path, Option<String>) {
    let bytes = input.as_bytes();
    let mut splits = bytes.iter().positions(|&byte| byte == b':').rev().map(|colon| {
        (Path::new(OsStr::from_bytes(&bytes[..colon])), Some(String::from_utf8_lossy(&bytes[colon + 1..]).into()))
    });
    let whole = (Path::new(input), None);
    if whole.0.exists() { whole } else { splits.find(|(path, _)| path.is_file()).unwrap_or(whole) }
}

/// Floats lie in [0, 1], where most functions are finite. Integers are below 10, so that they suit indices and counts.
fn random_array(shape: &Shape, random: &mut SmallRng) -> Result<Literal> {
    Vec::<u8>::new().try_reserve_exact(shape.bytes()).with_context(|| format!("the host has no room for a {shape}"))?;
    let part = shape.element().real();
    let count = shape.bytes() / part.bytes();
    let draw = |_| match part.kind() {
        ElementKind::Float => random.random(),
        _ => f64::from(random.random_range(0..=part.integer_range().1.min(9) as u8)),
    };
    Ok(Literal::from_f64(TensorType::new(part, &[count]), (0..count).map(draw)))
}
