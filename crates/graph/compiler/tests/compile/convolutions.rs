//! Convolutions, windows and Fourier transforms.

use crate::{after, arena_bytes, compile, kinds};

/// A 3×3 layer that keeps its shape. `layout` is that of the image.
fn layer(result: &str, image: &str, layout: &str, ty: &str, kernel: &str, groups: usize) -> String {
    format!(
        "{result} = s.convolution({image}, %w) dim_numbers = {layout}x[0, 1, i, o]->{layout},
            window = {{pad = [[1, 1], [1, 1]]}} {{batch_group_count = 1 : i64, feature_group_count = {groups} : i64}}
            : ({ty}, {kernel}) -> {ty}"
    )
}

fn activated(features: usize, groups: usize) -> String {
    let (ty, kernel) = (format!("<64x56x56x{features}xbf16>"), format!("<3x3x{}x{features}xbf16>", features / groups));
    let layer = layer("%y", "%x", "[b, 0, 1, f]", &ty, &kernel, groups);
    format!("(%x: {ty}, %w: {kernel}) -> {ty} {{ {layer}  %z = s.tanh %y : {ty}  return %z : {ty} }}")
}

#[test]
fn few_features_get_an_implicit_gemm_that_stores_only_its_weights() {
    let program = compile(&activated(32, 1));
    assert_eq!(kinds(&program), ["kernel", "kernel"]);
    assert!(arena_bytes(&program) < 1 << 16);
    assert!(program.kernels.iter().any(|kernel| kernel.ptx.as_deref().unwrap().contains("cp.async.cg")));
}

#[test]
fn many_features_go_to_the_library() {
    assert!(kinds(&compile(&activated(64, 1))).contains(&"other"));
}

#[test]
fn a_depthwise_filter_loads_an_element_once_for_several_taps() {
    let program = compile(&activated(96, 96));
    let ptx = program.kernels.last().unwrap().ptx.as_deref().unwrap();
    assert!(ptx.matches("fma.rn.f32").count() > 6 * ptx.matches("ld.global").count(), "{ptx}");
}

#[test]
fn features_stay_last_between_layers() {
    let (ty, kernel) = ("<64x128x28x28xf32>", "<3x3x128x128xf32>");
    let [first, second] = [("%y", "%x"), ("%u", "%z")].map(|(to, from)| layer(to, from, "[b, f, 0, 1]", ty, kernel, 1));
    let text =
        format!("(%x: {ty}, %w: {kernel}) -> {ty} {{ {first}  %z = s.tanh %y : {ty}  {second}  return %u : {ty} }}");
    let graph = after("simplify-core", &text);
    assert_eq!(
        graph.lines().filter(|line| line.contains("f32[64,") && line.contains("= transpose")).count(),
        2,
        "{graph}"
    );
}

#[test]
fn a_filter_in_the_frequency_domain_is_one_kernel() {
    let text = "(%x: <4096x1024xf32>) -> <4096x1024xf32> {
        %f = s.fft %x, type = RFFT, length = [1024] : (<4096x1024xf32>) -> <4096x513xcomplex<f32>>
        %g = s.multiply %f, %f : <4096x513xcomplex<f32>>
        %y = s.fft %g, type = IRFFT, length = [1024] : (<4096x513xcomplex<f32>>) -> <4096x1024xf32>
        return %y : <4096x1024xf32> }";
    assert_eq!(kinds(&compile(text)), ["kernel"]);
}
