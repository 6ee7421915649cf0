//! One helper checks an operator's value and gradient.

use tilewright::prelude::*;
use tilewright::{DType, Isa};

use crate::reference::{Array, Random};

pub type Any<T> = Tensor<T, AnyShape>;

/// Each instruction set of this CPU, with a number of tiles that divides few sizes.
pub fn every_isa() -> impl Iterator<Item = Options> {
    Isa::available().zip([7, 16, 3]).map(|(isa, tiles)| Options::new().isa(isa).tiles(tiles).threads(2))
}

/// An empty file that is removed with its path. It is not kept open, since wine would not let it be replaced.
pub fn temporary_file() -> tempfile::TempPath {
    tempfile::NamedTempFile::new().unwrap().into_temp_path()
}

/// The elements of the tensor with this name.
pub fn read<T: Element>(session: &mut Session, name: &str) -> Vec<T> {
    session.read(session.compiled().tensor::<T, AnyShape>(name).unwrap()).unwrap().to_vec()
}

/// The bytes of a file in `tests/`.
pub fn test_file(name: &str) -> Vec<u8> {
    let path = format!("{}/tests/{name}", env!("CARGO_MANIFEST_DIR"));
    #[cfg(target_family = "wasm")]
    return tilewright_wasm_test::read_file(&path);
    #[cfg(not(target_family = "wasm"))]
    std::fs::read(path).unwrap()
}

pub fn narrow<T: Float>(values: &[f32]) -> Vec<T> {
    values.iter().map(|&value| T::from_f32(value)).collect()
}

pub fn widen<T: Float>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_f32().into()).collect()
}

pub fn ramp(count: usize) -> Vec<f32> {
    (1..=count).map(|value| value as f32).collect()
}

#[track_caller]
pub fn assert_close(what: &str, got: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len(), "the length of {what}");
    let typical = (expected.iter().map(|value| value * value).sum::<f64>() / expected.len() as f64).sqrt();
    for (position, (got, expected)) in got.iter().zip(expected).enumerate() {
        let allowed = tolerance * (expected.abs() + typical) + 1e-8;
        assert!((got - expected).abs() <= allowed, "element {position} of {what} is {got}, not {expected} ± {allowed}");
    }
}

/// NaN and infinities must be the same, and numbers close.
#[track_caller]
pub fn assert_alike(what: &str, got: &[f32], expected: &[f32]) {
    let kinds =
        |all: &[f32]| Vec::from_iter(all.iter().map(|x| if x.is_finite() { "number".into() } else { x.to_string() }));
    let differs = kinds(got).into_iter().zip(kinds(expected)).position(|(got, expected)| got != expected);
    assert_eq!(differs.map(|at| (at, got[at], expected[at])), None, "{what}");
    // A sum that cancels is as far off as its terms, which are about 1.
    let numbers = |all: &[f32]| Vec::from_iter(widen(all).into_iter().filter(|x| x.is_finite()).map(|x| x + 1.0));
    assert_close(what, &numbers(got), &numbers(expected), 2e-5);
}

/// The elements of what `build` makes, which must be the same on every instruction set.
#[track_caller]
pub fn evaluate<T: Element, S: Shape>(build: impl FnOnce(&Graph) -> Tensor<T, S>) -> Vec<T> {
    let graph = Graph::new();
    let (result, step) = graph.fwd(|| build(&graph).fit::<AnyShape>());
    let program = graph.program("evaluate", sequence![step, download(result)]);
    let run = |options| {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        session.read(result).unwrap().to_vec()
    };
    let mut results: Vec<Vec<T>> = every_isa().map(run).collect();
    assert!(results.iter().all(|other| format!("{other:?}") == format!("{:?}", results[0])), "{results:?}");
    results.remove(0)
}

/// The message with which the graph of `build` fails to compile.
#[track_caller]
pub fn compile_error(build: impl FnOnce(&Graph)) -> String {
    let graph = Graph::new();
    build(&graph);
    graph.compile().expect_err("the graph is wrong").to_string()
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(message.contains(part), "`{part}` is missing from: {message}"));
}

