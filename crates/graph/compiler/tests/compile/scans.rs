use ferrox_program::{Program, ThunkKind};

use crate::{after, compile, kinds};

/// Scans `%xs`, and stacks and returns each new `%h`. `step` makes `%new` from `%x`, `%h` and `%w`, and `%term`,
/// which is summed.
fn scan(steps: usize, rows: usize, step: &str) -> String {
    let (stack, slice) = (format!("<{steps}x{rows}x1024xf32>"), format!("<1x{rows}x1024xf32>"));
    let step = step.replace("ROWS", &rows.to_string());
    let (state, weights) = (format!("<{rows}x1024xf32>"), "<2048x1024xf32>");
    format!(
        "(%xs: {stack}, %h0: {state}, %w: {weights}) -> ({stack}, {weights}) {{
        %c0 = s.constant dense<0> : <i32>
        %empty = s.constant dense<0.0> : {stack}
        %zeros = s.constant dense<0.0> : {weights}
        %r:4 = s.while(%i = %c0, %h = %h0, %ys = %empty, %sum = %zeros) : <i32>, {state}, {stack}, {weights}
        cond {{
            %n = s.constant dense<{steps}> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        }} do {{
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %slice = s.dynamic_slice %xs, %i, %c0, %c0, sizes = [1, {rows}, 1024]
                : ({stack}, <i32>, <i32>, <i32>) -> {slice}
            %x = s.reshape %slice : ({slice}) -> {state}
            {step}
            %y = s.reshape %new : ({state}) -> {slice}
            %stacked = s.dynamic_update_slice %ys, %y, %i, %c0, %c0 : ({stack}, {slice}, <i32>, <i32>, <i32>) -> {stack}
            %total = s.add %sum, %term : {weights}
            s.return %next, %new, %stacked, %total : <i32>, {state}, {stack}, {weights}
        }}
        return %r#2, %r#3 : {stack}, {weights} }}"
    )
}

const CELL: &str = "
    %xh = s.concatenate %x, %h, dim = 1 : (<ROWSx1024xf32>, <ROWSx1024xf32>) -> <ROWSx2048xf32>
    %gates = s.dot_general %xh, %w, contracting_dims = [1] x [0] : (<ROWSx2048xf32>, <2048x1024xf32>) -> <ROWSx1024xf32>
    %new = s.tanh %gates : <ROWSx1024xf32>
    %term = s.dot_general %xh, %new, contracting_dims = [0] x [0]
        : (<ROWSx2048xf32>, <ROWSx1024xf32>) -> <2048x1024xf32>";

/// The types of the matmuls before the loop, in it and after it.
fn matmuls(graph: &str) -> Vec<String> {
    let matmuls = graph.lines().filter(|line| line.contains("= dot") || line.contains("= repeat"));
    let summary = |line: &str| match line.contains("= repeat") {
        true => "repeat".into(),
        false => {
            format!("{}{}", if line.starts_with("    ") { "  " } else { "" }, line.split_whitespace().nth(1).unwrap())
        }
    };
    matmuls.map(summary).collect()
}

#[test]
fn only_the_recurrent_matmul_stays_in_the_loop_and_nothing_is_stacked_twice() {
    let graph = after("scans", &scan(200, 32, CELL));
    assert_eq!(matmuls(&graph), ["f32[200,32,1024]", "repeat", "  f32[32,1024]", "f32[2048,1024]"], "{graph}");
    assert_eq!(graph.matches("dynamic-update-slice").count(), 1, "{graph}");
}

#[test]
fn matmuls_are_summed_apart_only_if_they_do_not_overlap() {
    let after_the_loop = |second_start: usize| {
        let step = format!(
            "%new = s.tanh %h : <ROWSx1024xf32>
            %p = s.dot_general %x, %new, contracting_dims = [0] x [0] : (<ROWSx1024xf32>, <ROWSx1024xf32>) -> <1024x1024xf32>
            %q = s.dot_general %new, %x, contracting_dims = [0] x [0] : (<ROWSx1024xf32>, <ROWSx1024xf32>) -> <1024x1024xf32>
            %zero = s.constant dense<0.0> : <f32>
            %first = s.pad %p, %zero, low = [0, 0], high = [1024, 0], interior = [0, 0]
                : (<1024x1024xf32>, <f32>) -> <2048x1024xf32>
            %second = s.pad %q, %zero, low = [{second_start}, 0], high = [{}, 0], interior = [0, 0]
                : (<1024x1024xf32>, <f32>) -> <2048x1024xf32>
            %term = s.subtract %first, %second : <2048x1024xf32>",
            1024 - second_start
        );
        matmuls(&after("scans", &scan(200, 32, &step))).iter().filter(|line| line.starts_with("f32")).count()
    };
    assert_eq!([1024, 1023].map(after_the_loop), [2, 0]);
}

#[test]
fn matmuls_that_fill_the_device_stay_in_the_loop() {
    let graph = after("scans", &scan(4, 1024, CELL));
    assert_eq!(matmuls(&graph), ["repeat", "  f32[1024,1024]", "  f32[2048,1024]"], "{graph}");
}

#[test]
fn a_scanned_output_is_neither_filled_nor_copied() {
    let graph = after("loop-starts", &scan(200, 32, CELL));
    assert!(graph.contains("f32[200,32,1024] = undefined"), "{graph}");
}

fn first_operand_offsets(program: &Program) -> Vec<(usize, usize)> {
    let mut offsets = Vec::new();
    program.root.for_all(&mut |thunk| {
        if let ThunkKind::Call { operands, .. } = &thunk.kind {
            let lhs = operands[0];
            offsets.extend((lhs.allocation == 0).then_some((lhs.offset, lhs.bytes)));
        }
    });
    offsets
}

#[test]
fn a_library_reads_each_slice_of_a_scanned_input_where_it_lies() {
    let layer = "
        %new = s.dot_general %x, %h, contracting_dims = [1] x [1]
            : (<ROWSx1024xf32>, <ROWSx1024xf32>) -> <ROWSx1024xf32>
        %term = s.tanh %w : <2048x1024xf32>";
    let (program, bytes) = (compile(&scan(3, 1024, layer)), 4 << 20);
    assert_eq!(first_operand_offsets(&program), [(0, bytes), (bytes, bytes), (2 * bytes, bytes)], "{program}");
    assert!(!kinds(&program).contains(&"repeat"));
}
