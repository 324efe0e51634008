//! Matmuls that are large enough for the pipelined GEMM: the form that each takes, and what fuses with it.

use ferrox_device_model::Target;
use ferrox_ir::Libraries;
use ferrox_program::{AllocationKind, Program};
use itertools::Itertools;

use crate::{after, after_for, arena_bytes, compile, kinds, module};

/// A program that goes on from `%y = %x @ %w` with `body`, whose `%z` it returns. There, `<Y>` is the type of `%y`.
fn matmul([m, k, n]: [usize; 3], [operand, result]: [&str; 2], parameters: &str, body: &str, returned: &str) -> String {
    let (x, w) = (format!("<{m}x{k}x{operand}>"), format!("<{k}x{n}x{operand}>"));
    let text = format!(
        "(%x: {x}, %w: {w}{parameters}) -> {returned} {{
        %y = s.dot_general %x, %w, contracting_dims = [1] x [0] : ({x}, {w}) -> <Y>
        {body}
        return %z : {returned} }}"
    );
    text.replace("<Y>", &format!("<{m}x{n}x{result}>"))
}

fn alone(sizes: [usize; 3], elements: [&str; 2]) -> String {
    matmul(sizes, elements, "", "%z = s.reshape %y : (<Y>) -> <Y>", "<Y>")
}

fn with_epilogue(sizes: [usize; 3], elements: [&str; 2]) -> String {
    matmul(sizes, elements, "", "%z = s.abs %y : <Y>", "<Y>")
}

/// The nodes of that op, each as its operands' types and its result's: `s8[1,64,32] s8[1,32,64] -> s32[1,64,64]`.
fn nodes(graph: &str, op: &str) -> Vec<String> {
    let ty = |name: &str| {
        let definition = graph.split_once(&format!("{name}: ")).unwrap().1;
        definition.split_inclusive(']').next().unwrap()
    };
    let words = graph.lines().map(|line| line.split_whitespace().map(|word| word.trim_end_matches(',')).collect_vec());
    let node = |words: Vec<&str>| {
        let operands = words[4..].iter().filter(|word| word.starts_with('%'));
        format!("{} -> {}", operands.map(|name| ty(name)).join(" "), words[1])
    };
    words.filter(|words| words.get(3) == Some(&op)).map(node).collect()
}

/// The dots and the library's GEMMs that `select-matmul` makes.
fn forms(target: &Target, text: &str) -> [Vec<String>; 2] {
    let graph = after_for(target, "select-matmul", text);
    ["dot", "gemm"].map(|op| nodes(&graph, op))
}

fn card(name: &str) -> Target {
    Target::named(name).unwrap()
}

fn without_libraries(name: &str) -> Target {
    Target { libraries: Libraries::default(), ..card(name) }
}

fn pipelined_kernels(program: &Program) -> usize {
    program.kernels.iter().filter(|kernel| kernel.ir.specialisation.is_some()).count()
}

const LAYER: [usize; 3] = [8192, 1024, 4096];
const BF16_LAYER: &str = "bf16[1,8192,1024] bf16[1,1024,4096] -> bf16[1,8192,4096]";

#[test]
fn a_matmul_with_an_epilogue_is_generated_on_hopper() {
    assert_eq!(forms(&card("H100"), &with_epilogue(LAYER, ["bf16"; 2])), [vec![BF16_LAYER], vec![]]);
}

#[test]
fn the_library_takes_a_short_lone_matmul_and_those_of_other_cards() {
    assert_eq!(forms(&card("H100"), &alone([2048, 1024, 2048], ["bf16"; 2])).map(|nodes| nodes.len()), [0, 1]);
    for name in ["sm_80", "sm_89", "sm_100", "sm_120"] {
        assert_eq!(forms(&card(name), &with_epilogue(LAYER, ["bf16"; 2])), [vec![], vec![BF16_LAYER]], "{name}");
    }
}

#[test]
fn the_library_takes_what_the_tensor_cores_would_round() {
    let highest = with_epilogue(LAYER, ["f32"; 2]).replace("x [0]", "x [0], precision = [HIGHEST, HIGHEST]");
    for text in [highest, with_epilogue(LAYER, ["f64"; 2])] {
        assert_eq!(forms(&card("H100"), &text).map(|nodes| nodes.len()), [0, 1], "{text}");
    }
}

#[test]
fn without_a_library_every_card_with_tensor_cores_has_a_pipelined_kernel() {
    for name in ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"] {
        let target = without_libraries(name);
        let program = ferrox_compiler::compile(&module(&alone(LAYER, ["bf16"; 2])), &target).unwrap();
        assert_eq!((kinds(&program), pipelined_kernels(&program)), (vec!["kernel"], 1), "{name}");
    }
}

