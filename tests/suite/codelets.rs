//! Codelets that users write.

use tilewright::prelude::*;

use crate::harness::{assert_mentions, check_f32, check_floats, compile_error, evaluate, every_isa, ramp};
use crate::reference::{self, Array};

#[codelet]
fn mish(x: f32) -> f32 {
    if x > 20.0 { x } else { x * x.exp().ln_1p().tanh() }
}

#[codelet]
fn rotate<T: Float>(x: T, y: T, angle: T) -> (T, T) {
    let sine = angle.sin();
    let cosine = angle.cos();
    (x * cosine - y * sine, x * sine + y * cosine)
}

#[codelet]
fn series(x: f32) -> f32 {
    const TERMS: [f32; 3] = [0.5, -0.25, 2.0];
    let mut total = mish(x);
    for term in TERMS {
        total = total * x + term;
        if total > 1.0 && x < 1.0 {
            total -= x;
        }
    }
    total
}

#[test]
fn element_codelets_have_values_and_derivatives() {
    let exact_mish = |x: f64| x * x.exp().ln_1p().tanh();
    for shape in [&[][..], &[37], &[9, 131]] {
        check_floats!(&[shape], |x| mish(x[0]), |x| x[0].map(exact_mish));
        check_f32!(&[shape], |x| series(x[0]), |x| x[0].map(|x| {
            [0.5, -0.25, 2.0].iter().fold(exact_mish(x), |total, term| match total * x + term {
                total if total > 1.0 && x < 1.0 => total - x,
                total => total,
            })
        }));
        check_floats!(&[shape, &[]], |x| rotate(x[0], 0.5, x[1]).1, |x| x[0]
            .zip(&x[1], |x, angle| x * angle.sin() + 0.5 * angle.cos()));
    }
    assert!((f64::from(mish(1.5)) - exact_mish(1.5)).abs() < 1e-6);
}

#[test]
fn a_branch_that_is_not_taken_adds_no_nan() {
    #[codelet]
    fn guarded_root(x: f32) -> f32 {
        if x > 0.0 { x.sqrt() } else { 0.0 }
    }
    let gradient = |g: &Graph| {
        let x: Tensor![f32; 3] = g.variable("x", [-1.0, 0.0, 4.0]);
        (guarded_root(x) + mish(x + 200.0)).sum_all().backward(x).of(x)
    };
    assert_eq!(evaluate(gradient), [1.0, 1.0, 1.25]);
}

#[test]
fn a_given_derivative_replaces_the_generated_one() {
    #[codelet(derivative = pass_through)]
    fn quantise(x: f32) -> f32 {
        x.floor()
    }
    #[codelet]
    fn pass_through(_x: f32, gradient: f32) -> f32 {
        gradient
    }
    let gradient = |g: &Graph| {
        let x: Tensor![f32; 2] = g.variable("x", [1.5, -0.5]);
        (quantise(x) * quantise(x)).sum_all().backward(x).of(x)
    };
    assert_eq!(evaluate(gradient), [2.0, -2.0]);
}

#[codelet(derivative = running_total_back)]
fn running_total(x: &[f32], weights: &[f32], totals: &mut [f32], start: f32) {
    let mut total = start;
    for ((x, weight), result) in x.iter().zip(weights).zip(totals) {
        total += x * weight;
        *result = total;
    }
}

#[codelet]
fn running_total_back(x: &[f32], weights: &[f32], seeds: &[f32], dx: &mut [f32], dweights: &mut [f32], _start: f32) {
    let mut later = 0.0;
    for at in (0..x.len()).rev() {
        later += seeds[at];
        dx[at] = later * weights[at];
        dweights[at] = later * x[at];
    }
}

#[test]
fn slice_codelets_map_over_rows() {
    for shape in [&[1, 5][..], &[3, 2, 5], &[2003, 5]] {
        check_f32!(&[shape, &[5]], |x| running_total::rows(x[0], x[1], 0.5), |x| {
            let terms = x[0].zip(&x[1], |a, b| a * b);
            let last = shape.len() - 1;
            Array::from_fn(shape, |at| {
                0.5 + (0..=at[last]).map(|k| terms.at(&reference::with(at, last, k))).sum::<f64>()
            })
        });
    }
}

