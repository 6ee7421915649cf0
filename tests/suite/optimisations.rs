//! Random graphs give the same values and gradients with each optimisation on and off.

use tilewright::Optimisation;
use tilewright::plan::Method;
use tilewright::prelude::*;

use crate::harness::{Any, assert_close, every_isa, widen};
use crate::onnx::builder::{self as onnx, Bytes, Given};
use crate::reference::Random;

const SEEDS: std::ops::Range<u64> = 0..36;
const OPERATIONS: usize = 12;
/// For the switches that may change the order of a sum. The others must keep every bit.
const TOLERANCE: f64 = 1e-4;

/// Each optimisation, and whether it keeps every bit.
const SWITCHES: [(Optimisation, bool); 5] = [
    (Optimisation::Layouts, false),
    (Optimisation::Fusion, true),
    (Optimisation::Hoisting, true),
    (Optimisation::BarrierRemoval, true),
    (Optimisation::MemoryReuse, true),
];

/// Grows a graph of tensors of rank 4. Its functions have no kinks, at which a rounding could change a gradient.
struct Generator<'a> {
    graph: &'a Graph,
    random: Random,
    tensors: Vec<Any<f32>>,
    weights: Vec<Any<f32>>,
}

impl Generator<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len())]
    }

    /// New weights, scaled so that a sum over `terms` of them stays near one.
    fn weight(&mut self, shape: &[usize], terms: usize) -> Any<f32> {
        let name = format!("w{}", self.weights.len());
        let weight = self.graph.variable_with_shape(&name, shape, Init::uniform(1.5 / (terms as f32).sqrt()));
        self.weights.push(weight);
        weight
    }

    /// An earlier tensor of this shape, or else weights that broadcast to it.
    fn partner(&mut self, shape: &[usize]) -> Any<f32> {
        let alike = Vec::from_iter(self.tensors.iter().copied().filter(|tensor| tensor.shape() == shape));
        if !alike.is_empty() && self.random.below(3) > 0 {
            return self.pick(&alike);
        }
        let shape = Vec::from_iter(shape.iter().map(|&size| self.pick(&[1, size])));
        self.weight(&shape, 1)
    }

    fn convolution(&mut self, x: Any<f32>) -> Any<f32> {
        let channels = x.shape()[1];
        let groups = self.pick(&[1, 1, 1, channels]);
        let outputs = if groups == 1 { self.pick(&[3, 32, 48]) } else { groups };
        let kernel = self.pick(&[1, 3, 3, 3]);
        let before = self.pick(&[kernel / 2, kernel / 2, kernel - 1]);
        let window = Window::new().input_padding(before, kernel - 1 - before).stride(self.pick(&[1, 1, 1, 2]));
        let terms = channels / groups * kernel * kernel;
        let weights = self.weight(&[outputs, channels / groups, kernel, kernel], terms);
        Convolution::new([window; 2]).groups(groups).forward(x, weights)
    }

    /// A recurrence along the first axis.
    fn recurrence(&mut self, x: Any<f32>) -> Any<f32> {
        let shape = x.shape();
        let state = [shape[1] * shape[2], shape[3]];
        let weights = self.weight(&[shape[3]; 2], shape[3]);
        let first = self.weight(&state, 1);
        let (_, outputs) = scan(first, x.reshape_to(&[shape[0], state[0], state[1]]), |state, input| {
            let state = (state.matmul(weights * 0.5) + input).tanh();
            (state, state)
        });
        outputs.reshape_to(&shape)
    }

    fn operation(&mut self, x: Any<f32>) -> Any<f32> {
        let shape = x.shape();
        let axis = self.random.below(4);
        match self.random.below(16) {
            0 => x.tanh(),
            1 => (x * 0.5).sin() + 0.25,
            2 => x + self.partner(&shape),
            3 => x * self.partner(&shape).sigmoid(),
            4 => {
                let mut order = [0, 1, 2, 3];
                order.swap(axis, self.random.below(4));
                x.permute(&order)
            }
            5 => x.reshape_to(&[shape[0], shape[1], shape[3], shape[2]]),
            6 => x.slice_range(axis, shape[axis] / 3..shape[axis]),
            7 if shape[axis] < 20 => Tensor::concat_all(&[x, self.partner(&shape).broadcast_to(&shape)], axis),
            8 => {
                let mut kept = shape.clone();
                kept[axis] = 1;
                x - x.mean_over(&[axis]).reshape_to(&kept) * 0.5
            }
            9 => x.softmax::<1>() * 4.0,
            10 => {
                let columns = self.pick(&[1, 7, 17]);
                x.matmul(self.weight(&[shape[3], columns], shape[3]))
            }
            11 => x.mean_pool_with::<3, 1, 1>().fit(),
            12 => self.recurrence(x),
            _ => self.convolution(x),
        }
    }

    /// Adds operations, each on one of the latest tensors.
    fn grow(&mut self) {
        for _ in 0..OPERATIONS {
            let back = self.pick(&[0, 0, 0, 1, 2]).min(self.tensors.len() - 1);
            let result = self.operation(self.tensors[self.tensors.len() - 1 - back]);
            self.tensors.push(result);
        }
    }
}