#[test]
fn a_long_k_is_split_into_aligned_pieces_and_a_remainder() {
    const K: usize = 100_003;
    let graph = after("select-matmul", &with_epilogue([256, K, 256], ["i8", "i32"]));
    let lhs_dims = |node: &String| -> Vec<usize> {
        node.split(['[', ']']).nth(1).unwrap().split(',').map(|size| size.parse().unwrap()).collect()
    };
    let (pieces, rest) = nodes(&graph, "dot").iter().map(lhs_dims).collect_tuple().expect(&graph);
    assert!(pieces[0] > 1 && pieces[2].is_multiple_of(16), "{graph}");
    assert_eq!((rest[0], pieces[0] * pieces[2] + rest[2]), (1, K), "{graph}");
}

#[test]
fn the_pieces_of_a_split_k_are_summed_before_they_are_rounded() {
    let [dots, _] = forms(&without_libraries("H100"), &with_epilogue([256, 100_003, 256], ["bf16"; 2]));
    assert!(dots.len() == 2 && dots.iter().all(|dot| dot.contains("-> f32[")), "{dots:?}");
}

#[test]
fn bytes_are_multiplied_by_the_tensor_cores_even_alone() {
    for name in ["sm_80", "sm_90"] {
        let expected = [vec!["s8[1,8192,1024] s8[1,1024,4096] -> s32[1,8192,4096]"], vec![]];
        assert_eq!(forms(&card(name), &alone(LAYER, ["i8", "i32"])), expected, "{name}");
    }
    assert!(forms(&card("sm_75"), &alone(LAYER, ["i8", "i32"])).iter().all(Vec::is_empty));
}

#[test]
fn fp8_is_widened_on_a_card_that_cannot_multiply_it() {
    let text = with_epilogue(LAYER, ["f8E4M3FN", "bf16"]);
    let narrow = "f8e4m3fn[1,8192,1024] f8e4m3fn[1,1024,4096] -> bf16[1,8192,4096]";
    assert_eq!(forms(&card("sm_90"), &text), [vec![narrow], vec![]]);
    assert_eq!(forms(&card("sm_80"), &text), [vec![], vec![BF16_LAYER]]);
}

#[test]
fn an_operand_that_the_tma_cannot_copy_is_stored_again() {
    let target = without_libraries("H100");
    let stored = |sizes, elements| nodes(&after_for(&target, "align", &with_epilogue(sizes, elements)), "opt-barrier");
    assert_eq!(stored(LAYER, ["bf16"; 2]), [""; 0]);
    assert_eq!(stored([8192, 1024, 4099], ["bf16"; 2]), ["bf16[1,1024,4104] -> bf16[1,1024,4104]"]);
    // Only 16-bit operands may have K as their major axis.
    assert_eq!(stored(LAYER, ["i8", "i32"]), ["s8[1,4096,1024] -> s8[1,4096,1024]"]);
    // One tile spans the rows, so each weight is read once.
    assert_eq!(stored([128, 1024, 32768], ["i8", "i32"]), [""; 0]);
}

#[test]
fn the_copy_of_an_operand_does_not_fuse_into_its_matmul() {
    let program = compile(&with_epilogue(LAYER, ["i8", "i32"]));
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"; 2], 1024 * 4096));
    assert!(program.kernels.iter().any(|kernel| kernel.ptx.as_ref().unwrap().contains("cp.async.bulk.tensor")));
}

/// The sum of `%y` along an axis, as `%z`.
fn summed(sizes: [usize; 3], axis: usize) -> String {
    let returned = format!("<{}xf32>", sizes[2 * (1 - axis)]);
    let body = format!(
        "%zero = s.constant dense<0.0> : <f32>
        %size = s.abs %y : <Y>
        %z = s.reduce(%size init: %zero) applies s.add across dimensions = [{axis}] : (<Y>, <f32>) -> {returned}"
    );
    matmul(sizes, ["bf16", "f32"], "", &body, &returned)
}

#[test]
fn a_reduction_is_cut_into_pieces_of_64() {
    let reductions = |sizes, axis| nodes(&after("split-epilogues", &summed(sizes, axis)), "reduce");
    assert_eq!(reductions(LAYER, 1), ["f32[524288,64,1] f32[] -> f32[524288,1]", "f32[8192,64] f32[] -> f32[8192]"]);
    assert_eq!(
        reductions([8200, 1024, 4096], 0),
        ["f32[129,64,4096] f32[] -> f32[129,4096]", "f32[1,129,4096] f32[] -> f32[1,4096]"]
    );
    // A small matmul is not pipelined.
    assert_eq!(reductions([128, 128, 256], 1), ["f32[128,256] f32[] -> f32[128]"]);
}

