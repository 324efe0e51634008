//! Programs compiled with random legal schedules in place of the cost model's, and compared with the interpreter.
//!
//! `FERROX_TEST_SEEDS=FIRST..END` chooses the seeds; a failure prints its seed and its program.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::{Literal, Module};
use ferrox_program::Program;
use ferrox_runtime::Device;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// Programs that reach one kernel generator each. `<2x3xf32>` stands for a tensor, `s.` for `stablehlo.`, and `$M`,
/// `$N` and `$K` for sizes that vary with the seed.
struct Family {
    text: &'static str,
    sizes: [&'static [usize]; 3],
    /// Part of the name of the kernel that it is about.
    kernel: &'static str,
    /// The greatest error. Without one, every order of evaluation gives the same bits.
    tolerance: f64,
}

/// A reduction along rows that a later pass uses, and a sum over the other axis.
const ROWS: Family = Family {
    text: "(%x: <$Mx$Nxi32>) -> (<$Mx$Nxi32>, <$Nxi32>) {
        %zero = s.constant dense<0> : <i32>
        %square = s.multiply %x, %x : <$Mx$Nxi32>
        %sum = s.reduce(%square init: %zero) applies s.add across dimensions = [1] : (<$Mx$Nxi32>, <i32>) -> <$Mxi32>
        %wide = s.broadcast_in_dim %sum, dims = [0] : (<$Mxi32>) -> <$Mx$Nxi32>
        %z = s.subtract %square, %wide : <$Mx$Nxi32>
        %columns = s.reduce(%z init: %zero) applies s.add across dimensions = [0] : (<$Mx$Nxi32>, <i32>) -> <$Nxi32>
        return %z, %columns : <$Mx$Nxi32>, <$Nxi32> }",
    sizes: [&[3, 24, 64, 130], &[12, 40, 96, 257], &[1]],
    kernel: "reduce",
    tolerance: 0.0,
};

/// The same with the sums taken over short runs of rows, as they are for a norm's parameter gradients.
const COLUMN_SUMS: Family = Family {
    text: "(%x: <$Kx$Mx$Nxi32>) -> (<$Kx$Mx$Nxi32>, <$Kx$Nxi32>) {
        %zero = s.constant dense<0> : <i32>
        %sum = s.reduce(%x init: %zero) applies s.add across dimensions = [2] : (<$Kx$Mx$Nxi32>, <i32>) -> <$Kx$Mxi32>
        %wide = s.broadcast_in_dim %sum, dims = [0, 1] : (<$Kx$Mxi32>) -> <$Kx$Mx$Nxi32>
        %z = s.xor %x, %wide : <$Kx$Mx$Nxi32>
        %part = s.reduce(%z init: %zero) applies s.add across dimensions = [1] : (<$Kx$Mx$Nxi32>, <i32>) -> <$Kx$Nxi32>
        return %z, %part : <$Kx$Mx$Nxi32>, <$Kx$Nxi32> }",
    sizes: [&[2, 3], &[48, 200, 257], &[5, 12]],
    kernel: "reduce",
    tolerance: 0.0,
};

const TRANSPOSE: Family = Family {
    text: "(%x: <$Kx$Mx$Nxi16>, %y: <$Kx$Nx$Mxi16>) -> <$Kx$Mx$Nxi16> {
        %t = s.transpose %y, dims = [0, 2, 1] : (<$Kx$Nx$Mxi16>) -> <$Kx$Mx$Nxi16>
        %z = s.subtract %x, %t : <$Kx$Mx$Nxi16>
        return %z : <$Kx$Mx$Nxi16> }",
    sizes: [&[10, 24, 64], &[7, 20, 48], &[1, 3]],
    kernel: "transpose",
    tolerance: 0.0,
};

