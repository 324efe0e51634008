//! What is said of programs that cannot be read.

use insta::assert_snapshot;

use crate::error;

/// The error of a function that has `%x: tensor<2xf32>`, and `line` as its second line.
fn error_of(line: &str) -> String {
    error(format!("func.func @main(%x: tensor<2xf32>) {{\n  {line}\n  return\n}}"))
}

#[test]
fn syntax_errors_give_their_position() {
    assert_snapshot!(error_of("%0 = stablehlo.add %x, %y : tensor<2xf32>"), @"invalid: test.mlir:2:26: %y is not defined");
    assert_snapshot!(error_of("%0 = stablehlo.add %x, %x : tensor<2xf33>"), @"invalid: test.mlir:2:40: expected a type, but found `f33>`");
    assert_snapshot!(error_of("%x = stablehlo.abs %x : tensor<2xf32>"), @"invalid: test.mlir:2:3: %x is defined twice");
    assert_snapshot!(error_of("%0 = stablehlo.constant dense<[1, 300]> : tensor<2xi8>"), @"invalid: test.mlir:2:37: 300 is not a value of type s8");
    assert_snapshot!(error_of("%0 = stablehlo.constant dense<[1, 2]> : tensor<3xi8>"), @"invalid: test.mlir:2:38: the list has 2 entries, but its type needs 3");
    assert_snapshot!(error("func.func @main() {"), @"invalid: test.mlir:1:20: expected an operation, but the text ends");
    assert_snapshot!(error(""), @"invalid: test.mlir: there is no function @main");
    assert_snapshot!(error([0xff, 0xfe]), @"invalid: test.mlir: this is neither MLIR bytecode nor UTF-8 text");
    assert!(error("HloModule jit_f").contains("this is XLA's HLO, not StableHLO"));
}

#[test]
fn declared_types_are_checked() {
    assert_snapshot!(error_of("%0 = stablehlo.add %x, %x : tensor<3xf32>"), @"invalid: test.mlir:2:3: in stablehlo.add: the results are (f32[2]), but are declared as (f32[3])");
    assert_snapshot!(error_of("%0 = stablehlo.xor %x, %x : tensor<2xf32>"), @"invalid: test.mlir:2:3: in stablehlo.xor: xor(f32[2], f32[2]): it is not defined on f32");
    assert_snapshot!(error_of("%0 = stablehlo.abs %x : (tensor<2xi32>) -> tensor<2xi32>"), @"invalid: test.mlir:2:27: the operands are (f32[2]), but are declared as (s32[2])");
    assert_snapshot!(error("func.func @main(%x: tensor<f32>) -> tensor<i32> { return %x : tensor<f32> }"), @"invalid: test.mlir:1:1: in @main: the returned values are (f32[]), but are declared as (s32[])");
}

#[test]
fn a_malformed_ragged_dot_is_refused() {
    for ([lhs, rhs, sizes], attributes, reason) in [
        (["4xf32", "2x4x3xf32", "2xi32"], "", "the left operand must be a matrix"),
        (["5x4xf32", "4xf32", "2xi32"], "", "a batch of matrices"),
        (["5x4xf32", "2x4x3xf32", "2xf32"], "", "the sizes must be a vector of integers"),
        (["5x4xf32", "2x4x3xf32", "3xi32"], "", "must have 3 matrices"),
        (["5x4xf32", "2x6x3xf32", "2xi32"], "", "the contracted sizes differ"),
        (["5x4xf32", "2x4x3xf32", "2xi32"], r#"{backend_config = {precision = "low"}}"#, "its precision must be"),
    ] {
        let message = error(format!(
            "func.func @main(%x: tensor<{lhs}>, %w: tensor<{rhs}>, %s: tensor<{sizes}>) {{
            %y = stablehlo.custom_call @ferrox.ragged_dot(%x, %w, %s) {attributes}
                : (tensor<{lhs}>, tensor<{rhs}>, tensor<{sizes}>) -> tensor<5x3xf32>
            return }}"
        ));
        assert!(message.starts_with("invalid") && message.contains(reason), "{message}");
    }
}

#[test]
fn a_malformed_foreign_call_is_refused() {
    let alias = |fields: &str| format!("output_operand_aliases = [#stablehlo.output_operand_alias<{fields}>]");
    for (attributes, reason) in [
        ("api_version = 7 : i32".into(), "must be from 1 to 4"),
        (r#"api_version = 4 : i32, backend_config = "x""#.into(), "must be a dictionary"),
        ("operand_layouts = [dense<1> : tensor<1xindex>]".into(), "must list its array's axes once"),
        ("result_layouts = [dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>]".into(), "must have 1 entries"),
        (alias("output_tuple_indices = [], operand_index = 1"), "must name an operand and a result"),
        (alias("output_tuple_indices = [1], operand_index = 0"), "must name an operand and a result"),
        ("backend_config = {a = {b = f32}}".into(), "attribute a: attribute b: it must be a number"),
        ("backend_config = {a = [1, 2.0]}".into(), "differ in type"),
        ("backend_config = {a = dense<0> : tensor<1099511627776xi8>}".into(), "more than the limit"),
        ("called_computations = [@main]".into(), "only XLA can give a handler a computation"),
    ] {
        let call = format!("%0 = stablehlo.custom_call @f(%x) {{{attributes}}} : (tensor<2xf32>) -> tensor<2xf32>");
        let message = error_of(&call);
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn what_is_not_supported_is_named() {
    assert_snapshot!(
        error_of(r#"%0 = stablehlo.custom_call @ferrox.magic(%x) : (tensor<2xf32>) -> tensor<f32> loc("jit(f)/g"("a.py":7:2))"#),
        @r#"unsupported: a.py:7:2 (jit(f)/g): in stablehlo.custom_call(f32[2]) -> (f32[]): the custom call "ferrox.magic" is not supported by this release: upgrade Ferrox"#
    );
    assert_snapshot!(error_of("%0 = math.sinh %x : tensor<2xf32>"), @"unsupported: test.mlir:2:3: in math.sinh(f32[2]) -> (f32[2]): the operation is not supported");
    assert_snapshot!(error_of("%0 = stablehlo.abs %x : (tensor<2xf32>) -> tensor<?xf32>"), @"unsupported: test.mlir:2:3: in stablehlo.abs(f32[2]) -> (f32[?]): dynamic shapes, such as f32[?], are not supported");
    assert_snapshot!(
        error_of("%0 = stablehlo.uniform_quantize %x : (tensor<2xf32>) -> tensor<2x!quant.uniform<i8:f32, 0.1:3>>"),
        @"unsupported: test.mlir:2:3: in stablehlo.uniform_quantize(f32[2]) -> (quantised[2]): the type quantised[2] is not supported"
    );
    assert_snapshot!(error_of("call @main(%x) : (tensor<2xf32>) -> ()"), @"unsupported: test.mlir:2:3: in func.call(f32[2]) -> (): @main calls itself, and recursion is not supported");
    assert_snapshot!(error("module attributes {mhlo.num_replicas = 4 : i32} {}"), @"unsupported: test.mlir: the program has 4 replicas, and only partitions are supported");
    assert_snapshot!(error(b"ML\xefR\x0f"), @"unsupported: test.mlir: MLIR bytecode of version 7 is not supported, only of 6");
}
