//! Predictors of models whose sizes come from their inputs' shapes, or from data.

use tilewright::onnx::Model;
use tilewright::prelude::*;
use tilewright::{ErrorKind, Inputs, Predictor, RunOptions};

use super::builder::*;
use crate::harness::{assert_mentions, every_isa, ramp};
use crate::reference::Random;

/// The output `y` and its shape, for a vector `x`.
#[track_caller]
fn answer<T: Element>(predictor: &Predictor, x: &[f32]) -> (Vec<T>, Vec<usize>) {
    let outputs = predictor.run(&Inputs::new().with("x", [x.len()], x)).unwrap();
    let (elements, shape) = outputs.get("y").unwrap();
    (elements.to_vec(), shape.to_vec())
}

/// Checks a model from the vector `x` to `y` on vectors of small whole numbers, of many lengths and in any order.
#[track_caller]
fn check<T: Element>(parts: &[Bytes], expected: impl Fn(&[f32]) -> Vec<T>) {
    let model = model(18, &[input("x", FLOAT, "n"), scalar("zero", 0.0), parts.concat(), output("y")]);
    for options in every_isa().chain([Options::new().plan_cache(0)]) {
        let predictor = model.inference().predictor(&options).unwrap();
        let mut random = Random(5);
        for length in [5, 1, 0, 19, 5, 5, 2, 1, 19, 70] {
            let x = Vec::from_iter(random.floats(length).iter().map(|value| (value * 4.0).round()));
            let (y, shape) = answer::<T>(&predictor, &x);
            assert_eq!(y, expected(&x), "for {x:?}");
            assert_eq!(shape.iter().product::<usize>(), y.len());
        }
    }
}

fn positive(x: &[f32]) -> impl DoubleEndedIterator<Item = f32> {
    x.iter().copied().filter(|&value| value > 0.0)
}

/// `count`, the number of positive elements of `x`, as a vector of one.
fn count_positive() -> Bytes {
    [
        nodes(&["mask = Greater x,zero"]),
        node("Cast", "mask", "ones", &[int("to", INT64)]),
        nodes(&["count = ReduceSum ones"]),
    ]
    .concat()
}

#[test]
fn non_zero_and_compress_select_what_later_nodes_compute_on() {
    let squares = |x: &[f32]| positive(x).map(|value| value * value).collect();
    check(
        &[nodes(&["mask = Greater x,zero", "at = NonZero mask", "some = Gather x,at", "y = Mul some,some"])],
        squares,
    );
    check(&[nodes(&["mask = Greater x,zero", "some = Compress x,mask", "y = Mul some,some"])], squares);
}

#[test]
fn a_later_stage_reads_the_first_ones_tensors() {
    let lines = [
        "twice = Add x,x",
        "mask = Greater x,zero",
        "some = Compress twice,mask",
        "sum = ReduceSum some",
        "y = Sub twice,sum",
    ];
    check(&[nodes(&lines)], |x| x.iter().map(|value| 2.0 * value - 2.0 * positive(x).sum::<f32>()).collect());
}

#[test]
fn unique_is_sorted_and_counts() {
    let unique = node("Unique", "x", "values,first,inverse,counts", &[]);
    let parts = [unique, node("Cast", "counts", "weights", &[int("to", FLOAT)]), nodes(&["y = Mul values,weights"])];
    check(&parts, |x| {
        let mut sorted = x.to_vec();
        sorted.sort_by(f32::total_cmp);
        sorted.chunk_by(|a, b| a == b).map(|equal| equal.iter().sum::<f32>()).collect()
    });
}

#[test]
fn a_range_and_a_top_k_take_a_computed_length() {
    let bounds = [integers("from", &[], &[0]), integers("step", &[], &[1])].concat();
    let range = nodes(&["to = Squeeze count", "y = Range from,to,step"]);
    check(&[count_positive(), bounds, range], |x| (0..positive(x).count() as i64).collect());
    check(&[count_positive(), node("TopK", "x,count", "y,at", &[])], |x| {
        let mut best = Vec::from_iter(positive(x));
        best.sort_by(|a, b| b.total_cmp(a));
        best
    });
}

#[test]
fn branches_differ_in_shape() {
    let doubled = [node("Concat", "x,x", "r", &[int("axis", 0)]), output("r")];
    let branches = [body("then_branch", &doubled), body("else_branch", &[nodes(&["r = Neg x"]), output("r")])];
    let parts = [nodes(&["sum = ReduceSum x", "test = Greater sum,zero"]), node("If", "test", "y", &branches)];
    check(&parts, |x| if x.iter().sum::<f32>() > 0.0 { x.repeat(2) } else { x.iter().map(|value| -value).collect() });
}

/// It halves `start` while that is above 1, and collects each value as `y`.
fn halving() -> Bytes {
    let ports = [
        input("i", INT64, ""),
        input("go", BOOL, ""),
        input("s", FLOAT, ""),
        output("again"),
        output("next"),
        output("seen"),
    ];
    let step = nodes(&["next = Mul s,half", "again = Greater next,one", "seen = Identity s"]);
    let constants = [scalar("half", 0.5), scalar("one", 1.0), bools("yes", &[], &[true])].concat();
    [constants, node("Loop", ",yes,start", "last,y", &[body("body", &[ports.concat(), step])])].concat()
}