/// A transpose under a pad, beside a second one of a wider type and a second output.
const PADDED_TRANSPOSE: Family = Family {
    text: "(%x: <$Nx$Mxi8>, %y: <$Nx$Mxf64>) -> (<80x$Nxi8>, <80x$Nxf64>) {
        %zero = s.constant dense<0> : <i8>
        %one = s.constant dense<1.0> : <f64>
        %xt = s.transpose %x, dims = [1, 0] : (<$Nx$Mxi8>) -> <$Mx$Nxi8>
        %yt = s.transpose %y, dims = [1, 0] : (<$Nx$Mxf64>) -> <$Mx$Nxf64>
        %a = s.pad %xt, %zero, low = [$K, 0], high = [0, 0], interior = [0, 0] : (<$Mx$Nxi8>, <i8>) -> <80x$Nxi8>
        %b = s.pad %yt, %one, low = [$K, 0], high = [0, 0], interior = [0, 0] : (<$Mx$Nxf64>, <f64>) -> <80x$Nxf64>
        %wide = s.convert %a : (<80x$Nxi8>) -> <80x$Nxf64>
        %z = s.subtract %wide, %b : <80x$Nxf64>
        return %a, %z : <80x$Nxi8>, <80x$Nxf64> }",
    sizes: [&[72], &[3, 33, 48], &[8]],
    kernel: "transpose",
    tolerance: 0.0,
};

/// Short rows of two types, in arrays that need not end with a whole vector.
const SHORT_ROWS: Family = Family {
    text: "(%x: <$Mx$Nxi8>, %y: <$Mx$Nxi32>) -> (<$Mx$Nxi8>, <$Mxi32>) {
        %zero = s.constant dense<0> : <i32>
        %wide = s.convert %x : (<$Mx$Nxi8>) -> <$Mx$Nxi32>
        %xy = s.multiply %wide, %y : <$Mx$Nxi32>
        %sum = s.reduce(%xy init: %zero) applies s.add across dimensions = [1] : (<$Mx$Nxi32>, <i32>) -> <$Mxi32>
        %each = s.broadcast_in_dim %sum, dims = [0] : (<$Mxi32>) -> <$Mx$Nxi32>
        %z = s.xor %y, %each : <$Mx$Nxi32>
        %narrow = s.convert %z : (<$Mx$Nxi32>) -> <$Mx$Nxi8>
        return %narrow, %sum : <$Mx$Nxi8>, <$Mxi32> }",
    sizes: [&[2, 33, 128, 129], &[9, 10, 27, 36], &[1]],
    kernel: "reduce",
    tolerance: 0.0,
};

/// A matmul with an epilogue.
const MATMUL: Family = Family {
    text: "(%a: <$Mx$Kxbf16>, %b: <$Kx$Nxbf16>, %c: <$Mx$Nxf32>) -> <$Mx$Nxf32> {
        %ab = s.dot_general %a, %b, contracting_dims = [1] x [0] : (<$Mx$Kxbf16>, <$Kx$Nxbf16>) -> <$Mx$Nxf32>
        %sum = s.add %ab, %c : <$Mx$Nxf32>
        return %sum : <$Mx$Nxf32> }",
    sizes: [&[13, 16, 40, 64], &[48, 67, 128], &[112, 150, 256]],
    kernel: "dot",
    tolerance: 0.0,
};

/// A matmul that feeds another, whose other operand is transposed.
const TWO_MATMULS: Family = Family {
    text: "(%a: <$Mx32xf16>, %b: <32x$Kxf16>, %c: <$Nx$Kxf16>) -> <$Mx$Nxf32> {
        %ab = s.dot_general %a, %b, contracting_dims = [1] x [0] : (<$Mx32xf16>, <32x$Kxf16>) -> <$Mx$Kxf16>
        %size = s.abs %ab : <$Mx$Kxf16>
        %abc = s.dot_general %size, %c, contracting_dims = [1] x [1] : (<$Mx$Kxf16>, <$Nx$Kxf16>) -> <$Mx$Nxf32>
        return %abc : <$Mx$Nxf32> }",
    sizes: [&[32, 45, 80], &[32, 41], &[64, 100]],
    kernel: "dot",
    tolerance: 0.0,
};