#[test]
fn slice_codelets_take_the_vector_handle_and_any_element() {
    #[codelet]
    fn squares<S: Simd>(simd: S, x: &[f32], total: &mut [f32]) {
        let mut sums = simd.splat(0.0);
        for part in x.chunks(S::LANES) {
            sums = simd.mul_add(simd.load(part), simd.load(part), sums);
        }
        total[0] = simd.first(simd.sum_lanes(sums));
    }
    #[codelet]
    fn reverse<T: Element>(x: &[T], y: &mut [T]) {
        y.iter_mut().zip(x.iter().rev()).for_each(|(y, x)| *y = *x);
    }
    assert_eq!(
        evaluate(|g| squares::rows_as::<Shape![2, 1]>(g.constant::<f32, Shape![2, 19]>(ramp(38)))),
        [2470.0, 16549.0]
    );
    assert_eq!(evaluate(|g| reverse::rows(g.constant::<bool, Shape![3]>([true, false, false]))), [false, false, true]);
}

#[codelet]
fn copy(from: &[f32], to: &mut [f32]) {
    to.copy_from_slice(from);
}

#[test]
fn a_compute_set_reads_what_was_there_before_it() {
    let graph = Graph::new();
    let ring: Tensor![f32; 6] = graph.variable("ring", ramp(6));
    let mut set = graph.compute_set("rotate");
    for tile in 0..3 {
        let next = (tile + 1) % 3;
        set.add(tile, copy::vertex(ring.elements(2 * next..2 * next + 2), ring.elements(2 * tile..2 * tile + 2)));
    }
    let program = graph.program("rotate", repeat(2, set.into_step()));
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        assert_eq!(session.read(ring).unwrap(), [5.0, 6.0, 1.0, 2.0, 3.0, 4.0]);
        assert_mentions(&session.to_string(), &["exchange", "compute"]);
    }
    assert_mentions(&graph.compile_with(&Options::new().tiles(2)).unwrap_err().to_string(), &["tile 2", "2 tiles"]);
}

#[test]
fn a_compute_set_is_checked() {
    let failure = |second: std::ops::Range<usize>| {
        compile_error(|g| {
            let x: Tensor![f32; 2] = g.constant([1.0, 2.0]);
            let y: Tensor![f32; 4] = g.variable("y", Init::zeros());
            let mut set = g.compute_set("clash");
            set.add(0, copy::vertex(x, y.elements(..2)));
            set.add(1, copy::vertex(x, y.elements(second)));
            let _ = set.into_step();
        })
    };
    assert_mentions(&failure(1..3), &["`clash`", "tiles 0 and 1", "element 1 of `y`"]);
    assert_mentions(&failure(3..5), &["3..5", "4 elements of `y`"]);
}

#[test]
fn a_panic_in_a_codelet_is_an_error() {
    #[codelet]
    fn fussy(x: &[f32], y: &mut [f32]) {
        assert!(x[0] >= 0.0, "{} is negative", x[0]);
        y[0] = x[0];
    }
    #[program]
    fn apply(x: Tensor![f32; 50_000, 1]) -> Tensor![f32] {
        fussy::rows(x).sum_all()
    }
    let graph = Graph::new();
    let program = apply(&graph);
    for threads in [1, 2, 8] {
        let mut session = graph.compile_with(&Options::new().threads(threads)).unwrap();
        let mut data = vec![1.0; 50_000];
        data[49_000] = -2.0;
        let error = session.run(&program, &data).unwrap_err();
        assert_eq!(error.kind(), tilewright::ErrorKind::Codelet);
        assert_mentions(&error.to_string(), &["`fussy`", "-2 is negative"]);
        data[49_000] = 1.0;
        assert_eq!(session.run(&program, &data).unwrap(), 50_000.0);
    }
}

#[test]
fn derived_functions_agree_with_rusts() {
    #[codelet]
    fn base_two(x: f32) -> (f32, f32) {
        (x.exp2(), x.exp2().log2())
    }
    #[codelet]
    fn mixed(x: f32) -> f32 {
        let positive = x.abs() + 0.5;
        positive.log2() + positive.log10() * (x * 0.5).tan() + x.powi(3) * positive.recip() + x.fract() * x.ceil()
            - x.signum() * x.max(0.5).min(1.0)
    }
    for exponent in -126..=127 {
        assert_eq!(base_two(exponent as f32), (2f64.powi(exponent) as f32, exponent as f32));
    }
    check_f32!(&[&[61]], |x| mixed(x[0]), |x| x[0].map(|x| {
        let positive = x.abs() + 0.5;
        positive.log2() + positive.log10() * (x * 0.5).tan() + x.powi(3) / positive + x.fract() * x.ceil()
            - x.signum() * x.clamp(0.5, 1.0)
    }));
}
