//! Plans: their methods, constraints, cache and memory.

use tilewright::plan::{Constraints, Method, Pass};
use tilewright::prelude::*;
use tilewright::{DType, ErrorKind, Optimisation};

use crate::convolution::{Axis, Case};
use crate::harness::{Any, assert_mentions, every_isa};
use crate::reference::Random;

const PASSES: [Pass; 3] = [Pass::Forward, Pass::Input, Pass::Weights];

pub fn square(counts: [usize; 4], size: usize, kernel: usize) -> Case {
    Case { counts, axes: vec![Axis::plain(size, kernel, 1, 1, [kernel / 2; 2]); 2] }
}

/// Compiles and runs the three passes on fractions, whose sums show any change of order.
pub fn run<T: Float>(case: &Case, convolution: &Convolution, options: &Options) -> Result<(Session, Vec<Vec<f32>>)> {
    let graph = Graph::new();
    let shapes = case.shapes();
    let operands @ [x, w, seed] =
        [0, 1, 2].map(|index| graph.input_with_shape::<T>(["x", "w", "seed"][index], &shapes[index]));
    let (results, step) = graph.fwd(|| {
        [
            convolution.forward::<f32>(x, w),
            convolution.input_gradient(seed, w, &shapes[0]),
            convolution.weights_gradient(x, seed, &shapes[1]),
        ]
    });
    let program = graph
        .program("all", sequence![Step::sequence(operands.map(upload)), step, Step::sequence(results.map(download))]);
    let mut session = graph.compile_with(options)?;
    for (operand, shape) in operands.into_iter().zip(&shapes) {
        session.write(operand, crate::harness::narrow::<T>(&Random(2).floats(shape.iter().product())))?;
    }
    session.run(&program, ())?;
    let values = results.iter().map(|&result| Ok(session.read(result)?.to_vec())).collect::<Result<_>>()?;
    Ok((session, values))
}

pub fn constrained(case: &Case, constraints: Constraints) -> Convolution {
    PASSES.into_iter().fold(case.convolution(), |convolution, pass| convolution.constrain(pass, constraints.clone()))
}

#[test]
fn special_layers_get_their_own_methods() {
    for options in every_isa() {
        let method = |case: Case, pass| {
            let shapes = case.shapes();
            case.convolution().plan(pass, &shapes[0], &shapes[1], [DType::F32; 2], &options).unwrap().unwrap().method()
        };
        for pass in PASSES {
            assert_eq!(method(square([8, 144, 1, 1], 28, 3), pass), Method::Depthwise);
            assert_eq!(method(square([8, 1, 256, 128], 14, 1), pass), Method::Pointwise);
        }
        assert_eq!(method(square([8, 1, 1, 64], 56, 7), Pass::Input), Method::FewChannels);
        assert_eq!(method(square([8, 1, 1, 64], 56, 7), Pass::Weights), Method::FewChannels);
    }
}

#[test]
fn every_method_is_exact() {
    let cases = [
        (Method::Direct, square([2, 5, 1, 1], 5, 3)),
        (Method::Depthwise, square([2, 1, 1, 1], 5, 3)),
        (Method::Pointwise, square([2, 2, 3, 5], 5, 1)),
        (Method::FewChannels, square([2, 2, 32, 64], 5, 3)),
    ];
    for (method, case) in cases {
        case.check_with(&constrained(&case, Constraints::new().method(method)));
    }
    // Each width of a panel whose lanes hold terms.
    (1..=5).for_each(|outputs| square([3, 1, 64, outputs], 6, 3).check());
}

fn with(constraints: Constraints, json: &str) -> Constraints {
    constraints.with_json(json, |key| panic!("`{key}` is unknown")).unwrap()
}

