//! Testing and timing a codelet, each in one call.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::{Duration, Instant};

use tilewright_runtime::{Cpu, DType, Element, Error, Float, Isa, Result, fail, with_simd};

use crate::shape::{AnyShape, Shape};
use crate::{Graph, Init, Optimisation, Options, Program, Session, Step, Tensor, download};

/// Sizes around whole vectors and micro-tiles.
const AWKWARD_SIZES: [usize; 11] = [1, 3, 17, 2, 64, 7, 33, 16, 5, 101, 15];
/// The elements of each input whose gradient is checked.
const PROBES: usize = 6;
/// Large enough for `f32` to resolve the difference that it makes.
const STEP: f32 = 1.0 / 256.0;

type Any<T> = Tensor<T, AnyShape>;

/// One case of a [`check`]. It makes the sizes and the inputs of the codelet.
pub struct Case {
    graph: Graph,
    number: usize,
    sizes: Cell<usize>,
    random: Cell<u64>,
    /// The inputs that have gradients, with their elements.
    inputs: RefCell<Vec<(Any<f32>, Vec<f32>)>>,
    shapes: RefCell<Vec<Vec<usize>>>,
    expected: Cell<Option<Any<f64>>>,
}

impl Case {
    fn new(number: usize) -> Self {
        Self {
            graph: Graph::new(),
            number,
            sizes: Cell::new(0),
            random: Cell::new(number as u64),
            inputs: RefCell::default(),
            shapes: RefCell::default(),
            expected: Cell::new(None),
        }
    }

    /// A size from 1 to 101. Each call gives another, and over the cases each call gives all of them.
    pub fn size(&self) -> usize {
        let call = self.sizes.replace(self.sizes.get() + 1);
        AWKWARD_SIZES[(self.number + 4 * call) % AWKWARD_SIZES.len()]
    }

    /// An input with random elements from -1 to 1, whose gradient is checked.
    #[track_caller]
    pub fn input(&self, shape: &[usize]) -> Tensor<f32, AnyShape> {
        self.input_in(shape, -1.0..1.0)
    }

    /// As [`input`](Self::input), with elements from a range.
    #[track_caller]
    pub fn input_in(&self, shape: &[usize], range: Range<f32>) -> Tensor<f32, AnyShape> {
        let elements = self.draw(shape, range);
        let input = self.variable(shape, &elements);
        self.inputs.borrow_mut().push((input, elements));
        input
    }

    /// An input of any float type, with random elements from -1 to 1, whose gradient is not checked.
    #[track_caller]
    pub fn constant<T: Float>(&self, shape: &[usize]) -> Tensor<T, AnyShape> {
        self.variable(shape, &Vec::from_iter(self.draw(shape, -1.0..1.0).into_iter().map(T::from_f32)))
    }

    /// An input whose elements `element` gives for their row-major positions. Its gradient is not checked.
    #[track_caller]
    pub fn data<T: Element>(&self, shape: &[usize], element: impl FnMut(usize) -> T) -> Tensor<T, AnyShape> {
        self.variable(shape, &Vec::from_iter((0..shape.iter().product()).map(element)))
    }

    /// States what the result should be, as a tensor that other operations compute from the same inputs.
    #[track_caller]
    pub fn expect<T: Element, S: Shape>(&self, expected: Tensor<T, S>) {
        self.expected.set(Some(expected.cast().fit()));
    }

    #[track_caller]
    fn variable<T: Element>(&self, shape: &[usize], elements: &[T]) -> Any<T> {
        let mut shapes = self.shapes.borrow_mut();
        shapes.push(shape.into());
        self.graph.variable_with_shape(&format!("input {}", shapes.len() - 1), shape, Init::from(elements))
    }

