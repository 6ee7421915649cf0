//! The general convolution, against a reference that really pads, dilates and flips.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tilewright::prelude::*;

use crate::harness::{assert_mentions, compile_error, evaluate, every_isa, narrow, ramp, widen};
use crate::reference::{Random, indices};

#[derive(Clone, Copy, Debug)]
pub struct Side {
    size: usize,
    truncation: [usize; 2],
    dilation: usize,
    padding: [usize; 2],
    flip: bool,
}

impl Side {
    fn plain(size: usize, dilation: usize, padding: [usize; 2]) -> Self {
        Self { size, truncation: [0; 2], dilation, padding, flip: false }
    }

    /// The element at each position after the transform, or `None` for a zero.
    fn elements(self) -> Option<Vec<Option<usize>>> {
        let mut elements = Vec::new();
        for element in
            self.truncation[0]..self.size.checked_sub(self.truncation[1]).filter(|&end| end >= self.truncation[0])?
        {
            elements.extend(vec![None; if elements.is_empty() { 0 } else { self.dilation - 1 }]);
            elements.push(Some(element));
        }
        let mut elements = [vec![None; self.padding[0]], elements, vec![None; self.padding[1]]].concat();
        if self.flip {
            elements.reverse();
        }
        Some(elements)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    input: Side,
    kernel: Side,
    truncation: [usize; 2],
    stride: usize,
    padding: [usize; 2],
}

impl Axis {
    pub fn plain(input: usize, kernel: usize, stride: usize, dilation: usize, padding: [usize; 2]) -> Self {
        Self {
            input: Side::plain(input, 1, padding),
            kernel: Side::plain(kernel, dilation, [0; 2]),
            truncation: [0; 2],
            stride,
            padding: [0; 2],
        }
    }

    pub fn flipped(self, input: bool, kernel: bool) -> Self {
        Self { input: Side { flip: input, ..self.input }, kernel: Side { flip: kernel, ..self.kernel }, ..self }
    }

    /// For each output position, the input and kernel elements that meet.
    fn meetings(self) -> Option<Vec<Vec<[usize; 2]>>> {
        let input = self.input.elements()?;
        let kernel = self.kernel.elements().filter(|kernel| !kernel.is_empty())?;
        let meet =
            |window: &[Option<usize>]| window.iter().zip(&kernel).filter_map(|(x, w)| Some([(*x)?, (*w)?])).collect();
        let full: Vec<Vec<[usize; 2]>> = input.windows(kernel.len()).map(meet).collect();
        let kept =
            full.get(self.truncation[0]..full.len().checked_sub(self.truncation[1])?).filter(|_| !full.is_empty())?;
        Some(
            [
                vec![vec![]; self.padding[0]],
                kept.iter().step_by(self.stride).cloned().collect(),
                vec![vec![]; self.padding[1]],
            ]
            .concat(),
        )
    }

    fn window(self) -> Window {
        let Self { input: x, kernel: w, truncation, stride, padding } = self;
        Window::new()
            .input_truncation(x.truncation[0], x.truncation[1])
            .input_dilation(x.dilation)
            .input_padding(x.padding[0], x.padding[1])
            .flip_input(x.flip)
            .kernel_truncation(w.truncation[0], w.truncation[1])
            .kernel_dilation(w.dilation)
            .kernel_padding(w.padding[0], w.padding[1])
            .flip_kernel(w.flip)
            .output_truncation(truncation[0], truncation[1])
            .stride(stride)
            .output_padding(padding[0], padding[1])
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    /// The batch, the groups, and the input and output channels of a group.
    pub counts: [usize; 4],
    pub axes: Vec<Axis>,
}

impl Case {
    /// Of the input, the weights and the output.
    pub fn shapes(&self) -> [Vec<usize>; 3] {
        let [batch, groups, inputs, outputs] = self.counts;
        let shape = |leading: [usize; 2], size: fn(&Axis) -> usize| {
            leading.into_iter().chain(self.axes.iter().map(size)).collect()
        };
        [
            shape([batch, groups * inputs], |axis| axis.input.size),
            shape([groups * outputs, inputs], |axis| axis.kernel.size),
            shape([batch, groups * outputs], |axis| axis.meetings().unwrap().len()),
        ]
    }

