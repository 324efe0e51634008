//! Finds the unsigned number by which a comparator orders its elements, if there is one.

use ferrox_ir::{BinaryOp, Builder, Direction, ElementType, Graph, Literal, Node, Op, TensorType, UnaryOp, Value};

pub struct Key {
    /// From an element of each operand to a u32 or a u64, which rises in the sorted order.
    pub function: Graph,
    /// How many low bits can differ between keys.
    pub bits: u32,
}

impl Key {
    /// The comparator must compare the same function of both sides, as integers or in the total order of floats.
    pub fn of(comparator: &Graph) -> Option<Self> {
        let Op::Compare { direction: direction @ (Direction::Lt | Direction::Gt), total_order } =
            comparator.producer(comparator.results()[0]).op
        else {
            return None;
        };
        let side: Vec<TensorType> = comparator.types(comparator.parameters()).into_iter().step_by(2).collect();
        let compared = |b: &mut Builder, lhs: &[Value], rhs: &[Value]| {
            let arguments: Vec<_> = lhs.iter().zip(rhs).flat_map(|(&lhs, &rhs)| [lhs, rhs]).collect();
            let result = b.inline(comparator, &arguments)[0];
            [0, 1].map(|side| b.producer(result).operands[side])
        };
        // A builder gives equal expressions the same value.
        let (mut b, sides) = Builder::with_parameters([&side[..], &side].concat());
        let (lhs, rhs) = sides.split_at(side.len());
        if compared(&mut b, lhs, rhs) != [compared(&mut b, lhs, lhs)[0], compared(&mut b, rhs, rhs)[0]] {
            return None;
        }

        let (mut b, element) = Builder::with_parameters(side);
        let [value, _] = compared(&mut b, &element, &element);
        let (mut key, bits) = unsigned(&mut b, value, total_order)?;
        if direction == Direction::Gt {
            key = b.unary(UnaryOp::Not, key);
        }
        Some(Self { function: b.finish(&[key]), bits })
    }

    /// The keys of a comparator that turns to each where those before it are equal, as JAX writes one.
    pub fn in_turn(comparator: &Graph) -> Option<Vec<Self>> {
        let (mut keys, mut rest) = (Vec::new(), comparator.results()[0]);
        let key_of = |comparison: Value| {
            let (mut b, sides) = Builder::with_parameters(comparator.types(comparator.parameters()));
            let mut copy = None;
            b.inline_with(comparator, &sides, |b, node, operands| {
                let results = b.push(node.op.clone(), operands);
                copy = copy.or((node.result() == comparison).then(|| results[0]));
                results
            });
            Self::of(&b.finish(&[copy?]))
        };
        while let Some((first, later)) = tie_break(comparator, rest) {
            keys.push(key_of(first)?);
            rest = later;
        }
        keys.push(key_of(rest)?);
        Some(keys)
    }
}

/// `first` and `later`, if `value` is `first | (equal & later)`, where `equal` compares what `first` does.
fn tie_break(graph: &Graph, value: Value) -> Option<(Value, Value)> {
    let both_ways = |value: Value, op: BinaryOp| {
        let node = Some(graph.producer(value)).filter(|node| node.op == Op::Binary(op));
        node.into_iter().flat_map(|node| [[0, 1], [1, 0]].map(|order| order.map(|side| node.operands[side])))
    };
    both_ways(value, BinaryOp::Or).find_map(|[first, tied]| {
        let Node { op: Op::Compare { total_order, .. }, operands, .. } = graph.producer(first) else { return None };
        let equality = Op::Compare { direction: Direction::Eq, total_order: *total_order };
        let is_equality = |node: &Node| node.op == equality && node.operands == *operands;
        let [_, later] = both_ways(tied, BinaryOp::And).find(|&[equal, _]| is_equality(graph.producer(equal)))?;
        Some((first, later))
    })
}

/// A number that orders as `value` does, and its bits.
fn unsigned(b: &mut Builder, value: Value, total_order: bool) -> Option<(Value, u32)> {
    let element = b.element(value);
    let (same_width, wide) = match element.bits() {
        _ if element == ElementType::Bool => return Some((b.convert(value, ElementType::U32), 1)),
        _ if element.is_float() && !total_order => return None,
        8 if !element.is_float() => (ElementType::U8, ElementType::U32),
        16 => (ElementType::U16, ElementType::U32),
        32 => (ElementType::U32, ElementType::U32),
        64 => (ElementType::U64, ElementType::U64),
        _ => return None,
    };
    let node = b.producer(value);
    let mask = node.operands.iter().filter(|_| node.op == Op::Binary(BinaryOp::And)).find_map(|&side| b.splat(side));
    let mask = mask.map(|mask| mask.integer_at(0)).filter(|&mask| mask > 0);
    let bits = b.bitcast(value, same_width);
    let bits = b.convert(bits, wide);
    if let Some(mask) = mask {
        return Some((bits, mask.ilog2() + 1));
    }
    let sign = b.constant(Literal::integer(wide, 1 << (element.bits() - 1)));
    let flipped = b.xor(bits, sign);
    let key = if element.is_float() {
        let (is_positive, inverted) = (b.compare(Direction::Lt, bits, sign), b.unary(UnaryOp::Not, bits));
        let all = b.constant(Literal::integer(wide, (1 << element.bits()) - 1));
        let inverted = if same_width == wide { inverted } else { b.and(inverted, all) };
        b.select(is_positive, flipped, inverted)
    } else if element.is_signed() {
        flipped
    } else {
        bits
    };
    Some((key, element.bits()))
}
