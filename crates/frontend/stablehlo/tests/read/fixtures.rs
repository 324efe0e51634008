//! Programs as text, and as the bytecode that jaxlib makes of it.

use std::sync::Arc;

use ferrox_ir::{Donation, Graph, Location};
use insta::assert_snapshot;

use crate::read;

macro_rules! fixture {
    ($name:literal) => {
        [
            include_bytes!(concat!("../fixtures/", $name, ".mlir")),
            include_bytes!(concat!("../fixtures/", $name, ".mlirbc")),
        ]
    };
}

const ARRAYS: [&[u8]; 2] = fixture!("arrays");
const CONSTANTS: [&[u8]; 2] = fixture!("constants");
const CONTROL: [&[u8]; 2] = fixture!("control");
pub const ALL: [[&[u8]; 2]; 3] = [ARRAYS, CONSTANTS, CONTROL];

#[test]
fn text_and_bytecode_give_the_same_module() {
    for [text, bytecode] in ALL.map(|forms| forms.map(read)) {
        assert_eq!((text.name, text.main, text.donations), (bytecode.name, bytecode.main, bytecode.donations));
    }
}

#[test]
fn control_flow_takes_what_it_captures() {
    assert_snapshot!(read(CONTROL[1]), @r#"
    module "jit_step" (%0: f32[4], %1: s32[], %2: token[]) {
      %3: s32[] = constant 1
      %4: s32[], %5: f32[4] = while %3, %0, %1, %0 (%0: s32[], %1: f32[4], %2: s32[], %4: f32[4]) {
        %3: pred[] = compare %0, %2 lt
        return %3
      } (%0: s32[], %1: f32[4], %2: s32[], %3: f32[4]) {
        %4: f32[4] = conditional %0, %3, %1 (%0: f32[4], %1: f32[4]) {
          return %0
        } (%0: f32[4], %1: f32[4]) {
          %2: f32[] = constant 0.5
          %3: f32[4] = broadcast %2 axes=[]
          %4: f32[4] = fma %1, %3, %1
          return %4
        }
        %5: s32[] = constant 1
        %6: s32[] = add %0, %5
        return %6, %4
      }
      %6: f32[2], %7: s32[2] = topk %5
      %8: token[] = send %6, %2 channel=7
      %9: f32[4], %10: token[] = recv %8 channel=8
      return %10, %9, %7
    }
    "#);
}

#[test]
fn constants_keep_their_values() {
    assert_snapshot!(read(CONSTANTS[1]), @r#"
    module "main" () {
      %0: pred[10] = constant [true, false, false, true, true, false, false, false, false, true]
      %1: pred[3] = constant [true, false, false]
      %2: pred[] = constant true
      %3: pred[20] = broadcast %2 axes=[]
      %4: s4[3] = constant [-8, -1, 7]
      %5: u64[2] = constant [18446744073709551615, 16]
      %6: f32[3] = constant [-inf, -0.0, 0.0015]
      %7: bf16[2] = constant [1.0, 3.140625]
      %8: f8e4m3fn[2] = constant [448.0, -0.5]
      %9: c128[2] = constant [(1.0, -2.0), (0.25, 3.0)]
      %10: f32[2,0] = constant []
      %11: s16[2,2] = constant [1, -1, 256, 2]
      return %0, %1, %3, %4, %5, %6, %7, %8, %9, %10, %11
    }
    "#);
}

#[test]
fn attributes_reach_their_ops() {
    assert_snapshot!(read(ARRAYS[1]), @r#"
    module "main" (%0: f32[2,8,3], %1: f32[2,3,4], %2: s32[5,1]) {
      %3: f32[] = constant 0.0
      %4: f32[2,3,4] = reverse %1 axes=[0]
      %5: f32[2,4,4] = convolution %0, %4 [0, 2, 1]x[2, 1, 0]->[0, 2, 1] window=[2*1:2 pad 1_0_0] groups=1x1 highest
      %6: bf16[2,4,4] = convert %5
      %7: f32[2,4,4] = dot %6, %6 batch=[0]x[0] contracting=[2]x[1] default
      %8: f32[4,4] = reduce %7, %3 axes=[0] by add
      %9: f32[5,4] = gather %8, %2 Indexing { window_axes: [1], collapsed_axes: [0], operand_batch_axes: [], index_batch_axes: [], indexed_axes: [0], index_vector_axis: 1 } sizes=[1, 4]
      %10: f32[4,4] = scatter %8, %2, %9 Indexing { window_axes: [1], collapsed_axes: [0], operand_batch_axes: [], index_batch_axes: [], indexed_axes: [0], index_vector_axis: 1 } unique=true by maximum
      %11: f32[4,4] = reduce-window %10, %3 window=[2*2:1 pad 2_0_0, 1*1:1 pad 0_0_0] by add
      %12: f32[4,4] = triangular-solve %11, %8 TriangularSolve { left_side: true, lower: false, unit_diagonal: true, transposition: Adjoint }
      %13: f32[2,1] = slice %12 [0:4:2, 1:2:1]
      %14: f32[2] = reshape %13
      %15: f32[8] = pad %14, %3 [-1_5_2]
      %16: f32[8] = reduce-precision %15 e5m10
      %17: c64[5] = fft %16 rfft [8]
      %18: s32[8] = iota axis=0
      %19: f32[8], %20: s32[8] = sort %15, %18 axis=0 (%0: f32[], %1: f32[], %2: s32[], %3: s32[]) {
        %4: pred[] = compare %0, %1 gt total
        return %4
      }
      %21: f32[2] = slice %19 [0:2:1]
      %22: s32[2] = slice %20 [0:2:1]
      return %12, %17, %21, %22
    }
    "#);
}

#[test]
fn donations_are_read() {
    assert_eq!(read(CONTROL[1]).donations, [Donation::AliasedTo(1), Donation::Donated, Donation::Kept]);
}

fn location_of(graph: &Graph, name: &str) -> Option<Arc<Location>> {
    graph.nodes().find_map(|(_, node)| match node.op.name() == name {
        true => node.location.clone(),
        false => node.op.regions().iter().find_map(|region| location_of(region, name)),
    })
}

#[test]
fn locations_give_the_name_stack_and_the_innermost_frame() {
    for module in CONTROL.map(read) {
        assert_eq!(location_of(&module.main, "while").unwrap().to_string(), "train.py:12:8 (jit(step)/while)");
        assert_eq!(&*location_of(&module.main, "fma").unwrap().name, "jit(step)/jit(scale)/fma");
    }
}

#[test]
fn an_inlined_op_without_a_frame_takes_its_callers() {
    let location = location_of(&read(CONTROL[1]).main, "fma").unwrap();
    assert_eq!((&*location.file, location.line), ("train.py", 12));
}