/// A matmul that streams 8-bit weights, with a prologue that also gives a result.
const STREAMED_MATMUL: Family = Family {
    text: "(%a: <$Mx$Kxbf16>, %b: <$Mx$Kxbf16>, %w: <$Nx$Kxi8>) -> (<$Mx$Kxbf16>, <$Mx$Nxf32>) {
        %x = s.add %a, %b : <$Mx$Kxbf16>
        %least = s.constant dense<0xFF80> : <bf16>
        %max = s.reduce(%x init: %least) applies s.maximum across dimensions = [1] : (<$Mx$Kxbf16>, <bf16>) -> <$Mxbf16>
        %wide = s.broadcast_in_dim %max, dims = [0] : (<$Mxbf16>) -> <$Mx$Kxbf16>
        %h = s.subtract %x, %wide : <$Mx$Kxbf16>
        %v = s.convert %w : (<$Nx$Kxi8>) -> <$Nx$Kxbf16>
        %y = s.dot_general %h, %v, contracting_dims = [1] x [1] : (<$Mx$Kxbf16>, <$Nx$Kxbf16>) -> <$Mx$Nxf32>
        return %x, %y : <$Mx$Kxbf16>, <$Mx$Nxf32> }",
    sizes: [&[1, 2, 3], &[200, 256], &[672, 1000, 1024]],
    kernel: "dot_reduce",
    tolerance: 0.0,
};

/// A pipelined matmul whose K is split into pieces and a remainder.
const LONG_BYTE_MATMUL: Family = Family {
    text: "(%a: <$Mx$Kxi8>, %b: <$Nx$Kxi8>) -> <$Mx$Nxi32> {
        %ab = s.dot_general %a, %b, contracting_dims = [1] x [1] : (<$Mx$Kxi8>, <$Nx$Kxi8>) -> <$Mx$Nxi32>
        return %ab : <$Mx$Nxi32> }",
    sizes: [&[40, 70], &[24, 33], &[2304, 3001, 4112]],
    kernel: "dot",
    tolerance: 0.0,
};

/// A ragged dot and the gradient of its weights. The sizes of the groups may sum to more than the rows, or to less.
const RAGGED_DOTS: Family = Family {
    text: "(%x: <$Mx$Kxbf16>, %w: <6x$Kx$Nxbf16>, %g: <$Mx$Nxbf16>, %root: <6xi32>) -> (<$Mx$Nxf32>, <6x$Kx$Nxf32>) {
        %n = s.multiply %root, %root : <6xi32>
        %y = s.custom_call @ferrox.ragged_dot(%x, %w, %n) : (<$Mx$Kxbf16>, <6x$Kx$Nxbf16>, <6xi32>) -> <$Mx$Nxf32>
        %t = s.transpose %x, dims = [1, 0] : (<$Mx$Kxbf16>) -> <$Kx$Mxbf16>
        %dw = s.custom_call @ferrox.ragged_dot(%t, %g, %n) : (<$Kx$Mxbf16>, <$Mx$Nxbf16>, <6xi32>) -> <6x$Kx$Nxf32>
        return %y, %dw : <$Mx$Nxf32>, <6x$Kx$Nxf32> }",
    sizes: [&[4, 100, 150], &[24, 67, 136], &[9, 72]],
    kernel: "dot",
    tolerance: 0.0,
};

/// An epilogue that reads other columns, of groups that start inside a matrix with fewer rows than a warp takes at once.
const RAGGED_ROTARY: Family = Family {
    text: "(%x: <$Mx$Kxbf16>, %w: <4x$Kx64xbf16>, %any: <4xi32>) -> <$Mx64xbf16> {
        %three = s.constant dense<3> : <4xi32>
        %n = s.and %any, %three : <4xi32>
        %y = s.custom_call @ferrox.ragged_dot(%x, %w, %n) : (<$Mx$Kxbf16>, <4x$Kx64xbf16>, <4xi32>) -> <$Mx64xbf16>
        %first = s.slice %y [0:$M, 0:32] : (<$Mx64xbf16>) -> <$Mx32xbf16>
        %second = s.slice %y [0:$M, 32:64] : (<$Mx64xbf16>) -> <$Mx32xbf16>
        %swapped = s.concatenate %second, %first, dim = 1 : (<$Mx32xbf16>, <$Mx32xbf16>) -> <$Mx64xbf16>
        %z = s.subtract %y, %swapped : <$Mx64xbf16>
        return %z : <$Mx64xbf16> }",
    sizes: [&[3, 7], &[1], &[16, 40]],
    kernel: "dot",
    tolerance: 0.0,
};

