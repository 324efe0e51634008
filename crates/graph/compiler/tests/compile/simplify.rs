use insta::assert_snapshot;

use crate::after;

#[test]
fn arithmetic_moves_in_front_of_broadcasts_and_transposes() {
    let text = "(%x: <4xf32>, %y: <8x4xf32>) -> <4x8xf32> {
        %wide = s.broadcast_in_dim %x, dims = [0] : (<4xf32>) -> <4x8xf32>
        %root = s.sqrt %wide : <4x8xf32>
        %turned = s.transpose %y, dims = [1, 0] : (<8x4xf32>) -> <4x8xf32>
        %sum = s.add %root, %turned : <4x8xf32>
        return %sum : <4x8xf32> }";
    assert_snapshot!(after("simplify", text), @r"
    (%0: f32[4], %1: f32[8,4]) {
      %2: f32[4] = sqrt %0
      %3: f32[8,4] = broadcast %2 axes=[1]
      %4: f32[8,4] = add %3, %1
      %5: f32[4,8] = transpose %4 axes=[1, 0]
      return %5
    }
    ");
}

#[test]
fn adding_zero_to_a_float_stays_because_it_changes_negative_zero() {
    let text = "(%x: <f32>) -> <f32> {
        %zero = s.constant dense<0.0> : <f32>
        %one = s.constant dense<1.0> : <f32>
        %same = s.multiply %x, %one : <f32>
        %sum = s.add %same, %zero : <f32>
        return %sum : <f32> }";
    assert_snapshot!(after("simplify", text), @r"
    (%0: f32[]) {
      %1: f32[] = constant 0.0
      %2: f32[] = add %0, %1
      return %2
    }
    ");
}

#[test]
fn a_loop_gets_its_count_and_loses_invariant_work_and_dead_carries() {
    let text = "(%x: <8xf32>, %w: <8xf32>) -> <8xf32> {
        %c0 = s.constant dense<0> : <i32>
        %r:4 = s.while(%i = %c0, %v = %x, %fixed = %w, %dead = %x) : <i32>, <8xf32>, <8xf32>, <8xf32>
        cond {
            %n = s.constant dense<10> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        } do {
            %c3 = s.constant dense<3> : <i32>
            %next = s.add %i, %c3 : <i32>
            %scale = s.exponential %fixed : <8xf32>
            %scaled = s.multiply %v, %scale : <8xf32>
            %unused = s.add %dead, %v : <8xf32>
            s.return %next, %scaled, %fixed, %unused : <i32>, <8xf32>, <8xf32>, <8xf32>
        }
        return %r#1 : <8xf32> }";
    assert_snapshot!(after("simplify", text), @r"
    (%0: f32[8], %1: f32[8]) {
      %2: s32[] = constant 0
      %3: f32[8] = exponential %1
      %4: s32[], %5: f32[8] = repeat %2, %0, %3 count=4 (%0: s32[], %1: f32[8], %4: f32[8]) {
        %2: s32[] = constant 3
        %3: s32[] = add %0, %2
        %5: f32[8] = multiply %1, %4
        return %3, %5
      }
      return %5
    }
    ");
}

#[test]
fn a_multiplication_that_is_used_twice_forms_no_fma() {
    let text = "(%a: <f32>, %b: <f32>) -> (<f32>, <f32>) {
        %once = s.multiply %a, %a : <f32>
        %twice = s.multiply %a, %b : <f32>
        %first = s.subtract %twice, %once : <f32>
        %second = s.add %twice, %b : <f32>
        return %first, %second : <f32>, <f32> }";
    assert_snapshot!(after("form-fma", text), @r"
    (%0: f32[], %1: f32[]) {
      %2: f32[] = multiply %0, %1
      %3: f32[] = negate %0
      %4: f32[] = fma %3, %0, %2
      %5: f32[] = add %2, %1
      return %4, %5
    }
    ");
}

#[test]
fn a_sum_with_one_term_is_that_term() {
    let text = "(%label: <4xi32>, %x: <f32>) -> <4xf32> {
        %zero = s.constant dense<0.0> : <f32>
        %labels = s.broadcast_in_dim %label, dims = [0] : (<4xi32>) -> <4x90xi32>
        %classes = s.iota dim = 1 : <4x90xi32>
        %hit = s.compare EQ, %labels, %classes : (<4x90xi32>, <4x90xi32>) -> <4x90xi1>
        %wide = s.broadcast_in_dim %x, dims = [] : (<f32>) -> <4x90xf32>
        %nothing = s.constant dense<0.0> : <4x90xf32>
        %hot = s.select %hit, %wide, %nothing : <4x90xi1>, <4x90xf32>
        %sum = s.reduce(%hot init: %zero) applies s.add across dimensions = [1] : (<4x90xf32>, <f32>) -> <4xf32>
        return %sum : <4xf32> }";
    let graph = after("simplify", text);
    assert!(graph.contains("f32[4] = select") && !graph.contains("4,90"), "{graph}");
}

#[test]
fn a_transpose_that_moves_nothing_may_be_left() {
    let text = "(%x: <4xf32>) -> <4xf32> {
      %0 = s.transpose %x, dims = [0] : (<4xf32>) -> <4xf32>
      %1 = s.exponential %0 : <4xf32>
      return %1 : <4xf32>
    }";
    let options = ferrox_compiler::Options { most_rewrites: 0, ..Default::default() }.ending_with("simplify").unwrap();
    let graph = ferrox_compiler::optimise(&crate::module(text).main, &ferrox_device_model::Target::h100(), &options);
    assert!(graph.unwrap().to_string().contains("transpose"));
}
