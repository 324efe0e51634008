use insta::assert_snapshot;

/// The collectives that each of four devices takes part in, the results' parts, and what was gathered for want of a
/// rule. `text` is as for [`crate::module`], and `![...]!` is a sharding on a mesh whose axes are `a` and `b`.
fn traffic(text: &str) -> String {
    let text = crate::expanded(text).replace("![", "{sdy.sharding = #sdy.sharding<@m, [").replace("]!", "]>}");
    let text = format!(
        "module attributes {{mhlo.num_partitions = 4 : i32}} {{ sdy.mesh @m = <[\"a\"=2, \"b\"=2]> func.func @main{text} }}"
    );
    let module = ferrox_partition::partition(ferrox_stablehlo::read(text.as_bytes(), "test").unwrap()).unwrap();
    let exchanges = module.main.nodes().filter_map(|(_, node)| match &node.op {
        ferrox_ir::Op::Call(routine) if !node.operands.is_empty() => Some(routine.to_string()),
        _ => None,
    });
    let results = module.main.results().iter().map(|&result| format!("gives {}", module.main.ty(result)));
    let gathered = module.partitioning.iter().flat_map(|by| &by.gathered).map(|op| format!("gathers for {op}"));
    exchanges.chain(results).chain(gathered).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_pair_of_layers_cut_along_their_width_needs_one_reduction() {
    assert_snapshot!(traffic(r#"(%x: <8x16xf32>, %up: <16x64xf32> ![{}, {"a", "b"}]!, %down: <64x16xf32> ![{"a", "b"}, {}]!) -> <8x16xf32> {
        %h = s.dot_general %x, %up, contracting_dims = [1] x [0] : (<8x16xf32>, <16x64xf32>) -> <8x64xf32>
        %t = s.tanh %h : <8x64xf32>
        %y = s.dot_general %t, %down, contracting_dims = [1] x [0] : (<8x64xf32>, <64x16xf32>) -> <8x16xf32>
        return %y : <8x16xf32> }"#), @r"
    all-reduce f32[128] among [[0, 1, 2, 3]]
    gives f32[8,16]
    ");
}

#[test]
fn a_sharded_weight_is_gathered_and_its_gradient_scattered() {
    assert_snapshot!(traffic(r#"(%x: <512x16xf32> ![{"a"}, {}]!, %w: <16x32xf32> ![{"a"}, {}]!) -> <16x32xf32> {
        %y = s.dot_general %x, %w, contracting_dims = [1] x [0] : (<512x16xf32>, <16x32xf32>) -> <512x32xf32>
        %g = s.dot_general %x, %y, contracting_dims = [0] x [0] : (<512x16xf32>, <512x32xf32>) -> <16x32xf32>
        %new = s.subtract %w, %g : <16x32xf32>
        return %new : <16x32xf32> }"#), @r"
    all-gather f32[256] among [[0, 2], [1, 3]]
    reduce-scatter f32[256] among [[0, 2], [1, 3]]
    gives f32[8,32]
    ");
}

#[test]
fn independent_reductions_share_a_collective() {
    assert_snapshot!(traffic(r#"(%x: <8x3xf32> ![{"b"}, {}]!, %y: <8x5xf32> ![{"b"}, {}]!) -> (<3xf32>, <5xf32>) {
        %zero = s.constant dense<0.0> : <f32>
        %p = s.reduce(%x init: %zero) applies s.add across dimensions = [0] : (<8x3xf32>, <f32>) -> <3xf32>
        %q = s.reduce(%y init: %zero) applies s.add across dimensions = [0] : (<8x5xf32>, <f32>) -> <5xf32>
        return %p, %q : <3xf32>, <5xf32> }"#), @r"
    all-reduce f32[3] f32[5] among [[0, 1], [2, 3]]
    gives f32[3]
    gives f32[5]
    ");
}

#[test]
fn partial_results_are_added_before_they_are_reduced() {
    assert_snapshot!(traffic(r#"(%x: <8x3xf32> ![{"b"}, {}]!, %y: <8x3xf32> ![{"b"}, {}]!) -> <3x3xf32> {
        %p = s.dot_general %x, %x, contracting_dims = [0] x [0] : (<8x3xf32>, <8x3xf32>) -> <3x3xf32>
        %q = s.dot_general %x, %y, contracting_dims = [0] x [0] : (<8x3xf32>, <8x3xf32>) -> <3x3xf32>
        %sum = s.add %p, %q : <3x3xf32>
        return %sum : <3x3xf32> }"#), @r"
    all-reduce f32[9] among [[0, 1], [2, 3]]
    gives f32[3,3]
    ");
}

#[test]
fn a_cut_moves_to_another_axis_without_a_gather() {
    assert_snapshot!(traffic(r#"(%x: <8x8xf32> ![{"a", "b"}, {}]!) -> (<8x8xf32> ![{}, {"a", "b"}]!) {
        return %x : <8x8xf32> }"#), @r"
    all-to-all f32[4] among [[0, 1, 2, 3]]
    gives f32[8,2]
    ");
}

#[test]
fn an_axis_with_no_rule_is_gathered_and_reported() {
    assert_snapshot!(traffic(r#"(%x: <8x8xf32> ![{"a"}, {"b"}]!) -> <8x8xf32> {
        %y = s.reverse %x, dims = [1] : <8x8xf32>
        return %y : <8x8xf32> }"#), @r"
    all-gather f32[16] among [[0, 1], [2, 3]]
    gives f32[4,8]
    gathers for reverse(f32[8,8]) -> f32[8,8] at test:2:9
    ");
}

#[test]
fn parts_of_a_narrow_sum_stay_in_f32_until_they_are_whole() {
    assert_snapshot!(traffic(r#"(%x: <8x3xf16> ![{"b"}, {}]!, %y: <8x3xf16> ![{"b"}, {}]!) -> <3x3xf16> {
        %p = s.dot_general %x, %x, contracting_dims = [0] x [0] : (<8x3xf16>, <8x3xf16>) -> <3x3xf16>
        %q = s.dot_general %x, %y, contracting_dims = [0] x [0] : (<8x3xf16>, <8x3xf16>) -> <3x3xf16>
        %sum = s.add %p, %q : <3x3xf16>
        return %sum : <3x3xf16> }"#), @r"
    all-reduce f32[9] among [[0, 1], [2, 3]]
    gives f16[3,3]
    ");
}