    /// A fraction from 0 to 1, from a linear congruential generator.
    fn fraction(&self) -> f32 {
        self.random
            .set(self.random.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
        (self.random.get() >> 40) as f32 / (1 << 24) as f32
    }

    fn draw(&self, shape: &[usize], range: Range<f32>) -> Vec<f32> {
        (0..shape.iter().product()).map(|_: usize| range.start + self.fraction() * (range.end - range.start)).collect()
    }

    /// The step that gives the gradient of each input, for a random gradient of `result`. It returns that one too.
    fn backward<T: Element>(&self, result: Any<T>) -> Option<(Vec<f32>, Vec<Any<f32>>, Step)> {
        let inputs = Vec::from_iter(self.inputs.borrow().iter().map(|(input, _)| *input));
        if inputs.is_empty() || !T::DTYPE.is_float() {
            return None;
        }
        let shape = result.shape();
        let elements = self.draw(&shape, -1.0..1.0);
        let seed = self.graph.variable_with_shape("the result's gradient", &shape, &elements);
        let (gradients, step) = self.graph.step("bwd", || {
            let all = result.cast::<f32>().backward_with(seed, &inputs);
            inputs.iter().map(|&input| all.of(input)).collect()
        });
        Some((elements, gradients, step))
    }
}

/// Tests a codelet. `build` makes inputs through its [`Case`], calls the codelet, and returns the result.
///
/// It runs 11 cases of awkward sizes on every instruction set of this CPU, and returns an error at the first of these:
///
/// - a run fails, or gives a number that is not finite;
/// - other tiles and threads give other bits;
/// - the result differs by more than rounding from what [`Case::expect`] states, or else from that of another instruction set;
/// - a gradient differs from finite differences of the result, which must then be `f32`.
pub fn check<T: Element, S: Shape>(build: impl Fn(&Case) -> Tensor<T, S>) -> Result {
    (0..AWKWARD_SIZES.len()).try_for_each(|number| {
        let case = Case::new(number);
        let ((result, wide), forward) = case.graph.fwd(|| {
            let result = build(&case).fit::<AnyShape>();
            (result, result.cast::<f64>())
        });
        let backward = case.backward(result);
        if backward.is_some() && T::DTYPE != DType::F32 {
            fail!(Graph, "finite differences need a result of f32, not {}: make the inputs with `constant`", T::DTYPE);
        }
        let subject = Subject::new(&case, T::DTYPE, wide, forward, backward);
        subject.check().map_err(|error| error.about(format_args!("with inputs of {:?}", case.shapes.borrow())))
    })
}

/// The graph of one case.
struct Subject<'a> {
    case: &'a Case,
    dtype: DType,
    result: Any<f64>,
    /// The result's gradient.
    seed: Vec<f32>,
    gradients: Vec<Any<f32>>,
    program: Program,
}

/// The elements of the result, and then those of each gradient.
type Outcome = Vec<Vec<f64>>;

fn root_mean_square(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len().max(1) as f64).sqrt()
}

impl<'a> Subject<'a> {
    fn new(
        case: &'a Case,
        dtype: DType,
        result: Any<f64>,
        forward: Step,
        backward: Option<(Vec<f32>, Vec<Any<f32>>, Step)>,
    ) -> Self {
        let (seed, gradients, backward) = backward.unwrap_or((Vec::new(), Vec::new(), Step::sequence([])));
        let results = [result].into_iter().chain(case.expected.get()).map(download);
        let downloads = results.chain(gradients.iter().copied().map(download));
        let program = case.graph.program("check", Step::sequence([forward, backward].into_iter().chain(downloads)));
        Self { case, dtype, result, seed, gradients, program }
    }

    fn run(&self, session: &mut Session) -> Result<Outcome> {
        session.run(&self.program, ())?;
        let mut outcome = vec![session.read(self.result)?.to_vec()];
        for &gradient in &self.gradients {
            outcome.push(session.read(gradient)?.iter().map(|&element| element.into()).collect());
        }
        Ok(outcome)
    }

    fn check(&self) -> Result {
        let mut first = None;
        for isa in Isa::available() {
            self.check_on(isa, &mut first).map_err(|error: Error| error.about(format_args!("on {isa}")))?;
        }
        Ok(())
    }

    /// `first` is the result on the first instruction set.
    fn check_on(&self, isa: Isa, first: &mut Option<Vec<f64>>) -> Result {
        let start =
            |tiles, threads| self.case.graph.compile_with(&Options::new().isa(isa).tiles(tiles).threads(threads));
        let mut session = start(1, 1)?;
        let outcome = self.run(&mut session)?;
        let parallel = self.run(&mut start(5, 2)?)?;
        for (index, (alone, parallel)) in outcome.iter().zip(&parallel).enumerate() {
            let what = if index == 0 { "the result".into() } else { format!("gradient {}", index - 1) };
            if let Some(at) = alone.iter().position(|element| !element.is_finite()) {
                fail!(Codelet, "element {at} of {what} is {}", alone[at]);
            }
            if let Some(at) = alone.iter().zip(parallel).position(|(a, b)| a.to_bits() != b.to_bits()) {
                fail!(Codelet, "element {at} of {what} is {} on one tile, but {} on five", alone[at], parallel[at]);
            }
        }
        match self.case.expected.get() {
            Some(expected) if expected.shape() != self.result.shape() => {
                fail!(Codelet, "the result is {:?}, but {:?} is expected", self.result.shape(), expected.shape());
            }
            Some(expected) => self.compare(&outcome[0], session.read(expected)?, "the expected one")?,
            None => self.compare(
                &outcome[0],
                first.get_or_insert_with(|| outcome[0].clone()),
                "that of the first instruction set",
            )?,
        }
        (0..self.gradients.len()).try_for_each(|input| self.check_gradient(&mut session, input, &outcome))
    }

