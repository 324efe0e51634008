//! Moves a loop's loads of [streamed](Kernel::streamed) weights one iteration earlier.
//!
//! ```text
//! loop { w = load(i); use w; i += 1 }      =>      w = load(0); loop { use w; i += 1; if more { w = load(i) } }
//! ```
//!
//! The first loads can then be early loads. And all the loads of an iteration are in flight together, whereas the
//! assembler puts off loads whose uses follow them, to save registers. Both copies of a load write the same registers,
//! which the kernel IR does not allow, so only the writer sees the result.

use std::borrow::Cow;

use ferrox_kernel_ir::{Address, Array, Comparison, Expr, Kernel, Reg, Statement, Type, Unary};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) fn pipelined(kernel: &Kernel) -> Cow<'_, Kernel> {
    if kernel.streamed.is_empty() {
        return Cow::Borrowed(kernel);
    }
    let mut rotated = Kernel { body: Vec::new(), ..kernel.clone() };
    for statement in &kernel.body {
        let replacement = if let Statement::Loop(body) = statement { rotate(&mut rotated, body) } else { None };
        rotated.body.push(replacement.map_or_else(|| statement.clone(), Statement::Loop));
    }
    Cow::Owned(rotated)
}

/// Adds the first iteration's loads to `kernel`, whose body ends where the loop begins, and gives the loop's new body.
/// `None` unless it is a counted loop that runs at least once, with streamed loads whose addresses follow from the
/// counter.
fn rotate(kernel: &mut Kernel, body: &[Statement]) -> Option<Vec<Statement>> {
    let &[
        Statement::Let(index, Expr::Copy(counter)),
        Statement::Let(done, Expr::Compare(Comparison::Le, end, tested)),
        Statement::BreakIf(condition),
        ..,
    ] = body
    else {
        return None;
    };
    let before = || kernel.body.iter().rev();
    let constant = |wanted: Reg| {
        before().find_map(|statement| match *statement {
            Statement::Let(reg, Expr::Constant(bits)) if reg == wanted => Some(bits as i32),
            _ => None,
        })
    };
    let start = before().find_map(|statement| match *statement {
        Statement::Assign(variable, start) if variable == counter => Some(start),
        _ => None,
    })?;
    let has_one_exit = body[3..].iter().all(|statement| !matches!(statement, Statement::BreakIf(_)));
    if (tested, condition) != (index, done) || !has_one_exit || constant(start)? >= constant(end)? {
        return None;
    }

    let is_streamed = |statement: &Statement| match statement {
        Statement::Load(_, Address { array: Array::Global(buffer), .. }) => kernel.streamed.contains(buffer),
        _ => false,
    };
    if !body.iter().any(is_streamed) {
        return None;
    }
    let (loads, mut rest): (Vec<_>, Vec<_>) = body.iter().cloned().partition(is_streamed);
    let ahead = [addresses(&body[1..], &loads)?, loads].concat();
    let first = copied(kernel, &ahead, (index, start));
    kernel.body.extend(first);

    let [next, is_done, more] = [kernel.registers[index], Type::Pred, Type::Pred].map(|ty| kernel.registers.push(ty));
    let (then, arithmetic) = copied(kernel, &ahead, (index, next))
        .into_iter()
        .partition(|statement| matches!(statement, Statement::Load(..)));
    rest.extend([
        Statement::Let(next, Expr::Copy(counter)),
        Statement::Let(is_done, Expr::Compare(Comparison::Le, end, next)),
        Statement::Let(more, Expr::Unary(Unary::Not, is_done)),
    ]);
    rest.extend::<Vec<_>>(arithmetic);
    rest.push(Statement::If { condition: more, then, otherwise: Vec::new() });
    Some(rest)
}

/// The statements of `body` that compute the addresses of `loads`. `None` if one needs more than arithmetic.
fn addresses(body: &[Statement], loads: &[Statement]) -> Option<Vec<Statement>> {
    let index = |load: &Statement| if let Statement::Load(_, address) = load { Some(address.index) } else { None };
    let (mut needed, mut found) = (loads.iter().filter_map(index).collect::<FxHashSet<_>>(), Vec::new());
    for statement in body.iter().rev() {
        let results: &[Reg] = match statement {
            Statement::Let(result, expr) if needed.contains(result) && !matches!(expr, Expr::Copy(_)) => {
                needed.extend(expr.operands());
                found.push(statement.clone());
                continue;
            }
            Statement::Let(result, _)
            | Statement::Ballot { result, .. }
            | Statement::Shuffle { result, .. }
            | Statement::ShuffleFrom { result, .. } => std::slice::from_ref(result),
            Statement::Load(results, _) => results,
            Statement::Mma(mma) => &mma.result,
            _ => &[],
        };
        if results.iter().any(|result| needed.contains(result)) {
            return None;
        }
    }
    found.reverse();
    Some(found)
}

/// A copy of arithmetic and loads for another value of the loop's index. The loads keep their results.
fn copied(kernel: &mut Kernel, statements: &[Statement], index: (Reg, Reg)) -> Vec<Statement> {
    let mut renamed = FxHashMap::from_iter([index]);
    let copy = |statement: &Statement| {
        let rename = |reg| renamed.get(&reg).copied().unwrap_or(reg);
        match *statement {
            Statement::Let(result, expr) => {
                let (expr, copy) = (expr.with_operands(rename), kernel.registers.push(kernel.registers[result]));
                renamed.insert(result, copy);
                Statement::Let(copy, expr)
            }
            Statement::Load(ref results, address) => {
                Statement::Load(results.clone(), Address { index: rename(address.index), ..address })
            }
            _ => unreachable!("only arithmetic and loads are moved"),
        }
    };
    statements.iter().map(copy).collect()
}
