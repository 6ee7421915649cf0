//! Every gradient rule is right to second order, or refuses a second derivative.
//!
//! Other files check the first derivatives against `f64` references. Here their differences are the reference.

use tilewright::layers::{Activation, GroupedAttention, PaddingMode, Rotary};
use tilewright::losses::{CrossEntropy, Ctc};
use tilewright::prelude::*;
use tilewright::signal::Stft;
use tilewright::{ErrorKind, Interpolation, Window};

use crate::harness::{Any, assert_close, assert_mentions, evaluate, every_isa, widen};
use crate::onnx::builder as onnx;
use crate::reference::Random;

/// The tensors that a case is differentiated for, with their values.
struct Leaves<'a> {
    graph: &'a Graph,
    random: Random,
    points: Vec<(Any<f32>, Vec<f32>)>,
}

impl Leaves<'_> {
    fn with(&mut self, shape: &[usize], values: Vec<f32>) -> Any<f32> {
        let leaf = self.graph.variable_with_shape(&format!("x{}", self.points.len()), shape, Init::zeros());
        self.points.push((leaf, values));
        leaf
    }

    /// Random numbers between -1 and 1, every third of which is exactly 0.
    fn any(&mut self, shape: &[usize]) -> Any<f32> {
        let mut values: Vec<f32> = self.random.floats(shape.iter().product()).into_iter().map(f32::sin).collect();
        values.iter_mut().step_by(3).for_each(|value| *value = 0.0);
        self.with(shape, values)
    }

    /// Shuffled numbers that are far from each other and from every multiple of 0.25, where functions have kinks.
    fn apart(&mut self, shape: &[usize]) -> Any<f32> {
        let count: usize = shape.iter().product();
        let mut values: Vec<f32> = (0..count).map(|index| (index as f32 - (count / 2) as f32) * 0.25 + 0.125).collect();
        (1..count).for_each(|index| values.swap(index, self.random.below(index + 1)));
        self.with(shape, values)
    }

    fn positive(&mut self, shape: &[usize]) -> Any<f32> {
        let values = self.random.floats(shape.iter().product()).iter().map(|value| 0.6 + value.abs()).collect();
        self.with(shape, values)
    }

    /// A layer, whose `weights` become leaves.
    fn layer<M: tilewright::DefaultModule>(&mut self, weights: impl Fn(&M) -> Vec<Any<f32>>) -> M {
        let layer = self.graph.module("layer");
        for weight in weights(&layer) {
            self.points.push((weight, self.random.floats(weight.shape().iter().product())));
        }
        layer
    }

    fn indices<const N: usize>(&self, values: [u32; N]) -> Tensor<u32, (Const<N>,)> {
        self.graph.constant(values)
    }

    /// An ONNX operator on `operands`.
    fn onnx(&self, op: &str, attributes: &[onnx::Bytes], operands: &[Any<f32>]) -> Any<f32> {
        let names = &["a", "b", "c", "d", "e"][..operands.len()];
        let mut parts = vec![onnx::node(op, &names.join(","), "y", attributes), onnx::output("y")];
        for (name, operand) in names.iter().zip(operands) {
            let sizes: Vec<String> = operand.shape().iter().map(usize::to_string).collect();
            parts.push(onnx::input(name, onnx::FLOAT, &sizes.join(",")));
        }
        let network = self.graph.add("", onnx::model(22, &parts).network().unwrap());
        match *operands {
            [a] => network.forward(a),
            [a, b, c] => network.forward([a, b, c]),
            [a, b, c, d, e] => network.forward([a, b, c, d, e]),
            _ => unreachable!("no case has so many operands"),
        }
    }
}