    fn compare(&self, got: &[f64], expected: &[f64], source: &str) -> Result {
        let tolerance = match self.dtype {
            DType::F32 | DType::F64 => 1e-4,
            DType::F16 => 4e-3,
            dtype if dtype.is_float() => 3e-2,
            _ => 0.0,
        };
        let typical = root_mean_square(expected);
        let is_close =
            |(got, expected): (&f64, &f64)| (got - expected).abs() <= tolerance * (expected.abs() + typical + 0.01);
        match got.iter().zip(expected).position(|pair| !is_close(pair)) {
            Some(at) => fail!(Codelet, "element {at} of the result is {}, but {source} is {}", got[at], expected[at]),
            None => Ok(()),
        }
    }

    /// A gradient must lie between the slopes on the two sides, which lets a function have kinks.
    fn check_gradient(&self, session: &mut Session, index: usize, outcome: &Outcome) -> Result {
        let (input, mut elements) = self.case.inputs.borrow()[index].clone();
        let gradient = &outcome[1 + index];
        let typical = root_mean_square(gradient);
        let count = elements.len();
        let probes = PROBES.min(count);
        for at in (0..probes).map(|probe| probe * (count - 1) / (probes - 1).max(1)) {
            let original = elements[at];
            let mut slope = |step: f32| -> Result<(f64, f64)> {
                elements[at] = original + step * original.abs().max(1.0);
                let moved = f64::from(elements[at] - original);
                session.write(input, &elements)?;
                let result = self.run(session)?.swap_remove(0);
                let changes = result.iter().zip(&outcome[0]).zip(&self.seed).filter(|((new, old), _)| new != old);
                let (change, size) = changes.fold((0.0, 0.0), |(change, size), ((new, old), &seed)| {
                    (change + (new - old) * f64::from(seed), f64::hypot(size, *old))
                });
                // The second number is what the results' rounding may add to the slope.
                Ok((change / moved, 8.0 * f64::from(f32::EPSILON) * size / moved.abs()))
            };
            let ((above, noise), (below, _)) = (slope(STEP)?, slope(-STEP)?);
            elements[at] = original;
            let slack = 0.01 * (gradient[at].abs() + typical) + noise + 1e-4;
            if !(above.min(below) - slack..=above.max(below) + slack).contains(&gradient[at]) {
                let slope = (above + below) / 2.0;
                fail!(
                    Codelet,
                    "element {at} of gradient {index} is {}, but finite differences give {slope}",
                    gradient[at]
                );
            }
        }
        session.write(input, &elements)
    }
}

/// How long a codelet takes. Each time is a median.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    forward: Duration,
    backward: Option<Duration>,
}

impl Timing {
    /// The time for the result.
    pub fn forward(&self) -> Duration {
        self.forward
    }

    /// The time for the gradients, if there is a [`Case::input`].
    pub fn backward(&self) -> Option<Duration> {
        self.backward
    }

    /// Both together.
    pub fn total(&self) -> Duration {
        self.forward + self.backward.unwrap_or_default()
    }
}

/// Times a codelet for about half a second. `build` is as for [`check`], with the sizes that you care about.
///
/// The inputs are on the tiles already, and the results stay there.
pub fn time<T: Element, S: Shape>(options: &Options, build: impl FnOnce(&Case) -> Tensor<T, S>) -> Result<Timing> {
    tilewright_runtime::Stopwatch::require("a benchmark")?;
    let case = Case::new(0);
    let (result, forward) = case.graph.fwd(|| build(&case).fit::<AnyShape>());
    let mut programs = vec![case.graph.program("forward", forward)];
    let mut downloads = vec![download(result)];
    if let Some((_, gradients, step)) = case.backward(result) {
        programs.push(case.graph.program("backward", step));
        downloads.extend(gradients.into_iter().map(download));
    }
    // Nothing runs this program. Without it, the compiler would drop the work whose results nobody uses.
    case.graph.program("keep", Step::sequence(downloads));
    // The inputs never change, so the compiler would otherwise do the work once.
    let mut session = case.graph.compile_with(&options.clone().without(Optimisation::Hoisting))?;

    let mut times = vec![Vec::new(); programs.len()];
    for (period, least_runs) in [(Duration::from_millis(100), 1), (Duration::from_millis(400), 5)] {
        times.iter_mut().for_each(Vec::clear);
        let start = Instant::now();
        while start.elapsed() < period || times[0].len() < least_runs {
            for (program, times) in programs.iter().zip(&mut times) {
                let before = Instant::now();
                session.run(program, ())?;
                times.push(before.elapsed());
            }
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    let median = |times: &Vec<Duration>| times[times.len() / 2];
    Ok(Timing { forward: median(&times[0]), backward: times.get(1).map(median) })
}

/// Runs plain Rust that is compiled for an instruction set, to compare a codelet with. It fails if the CPU lacks that.
///
/// Only what is inlined into `work` gets the instructions, so give the closure and what it calls `#[inline(always)]`.
#[inline]
pub fn compiled_for<R>(isa: Isa, work: impl FnOnce() -> R) -> Result<R> {
    Ok(with_simd!(Cpu::new(isa)?, |simd| work()))
}
