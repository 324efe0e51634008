//! Turns the tree into the graph IR.
//!
//! Calls are inlined and tuples flattened, so a value of the tree stands for a list of the IR's values. Every node is
//! typed by the IR's own rules, and the types it gets must be those that the program declares.

mod attributes;
mod calls;
mod chlo;
mod collectives;
mod combiners;
mod cusolver;
mod custom_call;
mod elementwise;
mod emitter;
mod foreign;
mod formats;
mod grid;
mod movement;
mod normalisation;
mod numeric;
mod prefix_sum;
mod ragged_dot;
mod ragged_exchange;
mod regions;
mod runtime;
mod scopes;
mod shardings;

use std::ops::Range;

use ferrox_ir::{Donation, Formats, Layout, Module, Partitioning, Space, TensorType, Value, Values};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::calls::CallSites;
use self::emitter::Emitter;
pub use self::formats::HOST_MEMORY;
use self::scopes::{Binding, Scopes};
use crate::ReadError;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::limits::{MAX_DEPTH, MAX_SIZE, MAX_VALUES};
use crate::tree::{Attribute, Block, Operation, Program, Type, ValueId};

type Types = SmallVec<[TensorType; 1]>;

pub fn import(program: &Program<'_>, origin: &str, names_host_memory: bool) -> Result<Module> {
    let (module, contents) = unwrap_module(program);
    let imported = || {
        let devices = module.map_or(Ok(1), shardings::device_count)?;
        let mut importer = Importer { devices, names_host_memory, ..Importer::new(program, origin, contents)? };
        let entry = importer.entry()?;
        check_size(importer.least_size(entry, 0, &mut FxHashMap::default()))?;
        let name = module.and_then(|module| module.string("sym_name").ok()).unwrap_or(entry.string("sym_name")?);
        importer.module(name, entry)
    };
    imported().map_err(|failure| match failure {
        Failure::Unplaced(error) => error.within(origin),
        Failure::Placed(error) => error,
    })
}

/// The module, if there is one, and the operations at the top level.
fn unwrap_module<'p>(program: &'p Program<'p>) -> (Option<&'p Operation<'p>>, &'p [Operation<'p>]) {
    match &program.operations[..] {
        [module @ Operation { dialect: "builtin", name: "module", regions, .. }] if regions.len() == 1 => {
            (Some(module), &regions[0].operations)
        }
        operations => (None, operations),
    }
}

/// An error is placed by the innermost operation that it arises in.
enum Failure {
    Unplaced(ReadError),
    Placed(ReadError),
}

impl From<ReadError> for Failure {
    fn from(error: ReadError) -> Self {
        Self::Unplaced(error)
    }
}

struct Importer<'p> {
    program: &'p Program<'p>,
    origin: &'p str,
    functions: FxHashMap<&'p str, &'p Operation<'p>>,
    meshes: FxHashMap<&'p str, &'p Attribute<'p>>,
    devices: usize,
    names_host_memory: bool,
    /// The layouts that the program asks for, of values of the outermost graph.
    constrained_layouts: FxHashMap<Value, Layout>,
    /// What each value of the tree stands for. Without recursion, one table serves all calls.
    bindings: Vec<Option<Binding>>,
    scopes: Scopes,
    calls: CallSites<'p>,
    foreign_calls: usize,
    depth: usize,
    size: usize,
}

