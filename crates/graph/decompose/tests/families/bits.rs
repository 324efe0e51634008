use ferrox_decompose::{Options, decompose};
use ferrox_ir::ElementType::{self, *};
use ferrox_ir::{Literal, Op, RngAlgorithm, TensorType};
use itertools::iproduct;

use crate::harness::*;

fn check_bits(op: Op, arguments: &[Literal]) {
    let graph = single(op, arguments);
    for (actual, expected) in outcomes(&graph, &decomposed(&graph, false), arguments) {
        assert_eq!(actual.bytes(), expected.bytes(), "{graph}");
    }
}

#[test]
fn bitcasts_between_all_widths() {
    let mut random = Random::new(0);
    let elements = ElementType::ALL.iter().filter(|element| element.bits().is_power_of_two());
    for (&from, &to, outer) in iproduct!(elements.clone(), elements, [&[][..], &[3]]) {
        let mut dims = outer.to_vec();
        dims.extend(Some((to.bits() / from.bits()) as usize).filter(|&pieces| pieces > 1));
        check_bits(Op::Bitcast(to), &[random.bits(from, &dims)]);
    }
}

#[test]
fn what_has_no_expansion_is_named() {
    let graph = single(Op::Bitcast(U2), &[Literal::integer(F6E2M3Fn, 1)]);
    let error = decompose(&graph, &Options::default()).unwrap_err();
    assert_eq!(error.to_string(), "bitcast-convert(f6e2m3fn[]): a 6-bit float cannot be cut into pieces");
}

#[test]
fn random_bits_and_their_next_state() {
    let mut random = Random::new(0);
    let shapes = [&[][..], &[0], &[1], &[9], &[3, 5, 5], &[3, 4, 2]];
    for (&algorithm, words, dims) in iproduct!(RngAlgorithm::ALL, [2, 3], shapes) {
        for element in [U32, I64, U8, F16, F64, F6E3M2Fn] {
            let about_to_carry = Literal::from_bits(TensorType::new(U64, &[words]), vec![u128::MAX - 1; words]);
            let state = if random.coin() { random.bits(U64, &[words]) } else { about_to_carry };
            check_bits(Op::RngBits { algorithm, ty: TensorType::new(element, dims) }, &[state]);
        }
    }
}
