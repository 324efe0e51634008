//! Operations that the importer expresses through others.

use ferrox_ir::{ElementType, Op, Precision};

use crate::{evaluate, read};

#[test]
fn an_if_takes_its_first_branch_when_true() {
    let source = r#"
        func.func @main() -> tensor<i32> {
          %yes = stablehlo.constant dense<true> : tensor<i1>
          %pair = stablehlo.constant dense<[5, 6, 7]> : tensor<3xi32>
          %0 = "stablehlo.if"(%yes) ({
            %1 = stablehlo.get_dimension_size %pair, dim = 0 : (tensor<3xi32>) -> tensor<i32>
            stablehlo.return %1 : tensor<i32>
          }, {
            %1 = stablehlo.dot %pair, %pair : (tensor<3xi32>, tensor<3xi32>) -> tensor<i32>
            stablehlo.return %1 : tensor<i32>
          }) : (tensor<i1>) -> tensor<i32>
          return %0 : tensor<i32>
        }"#;
    assert_eq!(evaluate(source), [[3.0]]);
    assert_eq!(evaluate(&source.replace("true", "false")), [[110.0]]);
}

#[test]
fn scalars_are_broadcast_in_clamp_select_and_map() {
    let source = r#"
        func.func @main() -> tensor<2x3xf32> {
          %x = stablehlo.constant dense<[-4.0, 0.5, 9.0]> : tensor<3xf32>
          %low = stablehlo.constant dense<-1.0> : tensor<f32>
          %high = stablehlo.constant dense<2.0> : tensor<f32>
          %no = stablehlo.constant dense<false> : tensor<i1>
          %0 = stablehlo.clamp %low, %x, %high : (tensor<f32>, tensor<3xf32>, tensor<f32>) -> tensor<3xf32>
          %1 = stablehlo.select %no, %x, %0 : tensor<i1>, tensor<3xf32>
          %2 = "stablehlo.map"(%1) ({
          ^bb0(%element: tensor<f32>):
            %3 = stablehlo.multiply %element, %high : tensor<f32>
            stablehlo.return %3 : tensor<f32>
          }) {dimensions = array<i64: 0>} : (tensor<3xf32>) -> tensor<3xf32>
          %4 = stablehlo.broadcast %2, sizes = [2] : (tensor<3xf32>) -> tensor<2x3xf32>
          return %4 : tensor<2x3xf32>
        }"#;
    assert_eq!(evaluate(source), [[-2.0, 1.0, 4.0, -2.0, 1.0, 4.0]]);
}

#[test]
fn a_reducer_may_compute_in_a_wider_type() {
    let source = r#"
        func.func @main() -> (tensor<i32>, tensor<3xi32>) {
          %x = stablehlo.constant dense<[100, 120, 110]> : tensor<3xi8>
          %y = stablehlo.constant dense<[90, 80]> : tensor<2xi8>
          %zero = stablehlo.constant dense<0> : tensor<i8>
          %0 = stablehlo.reduce(%x init: %zero) across dimensions = [0] : (tensor<3xi8>, tensor<i8>) -> tensor<i32>
          reducer(%a: tensor<i32>, %b: tensor<i32>) {
            %1 = stablehlo.add %a, %b : tensor<i32>
            stablehlo.return %1 : tensor<i32>
          }
          %2 = "stablehlo.select_and_scatter"(%x, %y, %zero) ({
          ^bb0(%a: tensor<i8>, %b: tensor<i8>):
            %1 = stablehlo.compare GE, %a, %b : (tensor<i8>, tensor<i8>) -> tensor<i1>
            stablehlo.return %1 : tensor<i1>
          }, {
          ^bb0(%a: tensor<i32>, %b: tensor<i32>):
            %1 = stablehlo.add %a, %b : tensor<i32>
            stablehlo.return %1 : tensor<i32>
          }) {window_dimensions = array<i64: 2>} : (tensor<3xi8>, tensor<2xi8>, tensor<i8>) -> tensor<3xi32>
          return %0, %2 : tensor<i32>, tensor<3xi32>
        }"#;
    assert_eq!(evaluate(source), [vec![330.0], vec![0.0, 170.0, 0.0]]);
}

#[test]
fn batch_normalisation_follows_its_formulas() {
    let source = r#"
        !full = tensor<2x1xf32>
        !each = tensor<1xf32>
        func.func @main() -> (!full, !each, !each, !full, !each, !each) {
          %x = stablehlo.constant dense<[[1.0], [3.0]]> : !full
          %cotangent = stablehlo.constant dense<[[8.0], [0.0]]> : !full
          %scale = stablehlo.constant dense<4.0> : !each
          %offset = stablehlo.constant dense<10.0> : !each
          %y, %mean, %variance = "stablehlo.batch_norm_training"(%x, %scale, %offset)
            {epsilon = 3.0 : f32, feature_index = 1} : (!full, !each, !each) -> (!full, !each, !each)
          %d:3 = "stablehlo.batch_norm_grad"(%x, %scale, %mean, %variance, %cotangent)
            {epsilon = 3.0 : f32, feature_index = 1} : (!full, !each, !each, !each, !full) -> (!full, !each, !each)
          return %y, %mean, %variance, %d#0, %d#1, %d#2 : !full, !each, !each, !full, !each, !each
        }"#;
    assert_eq!(evaluate(source), [&[8.0, 12.0][..], &[2.0], &[1.0], &[6.0, -6.0], &[-4.0], &[8.0]]);
}

