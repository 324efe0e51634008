use crate::{after, arena_bytes, compile, kinds, module};
use ferrox_device_model::Target;

const SOFTMAX: &str = "
    %low = s.constant dense<0xFF800000> : <f32>
    %zero = s.constant dense<0.0> : <f32>
    %max = s.reduce(%x init: %low) applies s.maximum across dimensions = [1] : (<8192x1024xf32>, <f32>) -> <8192xf32>
    %maxima = s.broadcast_in_dim %max, dims = [0] : (<8192xf32>) -> <8192x1024xf32>
    %shifted = s.subtract %x, %maxima : <8192x1024xf32>
    %exp = s.exponential %shifted : <8192x1024xf32>
    %sum = s.reduce(%exp init: %zero) applies s.add across dimensions = [1] : (<8192x1024xf32>, <f32>) -> <8192xf32>
    %total = s.broadcast_in_dim %sum, dims = [0] : (<8192xf32>) -> <8192x1024xf32>
    %y = s.divide %exp, %total : <8192x1024xf32>";

#[test]
fn a_softmax_is_one_kernel_that_reads_each_element_once_in_vectors() {
    let program =
        compile(&format!("(%x: <8192x1024xf32>) -> <8192x1024xf32> {{ {SOFTMAX} return %y : <8192x1024xf32> }}"));
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"], 0));
    let kernel = &program.kernels[0];
    let count = |instruction: &str| {
        kernel.ptx.as_ref().unwrap().lines().filter(|line| line.contains(instruction) && line.contains(".v4.")).count()
    };
    let vectors_per_thread = 8192 * 1024 / 4 / kernel.ir.threads as usize;
    let ferrox_program::ThunkKind::Kernel(launch) = &program.root.thunks[0].kind else { unreachable!() };
    assert_eq!([count("ld.global"), count("st.global")], [vectors_per_thread / launch.blocks as usize; 2]);
}

#[test]
fn column_sums_are_taken_in_the_pass_that_makes_the_rows() {
    let text = format!(
        "(%x: <8192x1024xf32>) -> <1024xf32> {{ {SOFTMAX}
        %down = s.reduce(%y init: %zero) applies s.add across dimensions = [0] : (<8192x1024xf32>, <f32>) -> <1024xf32>
        return %down : <1024xf32> }}"
    );
    // A short row takes less than a warp, and 128 columns would suggest square pieces.
    for (rows, columns) in [(8192, 1024), (131072, 48), (65536, 128)] {
        let program = compile(&text.replace("8192", &rows.to_string()).replace("1024", &columns.to_string()));
        assert_eq!(kinds(&program), ["kernel", "kernel"]);
        assert!(arena_bytes(&program) <= rows * columns * 4 / 16);
    }
}

#[test]
fn a_sum_over_all_pairs_stores_no_pair() {
    let program = compile(
        "(%p: <4096x3xf32>) -> <4096xf32> {
        %zero = s.constant dense<0.0> : <f32>
        %a = s.broadcast_in_dim %p, dims = [0, 2] : (<4096x3xf32>) -> <4096x4096x3xf32>
        %b = s.broadcast_in_dim %p, dims = [1, 2] : (<4096x3xf32>) -> <4096x4096x3xf32>
        %d = s.subtract %a, %b : <4096x4096x3xf32>
        %dd = s.multiply %d, %d : <4096x4096x3xf32>
        %r = s.reduce(%dd init: %zero) applies s.add across dimensions = [2] : (<4096x4096x3xf32>, <f32>) -> <4096x4096xf32>
        %e = s.rsqrt %r : <4096x4096xf32>
        %t = s.reduce(%e init: %zero) applies s.add across dimensions = [1] : (<4096x4096xf32>, <f32>) -> <4096xf32>
        return %t : <4096xf32> }",
    );
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"], 0));
}

fn layers(rows: usize) -> String {
    let ty = format!("<{rows}x512xf32>");
    format!(
        "(%x: {ty}, %w: <512x512xf32>) -> {ty} {{
        %turned = s.transpose %w, dims = [1, 0] : (<512x512xf32>) -> <512x512xf32>
        %a = s.dot_general %x, %turned, contracting_dims = [1] x [0] : ({ty}, <512x512xf32>) -> {ty}
        %b = s.tanh %a : {ty}
        %c = s.dot_general %b, %turned, contracting_dims = [1] x [0] : ({ty}, <512x512xf32>) -> {ty}
        %d = s.tanh %c : {ty}
        return %d : {ty} }}"
    )
}

#[test]
fn large_matmuls_go_to_the_library_untransposed_and_equal_layers_share_a_kernel() {
    let program = ferrox_compiler::compile(&module(&layers(4096)), &Target::named("A100").unwrap()).unwrap();
    assert_eq!((kinds(&program), program.kernels.len()), (vec!["gemm", "kernel", "gemm", "kernel"], 1));
}

#[test]
fn on_hopper_large_matmuls_take_their_activations_along() {
    assert_eq!(kinds(&compile(&layers(4096))), ["kernel", "kernel"]);
}

#[test]
fn a_matvec_takes_its_activation_along() {
    assert_eq!(kinds(&compile(&layers(1))), ["kernel", "kernel"]);
}

#[test]
fn equal_leaves_are_updated_by_one_launch() {
    let ty = "<1024x1024xf32>";
    let each = |text: &dyn Fn(usize) -> String, separator| (0..6).map(text).collect::<Vec<_>>().join(separator);
    let types = each(&|_| ty.into(), ", ");
    let program = compile(&format!(
        "({}) -> ({types}) {{ {} return {} : {types} }}",
        each(&|i| format!("%w{i}: {ty} {{tf.aliasing_output = {i} : i32}}"), ", "),
        each(&|i| format!("%new{i} = s.tanh %w{i} : {ty}"), "\n"),
        each(&|i| format!("%new{i}"), ", "),
    ));
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"], 0));
}