#[test]
fn the_tiling_never_changes_a_bit() {
    let case = square([4, 1, 20, 140], 15, 3);
    let tilings = [
        with(Constraints::new().row_parts(1).column_parts(3), r#"{"vertex_panels": 1}"#),
        with(Constraints::new().row_parts(1).column_parts(1), r#"{"block_rows": 1, "block_depth": 1}"#),
        with(Constraints::new(), r#"{"block_rows": 7, "block_depth": 33}"#),
    ];
    for options in every_isa() {
        let expected = run::<bf16>(&case, &case.convolution(), &options).unwrap().1;
        for constraints in &tilings {
            let convolution = case
                .convolution()
                .constrain(Pass::Forward, with(constraints.clone(), r#"{"vertex_rows": 5}"#))
                .constrain(Pass::Weights, constraints.clone());
            assert!(
                run::<bf16>(&case, &convolution, &options).unwrap().1 == expected,
                "{constraints:?} with {options:?}"
            );
        }
    }
}

#[test]
fn a_printed_plan_is_its_own_constraint() {
    let case = square([4, 1, 20, 40], 15, 3);
    let printed = |convolution: &Convolution, options| -> Vec<String> {
        run::<f32>(&case, convolution, &options).unwrap().0.compiled().plans().map(|plan| plan.to_string()).collect()
    };
    let plans = printed(&case.convolution(), Options::new().tiles(6).threads(3));
    let fix = |convolution: Convolution, (pass, json): (Pass, &String)| {
        convolution.constrain(pass, with(Constraints::new(), json))
    };
    assert_eq!(
        printed(&PASSES.into_iter().zip(&plans).fold(case.convolution(), fix), Options::new().tiles(64).threads(1)),
        plans
    );
}

#[test]
fn constraints_that_cannot_hold_are_errors() {
    let case = square([1, 1, 4, 4], 5, 3);
    let failure = |constraints| {
        run::<f32>(&case, &constrained(&case, constraints), &Options::new().tiles(4)).unwrap_err().to_string()
    };
    assert_mentions(&failure(Constraints::new().method(Method::Depthwise)), &["depthwise", "forward", "direct"]);
    assert_mentions(&failure(Constraints::new().row_parts(5)), &["`row_parts` cannot be 5", "4 tiles"]);
    for (json, part) in
        [("[]", "JSON object"), (r#"{"block_rows": 0}"#, "`block_rows`"), (r#"{"method": "magic"}"#, "`magic`")]
    {
        assert_mentions(&Constraints::new().with_json(json, |_| {}).unwrap_err().to_string(), &[part]);
    }
    let mut unknown = Vec::new();
    let read = Constraints::new().with_json(r#"{"colour": 1, "row_parts": "2"}"#, |key| unknown.push(key.to_string()));
    assert_eq!((read.unwrap(), unknown), (Constraints::new().row_parts(2), vec!["colour".into()]));
}

#[test]
fn identical_layers_share_the_plan_that_was_made_ahead() {
    #[program]
    fn twice(layers: &[Conv2d<6, 6, 3>; 2], x: Tensor![f32; 2, 6, 9, 9]) -> Tensor![f32; 2, 6, 9, 9] {
        layers[1].forward(layers[0].forward(x))
    }
    let ahead = square([2, 1, 6, 6], 9, 3).convolution().plan(
        Pass::Forward,
        &[2, 6, 9, 9],
        &[6, 6, 3, 3],
        [DType::F32; 2],
        &Options::new(),
    );
    let graph = Graph::new();
    let ahead = ahead.unwrap().unwrap();
    twice(&graph, &graph.module("layers"));
    assert_eq!(graph.compile().unwrap().compiled().plans().collect::<Vec<_>>(), [ahead.clone(), ahead]);
}

#[test]
fn memory_estimates_are_exact() {
    for case in [
        square([4, 1, 20, 70], 15, 3),
        square([2, 2, 110, 9], 9, 1),
        square([3, 37, 1, 1], 20, 3),
        square([2, 1, 2, 32], 30, 5),
        square([4, 1, 64, 48], 21, 3),
    ] {
        for options in every_isa().map(|options| options.profile(true)) {
            for (session, _) in
                [run::<f32>, run::<f16>, run::<bf16>].map(|run| run(&case, &case.convolution(), &options).unwrap())
            {
                let profile = session.profile().unwrap();
                assert_eq!(profile.plans().len(), 3);
                for (measured, plan) in profile.plans().iter().map(|measured| (measured, measured.plan())) {
                    assert_eq!(
                        (plan.tile_bytes(), plan.shared_bytes()),
                        (measured.tile_bytes(), measured.shared_bytes()),
                        "{plan:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn work_is_split_serially_to_fit_a_memory_limit() {
    let case = square([2, 1, 24, 200], 16, 3);
    // Winograd's weight gradient keeps all its sums, so it shrinks less.
    for (winograd, quarters) in [(false, 2), (true, 3)] {
        for options in every_isa().map(|options| options.tiles(2).threads(1).winograd(winograd)) {
            let (free, expected) = run::<f16>(&case, &case.convolution(), &options).unwrap();
            let tensors = free.compiled().memory().tensor_bytes() / 2;
            let limit = tensors + (free.compiled().memory().bytes_per_tile() - tensors) * quarters / 4;
            let (limited, results) = run::<f16>(&case, &case.convolution(), &options.bytes_per_tile(limit)).unwrap();
            assert!(limited.compiled().memory().bytes_per_tile() <= limit && results == expected);
        }
    }

    let error = run::<f16>(&case, &case.convolution(), &Options::new().tiles(2).bytes_per_tile(1000)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_mentions(&error.to_string(), &["limit is 1000 bytes", "of 2 needs", "largest tensors", "409600 bytes"]);
}

/// It has the name of an activation that the products know.
#[codelet]
fn silu(x: f32) -> f32 {
    x * (2.0 * x).sigmoid()
}

#[test]
fn epilogues_in_the_registers_change_no_bit() {
    type Epilogue = fn(Any<f32>, Any<f32>, Any<f32>) -> Any<f32>;
    let epilogues: [Epilogue; 9] = [
        |sums, bias, _| (sums + bias).silu(),
        |sums, bias, residual| (sums + bias + residual).gelu(),
        |sums, _, _| sums.relu().gelu(),
        |sums, bias, _| silu(sums + bias),
        |sums, _, residual| sums + residual,
        |sums, bias, residual| (residual + (sums + bias)).relu(),
        |sums, bias, _| (sums + bias).clamp(-0.25, 0.5),
        |sums, _, residual| (sums + residual).clamp(0.0, 6.0),
        |sums, bias, residual| sums + residual + bias,
    ];
    for (channels, kernel) in [(1, 1), (7, 3), (37, 1), (83, 3)] {
        let graph = Graph::new();
        let case = square([2, 1, 19, channels], 9, kernel);
        let mut values = Random(5).floats(2 * 19 * 81);
        values[100] = f32::NAN;
        let [x, w, y] = case.shapes();
        let x = graph.variable_with_shape::<f32>("x", &x, &values);
        let [w, bias, residual] = [("w", w), ("bias", vec![channels, 1, 1]), ("residual", y)]
            .map(|(name, shape)| graph.variable_with_shape::<f32>(name, &shape, Init::uniform(0.5)));
        let (results, step) =
            graph.fwd(|| epilogues.map(|then| then(case.convolution().forward(x, w), bias, residual)));
        let program = graph.program("all", sequence![step, Step::sequence(results.map(download))]);
        let bits = |options: Options| {
            let mut session = graph.compile_with(&options).unwrap();
            session.run(&program, ()).unwrap();
            results.map(|result| format!("{:?}", session.read(result).unwrap()))
        };
        for options in every_isa() {
            let fused = bits(options.clone());
            assert!(fused.iter().all(|result| result.contains("NaN")));
            assert!(fused == bits(options.without(Optimisation::Fusion)), "{channels} channels");
        }
    }
}