/// A random graph, with a program that gives some of its tensors and all gradients.
struct Sample {
    graph: Graph,
    input: Any<f32>,
    results: Vec<Any<f32>>,
    program: Program<(), ()>,
}

impl Sample {
    fn new(seed: u64) -> Self {
        let graph = Graph::new();
        let mut generator = Generator { graph: &graph, random: Random(seed), tensors: Vec::new(), weights: Vec::new() };
        let shape = [&[1, 2, 3][..], &[5, 32, 48], &[7, 12], &[9, 16]].map(|sizes| generator.pick(sizes));
        let input = graph.input_with_shape::<f32>("x", &shape);
        generator.tensors.push(input);
        let (results, step) = graph.fwd(|| {
            generator.grow();
            let outputs = [OPERATIONS / 2, OPERATIONS - 1, OPERATIONS].map(|index| generator.tensors[index]);
            let [a, b, c] = outputs.map(|output| (output + 0.5).sin().sum_all());
            let leaves = [&[input], &generator.weights[..]].concat();
            let gradients = (a + b + c).backward(&leaves);
            Vec::from_iter(outputs.into_iter().chain(leaves.iter().map(|&leaf| gradients.of(leaf))))
        });
        let downloads = Step::sequence(results.iter().copied().map(download));
        let program = graph.program("sample", sequence![upload(input), step, downloads]);
        Self { graph, input, results, program }
    }

    /// The results of a second run, which shows anything stale that the first has left; and the methods that were used.
    fn run(&self, options: &Options) -> (Vec<Vec<f32>>, Vec<Method>) {
        let mut session = self.graph.compile_with(options).unwrap();
        for seed in [1, 2] {
            session.write(self.input, Random(seed).floats(self.input.shape().iter().product())).unwrap();
            session.run(&self.program, ()).unwrap();
        }
        let results = self.results.iter().map(|&result| session.read(result).unwrap().to_vec()).collect();
        (results, session.compiled().plans().map(|plan| plan.method()).collect())
    }
}

#[test]
fn no_switch_changes_a_value_or_a_gradient() {
    let machines = Vec::from_iter(every_isa());
    let mut methods = Vec::new();
    for seed in SEEDS {
        let sample = Sample::new(seed);
        let options = &machines[seed as usize % machines.len()];
        let (expected, used) = sample.run(options);
        methods.extend(used);

        let mut variants =
            Vec::from_iter(SWITCHES.map(|(switch, is_exact)| (options.clone().without(switch), is_exact)));
        variants.push((options.clone().tiles(1).threads(1), true));
        variants.push((options.clone().winograd(false), false));
        let plain = SWITCHES.iter().fold(options.clone(), |options, &(switch, _)| options.without(switch));
        variants.push((plain.winograd(false), false));
        for (variant, is_exact) in variants {
            for (index, (got, expected)) in sample.run(&variant).0.iter().zip(&expected).enumerate() {
                let what = format!("result {index} of seed {seed} with {variant:?}");
                assert_close(&what, &widen(got), &widen(expected), TOLERANCE);
                assert!(!is_exact || got == expected, "{what} has other bits");
            }
        }
    }
    for method in [Method::Direct, Method::Depthwise, Method::Winograd, Method::WideWinograd] {
        assert!(methods.contains(&method), "no graph has used the method {method}");
    }
}

const WIDTH: usize = 19;