    /// The partial derivatives of `sum(output * seed)` for the input, the weights and the seed. The last is the output.
    pub fn reference(&self, [x, w, seed]: [&[f64]; 3]) -> [Vec<f64>; 3] {
        let [batch, groups, inputs, outputs] = self.counts;
        let shapes = self.shapes();
        let meetings: Vec<_> = self.axes.iter().map(|axis| axis.meetings().unwrap()).collect();
        let mut triples = Vec::new();
        for (output, at) in indices(&shapes[2][2..]).enumerate() {
            let mut pairs = vec![[0, 0]];
            for ((axis, meetings), position) in self.axes.iter().zip(&meetings).zip(at) {
                let extend = |[x, w]: [usize; 2]| {
                    meetings[position].iter().map(move |[i, k]| [x * axis.input.size + i, w * axis.kernel.size + k])
                };
                pairs = pairs.into_iter().flat_map(extend).collect();
            }
            triples.extend(pairs.into_iter().map(|[x, w]| [x, w, output]));
        }
        let fields = shapes.map(|shape| shape[2..].iter().product::<usize>());
        let [mut dx, mut dw, mut y] = [x, w, seed].map(|tensor| vec![0.0; tensor.len()]);
        for at in indices(&[batch, groups, inputs, outputs]) {
            let group = at[0] * groups + at[1];
            let channel = at[1] * outputs + at[3];
            let starts = [
                (group * inputs + at[2]) * fields[0],
                (channel * inputs + at[2]) * fields[1],
                (group * outputs + at[3]) * fields[2],
            ];
            for triple in &triples {
                let i = starts[0] + triple[0];
                let k = starts[1] + triple[1];
                let o = starts[2] + triple[2];
                dx[i] += w[k] * seed[o];
                dw[k] += x[i] * seed[o];
                y[o] += x[i] * w[k];
            }
        }
        [dx, dw, y]
    }

    pub fn convolution(&self) -> Convolution {
        Convolution::new(self.axes.iter().map(|axis| axis.window())).groups(self.counts[1])
    }

    /// On ±1 data every sum is a small integer, so all three passes must be exact.
    pub fn check(&self) {
        self.check_with(&self.convolution());
    }

    pub fn check_with(&self, convolution: &Convolution) {
        let data = self.shapes().map(|shape| Random(shape.iter().sum::<usize>() as u64).signs(shape.iter().product()));
        let expected = self.reference(data.each_ref().map(|data| widen(data)).each_ref().map(Vec::as_slice));
        self.check_as::<f32>(&data, &expected, convolution);
        self.check_as::<f16>(&data, &expected, convolution);
        self.check_as::<bf16>(&data, &expected, convolution);
    }

