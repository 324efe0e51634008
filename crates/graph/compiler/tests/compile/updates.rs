use crate::{after, compile, kinds};

/// A loop that carries a table of `rows` rows. `step` makes `%new` of `%table`, the counter `%i` and a `%row`.
fn over_a_table(rows: usize, step: &str) -> String {
    let table = format!("<{rows}x64xf32>");
    let step = step.replace("TABLE", &table).replace("MASK", &format!("<{rows}x64xi1>"));
    format!(
        "(%start: {table}, %row: <1x64xf32>, %n: <i32>) -> {table} {{
        %c0 = s.constant dense<0> : <i32>
        %r:2 = s.while(%i = %c0, %table = %start) : <i32>, {table}
        cond {{
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        }} do {{
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            {step}
            s.return %next, %new : <i32>, {table}
        }}
        return %r#1 : {table} }}"
    )
}

const CHOICE: &str =
    "%updated = s.dynamic_update_slice %table, %row, %i, %c0 : (TABLE, <1x64xf32>, <i32>, <i32>) -> TABLE
    %is_late = s.compare GT, %i, %c1 : (<i32>, <i32>) -> <i1>
    %mask = s.broadcast_in_dim %is_late, dims = [] : (<i1>) -> MASK
    %new = s.select %mask, %updated, %table : MASK, TABLE";

const SUM: &str = "%zeros = s.constant dense<0.0> : TABLE
    %term = s.dynamic_update_slice %zeros, %row, %i, %c0 : (TABLE, <1x64xf32>, <i32>, <i32>) -> TABLE
    %new = s.add %table, %term : TABLE";

#[test]
fn a_choice_of_an_update_is_made_within_its_window() {
    let graph = after("updates", &over_a_table(1000, CHOICE));
    assert!(graph.contains("f32[1,64] = select") && !graph.contains("f32[1000,64] = select"), "{graph}");
}

#[test]
fn a_window_that_is_much_of_its_array_is_left_alone() {
    assert!(after("updates", &over_a_table(4, CHOICE)).contains("f32[4,64] = select"));
}

#[test]
fn a_term_that_is_zero_outside_a_window_is_added_within_it() {
    let graph = after("updates", &over_a_table(1000, SUM));
    assert!(graph.contains("f32[1,64] = add") && !graph.contains("f32[1000,64] = add"), "{graph}");
}

#[test]
fn a_loop_of_such_updates_copies_its_carry_only_at_the_start() {
    for step in [CHOICE, SUM] {
        assert_eq!(kinds(&compile(&over_a_table(100_000, step))), ["copy", "kernel"]);
    }
}
