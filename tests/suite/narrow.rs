//! 8-bit floats and stochastic rounding.

use tilewright::plan::{Constraints, Method};
use tilewright::prelude::*;

use crate::convolution::{Axis, Case};
use crate::harness::{assert_mentions, compile_error, evaluate, every_isa, widen};
use crate::reference::{Array, Random};

/// A format, by its definition.
#[derive(Clone, Copy)]
struct Definition {
    mantissa: u32,
    bias: i32,
    /// The highest code of a finite number.
    last: u8,
    /// Whether 0x80 is NaN, in place of a negative zero.
    unsigned_zero: bool,
}

impl Definition {
    /// The value of a code without its sign, as if no code were special.
    fn size(self, code: u32) -> f32 {
        let exponent = code >> self.mantissa;
        let fraction = f64::from(code % (1 << self.mantissa)) / f64::from(1 << self.mantissa);
        ((fraction + f64::from(exponent > 0)) * 2f64.powi(exponent.max(1) as i32 - self.bias)) as f32
    }

    /// What is just beyond the finite numbers.
    fn beyond(self) -> f32 {
        if self.last == 0x7B { f32::INFINITY } else { f32::NAN }
    }

    fn value(self, code: u8) -> f32 {
        let size = match code & 0x7F {
            0 if code == 0x80 && self.unsigned_zero => f32::NAN,
            finite if finite <= self.last => self.size(finite.into()),
            next if next == self.last + 1 => self.beyond(),
            _ => f32::NAN,
        };
        if code < 0x80 { size } else { -size }
    }
}

macro_rules! each_format {
    ($check:ident) => {
        $check::<F143>(Definition { mantissa: 3, bias: 8, last: 0x7F, unsigned_zero: true });
        $check::<F152>(Definition { mantissa: 2, bias: 16, last: 0x7F, unsigned_zero: true });
        $check::<E4M3>(Definition { mantissa: 3, bias: 7, last: 0x7E, unsigned_zero: false });
        $check::<E5M2>(Definition { mantissa: 2, bias: 15, last: 0x7B, unsigned_zero: false });
    };
}

fn vector<T: Element>(graph: &Graph, values: &[T]) -> Tensor<T, AnyShape> {
    graph.constant_with_shape(&[values.len()], values)
}

/// The text tells the zeros apart, and makes all NaNs equal.
#[track_caller]
fn assert_same(got: impl IntoIterator<Item = f32>, expected: &[f32]) {
    assert_eq!(format!("{:?}", got.into_iter().collect::<Vec<_>>()), format!("{expected:?}"));
}

#[test]
fn every_code_has_its_value() {
    fn check<F: Fp8>(format: Definition) {
        let (codes, values): (Vec<F>, Vec<f32>) =
            (0..=255).map(|code| (F::from_bits(code), format.value(code))).unzip();
        assert_same(codes.iter().map(|code| code.to_f32()), &values);
        assert_same(evaluate(|g| vector(g, &codes).cast::<f32>()), &values);
        assert_same(evaluate(|g| vector(g, &codes).cast::<bf16>()).into_iter().map(bf16::to_f32), &values);
        assert_eq!(F::MAX, format.value(format.last));
        let back = evaluate(|g| vector(g, &values).to_fp8::<F>(Overflow::NonFinite));
        assert!(
            (0..=255)
                .zip(back)
                .all(|(code, back)| back.to_bits() == code || format.value(code).is_nan() && back.to_f32().is_nan())
        );
    }
    each_format!(check);
}

#[test]
fn every_boundary_between_codes_rounds_to_even() {
    fn check<F: Fp8>(format: Definition) {
        // Each input, with its code as if the format had no end.
        let mut cases = vec![(f32::from_bits(1), 0), (1e30, 999), (f32::MAX, 999), (f32::INFINITY, 999)];
        for code in 0..=u32::from(format.last) {
            let middle = (format.size(code) + format.size(code + 1)) / 2.0;
            cases.extend([(middle.next_down(), code), (middle, code + code % 2), (middle.next_up(), code + 1)]);
        }
        for (overflow, beyond) in [(Overflow::Saturate, F::MAX), (Overflow::NonFinite, format.beyond())] {
            let mut inputs = vec![f32::NAN];
            let mut expected = vec![f32::NAN];
            for &(input, code) in &cases {
                let size = if code <= format.last.into() { format.size(code) } else { beyond };
                inputs.extend([input, -input]);
                expected.extend([size, if code == 0 && format.unsigned_zero { 0.0 } else { -size }]);
            }
            assert_same(inputs.iter().map(|&input| F::from_f32(input, overflow).to_f32()), &expected);
            assert_same(evaluate(|g| vector(g, &inputs).to_fp8::<F>(overflow)).into_iter().map(F::to_f32), &expected);
            assert_same(evaluate(|g| vector(g, &inputs).to_fp8::<F>(overflow).cast::<f32>()), &expected);
        }
    }
    each_format!(check);
}