impl<'p> Importer<'p> {
    fn new(program: &'p Program<'p>, origin: &'p str, contents: &'p [Operation<'p>]) -> Result<Self> {
        let (mut functions, mut meshes) = (FxHashMap::default(), FxHashMap::default());
        for op in contents {
            match (op.dialect, op.name) {
                ("stablehlo" | "func", "func") => {
                    let name = op.string("sym_name")?;
                    ensure!(functions.insert(name, op).is_none(), "@{name} is defined twice");
                }
                ("sdy", "mesh") => meshes.extend(op.string("sym_name").ok().zip(op.attribute("mesh"))),
                (dialect, name) => return Err(unsupported!("{dialect}.{name} is not supported outside a function")),
            }
        }
        let (bindings, scopes, calls) = (vec![None; program.types.len()], Scopes::default(), CallSites::default());
        Ok(Self {
            program,
            origin,
            functions,
            meshes,
            devices: 1,
            names_host_memory: false,
            constrained_layouts: FxHashMap::default(),
            bindings,
            scopes,
            calls,
            foreign_calls: 0,
            depth: 0,
            size: 0,
        })
    }

    fn entry(&self) -> Result<&'p Operation<'p>> {
        let entry = self.functions.get("main").or(self.functions.values().exactly_one().ok());
        entry.copied().ok_or_else(|| invalid!("there is no function @main"))
    }

    fn module(&mut self, name: &str, entry: &'p Operation<'p>) -> Result<Module, Failure> {
        let arguments = entry.region(0)?.arguments.clone();
        let types = self.leaves(arguments.clone()).map_err(|error| self.place(entry, error.into()))?;
        let parameters: Values = types.iter().map(|ty| self.scopes.builder().parameter(ty.clone())).collect();
        // The annotations of each array. Those of a tuple say nothing of its elements.
        let listed = |name| entry.attribute(name).and_then(Attribute::as_array).unwrap_or_default();
        let of_leaves = |(index, ty): (usize, &Type)| {
            std::iter::repeat_n(listed("arg_attrs").get(index).filter(|_| !matches!(ty, Type::Tuple(_))), ty.width())
        };
        let annotations = self.program.types[arguments].iter().enumerate().flat_map(of_leaves).collect_vec();
        let marked = |(&parameter, &annotations)| match formats::space_of(annotations) {
            Space::Host => self.placed(parameter, Space::Host, true),
            Space::Device => parameter,
        };
        let marked: Values = parameters.iter().zip(&annotations).map(marked).collect();
        let shardings = if self.devices > 1 { self.parameter_shardings(entry, &types)? } else { Vec::new() };
        let mut arguments = marked.clone();
        arguments.iter_mut().zip(&shardings).for_each(|(array, sharding)| *array = self.parameter_as(*array, sharding));
        let mut results = self.inline(entry, &arguments, None).map_err(|failure| self.place(entry, failure))?;

        let mut formats = Formats::default();
        for (&parameter, &annotations) in marked.iter().zip(&annotations) {
            formats.parameters.push(self.format(annotations, parameter)?);
        }
        if listed("res_attrs").len() == results.len() {
            for (result, annotations) in results.iter_mut().zip(listed("res_attrs")) {
                let format = self.format(Some(annotations), *result)?;
                if format.space == Space::Host {
                    *result = self.placed(*result, Space::Host, false);
                }
                formats.results.push(format);
            }
        }
        let mut partitioning = None;
        if self.devices > 1 {
            let (parameters, of_parameters) = shardings.into_iter().map(|all| (all.spec, all.unreduced)).unzip();
            let of_results;
            (results, of_results) = self.constrain_results(entry, &results)?;
            let unreduced = [of_parameters, of_results];
            partitioning = Some(Partitioning { devices: self.devices, parameters, unreduced, ..Default::default() });
        }

        let donation = |entry: Option<_>| entry.map_or(Ok(Donation::Kept), |entry| donation(entry, results.len()));
        let donations = annotations.into_iter().map(donation).try_collect()?;
        Ok(Module {
            name: name.into(),
            main: std::mem::take(self.scopes.builder()).finish(&results),
            donations,
            formats,
            partitioning,
        })
    }

    /// Adds the operations of `block` to the innermost scope, and returns what it returns.
    fn block(&mut self, block: &'p Block<'p>, arguments: &[Value]) -> Result<Values, Failure> {
        let Some((last @ Operation { name: "return", .. }, body)) = block.operations.split_last() else {
            return Err(invalid!("a region does not end with a return").into());
        };
        if self.depth == MAX_DEPTH {
            return Err(unsupported!("calls and regions are nested more than {MAX_DEPTH} deep").into());
        }
        self.depth += 1;
        self.bind(block.arguments.clone(), arguments)?;
        for op in body {
            self.operation(op).map_err(|failure| self.place(op, failure))?;
        }
        self.depth -= 1;
        Ok(self.operands(last)?)
    }

    fn operation(&mut self, op: &'p Operation<'p>) -> Result<(), Failure> {
        let operands = self.operands(op)?;
        let results = match (op.dialect, op.name) {
            // The types that Shardy's operations declare are builtin ones, which are not decoded.
            ("sdy", "manual_computation") if self.devices > 1 => self.manual_computation(op, &operands)?,
            ("builtin", "unrealized_conversion_cast")
            | ("sdy", "sharding_constraint" | "reshard" | "propagation_barrier") => operands,
            ("sdy", "sharding_group") => Values::new(),
            ("sdy", "manual_computation" | "named_computation") => self.block(op.region(0)?, &operands)?,
            _ => {
                let declared = self.leaves(op.results.clone())?;
                let results = self.typed_operation(op, &operands, &declared)?;
                self.check("the results", &results, &declared)?;
                results
            }
        };
        let results = if self.devices > 1 { self.constrain_all(op, &results)? } else { results };
        Ok(self.bind(op.results.clone(), &results)?)
    }

    fn typed_operation(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        match (op.dialect, op.name) {
            ("stablehlo" | "func", "call") => self.call(op, op.string("callee")?, operands),
            ("stablehlo", "composite") => self.composite(op, operands, declared),
            ("stablehlo", "custom_call") => self.custom_call(op, operands, declared),
            ("stablehlo", "while") => self.repeat(op, operands, declared),
            ("stablehlo", "case" | "if") => self.branch(op, operands, declared),
            ("stablehlo", "map" | "reduce" | "reduce_window" | "scatter" | "select_and_scatter" | "sort") => {
                self.apply_regions(op, operands, declared)
            }
            ("stablehlo", name) if self.devices > 1 && collectives::NAMES.contains(&name) => {
                self.collective(op, operands)
            }
            ("stablehlo", "partition_id") if self.devices > 1 => Ok([self.scopes.builder().device_index()][..].into()),
            ("stablehlo", "tuple") => Ok(operands.into()),
            ("stablehlo", "get_tuple_element") => Ok(self.tuple_element(op, operands)?),
            _ => Ok(self.emitter(op, operands, declared).emit()?),
        }
    }

    fn tuple_element(&self, op: &Operation<'_>, leaves: &[Value]) -> Result<Values> {
        let ty = op.operands.iter().exactly_one().map(|&tuple| &self.program.types[tuple]);
        let Ok(Type::Tuple(elements)) = ty else { return Err(invalid!("it takes one tuple")) };
        let index = op.size("index")?;
        ensure!(index < elements.len(), "the tuple has no element {index}");
        let start: usize = elements[..index].iter().map(Type::width).sum();
        Ok(leaves[start..start + elements[index].width()].into())
    }

    fn emitter<'e>(
        &'e mut self,
        op: &'p Operation<'p>,
        operands: &'e [Value],
        declared: &'e [TensorType],
    ) -> Emitter<'e> {
        let location = self.location(op);
        let builder = self.scopes.builder();
        builder.locate(location);
        Emitter { builder, op, operands, declared }
    }

    fn operands(&mut self, op: &Operation<'_>) -> Result<Values> {
        let mut values = Values::new();
        for &operand in &op.operands {
            let binding = self.bindings[operand].as_ref().ok_or_else(|| invalid!("an operand is not defined"))?;
            self.size += self.scopes.reach(binding, &mut values)?;
            self.check_size()?;
        }
        Ok(values)
    }

    /// Shares `values` out among `ids`.
    fn bind(&mut self, ids: Range<ValueId>, mut values: &[Value]) -> Result<()> {
        self.size += 1 + ids.len() + values.len();
        for id in ids {
            let leaves = values.split_off(..self.program.types[id].width());
            self.bindings[id] = Some(self.scopes.bind(leaves.ok_or_else(|| invalid!("a value is missing"))?));
        }
        ensure!(values.is_empty(), "there are {} values too many", values.len());
        self.check_size()
    }

    fn check_size(&self) -> Result<()> {
        check_size(self.size)
    }

    fn leaves(&self, ids: Range<ValueId>) -> Result<Types> {
        flatten(&self.program.types[ids])
    }

    fn check(&mut self, what: &str, values: &[Value], declared: &[TensorType]) -> Result<()> {
        let builder = self.scopes.builder();
        let actual = values.iter().map(|&value| builder.ty(value));
        let expected = declared.iter().format(", ");
        ensure!(actual.clone().eq(declared), "{what} are ({}), but are declared as ({expected})", actual.format(", "));
        Ok(())
    }

    #[cold]
    fn place(&mut self, op: &Operation<'_>, failure: Failure) -> Failure {
        let Failure::Unplaced(error) = failure else { return failure };
        let types = &self.program.types;
        let subject = match (op.string("sym_name"), &error) {
            (Ok(name), _) => format!("in @{name}"),
            // The types of Shardy's operations are not read.
            (_, ReadError::Unsupported(_)) if op.dialect != "sdy" => format!(
                "in {}.{}({}) -> ({})",
                op.dialect,
                op.name,
                op.operands.iter().take(16).map(|&operand| &types[operand]).format(", "),
                types[op.results.clone()].iter().take(16).format(", ")
            ),
            _ => format!("in {}.{}", op.dialect, op.name),
        };
        let location = self.location(op).map_or(self.origin.into(), |location| location.to_string());
        Failure::Placed(error.within(subject).within(location))
    }
}

fn check_size(size: usize) -> Result<()> {
    match size {
        ..=MAX_SIZE => Ok(()),
        _ => Err(unsupported!(
            "with its calls inlined, the program has more than the limit of {MAX_SIZE} operations, operands and results"
        )),
    }
}

fn flatten(types: &[Type]) -> Result<Types> {
    let mut leaves = Types::new();
    for ty in types {
        ty.flatten_into(&mut leaves)?;
        ensure!(leaves.len() <= MAX_VALUES, "a list holds more than the limit of {MAX_VALUES} arrays");
    }
    Ok(leaves)
}

fn donation(annotations: &Attribute<'_>, result_count: usize) -> Result<Donation> {
    let integer = |name| annotations.get(name).and_then(Attribute::as_integer);
    match (integer("tf.aliasing_output"), integer("jax.buffer_donor")) {
        (Some(result), _) => {
            let index = usize::try_from(result).ok().filter(|&index| index < result_count);
            index
                .map(Donation::AliasedTo)
                .ok_or_else(|| invalid!("an argument is aliased to a missing result {result}"))
        }
        (None, Some(1)) => Ok(Donation::Donated),
        _ => Ok(Donation::Kept),
    }
}