/// Each row of `%y` less its maximum, exponentiated as `%e` and summed as `%total`.
const EXPONENTIALS: &str = "%least = s.constant dense<0xFF800000> : <f32>
    %zero = s.constant dense<0.0> : <f32>
    %max = s.reduce(%y init: %least) applies s.maximum across dimensions = [1] : (<Y>, <f32>) -> <8192xf32>
    %wide = s.broadcast_in_dim %max, dims = [0] : (<8192xf32>) -> <Y>
    %shifted = s.subtract %y, %wide : <Y>
    %e = s.exponential %shifted : <Y>
    %total = s.reduce(%e init: %zero) applies s.add across dimensions = [1] : (<Y>, <f32>) -> <8192xf32>";

#[test]
fn a_softmax_whose_rows_fit_in_registers_is_not_cut() {
    let body = format!(
        "{EXPONENTIALS}
        %totals = s.broadcast_in_dim %total, dims = [0] : (<8192xf32>) -> <Y>
        %z = s.divide %e, %totals : <Y>"
    );
    let graph = after("split-epilogues", &matmul(LAYER, ["bf16", "f32"], "", &body, "<Y>"));
    assert_eq!(nodes(&graph, "reduce"), ["f32[8192,4096] f32[] -> f32[8192]"; 2]);
}

/// The program must be a pipelined kernel and `others`. Those may read partial results, but never the matmul's own,
/// which take at least two bytes each.
#[track_caller]
fn assert_fuses(text: &str, others: usize) {
    let program = compile(text);
    assert_eq!((kinds(&program), pipelined_kernels(&program)), (vec!["kernel"; 1 + others], 1));
    let arenas = program.allocations.iter().filter(|all| matches!(all.kind, AllocationKind::Arena));
    let bytes: usize = arenas.map(|arena| arena.bytes).sum();
    assert!(bytes <= others * LAYER[0] * LAYER[2] / 4, "{bytes} bytes of temporaries");
}

#[test]
fn a_bias_and_a_gelu_are_an_epilogue() {
    let body = "%wide = s.broadcast_in_dim %bias, dims = [1] : (<4096xbf16>) -> <Y>
        %h = s.add %y, %wide : <Y>
        %cubic = s.constant dense<0.0357> : <Y>
        %linear = s.constant dense<0.798> : <Y>
        %half = s.constant dense<0.5> : <Y>
        %0 = s.multiply %h, %h : <Y>
        %1 = s.multiply %0, %cubic : <Y>
        %2 = s.add %1, %linear : <Y>
        %3 = s.multiply %2, %h : <Y>
        %4 = s.tanh %3 : <Y>
        %5 = s.multiply %4, %half : <Y>
        %6 = s.add %5, %half : <Y>
        %z = s.multiply %6, %h : <Y>";
    assert_fuses(&matmul(LAYER, ["bf16"; 2], ", %bias: <4096xbf16>", body, "<Y>"), 0);
}

#[test]
fn a_swiglu_is_one_kernel_whether_its_weights_are_joined_or_not() {
    let gate = |gate: &str, value: &str, ty: &str| {
        format!(
            "%0 = s.logistic {gate} : {ty}
            %1 = s.multiply %0, {gate} : {ty}
            %z = s.multiply %1, {value} : {ty}"
        )
    };
    let halves = "%a = s.slice %y [0:8192, 0:2048] : (<Y>) -> <8192x2048xbf16>
        %b = s.slice %y [0:8192, 2048:4096] : (<Y>) -> <8192x2048xbf16>";
    let joined = format!("{halves} {}", gate("%a", "%b", "<8192x2048xbf16>"));
    assert_fuses(&matmul(LAYER, ["bf16"; 2], "", &joined, "<8192x2048xbf16>"), 0);
    let second =
        "%u = s.dot_general %x, %v, contracting_dims = [1] x [0] : (<8192x1024xbf16>, <1024x4096xbf16>) -> <Y>";
    let apart = format!("{second} {}", gate("%y", "%u", "<Y>"));
    assert_fuses(&matmul(LAYER, ["bf16"; 2], ", %v: <1024x4096xbf16>", &apart, "<Y>"), 0);
}

#[test]
fn a_bias_gradient_is_summed_in_the_epilogue() {
    assert_fuses(&summed(LAYER, 0), 1);
}

#[test]
fn the_logits_of_a_log_sum_exp_are_not_stored() {
    let body = format!(
        "{EXPONENTIALS}
        %log = s.log %total : <8192xf32>
        %z = s.add %log, %max : <8192xf32>"
    );
    assert_fuses(&matmul(LAYER, ["bf16", "f32"], "", &body, "<8192xf32>"), 1);
}