type Build = dyn Fn(&mut Leaves<'_>) -> Any<f32>;

struct Case {
    /// The public methods and types that it covers.
    names: &'static str,
    build: Box<Build>,
}

macro_rules! cases {
    ($x:ident; $($names:expr => $build:expr,)*) => {
        vec![$(Case { names: $names, build: Box::new(move |$x| $build.fit()) }),*]
    };
}

/// A layer with its weight and its bias as leaves.
macro_rules! affine {
    ($x:ident, $layer:ty) => {
        $x.layer(|layer: &$layer| [layer.weight().fit()].into_iter().chain(bias(layer.bias())).collect())
    };
}

fn bias<S: Shape>(bias: impl Into<Option<Tensor<f32, S>>>) -> Option<Any<f32>> {
    bias.into().map(Tensor::fit)
}

#[codelet]
fn mish(x: f32) -> f32 {
    if x > 20.0 { x } else { x * x.exp().ln_1p().tanh() }
}

#[codelet]
fn assorted(x: f32) -> f32 {
    x.atan() + x.tan() + x.exp2() + x.powi(3) + (x + 2.0).log2() * (x + 2.0).log10() + (x + 2.0).recip()
}

#[codelet(derivative = square_rows_gradient)]
fn square_rows(x: &[f32], y: &mut [f32]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x);
}

#[codelet]
fn square_rows_gradient(x: &[f32], dy: &[f32], dx: &mut [f32]) {
    dx.iter_mut().zip(x.iter().zip(dy)).for_each(|(dx, (x, dy))| *dx = 2.0 * x * dy);
}

const ROWS: &[usize] = &[3, 7];
const IMAGE: &[usize] = &[2, 4, 3, 3];

