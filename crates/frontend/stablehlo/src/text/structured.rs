//! Parses the custom printed forms of the operations that have regions, such as `while` and `reduce`.

use ferrox_ir::TensorType;
use smallvec::smallvec;

use super::Parser;
use super::attributes::string;
use crate::error::{Result, ensure, invalid};
use crate::location::Source;
use crate::tree::{Attribute, Block, Operation, Type};

impl<'a> Parser<'a> {
    pub(super) fn module(&mut self, op: &mut Operation<'a>) -> Result<()> {
        if self.input.at("@") {
            op.attributes.push(("sym_name".into(), string(self.input.symbol()?)));
        }
        self.keyword_attributes(op)?;
        op.regions.push(self.region(Vec::new())?);
        Ok(())
    }

    fn keyword_attributes(&mut self, op: &mut Operation<'a>) -> Result<()> {
        if self.input.eat_word("attributes") { self.attributes(&mut op.attributes) } else { Ok(()) }
    }

    pub(super) fn function(&mut self, op: &mut Operation<'a>) -> Result<()> {
        if !self.input.at("@") && !["public", "private", "nested"].iter().any(|word| self.input.eat_word(word)) {
            return Err(self.input.expected("the name of a function"));
        }
        op.attributes.push(("sym_name".into(), string(self.input.symbol()?)));
        let (arguments, annotations): (Vec<_>, Vec<_>) =
            self.list("(", ")", Self::annotated)?.into_iter().map(|(name, ty, notes)| ((name, ty), notes)).unzip();
        let results = match (self.input.eat("->"), self.input.at("(")) {
            (true, true) => self.list("(", ")", |parser| parser.annotated().map(|(_, ty, notes)| (ty, notes)))?,
            (true, false) => vec![(self.ty()?, Attribute::Opaque)],
            (false, _) => Vec::new(),
        };
        let (results, result_annotations): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        op.attributes.push(("arg_attrs".into(), Attribute::Array(annotations.into())));
        op.attributes.push(("res_attrs".into(), Attribute::Array(result_annotations.into())));
        op.attributes.push(("function_type".into(), Attribute::Type(Type::function(results))));
        self.keyword_attributes(op)?;
        op.regions.push(if self.input.at("{") { self.region(arguments)? } else { Block::default() });
        Ok(())
    }

    /// An argument or a result of a function: perhaps a name, a type, and perhaps attributes.
    fn annotated(&mut self) -> Result<(&'a str, Type, Attribute<'a>)> {
        let mut name = "";
        if self.input.at("%") {
            name = self.input.value_name()?;
            self.input.expect(":")?;
        }
        let ty = self.ty()?;
        let annotations = if self.input.at("{") { self.attribute()? } else { Attribute::Opaque };
        self.trailing_location()?;
        Ok((name, ty, annotations))
    }

    /// `(%name = %value, ...) : types cond {...} do {...}`
    pub(super) fn repeat(&mut self, op: &mut Operation<'a>) -> Result<Vec<Type>> {
        let names = self.list("(", ")", |parser| {
            let name = parser.input.value_name()?;
            parser.input.expect("=")?;
            op.operands.push(parser.value()?);
            Ok(name)
        })?;
        let types = if self.input.eat(":") { self.separated(Self::ty)? } else { Vec::new() };
        self.check_operands(op, &types)?;
        self.keyword_attributes(op)?;
        for keyword in ["cond", "do"] {
            self.input.expect(keyword)?;
            op.regions.push(self.region(names.iter().copied().zip(types.iter().cloned()).collect())?);
        }
        Ok(types)
    }

    /// `(%input init: %initial), ... across dimensions = [...] : type`, with `applies op` before `across` or a
    /// `reducer` at the end.
    pub(super) fn reduce(&mut self, op: &mut Operation<'a>) -> Result<Vec<Type>> {
        let pairs = self.separated(|parser| {
            parser.input.expect("(")?;
            let input = parser.value()?;
            parser.input.expect("init")?;
            parser.input.expect(":")?;
            let initial = parser.value()?;
            parser.input.expect(")").map(|()| (input, initial))
        })?;
        op.operands = pairs.iter().map(|pair| pair.0).chain(pairs.iter().map(|pair| pair.1)).collect();
        if self.input.eat_word("applies") {
            op.regions.push(self.applied(self.types[pairs[0].1].clone())?);
        }
        self.input.expect("across")?;
        self.clause(op)?;
        self.attributes(&mut op.attributes)?;
        self.input.expect(":")?;
        let types = self.checked_signature(op)?;
        if op.regions.is_empty() {
            op.regions.push(self.reducer()?);
        }
        Ok(types)
    }

    /// The region that applies the operation whose name comes next to two scalars like `initial`.
    fn applied(&mut self, initial: Type) -> Result<Block<'a>> {
        let (line, column) = self.input.line_and_column();
        let (dialect, name) = self.input.word()?.split_once('.').ok_or_else(|| invalid!("the name has no dialect"))?;
        let scalar =
            if let Type::Tensor(ty) = initial { Type::Tensor(TensorType::scalar(ty.element)) } else { initial };
        let (arguments, results) = (self.declare([scalar.clone(), scalar.clone()]), self.declare([scalar]));
        let location = self.add_location(Source::File { file: self.origin.into(), line, column });
        self.used_locations.push(location);
        let plain = || Operation { dialect, name, location, ..Operation::default() };
        let returned = Operation { name: "return", operands: smallvec![results.start], ..plain() };
        let applied = Operation { operands: arguments.clone().collect(), results, ..plain() };
        Ok(Block { arguments, operations: vec![applied, returned] })
    }

    /// `reducer(%left: type, %right: type) ... {...}`, with a pair for each input.
    fn reducer(&mut self) -> Result<Block<'a>> {
        self.input.expect("reducer")?;
        let (mut left, mut right) = (Vec::new(), Vec::new());
        while self.input.at("(") {
            let mut pair = self.list("(", ")", Self::argument)?;
            ensure!(pair.len() == 2, "the arguments of a reducer come in pairs");
            right.extend(pair.pop());
            left.extend(pair.pop());
        }
        left.append(&mut right);
        self.region(left)
    }
}
