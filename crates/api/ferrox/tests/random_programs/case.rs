//! A program with its arguments and expected results, and how it is run on a device.

use std::error::Error;
use std::sync::Arc;

use ferrox_ir::{Donation, Graph, Literal, Module};
use ferrox_program::Program;
use ferrox_runtime::Device;

pub struct Case {
    pub module: Module,
    arguments: Vec<Literal>,
    expected: Vec<Expected>,
}

pub struct Expected {
    pub value: Literal,
    /// How far each element may be from its value. Without bounds it must be equal.
    pub bounds: Option<Vec<f64>>,
}

impl Case {
    pub fn new(main: Graph, donations: Vec<Donation>, arguments: Vec<Literal>, expected: Vec<Expected>) -> Self {
        Self {
            module: Module { name: "random".into(), main, donations, formats: Default::default(), partitioning: None },
            arguments,
            expected,
        }
    }

    /// A program whose results must equal the interpreter's.
    pub fn exact(main: Graph, donations: Vec<Donation>, arguments: Vec<Literal>) -> Self {
        let values = ferrox_interp::evaluate(&main, &arguments).unwrap();
        let expected = values.into_iter().map(|value| Expected { value, bounds: None }).collect();
        Self::new(main, donations, arguments, expected)
    }

    /// Runs `program`, which was compiled from the module, and compares its results.
    pub fn run(&self, device: &Device, program: Program) -> Result<(), Box<dyn Error>> {
        let program = device.load(Arc::new(program))?;
        // Later calls may replay a graph, and find the arena as an earlier one left it.
        for _ in 0..if device.target().name == "sim" { 1 } else { 3 } {
            let mut buffers =
                self.arguments.iter().map(|a| device.upload(a.ty().clone(), a.bytes())).collect::<Result<_, _>>()?;
            let results = program.execute(&mut buffers, None)?.results;
            let read =
                results.iter().map(|result| result.to_vec().map(|bytes| Literal::new(result.ty().clone(), bytes)));
            self.compare(&read.collect::<Result<Vec<_>, _>>()?)?;
        }
        Ok(())
    }

    /// Interprets `graph`, which passes have made of the module, and compares its results.
    pub fn interpret(&self, graph: &Graph) -> Result<(), Box<dyn Error>> {
        Ok(self.compare(&ferrox_interp::evaluate(graph, &self.arguments)?)?)
    }

    fn compare(&self, results: &[Literal]) -> Result<(), String> {
        assert_eq!(results.len(), self.expected.len());
        results.iter().zip(&self.expected).enumerate().try_for_each(|(position, (actual, expected))| {
            expected.compare(actual).map_err(|difference| format!("in result {position}, {difference}"))
        })
    }
}

impl Expected {
    fn compare(&self, actual: &Literal) -> Result<(), String> {
        (0..self.value.ty().count()).try_for_each(|at| {
            let (got, wanted) = (actual.f64_at(at), self.value.f64_at(at));
            let bound = self.bounds.as_ref().map_or(0.0, |bounds| bounds[at]);
            let is_close = got == wanted || (got.is_nan() && wanted.is_nan()) || (got - wanted).abs() <= bound;
            if is_close { Ok(()) } else { Err(format!("element {at} is {got}, not {wanted} ± {bound}")) }
        })
    }
}
