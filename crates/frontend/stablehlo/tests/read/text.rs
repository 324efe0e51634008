//! The syntax of text.

use std::sync::Arc;

use insta::assert_snapshot;

use crate::read;

#[test]
fn the_generic_form_is_read() {
    let source = r#"
        "builtin.module"() <{sym_name = "generic"}> ({
          "func.func"() <{arg_attrs = [{}], function_type = (tensor<2x3xf32>) -> tensor<3x2xf32>, sym_name = "f"}> ({
          ^bb0(%x: tensor<2x3xf32>):
            %0 = "stablehlo.transpose"(%x) {permutation = dense<[1, 0]> : tensor<2xi64>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
            "func.return"(%0) : (tensor<3x2xf32>) -> ()
          }) : () -> ()
        }) : () -> ()"#;
    assert_snapshot!(read(source), @r#"
    module "generic" (%0: f32[2,3]) {
      %1: f32[3,2] = transpose %0 axes=[1, 0]
      return %1
    }
    "#);
}

#[test]
fn windows_text_with_comments_and_aliases_is_read() {
    let source = "\u{feff}// Größe\r\n!v = tensor<2xf32>\r\n#axes = array<i64: 0>\r\n\
        func.func @only(%x: !v) -> !v { // a comment\r\n\
        \x20 %0 = \"stablehlo.reverse\"(%x) {dimensions = #axes} : (!v) -> !v\r\n\
        \x20 %1 = stablehlo.negate %0 : !v loc(#later)\r\n\
        \x20 return %1 : !v\r\n}\r\n\
        #later = loc(fused<\"x\">[\"neg:\"(\"f/neg\"), \"caf\\C3\\A9.py\":3:1])";
    assert_snapshot!(format!("{:#}", read(source).main), @r#"
    (%0: f32[2]) {
      %1: f32[2] = reverse %0 axes=[0]  // "test.mlir:5:3"
      %2: f32[2] = negate %1  // "café.py:3:1 (f/neg)"
      return %2
    }
    "#);
}

#[test]
fn equal_locations_are_shared() {
    let module = read(
        r#"func.func @main(%x: tensor<f32>) -> tensor<f32> {
          %0 = stablehlo.sine %x : tensor<f32> loc("f"(callsite("a.py":1:2 at "b.py":3:4)))
          %1 = stablehlo.tanh %0 : tensor<f32> loc("f"(callsite("a.py":1:2 at "c.py":5:6)))
          return %1 : tensor<f32>
        }"#,
    );
    let locations: Vec<_> = module.main.nodes().filter_map(|(_, node)| node.location.clone()).collect();
    assert!(Arc::ptr_eq(&locations[0], &locations[1]));
}

#[test]
fn the_arguments_of_a_reducer_are_printed_in_pairs() {
    let source = "
        func.func @main(%x: tensor<4xf32>, %y: tensor<4xi32>, %a: tensor<f32>, %b: tensor<i32>) -> tensor<i32> {
          %0:2 = stablehlo.reduce(%x init: %a), (%y init: %b) across dimensions = [0]
            : (tensor<4xf32>, tensor<4xi32>, tensor<f32>, tensor<i32>) -> (tensor<f32>, tensor<i32>)
          reducer(%x0: tensor<f32>, %x1: tensor<f32>) (%y0: tensor<i32>, %y1: tensor<i32>) {
            stablehlo.return %x1, %y0 : tensor<f32>, tensor<i32>
          }
          return %0#1 : tensor<i32>
        }";
    assert_snapshot!(read(source), @r#"
    module "main" (%0: f32[4], %1: s32[4], %2: f32[], %3: s32[]) {
      %4: f32[], %5: s32[] = reduce %0, %1, %2, %3 axes=[0] (%0: f32[], %1: s32[], %2: f32[], %3: s32[]) {
        return %2, %1
      }
      return %5
    }
    "#);
}

#[test]
fn shardy_means_nothing_on_one_device() {
    let source = r#"
        sdy.mesh @mesh = <["x"=1]> {stablehlo.mesh = {axes = []}}
        func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
          %0 = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{}]>]
              manual_axes={"x"} (%part: tensor<2xf32>) {
            %1 = "stablehlo.all_gather"(%part) {all_gather_dim = 0, replica_groups = dense<0> : tensor<1x1xi64>}
              : (tensor<2xf32>) -> tensor<2xf32>
            sdy.return %1 : tensor<2xf32>
          } : (tensor<2xf32>) -> tensor<2xf32>
          %2 = stablehlo.custom_call @Sharding(%0) {mhlo.sharding = "{replicated}"} : (tensor<2xf32>) -> tensor<2xf32>
          return %2 : tensor<2xf32>
        }"#;
    assert_eq!(read(source).main.nodes().len(), 1);
}