#[test]
fn overflow_is_a_choice() {
    let nan = f32::NAN;
    let inputs = [448.0, 464.0, 465.0, 1000.0, -1000.0, f32::INFINITY, f32::NAN];
    let through = |overflow| evaluate(|g| vector(g, &inputs).to_fp8::<E4M3>(overflow).cast::<f32>());
    assert_same(through(Overflow::Saturate), &[448.0, 448.0, 448.0, 448.0, -448.0, 448.0, nan]);
    assert_same(through(Overflow::NonFinite), &[448.0, 448.0, nan, nan, nan, nan, nan]);
    assert_mentions(&compile_error(|g| _ = vector(g, &inputs).cast::<E4M3>()), &["`to_fp8`"]);
}

#[test]
fn a_scale_changes_between_runs() {
    #[program]
    fn through(x: Tensor![f32; 3], scale: Tensor![i32]) -> (Tensor![F143; 3], Tensor![f32; 3]) {
        let scaled = Scaled::encode(x, scale, Overflow::Saturate);
        (scaled.codes(), scaled.decode())
    }
    let graph = Graph::new();
    let through = through(&graph);
    let mut session = graph.compile().unwrap();
    let x = [0.0001, 17.0, 1000.0];
    assert_eq!(session.run(&through, (x, 0)).unwrap().1, [0.0, 16.0, 240.0]);
    let (codes, values) = session.run(&through, (x, 3)).unwrap();
    assert_eq!((codes[2].to_f32(), values), (128.0, &[0.0, 16.0, 1024.0][..]));
    assert_eq!(session.run(&through, (x, -8)).unwrap().1, [13.0 / 131_072.0, 0.9375, 0.9375]);
    assert_mentions(&session.run(&through, (x, 32)).unwrap_err().to_string(), &["is 32", "-32 to 31"]);
}

#[test]
fn tensors_take_a_byte_for_each_element() {
    let graph = Graph::new();
    graph.program("load", upload(graph.input::<E5M2, Shape![1000, 1000]>("x")));
    assert!((1_000_000..1_001_000).contains(&graph.compile().unwrap().compiled().memory().tensor_bytes()));
}

#[test]
fn products_of_8_bit_floats_are_exact_on_small_numbers() {
    fn check<F: Fp8>(_: Definition) {
        let numbers =
            |count| Random(count as u64).floats(count).into_iter().map(|x| (x * 2.0).round()).collect::<Vec<f32>>();
        let scaled = |g: &Graph, shape: &[usize], scale: i32| {
            Scaled::<F, _>::encode(
                g.constant_with_shape(shape, numbers(shape.iter().product())),
                g.constant([scale]),
                Overflow::NonFinite,
            )
        };
        let array = |shape: &[usize]| Array { shape: shape.to_vec(), data: widen(&numbers(shape.iter().product())) };
        for [m, k, n] in [[7, 13, 5], [20, 38, 67]] {
            let product = evaluate(|g| scaled(g, &[m, k], 3).matmul_as::<f32, _>(scaled(g, &[k, n], -2)));
            assert_eq!(widen(&product), array(&[m, k]).matmul(&array(&[k, n])).data);
            let mixed = evaluate(|g| {
                scaled(g, &[k, m], 0).codes().transpose().matmul_as::<f32, _>(scaled(g, &[k, n], 1).decode::<f16>())
            });
            assert_eq!(widen(&mixed), array(&[k, m]).permuted(&[1, 0]).matmul(&array(&[k, n])).data);
        }
        for (counts, stride) in [([2, 2, 6, 9], 2), ([3, 19, 1, 1], 2), ([1, 1, 32, 2], 2), ([1, 1, 65, 63], 1)] {
            let case = Case { counts, axes: vec![Axis::plain(12, 3, stride, 1, [1, 1]); 2] };
            // The wide form of Winograd's method is not exact.
            let constraints =
                if stride == 1 { Constraints::new().method(Method::Winograd) } else { Constraints::new() };
            let shapes = case.shapes();
            let convolution = crate::planner::constrained(&case, constraints);
            let expected =
                case.reference(shapes.each_ref().map(|shape| array(shape).data).each_ref().map(Vec::as_slice));
            let operand = |g: &Graph, index: usize| scaled(g, &shapes[index], index as i32 - 1);
            assert_eq!(
                widen(&evaluate(|g| convolution.input_gradient::<f32>(operand(g, 2), operand(g, 1), &shapes[0]))),
                expected[0]
            );
            assert_eq!(
                widen(&evaluate(|g| convolution.weights_gradient::<f32>(operand(g, 0), operand(g, 2), &shapes[1]))),
                expected[1]
            );
            assert_eq!(widen(&evaluate(|g| convolution.forward::<f32>(operand(g, 0), operand(g, 1)))), expected[2]);
        }
    }
    each_format!(check);
}