fn differentiable_twice() -> Vec<Case> {
    let mut cases = cases! { x;
        "arithmetic" => (x.any(ROWS) * x.any(&[7]) - x.any(&[3, 1])) / x.positive(ROWS) + -x.any(ROWS),
        "square" => x.any(ROWS).square(),
        "exp" => x.any(ROWS).exp(),
        "ln" => x.positive(ROWS).ln(),
        "ln_1p" => (x.any(ROWS) * 0.5).ln_1p(),
        "sqrt" => x.positive(ROWS).sqrt(),
        "tanh" => x.any(ROWS).tanh(),
        "sigmoid" => x.any(ROWS).sigmoid(),
        "erf" => x.any(ROWS).erf(),
        "sin" => x.any(ROWS).sin(),
        "cos" => x.any(ROWS).cos(),
        "gelu" => (x.any(ROWS) * 3.0).gelu(),
        "silu" => (x.any(ROWS) * 3.0).silu(),
        "powf" => x.positive(ROWS).powf(x.any(ROWS)),
        "powf" => x.any(ROWS).powf(1.0) + x.any(ROWS).powf(2.0) + x.any(ROWS).powf(3.0) + x.any(ROWS).powf(0.0),
        "codelets" => mish(x.any(ROWS)) + assorted(x.any(ROWS)),
        "abs relu" => x.apart(ROWS).abs() * x.apart(ROWS).relu(),
        "floor round_ties_even" => x.apart(ROWS).floor() * x.any(ROWS) + x.apart(ROWS).round_ties_even(),
        "clamp" => x.apart(ROWS).clamp(-1.0, 0.5),
        "maximum minimum" => x.apart(ROWS).maximum(x.any(ROWS) * 0.05).minimum(1.0),
        "select" => x.apart(ROWS).less(0.0).select(x.any(ROWS).exp(), x.any(ROWS)),
        "cast named" => x.any(ROWS).cast::<f32>().named("name"),
        "dropout" => x.any(ROWS).dropout(0.4, Mode::Train),
        "sum sum_along" => x.any(ROWS).sum::<0>() * x.any(ROWS).sum_along::<1>(),
        "sum_all sum_over" => x.any(ROWS).sum_all() * x.any(IMAGE).sum_over(&[0, 2]),
        "mean mean_along" => x.any(ROWS).mean::<0>() * x.any(ROWS).mean_along::<1>(),
        "mean_all mean_over" => x.any(ROWS).mean_all() * x.any(IMAGE).mean_over(&[1, 3]),
        "mean_where" => x.any(ROWS).mean_where(x.apart(ROWS).less(0.0)),
        "max max_along" => x.apart(ROWS).max::<0>() * x.apart(ROWS).max_along::<1>(),
        "max_all max_over" => x.apart(ROWS).max_all() * x.apart(ROWS).max_over(&[1]),
        "min min_along" => x.apart(ROWS).min::<0>() * x.apart(ROWS).min_along::<1>(),
        "min_all min_over" => x.apart(ROWS).min_all() * x.apart(ROWS).min_over(&[1]),
        "top_k" => x.apart(ROWS).top_k::<1, 3>().0,
        "fit reshape reshape_to" => x.any(ROWS).reshape::<Shape![7, 3]>().reshape_to(&[21]),
        "flatten unflatten" => x.any(IMAGE).unflatten::<1, 2, 2>().flatten::<Const<36>>(),
        "broadcast broadcast_to" => x.any(&[3, 1]).broadcast::<Shape![3, 4]>().broadcast_to(&[2, 3, 4]),
        "transpose swap_axes permute" => x.any(IMAGE).transpose().swap_axes::<0, 2>().permute::<AnyShape>(&[1, 2, 3, 0]),
        "slice slice_range at" => x.any(IMAGE).slice::<1, 2>(1).slice_range(2, 0..2).at::<0>(1),
        "pad shift roll flip" => x.any(ROWS).pad::<1, 1, 2>().shift::<1>(1).roll::<0>(1).flip::<1>(),
        "with_slice" => x.any(ROWS).with_slice::<1>(2, x.any(&[3, 2])),
        "stack concat_all" => Tensor::concat_all(&[Tensor::stack::<0, 2>([x.any(ROWS); 2]), x.any(&[1, 3, 7])], 0),
        "gather pick" => x.any(ROWS).gather::<0, _>(x.indices([2, 0, 2])).pick(x.indices([6, 0, 1]).fit()),
        "scatter_add" => x.any(ROWS).scatter_add::<0, _>(x.indices([1, 1]), x.any(&[2, 7])),
        "matmul" => x.any(&[2, 3, 7]).matmul(x.any(&[7, 5])).matmul(x.any(&[2, 5, 3])),
        "matmul" => x.any(&[256, 2]).matmul(x.any(&[3, 2]).transpose()),
        "softmax" => x.any(ROWS).softmax::<0>(),
        "log_softmax" => x.any(ROWS).log_softmax::<1>(),
        "slice_at" => x.any(ROWS).slice_at::<1, Const<2>>(Tensor::<u8, ()>::constant([1])),
        "with_slice_at" => x.any(ROWS).with_slice_at::<1>(Tensor::<u8, ()>::constant([2]), x.any(&[3, 2])),
        "Rotary" => Rotary::new(Tensor::<u8, Shape![1, 2]>::constant([1, 4]), &[1.0, 0.3]).apply(x.any(&[1, 2, 2, 5]).fit::<Shape![1, 2, 2, 5]>()),
        "Attention" => {
            let placed = Attention::new().causal().window(3).starting_at(Tensor::<u8, Shape![2]>::constant([2, 0]));
            let [keys, values] = [(); 2].map(|()| x.any(&[2, 1, 5, 2]));
            placed.key_lengths(Tensor::<u8, ()>::constant([4])).apply_any(x.any(&[2, 2, 3, 2]), keys, values)
        },
        "rotary" => x.any(&[3, 6]).rotary(100.0, 1),
        "mean_pool mean_pool_with" => x.any(IMAGE).mean_pool_with::<3, 1, 1>().mean_pool::<2>(),
        "max_pool" => x.apart(IMAGE).max_pool::<2>(),
        "max_pool_with" => x.apart(IMAGE).max_pool_with::<3, 1, 1>(),
        "LayerNormOf" => affine!(x, LayerNorm<7>).forward(x.any(ROWS)),
        "RmsNormOf" => x.layer(|layer: &RmsNorm<7>| vec![layer.weight().fit()]).forward(x.any(ROWS)),
        "Attention" => Attention::new().apply_any(x.any(IMAGE), x.any(IMAGE), x.any(IMAGE)),
        "MultiHeadAttentionOf" => affine!(x, MultiHeadAttention<4, 2>).forward_any(x.any(&[2, 3, 4]), &Attention::new()),
        "LayerNormOf" => x.graph.add("layer", LayerNorm::<7>::new().without_bias()).forward(x.any(ROWS)),
        "Attention" => {
            let same = x.any(IMAGE);
            let is_seen = x.indices([0, 1, 1]).greater(0);
            Attention::new().causal().mask(is_seen).apply_any(same, same, same)
        },
        "Attention" => Attention::new().causal().bias(x.any(&[3, 3])).apply_any(x.any(IMAGE), x.any(IMAGE), x.any(IMAGE)),
        "Attention" => Attention::new().dropout(0.3, Mode::Train).apply_any(x.any(IMAGE), x.any(IMAGE), x.any(IMAGE)),
        "GroupedAttentionOf" => {
            let layer = x.layer(|layer: &GroupedAttention<4, 2, 1>| vec![layer.weight().fit()]);
            layer.forward_any(x.any(&[2, 3, 4]), &Attention::new())
        },
        "ConvOf" => {
            let convolution = Convolution::new([Window::new().input_padding(2, 1).padding_mode(PaddingMode::Reflect); 2]);
            convolution.forward::<f32>(x.any(IMAGE), x.any(&[2, 4, 3, 3]) * 0.5)
        },
        "resize resize_to" => x.any(IMAGE).resize::<Shape![5, 2]>(Interpolation::Linear).resize_to(&[3, 3], Interpolation::Nearest),
        "resize_like" => x.any(IMAGE).resize_like(<Tensor![f32; 1, 1, 4, 4]>::zeros(), Interpolation::LinearAligned),
        "adaptive_mean_pool" => x.any(IMAGE).adaptive_mean_pool::<Shape![2, 2]>(),
        "adaptive_max_pool adaptive_max_pool_to" => x.apart(IMAGE).adaptive_max_pool::<Shape![2, 3]>().adaptive_max_pool_to(&[2, 2]),
        "cumsum sign" => x.any(ROWS).cumsum::<1>() * x.apart(ROWS).sign(),
        "logsumexp logsumexp_along" => x.any(ROWS).logsumexp::<0>() * x.any(ROWS).logsumexp_along::<1>(),
        "logsumexp_all logsumexp_over" => x.any(ROWS).logsumexp_all() - x.any(ROWS).logsumexp_over(&[1]),
        "variance variance_along" => x.any(ROWS).variance::<0>() * x.any(ROWS).variance_along::<1>(),
        "variance_all variance_over" => x.any(ROWS).variance_all() * x.any(ROWS).variance_over(&[1]),
        "biased_variance biased_variance_along" => x.any(ROWS).biased_variance::<0>() * x.any(ROWS).biased_variance_along::<1>(),
        "biased_variance_all biased_variance_over" => x.any(ROWS).biased_variance_all() * x.any(ROWS).biased_variance_over(&[1]),
        "sort sort_descending" => x.apart(ROWS).sort::<0>().0.sort_descending::<1>().0,
        "take_along" => x.any(&[7]).take_along::<0, AnyShape>(x.indices([6, 0, 6]).fit()),
        "tril triu pad_with" => x.any(ROWS).tril(3).triu(-1).pad_with::<1, 2, 3>(PaddingMode::Circular),
        "mean_absolute_error" => x.apart(ROWS).mean_absolute_error(x.any(ROWS) * 0.05),
        "huber huber_each" => x.apart(ROWS).huber(x.any(ROWS) * 0.05, 1.0) * x.any(ROWS).huber_each(x.any(ROWS), 3.0),
        "kl_divergence kl_divergence_each" => x.any(&[3]).kl_divergence(x.positive(&[3])) * x.any(ROWS).kl_divergence_each(x.positive(ROWS)),
        "CrossEntropy" => CrossEntropy::<0>::new().ignore(1).smoothing(0.2).mean(x.any(&[7, 3]), x.indices([6, 0, 1]).fit()),
        "Stft" => Stft::new(4, 2).power(x.any(ROWS).fit::<Shape![3, 7]>()) * 0.3,
        "upsample" => x.any(IMAGE).upsample::<2>(),
        "cross_entropy" => x.any(ROWS).cross_entropy(x.indices([6, 0, 1]).fit()),
        "cross_entropy_each" => {
            let labels = x.indices([6, 100, 1]);
            x.any(ROWS).cross_entropy_each(labels.fit()).mean_where(labels.less(7))
        },
        "binary_cross_entropy" => x.any(ROWS).binary_cross_entropy(x.positive(ROWS)),
        "binary_cross_entropy_each" => x.any(ROWS).binary_cross_entropy_each(x.positive(ROWS)),
        "mean_squared_error" => x.any(ROWS).mean_squared_error(x.any(ROWS)),
        "all_reduce broadcast_from" => x.any(ROWS).all_reduce(Reduce::Sum).broadcast_from(0),
        "all_gather reduce_scatter" => x.any(ROWS).all_gather::<Const<1>>().reduce_scatter(Reduce::Mean),
        "LinearOf" => affine!(x, Linear<7, 5>).forward(x.any(ROWS)),
        "EmbeddingOf" => x.layer(|layer: &Embedding<4, 5>| vec![layer.weight().fit()]).forward(x.indices([3, 0, 3])),
        "ConvOf" => affine!(x, Conv1d<3, 2, 3, Unit, Causal, 2>).forward_any(x.any(&[2, 3, 7])),
        "ConvOf" => affine!(x, Conv2d<4, 6, 3, Stride<2>, Same, 1, 2>).forward_any(x.any(IMAGE)),
        "ConvOf" => affine!(x, DepthwiseConv3d<2, 2>).forward_any(x.any(&[1, 2, 3, 2, 3])),
        "ConvTransposeOf" => affine!(x, ConvTranspose2d<4, 2, 2, Stride<2>>).forward_any(x.any(IMAGE)),
        "Convolution" => {
            let convolution = Convolution::new([Window::new().flip_kernel(true)]);
            convolution.weights_gradient::<f32>(x.any(&[2, 3, 7]), x.any(&[2, 2, 5]), &[2, 3, 3])
        },
        "BatchNormOf" => affine!(x, BatchNorm<4>).forward_any(x.any(IMAGE), Mode::Train),
        "BatchNormOf" => affine!(x, BatchNorm<4>).forward_any(x.any(IMAGE), Mode::Infer),
        "GroupNormOf" => affine!(x, GroupNorm<2, 4>).forward_any(x.any(IMAGE)),
        "GroupNormOf" => affine!(x, GroupNorm<1, 7>).forward_any(x.any(ROWS)),
        "ONNX's InstanceNormalization" => {
            let operands = [x.any(IMAGE), x.any(&[4]), x.any(&[4])];
            x.onnx("InstanceNormalization", &[], &operands)
        },
        "ONNX's GroupNormalization" => {
            let operands = [x.any(IMAGE), x.any(&[4]), x.any(&[4])];
            x.onnx("GroupNormalization", &[onnx::int("num_groups", 2)], &operands)
        },
        "ONNX's BatchNormalization" => {
            let operands = [x.any(IMAGE), x.any(&[4]), x.any(&[4]), x.any(&[4]), x.positive(&[4])];
            x.onnx("BatchNormalization", &[onnx::int("training_mode", 1)], &operands)
        },
        "ONNX's Gelu by tanh" => {
            let operands = [x.any(ROWS)];
            x.onnx("Gelu", &[onnx::text("approximate", "tanh")], &operands)
        },
        "ONNX's ReduceProd" => {
            let operands = [x.any(&[3])];
            x.onnx("ReduceProd", &[], &operands)
        },
        "ONNX's If" => {
            let arm = |name, op| onnx::body(name, &[onnx::node(op, "x", name, &[]), onnx::output(name)]);
            let parts = [
                onnx::input("x", onnx::FLOAT, "3,7"),
                onnx::node("ReduceMin", "x", "least", &[onnx::int("keepdims", 0)]),
                onnx::node("Cast", "least", "is_nonzero", &[onnx::int("to", onnx::BOOL)]),
                onnx::node("If", "is_nonzero", "y", &[arm("then_branch", "Gelu"), arm("else_branch", "Sqrt")]),
                onnx::output("y"),
            ];
            x.graph.add("", onnx::model(22, &parts).network().unwrap()).forward::<Any<f32>>(x.any(ROWS))
        },
        "ONNX's LogCumSumExp, at ties" => {
            let operands = [x.with(&[2, 2], vec![0.0, 1.0, 0.0, 1.0])];
            x.onnx("LogCumSumExp", &[], &operands)
        },
    };
    let smooth = "Expm1 Log1p Tan Atan Asin Acos Sinh Cosh Asinh Atanh Softplus Mish Gelu ReduceLogSumExp \
                  ReduceL2 LpNormalization MeanVarianceNormalization";
    for op in smooth.split(' ') {
        cases.extend(cases! { x;
            op => {
                let operands = [x.any(&[2, 2, 2, 4]) * 0.5];
                x.onnx(op, &[], &operands)
            },
        });
    }
    cases
}