/// The ONNX nodes that take `x` to `y` as an exporter writes one layer. Its other names end with `id`.
fn exported_layer(random: &mut Random, [x, y]: [&str; 2], id: usize) -> Bytes {
    let named = |names: &str| {
        let own = |name: &str| match name {
            "X" => x.to_string(),
            "Y" => y.to_string(),
            "w" | "b" | "root" | "one" | "half" | "epsilon" | "shown" | "never" => name.to_string(),
            _ => format!("{name}_{id}"),
        };
        Vec::from_iter(names.split(',').map(own)).join(",")
    };
    let write = |line: &&str| {
        let [output, "=", op, inputs] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("`{line}` is no node") };
        let attributes = match op {
            "ReduceMean" => vec![onnx::ints("axes", &[-1])],
            "Transpose" => vec![onnx::ints("perm", &[0, 2, 1])],
            _ => Vec::new(),
        };
        onnx::node(op, &named(inputs), &named(output), &attributes)
    };
    let normalised =
        ["s = Mul d,d", "v = ReduceMean s", "e = Add v,epsilon", "p = Sqrt e", "n = Div d,p", "m = Mul n,w"];
    let scores = ["k = Transpose X", "s = MatMul X,k", "t = Mul s,half"];
    // Each gives its result as `r`, and one of its pieces as `p`.
    let mut lines = match random.below(6) {
        0 => vec!["a = Div X,root", "p = Erf a", "c = Add p,one", "d = Mul X,c", "r = Mul d,half"],
        1 => vec!["p = Sigmoid X", "r = Mul X,p"],
        2 => [&["u = ReduceMean X", "d = Sub X,u"][..], &normalised, &["r = Add m,b"]].concat(),
        3 => [&["d = Identity X"][..], &normalised, &["r = Identity m"]].concat(),
        4 => [&scores[..], &["a = Softmax t", "p = ReduceMean t", "r = MatMul a,X"]].concat(),
        _ => {
            [&scores[..], &["h = Where shown,t,never", "a = Softmax h", "p = ReduceMean s", "r = MatMul a,X"]].concat()
        }
    };
    // A piece that has another reader must outlive the rewrite.
    lines.push(["Y = Identity r", "Y = Add r,X", "Y = Sub r,p"][random.below(3)]);
    lines.iter().flat_map(write).collect()
}

/// Rewrites apply only to ONNX models, so they have graphs of their own.
#[test]
fn rewrites_change_no_value_or_gradient_of_a_random_model() {
    const LAYERS: [[&str; 2]; 3] = [["x", "x1"], ["x1", "x2"], ["x2", "y"]];
    let machines = Vec::from_iter(every_isa());
    let mut rewritten = 0;
    for seed in SEEDS {
        let mut random = Random(seed);
        let shape = [1 + random.below(3), 2 + random.below(20), WIDTH];
        let steps = shape[1];
        let causal = Vec::from_iter((0..steps * steps).map(|at| at % steps <= at / steps));
        let mut parts = vec![
            onnx::input("x", onnx::FLOAT, &format!("{},{steps},{WIDTH}", shape[0])),
            onnx::input("w", onnx::FLOAT, &WIDTH.to_string()),
            onnx::input("b", onnx::FLOAT, &WIDTH.to_string()),
            onnx::bools("shown", &[steps as i64; 2], &causal),
            onnx::output("y"),
        ];
        let constants =
            [("root", 2f32.sqrt()), ("one", 1.0), ("half", 0.5), ("epsilon", 1e-5), ("never", -f32::INFINITY)];
        parts.extend(constants.map(|(name, value)| onnx::scalar(name, value)));
        parts.extend(LAYERS.into_iter().enumerate().map(|(id, ends)| exported_layer(&mut random, ends, id)));
        let model = onnx::model(17, &parts);

        let options = &machines[seed as usize % machines.len()];
        let listing = |options: &Options| model.inference().build(options).unwrap().to_string();
        rewritten += usize::from(listing(options) != listing(&options.clone().without(Optimisation::Rewrites)));

        let mut draw = |count: usize| Vec::from_iter(random.floats(count).into_iter().map(|value| value / 2.0));
        let [x, w, b] = [shape.iter().product(), WIDTH, WIDTH].map(&mut draw);
        let inputs: [Given<'_>; 3] = [("x", &shape, &x), ("w", &[WIDTH], &w), ("b", &[WIDTH], &b)];
        let network = model.network().unwrap();
        let [got, expected] = [network.clone(), network.without_rewrites()]
            .map(|network| onnx::differentiate(network, &inputs, inputs.len(), 0.01, options));
        for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
            assert_close(&format!("result {index} of seed {seed}"), &widen(got), &widen(expected), TOLERANCE);
        }
    }
    assert!(rewritten > SEEDS.count() / 2, "only {rewritten} models were rewritten");
}