#[test]
fn gradients_pass_through_rounding() {
    let gradient = |g: &Graph| {
        let x: Tensor![f32; 1, 3] = g.variable("x", [1.1, -2.2, 1e6]);
        let w: Tensor![F152; 3, 1] = g.constant::<f32, _>([3.0, 5.0, 7.0]).to_fp8(Overflow::Saturate);
        let y = Scaled::<F143, _>::encode_stochastic(x, g.constant([2]), Overflow::Saturate).matmul_as::<f32, _>(w);
        y.sum_all().backward(x).of(x)
    };
    assert_eq!(evaluate(gradient), [3.0, 5.0, 0.0]);
}

const DRAWS: usize = 200_003;
type Draws = Tensor![f32; {DRAWS}];

/// `neighbours` are the two values of the narrow type that `value` lies between.
fn check_unbiased(value: f32, neighbours: [f32; 2], round: impl Fn(Draws) -> Draws) {
    let graph = Graph::new();
    let ([first, second], step) = graph.fwd(|| [(); 2].map(|()| round(graph.constant(Init::fill(value)))));
    let program = graph.program("draw", sequence![step, download(first), download(second)]);
    let runs = |options: &Options| {
        let mut session = graph.compile_with(options).unwrap();
        let mut run = || {
            session
                .run(&program, ())
                .map(|()| [first, second].map(|tensor| session.read(tensor).unwrap().to_vec()))
                .unwrap()
        };
        [run(), run()].concat()
    };
    let draws = runs(&Options::new().tiles(1));
    assert!(every_isa().all(|options| runs(&options) == draws), "the seed alone decides");
    let draws = [draws, runs(&Options::new().seed(1))].concat();
    let chance = f64::from((value - neighbours[0]) / (neighbours[1] - neighbours[0]));
    let assert_share = |hits: usize, chance: f64| {
        let deviation = (chance * (1.0 - chance) / DRAWS as f64).sqrt();
        assert!(
            (hits as f64 / DRAWS as f64 - chance).abs() <= 4.5 * deviation,
            "{hits} hits of {DRAWS} for {value}, at a chance of {chance}"
        );
    };
    for (index, draw) in draws.iter().enumerate() {
        assert!(draw.iter().all(|drawn| neighbours.contains(drawn)), "{value} is not rounded to {neighbours:?}");
        assert_share(draw.iter().filter(|&&drawn| drawn == neighbours[1]).count(), chance);
        // Neighbouring elements, call sites, runs and seeds are independent.
        for other in draws[..index].iter().map(Vec::as_slice).chain([&draw[1..]]).take(3) {
            assert_share(draw.iter().zip(other).filter(|(a, b)| a != b).count(), 2.0 * chance * (1.0 - chance));
        }
    }
}

#[test]
fn stochastic_rounding_is_unbiased_and_repeatable() {
    let power = |exponent| 2f32.powi(exponent);
    check_unbiased(1.0 + 0.3 * power(-10), [1.0, 1.0 + power(-10)], |x| x.cast_stochastic::<f16>().cast());
    check_unbiased(-0.01 * power(-24), [0.0, -power(-24)], |x| x.cast_stochastic::<f16>().cast());
    check_unbiased(-255.9, [-255.0, -256.0], |x| x.cast_stochastic::<bf16>().cast());
    fn through<F: Fp8>(x: Draws) -> Draws {
        Scaled::<F, _>::encode_stochastic(x, Tensor::constant([1]), Overflow::Saturate).decode()
    }
    check_unbiased(17.5, [16.0, 18.0], through::<F143>);
    check_unbiased(17.0, [16.0, 20.0], through::<F152>);
    check_unbiased(0.001, [0.0, power(-8)], through::<E4M3>);
    check_unbiased(-7.1, [-7.0, -8.0], through::<E5M2>);
    let exact = [0.0, 1.5, -65504.0, f32::INFINITY, f32::NAN];
    assert_same(evaluate(|g| vector(g, &exact).cast_stochastic::<f16>().cast::<f32>()), &exact);
}