fn refused() -> Vec<Case> {
    cases! { x;
        "ctc" => Ctc::new().each(x.any(&[3, 2, 4]).fit::<Shape![3, 2, 4]>(), x.indices([1, 2]).reshape::<Shape![2, 1]>(), x.indices([3, 2]), x.indices([1, 1])),
        "RecurrentOf" => x.layer(Gru::<4, 3>::weights).forward_any(x.any(&[2, 3, 4])),
        "RecurrentOf" => x.layer(Lstm::<4, 3>::weights).forward_any(x.any(&[2, 3, 4])),
        "RecurrentOf" => x.layer(Rnn::<4, 3>::weights).activation(Activation::Gelu).forward_any(x.any(&[2, 3, 4])),
        "scan" => scan(x.any(&[7]), x.any(ROWS), |state, step| ((state * step).sin(), ())).0,
        "slice codelets" => square_rows::rows(x.any(ROWS)),
    }
}

/// The methods of `Tensor` that have no gradient rule, or one that by design is not the slope of their value.
const WITHOUT_A_RULE: &str = "backward backward_with less less_equal greater greater_equal equal not_equal positions \
    one_hot uniform_like normal_like argmax argmin zeros constant shape assign detach full_like elements to_fp8 \
    cast_stochastic sample lower_triangle blocks whole";