#[test]
fn scatters_by_one_index_share_a_sort_and_a_loop_and_store_no_message() {
    let scatter = |messages: &str| {
        format!(
            r#""s.scatter"(%table, %to, {messages})<{{scatter_dimension_numbers = #s.scatter<update_window_dims = [1],
                inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}> ({{
            ^bb0(%old: <f32>, %new: <f32>):
                %sum = s.add %old, %new : <f32>
                s.return %sum : <f32>
            }}) : (<5000x128xf32>, <200000x1xi32>, <200000x128xf32>) -> <5000x128xf32>"#
        )
    };
    let text = format!(
        r#"(%table: <5000x128xf32>, %from: <200000x1xi32>, %to: <200000x1xi32>) -> (<5000x128xf32>, <5000x128xf32>) {{
        %rows = "s.gather"(%table, %from)<{{dimension_numbers = #s.gather<offset_dims = [1], collapsed_slice_dims = [0],
            start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 128>}}>
            : (<5000x128xf32>, <200000x1xi32>) -> <200000x128xf32>
        %x = s.tanh %rows : <200000x128xf32>
        %y = s.multiply %x, %rows : <200000x128xf32>
        %a = {}
        %b = {}
        return %a, %b : <5000x128xf32>, <5000x128xf32> }}"#,
        scatter("%x"),
        scatter("%y")
    );
    let graph = crate::after("merge-scatters", &text);
    // Runs are cut twice. Each time the pieces and the rest are reduced, and then the last pieces' totals.
    assert_eq!(["= sort", "= segmented-reduce"].map(|op| graph.matches(op).count()), [1, 5]);
    assert!(arena_bytes(&compile(&text)) < 200_000 * 128 * 4 / 8);
}

#[test]
fn only_a_matmul_with_much_work_for_its_size_is_padded_to_whole_vectors() {
    let matmul = |k: usize| {
        let [x, w, y] =
            [[8192, k], [50257, k], [8192, 50257]].map(|[rows, columns]| format!("<{rows}x{columns}xbf16>"));
        crate::after_for(
            &Target::named("A100").unwrap(),
            "align",
            &format!(
                "(%x: {x}, %w: {w}) -> {y} {{
                %y = s.dot_general %x, %w, contracting_dims = [1] x [1] : ({x}, {w}) -> {y}
                return %y : {y} }}"
            ),
        )
    };
    assert!(matmul(768).contains("bf16[1,8192,50264] = gemm"));
    assert!(matmul(64).contains("bf16[1,8192,50257] = gemm"));
}

#[test]
fn a_softmax_stores_its_rows_through_a_transpose() {
    let program = compile(&format!(
        "(%x: <8192x1024xf32>) -> <128x64x1024xf32> {{ {SOFTMAX}
        %split = s.reshape %y : (<8192x1024xf32>) -> <64x128x1024xf32>
        %turned = s.transpose %split, dims = [1, 0, 2] : (<64x128x1024xf32>) -> <128x64x1024xf32>
        return %turned : <128x64x1024xf32> }}"
    ));
    assert_eq!((kinds(&program), arena_bytes(&program)), (vec!["kernel"], 0));
}

#[test]
fn a_roll_and_its_gradient_become_views() {
    let graph = |joined: &str, first: usize| {
        let text = format!(
            "(%x: <56x96xf32>) -> <56x96xf32> {{
            %zero = s.constant dense<0.0> : <f32>
            %a = s.slice %x [3:56, 0:96] : (<56x96xf32>) -> <53x96xf32>
            %b = s.slice %x [{first}:{}, 0:96] : (<56x96xf32>) -> <3x96xf32>
            {joined}
            return %y : <56x96xf32> }}",
            first + 3
        );
        after("rolls", &text)
    };
    let concatenated = "%y = s.concatenate %a, %b, dim = 0 : (<53x96xf32>, <3x96xf32>) -> <56x96xf32>";
    let summed =
        "%p = s.pad %a, %zero, low = [0, 0], high = [3, 0], interior = [0, 0] : (<53x96xf32>, <f32>) -> <56x96xf32>
        %q = s.pad %b, %zero, low = [53, 0], high = [0, 0], interior = [0, 0] : (<3x96xf32>, <f32>) -> <56x96xf32>
        %y = s.add %q, %p : <56x96xf32>";
    for joined in [concatenated, summed] {
        assert!(graph(joined, 0).contains("[3:59:1, 0:96:1]"));
        // These slices overlap.
        assert!(!graph(joined, 1).contains("f32[112,96]"));
    }
}

#[test]
fn the_maximum_and_the_sum_of_long_columns_share_a_pass() {
    let text = "(%x: <8192x10000xf32>) -> <10000xf32> {
        %least = s.constant dense<0xFF800000> : <f32>
        %zero = s.constant dense<0.0> : <f32>
        %m = s.reduce(%x init: %least) applies s.maximum across dimensions = [0] : (<8192x10000xf32>, <f32>) -> <10000xf32>
        %shift = s.broadcast_in_dim %m, dims = [1] : (<10000xf32>) -> <8192x10000xf32>
        %shifted = s.subtract %x, %shift : <8192x10000xf32>
        %e = s.exponential %shifted : <8192x10000xf32>
        %sum = s.reduce(%e init: %zero) applies s.add across dimensions = [0] : (<8192x10000xf32>, <f32>) -> <10000xf32>
        return %sum : <10000xf32> }";
    let program = compile(text);
    let readers = program.root.thunks.iter().filter(|thunk| thunk.slices().iter().any(|slice| slice.allocation == 0));
    assert_eq!(readers.count(), 1, "{program}");
}