#[test]
fn a_loop_collects_until_it_stops() {
    let start = [nodes(&["squares = Mul x,x"]), node("ReduceSum", "squares", "start", &[int("keepdims", 0)])].concat();
    check(&[start, halving()], |x| {
        let start = x.iter().map(|value| value * value).sum::<f32>();
        std::iter::successors(Some(start), |value| Some(value / 2.0).filter(|&next| next > 1.0)).collect()
    });
}

#[test]
fn a_loop_without_end_meets_its_deadline() {
    let predictor = model(18, &[input("start", FLOAT, ""), halving(), output("y")]).predictor().unwrap();
    let options = RunOptions::new().deadline(std::time::Instant::now() + std::time::Duration::from_millis(100));
    let error = predictor.run_with(&Inputs::new().with("start", [], &[f32::INFINITY]), &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
    let outputs = predictor.run(&Inputs::new().with("start", [], &[4f32])).unwrap();
    assert_eq!(outputs.get::<f32>("y").unwrap().0, [4.0, 2.0]);
    assert!(predictor.plan_count() <= 2, "each step has a plan");
}

#[test]
fn suppression_keeps_the_best_of_boxes_that_overlap() {
    let parts = [
        input("boxes", FLOAT, "1,n,4"),
        input("scores", FLOAT, "1,1,n"),
        integers("most", &[1], &[100]),
        floats("overlap", &[1], &[0.5]),
        floats("least", &[1], &[0.2]),
        integers("column", &[], &[2]),
        nodes(&["kept = NonMaxSuppression boxes,scores,most,overlap,least"]),
        node("Gather", "kept,column", "at", &[int("axis", 1)]),
        node("Gather", "scores,at", "y", &[int("axis", 2)]),
        output("y"),
    ];
    let predictor = model(18, &parts).predictor().unwrap();
    // Unit squares along a line. Two overlap by more than a half if they are less than a third apart.
    let kept = |starts: &[f32], scores: &[f32]| {
        let boxes = Vec::from_iter(starts.iter().flat_map(|&start| [0.0, start, 1.0, start + 1.0]));
        let inputs =
            Inputs::new().with("boxes", [1, starts.len(), 4], &boxes).with("scores", [1, 1, scores.len()], scores);
        predictor.run(&inputs).unwrap().get::<f32>("y").unwrap().0.to_vec()
    };
    assert_eq!(kept(&[0.0, 0.3, 0.6, 5.0], &[0.5, 0.9, 0.7, 0.3]), [0.9, 0.3]);
    assert_eq!(kept(&[0.0, 0.3, 0.6, 5.0], &[0.9, 0.8, 0.7, 0.1]), [0.9, 0.7]);
    assert!(kept(&[0.0, 2.0], &[0.1, 0.1]).is_empty());
}

fn linear() -> Model {
    let weights = floats("w", &[3, 2], &[1.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    model(18, &[input("x", FLOAT, "rows,3"), weights, nodes(&["y = MatMul x,w"]), output("y")])
}

#[test]
fn requests_are_checked_before_anything_is_planned() {
    let predictor = linear().inference().max_dim("rows", 4).predictor(&Options::new()).unwrap();
    let x = ramp(15);
    for (inputs, parts) in [
        (Inputs::new().with("x", [5, 3], &x), ["[5, 3]", "`rows` may be at most 4"]),
        (Inputs::new().with("x", [3, 5], &x), ["`x`", "[3, 5]"]),
        (Inputs::new().with("x", [1, 3], &[1i64; 3]), ["must hold f32", "i64"]),
        (Inputs::new().with("z", [5, 3], &x), ["no input `z`", "`x`"]),
        (Inputs::new(), ["`x`", "missing"]),
    ] {
        let error = predictor.run(&inputs).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_mentions(&error.to_string(), &parts);
    }
    assert_eq!(predictor.plan_count(), 0);
    predictor.warm(&[("x", &[2, 3])]).unwrap();
    let outputs = predictor.run(&Inputs::new().with("x", [2, 3], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])).unwrap();
    assert_eq!(outputs.get::<f32>("y").unwrap(), (&[4.0, 5.0, 10.0, 11.0][..], &[2, 2][..]));
    assert_eq!(predictor.plan_count(), 1);
}

#[test]
fn a_size_from_data_that_is_beyond_memory_is_refused() {
    let parts = [input("shape", INT64, "2"), scalar("one", 1.0), nodes(&["y = Expand one,shape"]), output("y")];
    let predictor = model(18, &parts).predictor().unwrap();
    let run = |shape: [i64; 2]| predictor.run(&Inputs::new().with("shape", [2], &shape));
    assert_mentions(&run([1 << 30, 1 << 30]).unwrap_err().to_string(), &["Expand", "1073741824"]);
    assert_eq!(run([2, 3]).unwrap().get::<f32>("y").unwrap().1, [2, 3]);
    assert_eq!(run([3, 2]).unwrap().get::<f32>("y").unwrap().1, [3, 2]);
}