/// The methods of `Tensor`, and the layers, in the listing of the public items.
fn public_operations() -> Vec<&'static str> {
    let mut operations = Vec::new();
    let mut page = "";
    for line in include_str!("../public-api.txt").lines() {
        if !line.starts_with(' ') {
            page = line;
        } else if let Some(signature) = line.trim_start().strip_prefix("pub fn ") {
            let method = signature.split(['<', '(']).next().unwrap();
            operations.extend((page == "tilewright::Tensor").then_some(method));
            operations.extend(page.strip_prefix("tilewright::layers::").filter(|_| method == "forward"));
        }
    }
    operations
}

/// A program that gives the gradient of a loss on a case, and the derivative of that along a direction.
struct Probe {
    program: Program,
    points: Vec<(Any<f32>, Vec<f32>)>,
    directions: Vec<Vec<f32>>,
    gradient: Any<f32>,
    curvature: Any<f32>,
}

impl Probe {
    fn new(graph: &Graph, case: &Case) -> Self {
        let mut leaves = Leaves { graph, random: Random(7), points: Vec::new() };
        let mut random = Random(8);
        let mut draw = |like: Any<f32>| random.floats(like.shape().iter().product());
        let mut directions = Vec::new();
        let ([gradient, curvature], step) = graph.fwd(|| {
            let y = (case.build)(&mut leaves);
            let tensors: Vec<Any<f32>> = leaves.points.iter().map(|(leaf, _)| *leaf).collect();
            let joined = |gradients: Gradients| {
                let flat = |&leaf: &Any<f32>| gradients.of(leaf).reshape_to(&[leaf.shape().iter().product()]);
                Tensor::concat_all(&tensors.iter().map(flat).collect::<Vec<_>>(), 0)
            };
            // The square gives even a linear operation a gradient that varies.
            let [linear, quadratic] = [(); 2].map(|()| graph.constant_with_shape::<f32>(&y.shape(), draw(y)));
            let gradient = joined((y * linear + y * y * quadratic * 0.25).sum_all().backward(&tensors));
            directions = tensors.iter().map(|&leaf| draw(leaf).into_iter().map(f32::sin).collect()).collect();
            let direction = graph.constant_with_shape::<f32>(&gradient.shape(), directions.concat());
            [gradient, joined((gradient * direction).sum_all().backward(&tensors))]
        });
        let program = graph.program("probe", sequence![step, download(gradient), download(curvature)]);
        Self { program, points: leaves.points, directions, gradient, curvature }
    }