#[test]
fn a_dot_is_as_precise_as_it_asks() {
    let algorithm = |ty: &str, passes: u32| {
        format!(
            "algorithm = <lhs_precision_type = {ty}, rhs_precision_type = {ty}, accumulation_type = f32,
                num_primitive_operations = {passes}>"
        )
    };
    for (clause, expected) in [
        ("precision = [HIGH, DEFAULT]".into(), (ElementType::F32, Precision::Default)),
        ("precision = [DEFAULT, HIGHEST]".into(), (ElementType::F32, Precision::Highest)),
        (algorithm("tf32", 1), (ElementType::F32, Precision::Default)),
        (algorithm("f32", 1), (ElementType::F32, Precision::Highest)),
        (algorithm("f16", 1), (ElementType::F16, Precision::Default)),
        (algorithm("bf16", 3), (ElementType::F32, Precision::Bf16x3)),
        (algorithm("tf32", 3), (ElementType::F32, Precision::Tf32x3)),
        (algorithm("f16", 3), (ElementType::F32, Precision::Highest)),
    ] {
        let graph = read(format!(
            "func.func @main(%x: tensor<4xf32>) -> tensor<f32> {{
              %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0], {clause}
                : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
              return %0 : tensor<f32>
            }}"
        ))
        .main;
        let node = graph.producer(graph.results()[0]);
        let Op::Dot(dot) = &node.op else { panic!("{graph}") };
        assert_eq!((graph.ty(node.operands[0]).element, dot.precision), expected, "{clause}");
    }
}

#[test]
fn a_reducer_may_branch() {
    let source = r#"
        !t = tensor<i32>
        func.func @main() -> !t {
          %x = stablehlo.constant dense<[1, 7, 0, 4]> : tensor<4xi32>
          %zero = stablehlo.constant dense<0> : !t
          %0 = stablehlo.reduce(%x init: %zero) across dimensions = [0] : (tensor<4xi32>, !t) -> !t
          reducer(%a: !t, %b: !t) {
            %1 = "stablehlo.case"(%b) ({
              stablehlo.return %a : !t
            }, {
              %less = stablehlo.compare LT, %a, %b : (!t, !t) -> tensor<i1>
              %2 = "stablehlo.if"(%less) ({ stablehlo.return %b : !t }, { stablehlo.return %a : !t }) : (tensor<i1>) -> !t
              stablehlo.return %2 : !t
            }) : (!t) -> !t
            stablehlo.return %1 : !t
          }
          return %0 : !t
        }"#;
    assert_eq!(evaluate(source), [[7.0]]);
}

#[test]
fn a_scatter_whose_region_reads_an_outside_array_applies_overlapping_windows_in_order() {
    let source = r#"
        func.func @main() -> tensor<5xi32> {
          %x = stablehlo.constant dense<[0, 0, 0, 0, 7]> : tensor<5xi32>
          %starts = stablehlo.constant dense<[[1], [4], [0], [1]]> : tensor<4x1xi32>
          %updates = stablehlo.constant dense<[[1, 2, 3, 4], [5, 6, 7, 8]]> : tensor<2x4xi32>
          %weights = stablehlo.constant dense<[10, 1]> : tensor<2xi32>
          %0 = "stablehlo.scatter"(%x, %starts, %updates) ({
          ^bb0(%old: tensor<i32>, %new: tensor<i32>):
            %1 = stablehlo.reshape %old : (tensor<i32>) -> tensor<1xi32>
            %2 = stablehlo.reshape %new : (tensor<i32>) -> tensor<1xi32>
            %3 = stablehlo.concatenate %1, %2, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
            %4 = stablehlo.dot %3, %weights : (tensor<2xi32>, tensor<2xi32>) -> tensor<i32>
            stablehlo.return %4 : tensor<i32>
          }) {
            scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0],
              scatter_dims_to_operand_dims = [0], index_vector_dim = 1>
          } : (tensor<5xi32>, tensor<4x1xi32>, tensor<2x4xi32>) -> tensor<5xi32>
          return %0 : tensor<5xi32>
        }"#;
    assert_eq!(evaluate(source), [[3.0, 174.0, 58.0, 0.0, 7.0]]);
}

#[test]
fn a_mapped_region_may_index_an_outside_array() {
    let source = r#"
        func.func @main() -> tensor<3xi32> {
          %x = stablehlo.constant dense<[2, 0, 9]> : tensor<3xi32>
          %table = stablehlo.constant dense<[10, 11, 12, 13]> : tensor<4xi32>
          %0 = "stablehlo.map"(%x) ({
          ^bb0(%index: tensor<i32>):
            %1 = stablehlo.dynamic_slice %table, %index, sizes = [1] : (tensor<4xi32>, tensor<i32>) -> tensor<1xi32>
            %2 = stablehlo.reshape %1 : (tensor<1xi32>) -> tensor<i32>
            stablehlo.return %2 : tensor<i32>
          }) {dimensions = array<i64: 0>} : (tensor<3xi32>) -> tensor<3xi32>
          return %0 : tensor<3xi32>
        }"#;
    assert_eq!(evaluate(source), [[12.0, 10.0, 13.0]]);
}
