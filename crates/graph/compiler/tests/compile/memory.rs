use crate::{arena_bytes, compile, kinds};

fn update(attributes: &str, source: &str) -> String {
    format!(
        "(%x: <4096xf32> {attributes}, %new: <4096xf32>, %at: <i32>) -> <4096xf32> {{
        %piece = s.slice {source} [0:2048] : (<4096xf32>) -> <2048xf32>
        %y = s.dynamic_update_slice %x, %piece, %at : (<4096xf32>, <2048xf32>, <i32>) -> <4096xf32>
        return %y : <4096xf32> }}"
    )
}

const DONATED: &str = "{tf.aliasing_output = 0 : i32}";

#[test]
fn only_a_donated_argument_is_updated_without_a_copy() {
    assert_eq!(kinds(&compile(&update("", "%new"))), ["copy", "kernel"]);
    let program = compile(&update(DONATED, "%new"));
    assert_eq!((kinds(&program), program.results[0].allocation), (vec!["kernel"], 0));
}

#[test]
fn an_update_that_reads_its_own_target_reads_it_first() {
    let program = compile(&update(DONATED, "%x"));
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel", "kernel"], 2048 * 4));
}

#[test]
fn carries_that_change_places_are_not_copied_inside_the_loop() {
    let program = compile(
        "(%x: <4000000xf32>) -> <4000000xf32> {
        %c0 = s.constant dense<0> : <i32>
        %r:3 = s.while(%i = %c0, %old = %x, %now = %x) : <i32>, <4000000xf32>, <4000000xf32>
        cond {
            %n = s.constant dense<100> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        } do {
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %mirrored = s.reverse %now, dims = [0] : <4000000xf32>
            %new = s.add %old, %mirrored : <4000000xf32>
            s.return %next, %now, %new : <i32>, <4000000xf32>, <4000000xf32>
        }
        return %r#2 : <4000000xf32> }",
    );
    assert_eq!(kinds(&program), ["copy", "copy", "repeat", "kernel", "kernel"]);
}