const SORT: Family = Family {
    text: r#"(%keys: <$Mx$Nxi32>) -> (<$Mx$Nxi32>, <$Mx$Nxi32>) {
        %places = s.iota dim = 1 : <$Mx$Nxi32>
        %sorted:2 = "s.sort"(%keys, %places) ({
        ^bb0(%a: <i32>, %b: <i32>, %c: <i32>, %d: <i32>):
            %less = s.compare LT, %a, %b : (<i32>, <i32>) -> <i1>
            s.return %less : <i1>
        }) {dimension = 1 : i64, is_stable = true} : (<$Mx$Nxi32>, <$Mx$Nxi32>) -> (<$Mx$Nxi32>, <$Mx$Nxi32>)
        return %sorted#0, %sorted#1 : <$Mx$Nxi32>, <$Mx$Nxi32> }"#,
    sizes: [&[1, 3], &[3, 50, 700, 2500], &[1]],
    kernel: "sort",
    tolerance: 0.0,
};

/// A loop whose rows are independent slices, each with a reduction.
const LOOP: Family = Family {
    text: "(%x: <$Mx$Nxi32>) -> <$Mx$Nxi32> {
        %start = s.constant dense<0> : <i32>
        %end:2 = s.while(%i = %start, %y = %x) : <i32>, <$Mx$Nxi32>
        cond {
            %count = s.constant dense<$K> : <i32>
            %more = s.compare LT, %i, %count : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        } do {
            %zero = s.constant dense<0> : <i32>
            %one = s.constant dense<1> : <i32>
            %sum = s.reduce(%y init: %zero) applies s.add across dimensions = [1] : (<$Mx$Nxi32>, <i32>) -> <$Mxi32>
            %wide = s.broadcast_in_dim %sum, dims = [0] : (<$Mxi32>) -> <$Mx$Nxi32>
            %z = s.xor %y, %wide : <$Mx$Nxi32>
            %next = s.add %i, %one : <i32>
            s.return %next, %z : <i32>, <$Mx$Nxi32>
        }
        return %end#1 : <$Mx$Nxi32> }",
    sizes: [&[2, 9], &[6, 40, 150], &[9, 12]],
    kernel: "repeat",
    tolerance: 0.0,
};