    fn check_as<T: Float>(&self, data: &[Vec<f32>; 3], expected: &[Vec<f64>; 3], convolution: &Convolution) {
        let graph = Graph::new();
        let shapes = self.shapes();
        let operands @ [x, w, seed] = shapes.each_ref().map(|shape| graph.input_with_shape::<T>("operand", shape));
        let (results, step) = graph.fwd(|| {
            [
                convolution.input_gradient::<f32>(seed, w, &shapes[0]),
                convolution.weights_gradient(x, seed, &shapes[1]),
                convolution.forward(x, w),
            ]
        });
        let program = graph.program(
            "all",
            sequence![Step::sequence(operands.map(upload)), step, Step::sequence(results.map(download))],
        );
        for options in every_isa() {
            // Winograd's wide form is not exact. A constraint still gets its method.
            let mut session = graph.compile_with(&options.clone().winograd(false)).unwrap();
            operands.iter().zip(data).for_each(|(&operand, data)| session.write(operand, narrow::<T>(data)).unwrap());
            session.run(&program, ()).unwrap();
            for (pass, (result, expected)) in results.iter().zip(expected).enumerate() {
                assert!(
                    widen(session.read(*result).unwrap()) == *expected,
                    "pass {pass} in {} of {self:?} with {options:?}",
                    T::DTYPE
                );
            }
        }
    }
}

fn ends() -> impl Strategy<Value = [usize; 2]> {
    prop_oneof![2 => Just([0, 0]), 1 => [0..3usize, 0..3usize]]
}

fn side(largest: usize) -> impl Strategy<Value = Side> {
    (0..=largest, ends(), prop_oneof![Just(1), 1..4usize], ends(), any::<bool>())
        .prop_map(|(size, truncation, dilation, padding, flip)| Side { size, truncation, dilation, padding, flip })
}

fn case() -> impl Strategy<Value = Case> {
    let axis = (side(9), side(4), ends(), 1..4usize, ends())
        .prop_map(|(input, kernel, truncation, stride, padding)| Axis { input, kernel, truncation, stride, padding })
        .prop_filter("the sizes must fit", |axis| axis.meetings().is_some());
    let count = |largest: usize| prop_oneof![1 => Just(0), 8 => Just(1), 16 => 1..=largest];
    (count(4), count(5), count(20), count(20), proptest::collection::vec(axis, 0..4))
        .prop_map(|(batch, groups, inputs, outputs, axes)| Case { counts: [batch, groups, inputs, outputs], axes })
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_parameters_are_exact(case in case()) {
        case.check();
    }
}

#[test]
fn layers_that_are_split_and_blocked_are_exact() {
    let square = |size, kernel, stride| vec![Axis::plain(size, kernel, stride, 1, [kernel / 2; 2]); 2];
    let cases = [
        ([2, 1, 34, 37], square(23, 3, 1)),
        ([2, 2, 100, 70], square(7, 3, 2)),
        ([4, 1, 3, 20], square(37, 7, 2)),
        ([6, 1, 1, 32], square(28, 3, 1)),
        ([2, 147, 1, 1], square(25, 3, 1)),
        ([2, 40, 1, 2], square(9, 3, 2)),
        ([2, 1, 300, 140], square(9, 1, 1)),
        ([1, 1, 13, 5], vec![Axis::plain(30_000, 4, 3, 2, [5, 0])]),
    ];
    for (counts, axes) in cases {
        Case { counts, axes }.check();
    }
}

/// The output, and the gradients of its sum for the input and the weights.
fn passes(x: (&[usize], Vec<f32>), w: (&[usize], Vec<f32>), convolution: &Convolution) -> [Vec<f32>; 3] {
    [0, 1, 2].map(|result| {
        evaluate(|g| {
            let x = g.variable_with_shape("x", x.0, &x.1);
            let w = g.variable_with_shape("w", w.0, &w.1);
            let y = convolution.forward::<f32>(x, w);
            let gradients = y.sum_all().backward((x, w));
            [y, gradients.of(x), gradients.of(w)][result]
        })
    })
}

fn floats<const N: usize>(numbers: [u16; N]) -> Vec<f32> {
    numbers.map(f32::from).into()
}

#[test]
fn groups_with_a_stride() {
    let [y, _, dw] =
        passes((&[1, 4, 6], ramp(24)), (&[2, 2, 3], ramp(12)), &Convolution::new([Window::new().stride(2)]).groups(2));
    assert_eq!([y, dw], [floats([136, 178, 1000, 1114]), floats([4, 6, 8, 16, 18, 20, 28, 30, 32, 40, 42, 44])]);
}

#[test]
fn an_output_size_that_rounds_down() {
    let convolution = Convolution::new([Window::new().input_padding(1, 1).stride(2).kernel_dilation(2)]);
    let results = passes((&[2, 1, 2], floats([7, 3, 3, 2])), (&[2, 1, 2], floats([3, 6, 4, 2])), &convolution);
    assert_eq!(results, [floats([18, 6, 12, 4]), floats([0, 8, 0, 8]), floats([0, 5, 0, 5])]);
}

#[test]
fn padding_on_one_side() {
    let results = passes(
        (&[1, 1, 8], ramp(8)),
        (&[1, 1, 4], ramp(4)),
        &Convolution::new([Window::new().input_padding(3, 0).stride(4)]),
    );
    assert_eq!(results, [floats([4, 40]), floats([4, 1, 2, 3, 4, 0, 0, 0]), floats([2, 3, 4, 6])]);
}

#[test]
fn a_kernel_longer_than_the_input() {
    let [y, dx, _] =
        passes((&[1, 1, 2], ramp(2)), (&[1, 1, 7], ramp(7)), &Convolution::new([Window::new().input_padding(3, 3)]));
    assert_eq!([y, dx], [floats([14, 11]), floats([7, 9])]);
    let too_short = |g: &Graph| {
        _ = g.module::<Conv1d<1, 1, 7, Unit, Pad<1, 1>>>("conv").forward(g.constant::<f32, Shape![1, 1, 2]>(ramp(2)))
    };
    assert_mentions(&compile_error(too_short), &["has 4 elements", "spans 7"]);
}

#[test]
fn a_transposed_convolution_goes_back_with_its_stride() {
    let [y, dx, dw] = [0, 1, 2].map(|result| {
        evaluate(|g| {
            let x = g.variable_with_shape("x", &[1, 1, 2, 2], ramp(4));
            let w = g.variable_with_shape("w", &[1, 1, 3, 3], ramp(9));
            let y = Convolution::new([Window::new().stride(2); 2]).input_gradient::<f32>(x, w, &[1, 1, 5, 5]);
            let gradients = y.sum_all().backward((x, w));
            [y, gradients.of(x), gradients.of(w)][result]
        })
    });
    assert_eq!((y.len(), &y[..5]), (25, &floats([1, 2, 5, 4, 6])[..]));
    assert_eq!([dx, dw], [vec![45.0; 4], vec![10.0; 9]]);
}
