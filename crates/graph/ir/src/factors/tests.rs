use smallvec::smallvec;

use super::*;
use crate::{BinaryOp, Builder, Dims, ElementType, Precision, Region, TensorType, region};

fn floats(dims: &[usize]) -> TensorType {
    TensorType::new(ElementType::F32, dims)
}

fn indices(dims: &[usize]) -> TensorType {
    TensorType::new(ElementType::I32, dims)
}

fn sum() -> Region {
    Monoid { op: BinaryOp::Add, element: ElementType::F32 }.region()
}

/// The op as an einsum, and then each factor's size, with `+` if it is reduced and `@` if it is indexed.
fn einsum(op: Op, operands: &[TensorType]) -> String {
    let (mut b, operands) = Builder::with_parameters(operands.iter().cloned());
    let result = b.op(op, &operands);
    let node = b.producer(result);
    let factors = ('a'..).zip(Factor::all_of(&b, node)).collect_vec();
    let letters = |place: ArrayAxis| {
        let letters = factors.iter().filter(|(_, factor)| factor.axes.contains(&place)).map(|&(letter, _)| letter);
        letters.pad_using(1, |_| '_').collect::<String>()
    };
    let arrays =
        operands.iter().copied().chain(node.results()).enumerate().map(|(array, value)| {
            format!("({})", (0..b.ty(value).rank()).map(|axis| letters((array, axis))).join(","))
        });
    let arrays = arrays.collect_vec();
    let mut sizes = factors.iter().map(|(letter, factor)| match factor.kind {
        Parallel => format!("{letter}={}", factor.size),
        Reduced => format!("{letter}={}+", factor.size),
        Indexed => format!("{letter}={}@", factor.size),
    });
    format!("{} -> {}; {}", arrays[..operands.len()].concat(), arrays[operands.len()..].concat(), sizes.join(" "))
}

#[test]
fn a_matmul_reduces_its_k_dimension() {
    let dot = Dot {
        lhs_batch: smallvec![1],
        rhs_batch: smallvec![0],
        lhs_contracting: smallvec![2],
        rhs_contracting: smallvec![1],
        precision: Precision::Highest,
        result: ElementType::F32,
    };
    let found = einsum(Op::Dot(dot.into()), &[floats(&[8, 2, 4]), floats(&[2, 4, 6])]);
    assert_eq!(found, "(b,a,d)(a,d,c) -> (a,b,c); a=2 b=8 c=6 d=4+");
}

#[test]
fn a_ragged_dot_indexes_its_groups_and_its_ragged_dimension() {
    let found = |ragged, matrices| {
        let dot = crate::RaggedDot { ragged, precision: Precision::Highest, result: ElementType::F32 };
        let offsets = TensorType::new(ElementType::I32, &[4]);
        einsum(Op::RaggedDot(dot), &[floats(&[1, 8, 4]), floats(&[matrices, 4, 6]), offsets])
    };
    assert_eq!(found(crate::Ragged::Rows, 3), "(_,b,d)(a,d,c)(_) -> (_,b,c); a=3@ b=8@ c=6 d=4+");
    assert_eq!(found(crate::Ragged::Contraction, 1), "(_,b,d)(_,d,c)(_) -> (a,b,c); a=3@ b=8 c=6 d=4@");
}

#[test]
fn a_reduction_renumbers_the_axes_that_it_keeps() {
    let found = einsum(Op::Reduce { axes: smallvec![1], body: sum() }, &[floats(&[2, 3, 4]), floats(&[])]);
    assert_eq!(found, "(a,b,c)() -> (a,c); a=2 b=3+ c=4");
}

#[test]
fn a_reshape_splits_axes_into_common_factors() {
    let reshape = |from: &[usize], to: &[usize]| einsum(Op::Reshape(Dims::from_slice(to)), &[floats(from)]);
    assert_eq!(reshape(&[8, 6], &[2, 4, 1, 6]), "(ab,c) -> (a,b,_,c); a=2 b=4 c=6");
    assert_eq!(reshape(&[8, 2], &[2, 8]), "(ab,c) -> (a,bc); a=2 b=4 c=2");
    assert_eq!(reshape(&[4, 6, 5], &[6, 4, 5]), "(a,_,b) -> (a,_,b); a=2 b=5");
    assert_eq!(reshape(&[2, 0], &[3, 0]), "(_,_) -> (_,_); ");
}

#[test]
fn new_and_stretched_axes_of_a_broadcast_belong_to_the_result() {
    let found = einsum(Op::Broadcast { dims: smallvec![2, 3, 4], axes: smallvec![1, 2] }, &[floats(&[1, 4])]);
    assert_eq!(found, "(_,c) -> (a,b,c); a=2 b=3 c=4");
}

#[test]
fn a_transpose_permutes_its_factors() {
    assert_eq!(einsum(Op::Transpose(smallvec![2, 0, 1]), &[floats(&[2, 3, 4])]), "(b,c,a) -> (a,b,c); a=4 b=2 c=3");
}

#[test]
fn axes_along_which_data_moves_stay_whole() {
    assert_eq!(einsum(Op::Reverse(smallvec![1]), &[floats(&[2, 3])]), "(a,_) -> (a,_); a=2");
    assert_eq!(einsum(Op::TopK(3), &[floats(&[2, 3])]), "(a,_) -> (a,_)(a,_); a=2");
    assert_eq!(einsum(Op::Cholesky { lower: true }, &[floats(&[2, 3, 3])]), "(a,_,_) -> (a,_,_); a=2");
    assert_eq!(einsum(Op::Bitcast(ElementType::F64), &[floats(&[3, 2])]), "(a,_) -> (a); a=3");
    assert_eq!(einsum(Op::Iota { ty: floats(&[2, 3]), axis: 0 }, &[]), " -> (_,a); a=3");
    let found = einsum(Op::DynamicSlice(smallvec![2, 3]), &[floats(&[5, 3]), indices(&[]), indices(&[])]);
    assert_eq!(found, "(_,a)()() -> (_,a); a=3");
}

/// Picks rows of each matrix in a batch.
fn rows_of_batch() -> Box<Indexing> {
    Box::new(Indexing {
        window_axes: smallvec![2],
        collapsed_axes: smallvec![1],
        operand_batch_axes: smallvec![0],
        index_batch_axes: smallvec![0],
        indexed_axes: smallvec![1],
        index_vector_axis: 2,
    })
}

#[test]
fn a_gather_is_parallel_in_its_indices() {
    let gather = Op::Gather { indexing: rows_of_batch(), sizes: smallvec![1, 1, 4] };
    let found = einsum(gather, &[floats(&[2, 9, 4]), indices(&[2, 5, 1])]);
    assert_eq!(found, "(a,d,c)(a,b,_) -> (a,b,c); a=2 b=5 c=4 d=9@");
}

#[test]
fn a_scatter_reduces_its_indices_only_with_a_monoid() {
    let operands = [floats(&[2, 9, 4]), indices(&[2, 5, 1]), floats(&[2, 5, 4])];
    let scatter = |body| einsum(Op::Scatter { indexing: rows_of_batch(), unique: false, body }, &operands);
    assert_eq!(scatter(sum()), "(a,d,c)(a,b,_)(a,b,c) -> (a,d,c); a=2 b=5+ c=4 d=9@");
    let overwrite = region([floats(&[]), floats(&[])], |_, values| smallvec![values[1]]);
    assert_eq!(scatter(overwrite), "(a,c,b)(a,_,_)(a,_,b) -> (a,c,b); a=2 b=4 c=9@");
}