    /// `result`, so far along the direction. A new session makes the same random draws each time.
    fn read(&self, compiled: &Compiled, distance: f32, result: Any<f32>) -> Vec<f64> {
        let mut session = compiled.clone().start().unwrap();
        for ((leaf, point), direction) in self.points.iter().zip(&self.directions) {
            let moved: Vec<f32> = point.iter().zip(direction).map(|(x, along)| x + distance * along).collect();
            session.write(*leaf, &moved).unwrap();
        }
        session.run(&self.program, ()).unwrap();
        widen(session.read(result).unwrap())
    }

    /// The derivative of the gradient along the direction, by differences of the fourth order.
    fn differences(&self, compiled: &Compiled) -> Vec<f64> {
        const STEP: f32 = 1.0 / 128.0;
        let [far_below, below, above, far_above] =
            [-2.0, -1.0, 1.0, 2.0].map(|steps| self.read(compiled, steps * STEP, self.gradient));
        let slope = |at: usize| 8.0 * (above[at] - below[at]) - (far_above[at] - far_below[at]);
        (0..above.len()).map(|at| slope(at) / f64::from(12.0 * STEP)).collect()
    }
}

#[test]
fn every_operation_is_right_to_second_order_or_refuses() {
    let right = differentiable_twice();
    let refused = refused();
    let names = right.iter().chain(&refused).map(|case| case.names).chain([WITHOUT_A_RULE]);
    let covered: Vec<&str> = names.flat_map(str::split_whitespace).collect();
    let operations = public_operations();
    assert!(operations.contains(&"gelu") && operations.contains(&"GroupNormOf"), "{operations:?}");
    let missing: Vec<&str> = operations.into_iter().filter(|name| !covered.contains(name)).collect();
    assert!(missing.is_empty(), "these operations need a case: {missing:?}");

    for case in right {
        let graph = Graph::new();
        let probe = Probe::new(&graph, &case);
        let mut expected = None;
        for options in every_isa() {
            let compiled = graph.build(&options.threads(1)).unwrap_or_else(|error| panic!("{}: {error}", case.names));
            let expected = expected.get_or_insert_with(|| probe.differences(&compiled));
            assert!(expected.iter().any(|value| value.abs() > 1e-4), "{} has no curvature to check", case.names);
            assert_close(case.names, &probe.read(&compiled, 0.0, probe.curvature), expected, 1e-3);
        }
    }
    for case in refused {
        let graph = Graph::new();
        Probe::new(&graph, &case);
        let error = graph.compile().expect_err(case.names);
        assert_eq!(error.kind(), ErrorKind::Graph);
        let cause = if case.names == "slice codelets" { "has no derivative" } else { "has no second derivative" };
        assert_mentions(&error.to_string(), &[cause, "second_derivatives.rs"]);
    }
}