/// Causal attention and its gradients, with `$N` features. Its kernels round the weights to TF32, which has 11
/// significant bits, and the operands are at most 7/8.
const ATTENTION: Family = Family {
    text: "(%q: <$Mx$Nxf32>, %k: <$Kx$Nxf32>, %v: <$Kx$Nxf32>, %do: <$Mx$Nxf32>)
            -> (<$Mx$Nxf32>, <$Mx$Nxf32>, <$Kx$Nxf32>, <$Kx$Nxf32>) {
        %s = s.dot_general %q, %k, contracting_dims = [1] x [1] : (<$Mx$Nxf32>, <$Kx$Nxf32>) -> <$Mx$Kxf32>
        %i = s.iota dim = 0 : <$Mx$Kxi32>
        %j = s.iota dim = 1 : <$Mx$Kxi32>
        %sees = s.compare GE, %i, %j : (<$Mx$Kxi32>, <$Mx$Kxi32>) -> <$Mx$Kxi1>
        %never = s.constant dense<0xFF800000> : <$Mx$Kxf32>
        %z = s.select %sees, %s, %never : <$Mx$Kxi1>, <$Mx$Kxf32>
        %least = s.constant dense<0xFF800000> : <f32>
        %zero = s.constant dense<0.0> : <f32>
        %max = s.reduce(%z init: %least) applies s.maximum across dimensions = [1] : (<$Mx$Kxf32>, <f32>) -> <$Mxf32>
        %m = s.broadcast_in_dim %max, dims = [0] : (<$Mxf32>) -> <$Mx$Kxf32>
        %shifted = s.subtract %z, %m : <$Mx$Kxf32>
        %e = s.exponential %shifted : <$Mx$Kxf32>
        %total = s.reduce(%e init: %zero) applies s.add across dimensions = [1] : (<$Mx$Kxf32>, <f32>) -> <$Mxf32>
        %l = s.broadcast_in_dim %total, dims = [0] : (<$Mxf32>) -> <$Mx$Kxf32>
        %p = s.divide %e, %l : <$Mx$Kxf32>
        %o = s.dot_general %p, %v, contracting_dims = [1] x [0] : (<$Mx$Kxf32>, <$Kx$Nxf32>) -> <$Mx$Nxf32>
        %dv = s.dot_general %p, %do, contracting_dims = [0] x [0] : (<$Mx$Kxf32>, <$Mx$Nxf32>) -> <$Kx$Nxf32>
        %dp = s.dot_general %do, %v, contracting_dims = [1] x [1] : (<$Mx$Nxf32>, <$Kx$Nxf32>) -> <$Mx$Kxf32>
        %pdp = s.multiply %p, %dp : <$Mx$Kxf32>
        %sum = s.reduce(%pdp init: %zero) applies s.add across dimensions = [1] : (<$Mx$Kxf32>, <f32>) -> <$Mxf32>
        %c = s.broadcast_in_dim %sum, dims = [0] : (<$Mxf32>) -> <$Mx$Kxf32>
        %pc = s.multiply %p, %c : <$Mx$Kxf32>
        %ds = s.subtract %pdp, %pc : <$Mx$Kxf32>
        %dq = s.dot_general %ds, %k, contracting_dims = [1] x [0] : (<$Mx$Kxf32>, <$Kx$Nxf32>) -> <$Mx$Nxf32>
        %dk = s.dot_general %ds, %q, contracting_dims = [0] x [0] : (<$Mx$Kxf32>, <$Mx$Nxf32>) -> <$Kx$Nxf32>
        return %o, %dq, %dk, %dv : <$Mx$Nxf32>, <$Mx$Nxf32>, <$Kx$Nxf32>, <$Kx$Nxf32> }",
    sizes: [&[256, 277], &[8, 24], &[256, 270]],
    kernel: "attention",
    tolerance: 1.0 / 256.0,
};

/// Sums over windows that overlap, beside a total that every thread needs.
const WINDOWS: Family = Family {
    text: r#"(%x: <2x$Mx$Nx$Kxi32>, %y: <$Mxi32>) -> <2x$Mx$Nx$Kxi32> {
        %zero = s.constant dense<0> : <i32>
        %sum = "s.reduce_window"(%x, %zero) ({ ^bb0(%a: <i32>, %b: <i32>):
            %c = s.add %a, %b : <i32>
            s.return %c : <i32> }) {window_dimensions = array<i64: 1, 3, 5, 1>,
            padding = dense<[[0, 0], [2, 0], [1, 3], [0, 0]]> : <4x2xi64>} : (<2x$Mx$Nx$Kxi32>, <i32>) -> <2x$Mx$Nx$Kxi32>
        %total = s.reduce(%y init: %zero) applies s.add across dimensions = [0] : (<$Mxi32>, <i32>) -> <i32>
        %wide = s.broadcast_in_dim %total, dims = [] : (<i32>) -> <2x$Mx$Nx$Kxi32>
        %z = s.xor %sum, %wide : <2x$Mx$Nx$Kxi32>
        return %z : <2x$Mx$Nx$Kxi32> }"#,
    sizes: [&[9, 16, 37], &[7, 12, 19], &[1, 3, 8]],
    kernel: "windows",
    tolerance: 0.0,
};