/// Compares `build` with `reference`, and its gradients with the reference's central differences.
///
/// Small inputs have each element's gradient checked. Large ones have a sample, and one direction through all.
#[track_caller]
pub fn check<T: Float>(
    shapes: &[&[usize]],
    build: impl Fn(&[Any<T>]) -> Any<T>,
    reference: &dyn Fn(&[Array]) -> Array,
) {
    const STEP: f64 = 1e-6;
    let tolerance = match T::DTYPE {
        DType::F32 => 1e-5,
        DType::F16 => 4e-3,
        _ => 3e-2,
    };
    let mut random = Random(shapes.concat().iter().sum::<usize>() as u64);
    let mut draw = |shape: &[usize]| narrow::<T>(&random.floats(shape.iter().product()));
    let data: Vec<Vec<T>> = shapes.iter().map(|shape| draw(shape)).collect();
    let arrays: Vec<Array> =
        shapes.iter().zip(&data).map(|(shape, data)| Array { shape: shape.to_vec(), data: widen(data) }).collect();
    let expected = reference(&arrays);
    let seed_data = draw(&expected.shape);

    let graph = Graph::new();
    let inputs: Vec<Any<T>> = shapes.iter().map(|shape| graph.input_with_shape("x", shape)).collect();
    let seed = graph.input_with_shape::<T>("seed", &expected.shape);
    let ((output, gradients), step) = graph.fwd(|| {
        let output = build(&inputs);
        let gradients = output.backward_with(seed, &inputs);
        (output, inputs.iter().map(|&input| gradients.of(input)).collect::<Vec<_>>())
    });
    let uploads = Step::sequence(inputs.iter().chain([&seed]).copied().map(upload));
    let downloads = Step::sequence(gradients.iter().chain([&output]).copied().map(download));
    let program = graph.program("check", sequence![uploads, step, downloads]);

    let seeds = widen(&seed_data);
    let slope = |input: usize, direction: &dyn Fn(usize) -> f64| {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut moved = arrays.clone();
            moved[input].data.iter_mut().enumerate().for_each(|(position, value)| *value += step * direction(position));
            reference(&moved).data
        });
        above.iter().zip(below).zip(&seeds).map(|((above, below), seed)| (above - below) * seed).sum::<f64>()
            / (2.0 * STEP)
    };
    let mut probes = Vec::new();
    for (input, data) in data.iter().enumerate() {
        let positions: Vec<usize> = match data.len() {
            ..=64 if expected.data.len() < 1000 => (0..data.len()).collect(),
            0 => Vec::new(),
            count => vec![0, count / 3, count / 2 + 1, count - 1].into_iter().filter(|&at| at < count).collect(),
        };
        let slopes: Vec<f64> =
            positions.iter().map(|&at| slope(input, &|position| f64::from(position == at))).collect();
        let direction = widen(&random.floats(data.len()));
        probes.push((positions, slopes, slope(input, &|position| direction[position]), direction));
    }

    for options in every_isa() {
        let what = format!("{} {shapes:?} with {options:?}", T::DTYPE);
        let mut session = graph.compile_with(&options).unwrap();
        inputs
            .iter()
            .zip(&data)
            .chain([(&seed, &seed_data)])
            .for_each(|(&input, data)| session.write(input, data).unwrap());
        session.run(&program, ()).unwrap();
        assert_eq!(output.shape(), expected.shape, "the shape for {what}");
        assert_close(
            &format!("the value for {what}"),
            &widen(session.read(output).unwrap()),
            &expected.data,
            tolerance,
        );
        for (input, (positions, slopes, along, direction)) in probes.iter().enumerate() {
            let got = widen(session.read(gradients[input]).unwrap());
            let norm = got.iter().map(|value| value * value).sum::<f64>().sqrt();
            for (&position, slope) in positions.iter().zip(slopes) {
                let allowed = tolerance * (slope.abs() + norm / (got.len() as f64).sqrt()) + 1e-7;
                assert!(
                    (got[position] - slope).abs() <= allowed,
                    "gradient {input}[{position}] is {}, not {slope}, for {what}",
                    got[position]
                );
            }
            let projection: f64 = got.iter().zip(direction).map(|(a, b)| a * b).sum();
            assert!(
                (projection - along).abs() <= 2.0 * tolerance * norm + 1e-7,
                "gradient {input} gives {projection}, not {along}, for {what}"
            );
        }
    }
}

/// [`check`] in every float type.
macro_rules! check_floats {
    ($shapes:expr, |$x:ident| $build:expr, $reference:expr) => {{
        let reference: &dyn Fn(&[$crate::reference::Array]) -> $crate::reference::Array = &$reference;
        $crate::harness::check::<f32>($shapes, |$x| $build.fit(), reference);
        $crate::harness::check::<f16>($shapes, |$x| $build.fit(), reference);
        $crate::harness::check::<bf16>($shapes, |$x| $build.fit(), reference);
    }};
}
pub(crate) use check_floats;

/// [`check`] in `f32` alone, for functions with kinks, or with ties that 16 bits would make.
macro_rules! check_f32 {
    ($shapes:expr, |$x:ident| $build:expr, $reference:expr) => {
        $crate::harness::check::<f32>($shapes, |$x| $build.fit(), &$reference)
    };
}
pub(crate) use check_f32;

/// The file that a test was given, if it runs as the child process that [`child`] starts.
pub fn as_child() -> Option<std::path::PathBuf> {
    std::env::var_os("TEST_CHILD_FILE").map(Into::into)
}

/// The command that runs one test in a new process, under the emulator that `TEST_RUNNER` names if any.
pub fn child(test: &str, file: &std::path::Path) -> std::process::Command {
    let mut words = std::env::var_os("TEST_RUNNER").into_iter().chain([std::env::current_exe().unwrap().into()]);
    let mut command = std::process::Command::new(words.next().unwrap());
    command.args(words);
    command.args(["--exact", test, "--nocapture"]).env("TEST_CHILD_FILE", file).stdout(std::process::Stdio::null());
    command
}
