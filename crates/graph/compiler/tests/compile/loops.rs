use crate::{after, compile, kinds};

/// Halves elements while any is above 1. Under `vmap`, `next` leaves alone those that are done.
fn halving(next: &str) -> String {
    let test = "%one = s.constant dense<1.0> : <100000xf32>
        %above = s.compare GT, %v, %one : (<100000xf32>, <100000xf32>) -> <100000xi1>";
    format!(
        "(%x: <100000xf32>) -> <100000xf32> {{
        %r = s.while(%v = %x) : <100000xf32>
        cond {{ {test}
            %no = s.constant dense<false> : <i1>
            %any = s.reduce(%above init: %no) applies s.or across dimensions = [0] : (<100000xi1>, <i1>) -> <i1>
            s.return %any : <i1>
        }} do {{ {test}
            %half = s.constant dense<0.5> : <100000xf32>
            %halved = s.multiply %v, %half : <100000xf32>
            %frozen = s.select %above, %halved, %v : <100000xi1>, <100000xf32>
            s.return {next} : <100000xf32>
        }}
        return %r : <100000xf32> }}"
    )
}

#[test]
fn each_slice_of_a_vmapped_while_gets_a_thread_and_stops_by_itself() {
    let graph = after("loops", &halving("%frozen"));
    assert!(graph.contains("grid=[100000] threads=1") && !graph.contains("select"), "{graph}");
    assert_eq!(kinds(&compile(&halving("%frozen"))), ["kernel"]);
}

#[test]
fn slices_that_go_on_until_the_last_is_done_are_not_independent() {
    assert!(kinds(&compile(&halving("%halved"))).contains(&"while"));
}

/// [`halving`] as Equinox writes it, with a carried test and a counter for the whole batch. It returns `%r#{result}`.
fn halving_with_a_counter(result: usize) -> String {
    let ty = ["<i32>", "MASK", "VECTOR"][result];
    let text = format!(
        "(%x: VECTOR, %limit: <i32>) -> {ty} {{
        %one = s.constant dense<1.0> : VECTOR
        %c0 = s.constant dense<0> : <i32>
        %first = s.compare GT, %x, %one : (VECTOR, VECTOR) -> MASK
        %r:3 = s.while(%i = %c0, %p = %first, %v = %x) : <i32>, MASK, VECTOR
        cond {{
            %above = s.compare GT, %v, %one : (VECTOR, VECTOR) -> MASK
            %no = s.constant dense<false> : <i1>
            %any = s.reduce(%above init: %no) applies s.or across dimensions = [0] : (MASK, <i1>) -> <i1>
            %is_early = s.compare LT, %i, %limit : (<i32>, <i32>) -> <i1>
            %both = s.and %any, %is_early : <i1>
            s.return %both : <i1>
        }} do {{
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %half = s.constant dense<0.5> : VECTOR
            %halved = s.multiply %v, %half : VECTOR
            %above = s.compare GT, %halved, %one : (VECTOR, VECTOR) -> MASK
            %still = s.and %p, %above : MASK
            %frozen = s.select %p, %halved, %v : MASK, VECTOR
            s.return %next, %still, %frozen : <i32>, MASK, VECTOR
        }}
        return %r#{result} : {ty} }}"
    );
    text.replace("MASK", "<100000xi1>").replace("VECTOR", "<100000xf32>")
}

#[test]
fn a_loop_that_freezes_by_a_carried_test_is_sliced_too() {
    assert!(after("loops", &halving_with_a_counter(2)).contains("grid=[100000] threads=1"));
}

fn powers(size: usize) -> String {
    let ty = format!("<{size}x{size}xf32>");
    format!(
        "(%x: {ty}) -> {ty} {{
        %c0 = s.constant dense<0> : <i32>
        %r:2 = s.while(%i = %c0, %m = %x) : <i32>, {ty}
        cond {{
            %n = s.constant dense<1000> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        }} do {{
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %square = s.dot_general %m, %m, contracting_dims = [1] x [0] : ({ty}, {ty}) -> {ty}
            s.return %next, %square : <i32>, {ty}
        }}
        return %r#1 : {ty} }}"
    )
}

#[test]
fn a_loop_of_small_matmuls_runs_in_one_block_and_a_loop_of_large_ones_does_not() {
    let program = compile(&powers(8));
    assert_eq!(kinds(&program), ["kernel"]);
    assert!(program.kernels[0].ir.threads >= 32);
    assert_eq!(kinds(&compile(&powers(1024))), ["copy", "repeat", "gemm", "gemm"]);
}

#[test]
fn a_short_body_takes_in_its_condition_and_runs_several_times_for_each_test() {
    let text = compile(&halving("%halved")).to_string();
    let (_, inside) = text.split_once("while").unwrap();
    assert!(inside.contains("No thunks.\n  --") && inside.contains("repeat") && !inside.contains("copy"), "{text}");
}

#[test]
fn each_loop_is_described_with_the_reason_for_a_slower_form() {
    let described = |text: &str| compile(text).remarks.remove(0).text;
    assert_eq!(described(&halving("%frozen")), "one kernel, with 100000 slices of 1 thread");
    assert!(described(&powers(512)).starts_with("not one kernel, because it has no independent slices"));
}

#[test]
fn one_kernel_makes_the_small_copies_of_an_iteration() {
    let text = "(%x: <3xf32>, %y: <3xf32>, %z: <3xf32>, %m: <2048x2048xf32>, %n: <i32>) -> (<3xf32>, <2048x2048xf32>) {
        %c0 = s.constant dense<0> : <i32>
        %r:5 = s.while(%i = %c0, %a = %x, %b = %y, %c = %z, %p = %m) : <i32>, <3xf32>, <3xf32>, <3xf32>, <2048x2048xf32>
        cond {
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        } do {
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %q = s.dot_general %p, %p, contracting_dims = [1] x [0] : (<2048x2048xf32>, <2048x2048xf32>) -> <2048x2048xf32>
            s.return %next, %b, %c, %a, %q : <i32>, <3xf32>, <3xf32>, <3xf32>, <2048x2048xf32>
        }
        return %r#1, %r#4 : <3xf32>, <2048x2048xf32> }";
    let listing = compile(text).to_string();
    let (_, inside) = listing.split_once("while").unwrap();
    assert!(inside.contains("kernel copies") && !inside.contains("copy 12 bytes"), "{listing}");
}
