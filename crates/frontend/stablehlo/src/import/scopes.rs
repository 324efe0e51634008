//! Keeps the stack of graphs under construction. An MLIR region may read values from outside, but a region of the IR
//! may not, so each such value becomes a parameter of every region between its definition and its use.

use ferrox_ir::{Builder, Literal, Op, TensorType, Value, Values};
use rustc_hash::FxHashMap;

use crate::error::{Result, invalid};

/// Values of the graph at one level of [`Scopes`].
#[derive(Clone)]
pub struct Binding {
    level: usize,
    values: Values,
}

/// The values of the enclosing graph that the regions of one operation read, in the order of their parameters.
#[derive(Default)]
pub struct Captures {
    pub values: Vec<Value>,
    positions: FxHashMap<Value, usize>,
}

struct Scope {
    builder: Builder,
    /// How many parameters come before the captured values.
    arguments: usize,
    captures: Captures,
}

#[derive(Default)]
pub struct Scopes {
    root: Builder,
    nested: Vec<Scope>,
}

impl Scopes {
    pub fn builder(&mut self) -> &mut Builder {
        self.at(self.nested.len())
    }

    pub fn is_outermost(&self) -> bool {
        self.nested.is_empty()
    }

    fn at(&mut self, level: usize) -> &mut Builder {
        if level == 0 { &mut self.root } else { &mut self.nested[level - 1].builder }
    }

    /// Opens a region that takes `arguments` and then `captures`, and returns its arguments.
    pub fn open(&mut self, arguments: &[TensorType], captures: Captures) -> Vec<Value> {
        let (mut builder, parameters) = Builder::with_parameters(arguments.iter().cloned());
        self.add_parameters(&mut builder, &captures.values);
        self.nested.push(Scope { builder, arguments: arguments.len(), captures });
        parameters
    }

    pub fn close(&mut self) -> (Builder, Captures) {
        self.nested.pop().map(|scope| (scope.builder, scope.captures)).expect("a region is open")
    }

    /// Gives `region` a parameter for each of `values` of the innermost graph.
    pub fn add_parameters(&mut self, region: &mut Builder, values: &[Value]) {
        for &value in values {
            region.parameter(self.builder().ty(value).clone());
        }
    }

    pub fn bind(&self, values: &[Value]) -> Binding {
        Binding { level: self.nested.len(), values: values.into() }
    }

    /// Appends the values of `binding` as the innermost graph knows them, and returns how much work that was.
    pub fn reach(&mut self, binding: &Binding, values: &mut Values) -> Result<usize> {
        let distance = self.nested.len().checked_sub(binding.level);
        let distance = distance.ok_or_else(|| invalid!("a value is used outside its region"))?;
        for &value in &binding.values {
            values.push(if distance == 0 { value } else { self.capture(binding.level, value) });
        }
        Ok(1 + binding.values.len() * (1 + distance))
    }

    fn capture(&mut self, level: usize, mut value: Value) -> Value {
        let owner = self.at(level);
        if let Some(scalar) = splat(owner, value) {
            let dims = owner.dims(value);
            return self.builder().filled(scalar, &dims);
        }
        let ty = owner.ty(value).clone();
        for Scope { builder, arguments, captures } in &mut self.nested[level..] {
            let position = *captures.positions.entry(value).or_insert_with(|| {
                builder.parameter(ty.clone());
                captures.values.push(value);
                captures.values.len() - 1
            });
            value = builder.parameters()[*arguments + position];
        }
        value
    }
}

/// The scalar constant that `value` is, or directly broadcasts.
fn splat(builder: &Builder, value: Value) -> Option<Literal> {
    let node = builder.producer(value);
    let source = if let Op::Broadcast { .. } = node.op { builder.producer(node.operands[0]) } else { node };
    match &source.op {
        Op::Constant(literal) if literal.ty().rank() == 0 => Some(literal.clone()),
        _ => None,
    }
}