/// Transforms along rows and along columns, and back.
const TRANSFORMS: Family = Family {
    text: "(%x: <$Kx$Mx$Nxf32>) -> <$Kx$Mx$Nxf32> {
        %z = s.convert %x : (<$Kx$Mx$Nxf32>) -> <$Kx$Mx$Nxcomplex<f32>>
        %f = s.fft %z, type = FFT, length = [$M, $N] : (<$Kx$Mx$Nxcomplex<f32>>) -> <$Kx$Mx$Nxcomplex<f32>>
        %g = s.add %f, %z : <$Kx$Mx$Nxcomplex<f32>>
        %h = s.fft %g, type = IFFT, length = [$M, $N] : (<$Kx$Mx$Nxcomplex<f32>>) -> <$Kx$Mx$Nxcomplex<f32>>
        %y = s.real %h : (<$Kx$Mx$Nxcomplex<f32>>) -> <$Kx$Mx$Nxf32>
        return %y : <$Kx$Mx$Nxf32> }",
    sizes: [&[9, 20, 64], &[11, 30, 128], &[1, 3]],
    kernel: "dft",
    tolerance: 1e-5,
};

const FAMILIES: [Family; 16] = [
    WINDOWS,
    TRANSFORMS,
    ROWS,
    SHORT_ROWS,
    COLUMN_SUMS,
    TRANSPOSE,
    PADDED_TRANSPOSE,
    MATMUL,
    TWO_MATMULS,
    STREAMED_MATMUL,
    LONG_BYTE_MATMUL,
    RAGGED_DOTS,
    RAGGED_ROTARY,
    SORT,
    LOOP,
    ATTENTION,
];

impl Family {
    /// The arguments are whole numbers up to 7, or eighths of those if the results are not exact.
    fn program(&self, seed: u64) -> (Module, Vec<Literal>) {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut text = format!("func.func @main{}", self.text).replace("s.", "stablehlo.");
        for (name, sizes) in ["$M", "$N", "$K"].into_iter().zip(self.sizes) {
            text = text.replace(name, &sizes.choose(&mut random).unwrap().to_string());
        }
        let text = text.replace(" <", " tensor<").replace("(<", "(tensor<");
        let module = ferrox_stablehlo::read(text.as_bytes(), "test").unwrap();
        let unit = if self.tolerance > 0.0 { 0.125 } else { 1.0 };
        let arguments = module.main.types(module.main.parameters()).into_iter().map(|ty| {
            Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| unit * f64::from(random.random_range(-7..8))))
        });
        let arguments = arguments.collect();
        (module, arguments)
    }

    fn check(&self, device: &Device, default_seeds: Range<u64>) {
        check(device, default_seeds, self.tolerance, |seed| self.program(seed));
    }
}

fn cpu() -> Device {
    ferrox_cpu::executor(0).unwrap()
}

fn sim() -> Device {
    ferrox_sim::executor(0).unwrap()
}

#[test]
fn row_kernels_agree_with_the_interpreter() {
    for device in [cpu(), sim()] {
        [ROWS, SHORT_ROWS, COLUMN_SUMS, TRANSPOSE, PADDED_TRANSPOSE]
            .iter()
            .for_each(|family| family.check(&device, 0..40));
    }
}

#[test]
fn windows_and_transforms_agree_with_the_interpreter() {
    [WINDOWS, TRANSFORMS].iter().for_each(|family| family.check(&sim(), 0..30));
}

#[test]
fn matmuls_agree_with_the_interpreter() {
    [MATMUL, TWO_MATMULS, STREAMED_MATMUL].iter().for_each(|family| family.check(&sim(), 0..12));
}

#[test]
fn pipelined_matmuls_agree_with_the_interpreter() {
    for card in ["sm_80", "sm_90"] {
        let device = ferrox_sim::executor_for(Target { processors: 5, ..Target::named(card).unwrap() }, 0).unwrap();
        for family in [LONG_BYTE_MATMUL, RAGGED_DOTS, RAGGED_ROTARY] {
            let kernels = compile(&family.program(0).0, device.target(), 0).unwrap().kernels;
            assert!(kernels.iter().any(|kernel| kernel.ir.specialisation.is_some()), "{}", family.text);
            family.check(&device, 0..6);
        }
    }
}

