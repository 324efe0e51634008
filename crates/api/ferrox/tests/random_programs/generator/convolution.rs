//! Convolutions in any layout: small ones for generated kernels, and large ones for the library's three routines.

use std::ops::Range;

use ferrox_ir::ElementType::{Bf16, F16, F32, F64};
use ferrox_ir::{Convolution, Dims, Op, PadAxis, Precision, WindowAxis, inverse_permutation};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::Generator;
use crate::case::Case;

/// In multiply-adds. The CPU's library takes over in the middle of this range.
const SMALL: Range<usize> = 1 << 8..1 << 19;
/// From where the GPU's library takes over, to as much as the interpreter does quickly.
const LARGE: Range<usize> = 1 << 22..5 << 20;
const MOST_ELEMENTS: usize = 100_000;

/// What the convolution would be in a training step.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Forward,
    /// The input is dilated, as in the gradient of a strided convolution.
    InputGradient,
    /// The window is nearly as large as the input.
    KernelGradient,
}

/// A convolution's sizes, with each array's axes in the order of the layouts of [`Convolution`].
struct Shape {
    input: Dims,
    kernel: Dims,
    window: Vec<WindowAxis>,
    feature_groups: usize,
    batch_groups: usize,
}

pub fn convolution(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    let (mut g, mut arguments) = (Generator::new(&mut random, 20_000), Vec::new());
    // Any nine seeds in a row have each role at each size.
    let role = [Role::Forward, Role::InputGradient, Role::KernelGradient][seed as usize / 3 % 3];
    let work = if seed.is_multiple_of(3) { LARGE } else { SMALL };
    let Shape { input, kernel, window, feature_groups, batch_groups } = loop {
        if let Some(shape) = g.convolution_shape(role, &work) {
            break shape;
        }
    };
    let [input_layout, kernel_layout, output_layout] = [(); 3].map(|()| g.layout(input.len()));
    let element = g.pick(&[F32, F32, Bf16, F16, F64]);
    let operands = [(input, &input_layout), (kernel, &kernel_layout)].map(|(sizes, layout)| {
        let dims: Dims = inverse_permutation(layout).iter().map(|&axis| sizes[axis]).collect();
        g.operand(element, &dims, &mut arguments)
    });
    let (precision, result) =
        (Precision::Default, if element.bits() == 16 { g.pick(&[element, F32]) } else { element });
    let spec = Convolution {
        input_layout,
        kernel_layout,
        output_layout,
        window,
        feature_groups,
        batch_groups,
        precision,
        result,
    };
    let value = g.b.op(Op::Convolution(Box::new(spec)), &operands);
    g.pool = vec![value];
    let steps = g.below(3);
    g.grow(steps);
    g.pool.push(value);
    g.finish(arguments, 2)
}

impl Generator<'_> {
    /// `None` if the sizes that were drawn do not make that much `work`.
    fn convolution_shape(&mut self, role: Role, work: &Range<usize>) -> Option<Shape> {
        let groups = self.pick(&[1, 1, 1, 2, 8]);
        let (feature_groups, batch_groups) = if role == Role::KernelGradient { (1, groups) } else { (groups, 1) };
        let [batch, inputs, outputs] = [(); 3].map(|()| self.pick(&[1, 2, 3, 8, 12, 32]));
        let sizes: Dims = (0..self.pick(&[1, 2, 2, 2, 3])).map(|_| self.pick(&[4, 7, 12, 16, 33])).collect();
        let window: Vec<_> = sizes.iter().map(|&size| self.window_axis(role, size)).collect();
        let input: Dims = [batch * batch_groups, inputs * feature_groups].into_iter().chain(sizes.clone()).collect();
        let kernel: Dims = [outputs * groups, inputs].into_iter().chain(window.iter().map(|axis| axis.size)).collect();
        let places = batch * window.iter().zip(sizes).map(|(axis, size)| axis.positions(size)).product::<usize>();
        let counts = [input.iter().product(), kernel.iter().product(), places * kernel[0]];
        let fits = work.contains(&(places * counts[1])) && counts.iter().all(|&count| count <= MOST_ELEMENTS);
        fits.then_some(Shape { input, kernel, window, feature_groups, batch_groups })
    }

    fn window_axis(&mut self, role: Role, input_size: usize) -> WindowAxis {
        let [low, high] = [(); 2].map(|()| self.pick(&[-1, 0, 0, 1, 1, 2, 4]));
        let (padding, size) = (PadAxis { low, high, interior: 0 }, self.pick(&[1, 2, 3, 3, 5]));
        let (stride, dilation) = (self.pick(&[1, 1, 2]), self.pick(&[1, 1, 1, 2]));
        match role {
            Role::Forward => WindowAxis { size, stride, dilation, padding },
            Role::InputGradient => {
                WindowAxis { size, stride: 1, dilation, padding: PadAxis { interior: 1, ..padding } }
            }
            Role::KernelGradient => {
                WindowAxis { size: input_size / stride, stride: dilation, dilation: stride, padding }
            }
        }
    }

    /// Features first, features last, or any order.
    fn layout(&mut self, rank: usize) -> Dims {
        let mut layout: Dims = (0..rank).collect();
        if self.random.random_bool(0.3) {
            layout.shuffle(self.random);
        } else if self.random.random() {
            layout[1..].rotate_right(1);
        }
        layout
    }
}
