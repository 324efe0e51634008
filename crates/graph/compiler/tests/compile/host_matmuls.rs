//! What the CPU's library is given.

use ferrox_device_model::Target;

use crate::module;

/// The GEMMs of a program for the CPU, and how many bytes of temporaries it takes.
fn gemms(text: &str) -> (Vec<String>, usize) {
    let (program, mut gemms) = (ferrox_compiler::compile(&module(text), &Target::cpu()).unwrap(), Vec::new());
    program.root.for_all(&mut |thunk| gemms.extend(thunk.gemms().iter().map(ToString::to_string)));
    let arenas = program.allocations.iter().filter(|all| matches!(all.kind, ferrox_program::AllocationKind::Arena));
    (gemms, arenas.map(|arena| arena.bytes).sum())
}

#[test]
fn bytes_are_multiplied_as_they_are_stored() {
    let found = gemms(
        "(%x: <64x512xui8>, %w: <256x512xi8>) -> <64x256xi32> {
        %a = s.convert %x : (<64x512xui8>) -> <64x512xi32>
        %b = s.convert %w : (<256x512xi8>) -> <256x512xi32>
        %y = s.dot_general %a, %b, contracting_dims = [1] x [1] : (<64x512xi32>, <256x512xi32>) -> <64x256xi32>
        return %y : <64x256xi32> }",
    );
    assert_eq!(found, (vec!["1x64x256x512 nt u8,s8->s32".into()], 0));
}

#[test]
fn int8_weights_are_not_widened_in_memory() {
    let (gemms, temporaries) = gemms(
        "(%x: <8x512xbf16>, %w: <512x256xi8>) -> <8x256xbf16> {
        %b = s.convert %w : (<512x256xi8>) -> <512x256xbf16>
        %y = s.dot_general %x, %b, contracting_dims = [1] x [0] : (<8x512xbf16>, <512x256xbf16>) -> <8x256xbf16>
        return %y : <8x256xbf16> }",
    );
    assert_eq!((gemms, temporaries < 512 * 256), (vec!["1x8x256x512 nn f32,s8->f32".into()], true));
}

#[test]
fn ragged_dots_read_transposed_operands_in_place_and_share_their_offsets() {
    let text = "(%x: <512x64xbf16>, %w: <128x64x32xbf16>, %g: <512x32xbf16>, %n: <128xi32>)
            -> (<512x64xbf16>, <128x64x32xbf16>) {
        %wt = s.transpose %w, dims = [0, 2, 1] : (<128x64x32xbf16>) -> <128x32x64xbf16>
        %xt = s.transpose %x, dims = [1, 0] : (<512x64xbf16>) -> <64x512xbf16>
        %dx = s.custom_call @ferrox.ragged_dot(%g, %wt, %n) : (<512x32xbf16>, <128x32x64xbf16>, <128xi32>) -> <512x64xbf16>
        %dw = s.custom_call @ferrox.ragged_dot(%xt, %g, %n) : (<64x512xbf16>, <512x32xbf16>, <128xi32>) -> <128x64x32xbf16>
        return %dx, %dw : <512x64xbf16>, <128x64x32xbf16> }";
    let expected = ["128x512x64x32 nt ragged rows bf16->bf16", "128x64x32x512 tn ragged contraction bf16->bf16"];
    assert_eq!(gemms(text).0, expected);
    let program = ferrox_compiler::compile(&module(text), &Target::cpu()).unwrap();
    assert_eq!(crate::kinds(&program), ["kernel", "gemm", "gemm"]);
}