/// The gradient of `∂y₀/∂x₀`.
fn second_derivative<const N: usize>(point: [f32; N], build: impl Fn(&Graph, Any<f32>) -> Any<f32>) -> Vec<f64> {
    widen(&evaluate(|graph| {
        let x = graph.variable_with_shape("x", &[N], point);
        let first = |all: Any<f32>| all.reshape_to(&[N]).at::<0>(0).sum_all();
        first(first(build(graph, x)).backward(x).of(x)).backward(x).of(x)
    }))
}

#[test]
fn norms_have_pytorchs_second_derivatives() {
    let group = second_derivative([0.0, 1.0, 3.0], |graph, x| {
        graph.module::<GroupNorm<1, 3>>("norm").forward(x.reshape::<Shape![1, 3]>()).fit()
    });
    let batch = second_derivative([0.0, 1.0, 3.0], |graph, x| {
        graph.module::<BatchNorm<1>>("norm").forward(x.reshape::<Shape![3, 1]>(), Mode::Train).fit()
    });
    assert_close("group norm", &group, &[0.19636, -0.17999, -0.01637], 1e-4);
    assert_close("batch norm", &batch, &[0.19636, -0.17999, -0.01637], 1e-4);
}

#[test]
fn smooth_functions_have_their_second_derivatives_at_zero() {
    for zero in [0.0, -0.0] {
        assert_close("gelu", &second_derivative([zero], |_, x| x.gelu()), &[0.797_884_56], 1e-6);
        assert_eq!(second_derivative([zero], |_, x| x.binary_cross_entropy_each(x.full_like(0.3))), [0.25]);
    }
}

#[test]
fn rounding_passes_second_derivatives_straight_through() {
    let roundings: [fn(Any<f32>) -> Any<f32>; 3] = [
        |x| x.cast::<bf16>().cast(),
        |x| x.cast_stochastic::<f16>().cast(),
        |x| x.to_fp8::<E4M3>(Overflow::Saturate).cast(),
    ];
    for round in roundings {
        assert_eq!(second_derivative([1.3], |_, x| round(x).square()), [2.0]);
    }
}
