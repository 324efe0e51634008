//! The kernel IR's text form.

use std::fmt::{self, Formatter};

use itertools::Itertools;

use crate::{Address, Array, Expr, Kernel, Statement, Type};

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let buffers = self.buffers.iter().enumerate().map(|(i, b)| format!("g{i}: {:?} {:?}", b.access, b.storage));
        writeln!(f, "kernel {}({}) threads={} {{", self.name, buffers.format(", "), self.threads)?;
        for (index, array) in self.shared.iter().enumerate() {
            writeln!(f, "  shared s{index}: {:?}[{}]", array.storage, array.length)?;
        }
        self.specialisation.iter().try_for_each(|specialisation| writeln!(f, "  {specialisation:?}"))?;
        self.write_block(f, &self.body, 2)?;
        write!(f, "}}")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.array {
            Array::Global(array) => write!(f, "g{array}[{}{:+}]", self.index, self.offset),
            Array::Shared(array) => write!(f, "s{array}[{}{:+}]", self.index, self.offset),
        }
    }
}

impl Kernel {
    fn write_block(&self, f: &mut Formatter<'_>, block: &[Statement], indent: usize) -> fmt::Result {
        let nested = |f: &mut Formatter<'_>, block: &[Statement]| {
            writeln!(f, " {{")?;
            self.write_block(f, block, indent + 2)?;
            write!(f, "{:indent$}}}", "")
        };
        for statement in block {
            write!(f, "{:indent$}{}", "", self.first_line(statement))?;
            match statement {
                Statement::Loop(body) => nested(f, body)?,
                Statement::If { then, otherwise, .. } => {
                    nested(f, then)?;
                    if !otherwise.is_empty() {
                        write!(f, " else").and_then(|()| nested(f, otherwise))?;
                    }
                }
                _ => {}
            }
            writeln!(f)?;
        }
        Ok(())
    }

    /// A statement without the blocks inside it. The statement need not be valid.
    pub(crate) fn first_line(&self, statement: &Statement) -> impl fmt::Display {
        fmt::from_fn(move |f| match statement {
            Statement::Let(result, expr) => match self.registers.get(*result) {
                Some(&ty) => write!(f, "{result}: {ty:?} = {}", expr_text(expr, ty)),
                None => write!(f, "{result} = {expr:?}"),
            },
            Statement::Assign(variable, value) => write!(f, "{variable} <- {value}"),
            Statement::Load(results, address) => write!(f, "{} = {address}", results.iter().format(", ")),
            Statement::Store(address, values) => write!(f, "{address} <- {}", values.iter().format(", ")),
            Statement::Atomic(op, address, value) => write!(f, "atomic {op:?} {address} <- {value}"),
            Statement::Prefetch(address) => write!(f, "prefetch {address}"),
            Statement::Ballot { result, condition } => write!(f, "{result} = Ballot {condition}"),
            Statement::Shuffle { result, value, mask } => write!(f, "{result} = Shuffle {value} xor {mask}"),
            Statement::Mma(mma) => {
                write!(f, "{} = Mma {:?} {}", mma.result.iter().format(", "), mma.input, mma.operands().format(", "))
            }
            Statement::ShuffleFrom { result, value, lane } => write!(f, "{result} = Shuffle {value} from {lane}"),
            Statement::Tile(statement) => write!(f, "{statement:?}"),
            Statement::Warp(statement) => write!(f, "{statement:?}"),
            Statement::Barrier => write!(f, "barrier"),
            Statement::WarpBarrier => write!(f, "warp barrier"),
            Statement::BreakIf(condition) => write!(f, "break if {condition}"),
            Statement::Loop(_) => write!(f, "loop"),
            Statement::If { condition, .. } => write!(f, "if {condition}"),
        })
    }
}

fn expr_text(expr: &Expr, ty: Type) -> String {
    let name = match (*expr, ty) {
        (Expr::Constant(bits), Type::F32) => return format!("{:?}", f32::from_bits(bits as u32)),
        (Expr::Constant(bits), Type::F64) => return format!("{:?}", f64::from_bits(bits)),
        (Expr::Constant(bits), Type::I32) => return (bits as i32).to_string(),
        (Expr::Constant(bits), _) => return (bits as i64).to_string(),
        (Expr::Thread | Expr::Block | Expr::Scalar(_), _) => return format!("{expr:?}"),
        (Expr::Copy(value), _) => return value.to_string(),
        (Expr::Unary(op, _), _) => format!("{op:?}"),
        (Expr::Binary(op, ..), _) => format!("{op:?}"),
        (Expr::Compare(comparison, ..), _) => format!("{comparison:?}"),
        (Expr::Fragment(input, ..), _) => format!("Fragment {input:?}"),
        (Expr::Fma(..), _) => "Fma".into(),
        (Expr::Select(..), _) => "Select".into(),
        (Expr::Convert { signed, .. }, _) => if signed { "Convert" } else { "ConvertUnsigned" }.into(),
        (Expr::Bitcast(_), _) => "Bitcast".into(),
    };
    format!("{name} {}", expr.operands().iter().format(", "))
}