#[test]
fn matmuls_are_joined_only_if_nothing_is_added_between_them() {
    let dots = |first: &str, second: &str| {
        let body = format!(
            "%l = s.dot_general %u, %v, contracting_dims = [1] x [0] : (<4096x16xbf16>, <16x2048xbf16>) -> <Y>
            %t = s.add %y, {first} : <Y>
            %z = s.add %t, {second} : <Y>"
        );
        let parameters = ", %u: <4096x16xbf16>, %v: <16x2048xbf16>, %r: <Y>";
        nodes(&after("sum-matmuls", &matmul([4096, 1024, 2048], ["bf16"; 2], parameters, &body, "<Y>")), "dot")
    };
    assert_eq!(dots("%l", "%r"), ["bf16[1,4096,1040] bf16[1,1040,2048] -> bf16[1,4096,2048]"]);
    assert_eq!(dots("%r", "%l").len(), 2);
}

#[test]
fn operands_whose_batch_is_minor_are_transposed_once_for_all_their_matmuls() {
    let text = "(%a: <T>, %b: <T>) -> (<R>, <R>) {
        %y = s.dot_general %a, %b, batching_dims = [2] x [2], contracting_dims = [1] x [1] : (<T>, <T>) -> <R>
        %z = s.dot_general %b, %a, batching_dims = [2] x [2], contracting_dims = [0] x [1] : (<T>, <T>) -> <R>
        return %y, %z : <R>, <R> }";
    let text = text.replace("<T>", "<256x256x128xbf16>").replace("<R>", "<128x256x256xbf16>");
    let graph = after_for(&without_libraries("H100"), "align", &text);
    assert_eq!(nodes(&graph, "opt-barrier"), ["bf16[128,256,256] -> bf16[128,256,256]"; 2]);
}

#[test]
fn an_epilogue_does_not_read_an_array_a_cache_line_at_a_time() {
    let body = "%turned = s.transpose %r, dims = [2, 1, 0] : (<4096x64x128xbf16>) -> <128x64x4096xbf16>
        %flat = s.reshape %turned : (<128x64x4096xbf16>) -> <Y>
        %z = s.add %y, %flat : <Y>";
    let text = matmul([8192, 128, 4096], ["bf16"; 2], ", %r: <4096x64x128xbf16>", body, "<Y>");
    assert_eq!(kinds(&compile(&text)).len(), 2);
}

#[test]
fn exact_gelu_is_an_epilogue() {
    let body = "%tail = chlo.erfc %y : <Y> -> <Y>
        %z = s.multiply %y, %tail : <Y>";
    assert_fuses(&matmul(LAYER, ["bf16"; 2], "", body, "<Y>"), 0);
}

#[test]
fn packed_int4_weights_with_scales_by_group_are_copied_as_they_lie() {
    let program = compile(
        "(%x: <1024x4096xbf16>, %p: <512x14336xi32>, %t: <32x14336xbf16>) -> <1024x14336xbf16> {
        %places = s.iota dim = 1 : <512x8x14336xi32>
        %four = s.constant dense<4> : <512x8x14336xi32>
        %mask = s.constant dense<15> : <512x8x14336xi32>
        %shifts = s.multiply %places, %four : <512x8x14336xi32>
        %words = s.broadcast_in_dim %p, dims = [0, 2] : (<512x14336xi32>) -> <512x8x14336xi32>
        %shifted = s.shift_right_arithmetic %words, %shifts : <512x8x14336xi32>
        %fields = s.and %shifted, %mask : <512x8x14336xi32>
        %grouped = s.reshape %fields : (<512x8x14336xi32>) -> <32x128x14336xi32>
        %wide = s.convert %grouped : (<32x128x14336xi32>) -> <32x128x14336xbf16>
        %u = s.broadcast_in_dim %t, dims = [0, 2] : (<32x14336xbf16>) -> <32x128x14336xbf16>
        %scaled = s.multiply %wide, %u : <32x128x14336xbf16>
        %w = s.reshape %scaled : (<32x128x14336xbf16>) -> <4096x14336xbf16>
        %y = s.dot_general %x, %w, contracting_dims = [1] x [0] : (<1024x4096xbf16>, <4096x14336xbf16>) -> <1024x14336xbf16>
        return %y : <1024x14336xbf16> }",
    );
    assert_eq!(kinds(&program), ["kernel"]);
    let kernel = &program.kernels[0];
    assert_eq!(kernel.ir.tensor_maps().len(), 2);
    // The scales of a thread's two columns, before the first step and in each.
    assert_eq!(kernel.ptx.as_ref().unwrap().matches("ld.global").count(), 2);
}