#[test]
fn sorts_agree_with_the_interpreter() {
    [cpu(), sim()].iter().for_each(|device| SORT.check(device, 0..16));
}

#[test]
fn loop_kernels_agree_with_the_interpreter() {
    [cpu(), sim()].iter().for_each(|device| LOOP.check(device, 0..12));
}

#[test]
fn attention_agrees_with_the_interpreter() {
    ATTENTION.check(&sim(), 0..3);
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_agrees_with_the_interpreter() {
    let device = ferrox_cuda::executor(0).unwrap();
    FAMILIES.iter().for_each(|family| family.check(&device, 0..30));
}

#[test]
fn seeds_give_different_kernels_and_each_gives_the_same_again() {
    let on_gpu = FAMILIES.map(|family| (family, Target::h100()));
    let on_cpu = [ROWS, COLUMN_SUMS, TRANSPOSE, SORT, LOOP].map(|family| (family, Target::cpu()));
    for (family, target) in on_gpu.into_iter().chain(on_cpu) {
        let (module, _) = family.program(0);
        let kernels = |seed| {
            let program = compile(&module, &target, seed).unwrap();
            let own = program.kernels.iter().filter(|kernel| kernel.ir.name.contains(family.kernel));
            own.map(|kernel| kernel.ir.clone()).collect::<Vec<_>>()
        };
        let distinct: HashSet<_> = (0..8).map(kernels).collect();
        assert!(distinct.len() > 1, "every seed gives the same {} kernels on {}", family.kernel, target.name);
        assert!(distinct.contains(&kernels(0)), "a seed gave other {} kernels on {}", family.kernel, target.name);
    }
}

fn compile(module: &Module, target: &Target, seed: u64) -> Result<Program, ferrox_compiler::CompileError> {
    ferrox_compiler::compile(module, &Target { schedule_seed: Some(seed), ..target.clone() })
}

/// Each seed gives both a program and its schedules.
fn check(device: &Device, default_seeds: Range<u64>, tolerance: f64, program: impl Fn(u64) -> (Module, Vec<Literal>)) {
    let seeds = std::env::var("FERROX_TEST_SEEDS").map_or(default_seeds, |text| {
        let (first, end) = text.split_once("..").expect("FERROX_TEST_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut failures = Vec::new();
    for seed in seeds {
        let (module, arguments) = program(seed);
        if let Err(reason) = run(device, &module, &arguments, seed, tolerance) {
            if failures.is_empty() {
                eprintln!("{module}");
            }
            failures.push(format!("seed {seed} on {}: {reason}", device.target().name));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn run(
    device: &Device,
    module: &Module,
    arguments: &[Literal],
    seed: u64,
    tolerance: f64,
) -> Result<(), Box<dyn std::error::Error>> {
    let expected = ferrox_interp::evaluate(&module.main, arguments)?;
    let program = device.load(Arc::new(compile(module, device.target(), seed)?))?;
    let mut buffers = arguments.iter().map(|a| device.upload(a.ty().clone(), a.bytes())).collect::<Result<_, _>>()?;
    for (position, (result, expected)) in program.execute(&mut buffers, None)?.results.iter().zip(&expected).enumerate()
    {
        let actual = Literal::new(result.ty().clone(), result.to_vec()?);
        let is_close = |got: f64, wanted: f64| got == wanted || (got - wanted).abs() <= tolerance;
        if let Some(at) = (0..actual.ty().count()).find(|&at| !is_close(actual.f64_at(at), expected.f64_at(at))) {
            let (got, wanted) = (actual.f64_at(at), expected.f64_at(at));
            return Err(format!("element {at} of result {position} is {got}, not {wanted}").into());
        }
    }
    Ok(())
}
