//! Loops over time, with bodies of a user's own.

use tilewright::layers::{GruCell, Recurrence};
use tilewright::plan::Split;
use tilewright::prelude::*;

use crate::harness::*;
use crate::reference::{self, Array, Random};

pub fn step_of(all: &Array, time: usize) -> Array {
    Array::from_fn(&all.shape[1..], |index| all.at(&[&[time], index].concat()))
}

pub fn stack(steps: &[Array]) -> Array {
    Array::from_fn(&[&[steps.len()], &steps[0].shape[..]].concat(), |index| steps[index[0]].at(&index[1..]))
}

fn add(a: &Array, b: &Array) -> Array {
    a.zip(b, |a, b| a + b)
}

/// The outputs of a scan whose state is its output.
fn unrolled(mut state: Array, sequence: &Array, is_reversed: bool, body: impl Fn(&Array, &Array) -> Array) -> Array {
    let mut outputs = vec![state.clone(); sequence.shape[0]];
    for count in 0..outputs.len() {
        let time = if is_reversed { outputs.len() - 1 - count } else { count };
        state = body(&state, &step_of(sequence, time));
        outputs[time] = state.clone();
    }
    stack(&outputs)
}

fn settings() -> impl Iterator<Item = (Scan, bool)> {
    let splits = [Scan::new(), Scan::new().split(Split::Batch).shards(2), Scan::new().split(Split::Hidden).shards(3)];
    splits.into_iter().flat_map(|scan| [(scan, false), (scan.reversed(), true)])
}

#[test]
fn products_before_in_and_after_the_loop() {
    for ((scan, is_reversed), [steps, rows, hidden]) in
        settings().zip([[4, 3, 5], [1, 2, 3], [5, 3, 7], [3, 1, 18], [7, 3, 37], [4, 1, 70]])
    {
        let damping = 0.5 / (hidden as f32).sqrt();
        check_floats!(
            &[&[steps, rows, 3], &[rows, hidden], &[3, hidden], &[hidden, hidden], &[hidden], &[hidden, 2]],
            |x| scan
                .run(x[1], x[0], |h, input| {
                    let h = ((input.matmul(x[2]) + x[4]) * 0.25 + h.matmul(x[3]) * damping).tanh();
                    (h, h.matmul(x[5]))
                })
                .1,
            |x| unrolled(x[1].clone(), &x[0], is_reversed, |h, input| {
                add(&input.matmul(&x[2]), &x[4])
                    .zip(&h.matmul(&x[3]), |fed, back| (fed * 0.25 + back * f64::from(damping)).tanh())
            })
            .matmul(&x[5])
        );
    }
}

#[test]
fn states_that_swap_and_a_weight_that_is_used_twice() {
    for (scan, is_reversed) in settings() {
        check_f32!(
            &[&[5, 2, 19], &[2, 19], &[19, 19]],
            |x| {
                let weight = x[2] * 0.1;
                let ((a, b), old) = scan.run((x[1], x[1].sin()), x[0], |(a, b), input| {
                    ((b, (a.matmul(weight).tanh().matmul(weight) + input * b).sin()), a)
                });
                old + a * b
            },
            |x| {
                let weight = x[2].map(|w| w * f64::from(0.1f32));
                let mut a = x[1].clone();
                let mut b = x[1].map(f64::sin);
                let mut old = vec![x[1].clone(); 5];
                for time in (0..5).map(|time| if is_reversed { 4 - time } else { time }) {
                    let mixed = add(
                        &a.matmul(&weight).map(f64::tanh).matmul(&weight),
                        &step_of(&x[0], time).zip(&b, |x, b| x * b),
                    );
                    old[time] = a;
                    a = b;
                    b = mixed.map(f64::sin);
                }
                add(&stack(&old), &a.zip(&b, |a, b| a * b))
            }
        );
    }
}

#[test]
fn reductions_softmax_and_joins_in_the_body() {
    for (scan, is_reversed) in settings() {
        check_f32!(
            &[&[4, 3, 20], &[3, 20], &[40, 20]],
            |x| scan
                .run(x[1], x[0], |h, input| {
                    let h = Tensor::concat_all(&[h, input.softmax::<1>()], 1).matmul(x[2]).softmax::<1>()
                        + h.mean_along::<0>();
                    (h, h)
                })
                .1,
            |x| unrolled(x[1].clone(), &x[0], is_reversed, |h, input| {
                let input = input.log_softmax(1).map(f64::exp);
                let joined = Array::from_fn(&[3, 40], |at| [h, &input][at[1] / 20].at(&[at[0], at[1] % 20]));
                add(&joined.matmul(&x[2]).log_softmax(1).map(f64::exp), &h.fold(&[0], reference::mean))
            })
        );
    }
}

#[test]
fn a_scan_inside_a_scan_over_a_strided_sequence() {
    for (outer, is_reversed) in settings() {
        check_floats!(
            &[&[3, 4, 5], &[5], &[5]],
            |x| outer
                .run(x[1], x[0].swap_axes::<0, 1>(), |h, block| {
                    let (h, ()) = scan(h, block, |h, input| ((h * x[2] * 0.25 + input).sin(), ()));
                    (h, h)
                })
                .1,
            |x| unrolled(x[1].clone(), &x[0].permuted(&[1, 0, 2]), is_reversed, |h, block| {
                let inner = |h: &Array, input: &Array| add(&h.zip(&x[2], |h, w| h * w * 0.25), input).map(f64::sin);
                step_of(&unrolled(h.clone(), block, false, inner), 2)
            })
        );
    }
}

#[test]
fn pooling_in_the_body() {
    check_f32!(
        &[&[3, 2, 3, 4, 5], &[2, 3, 4, 5]],
        |x| scan(x[1], x[0], |h, input| {
            let h = (h.mean_pool_with::<3, 1, 1>() + input).tanh();
            (h, h)
        })
        .1,
        |x| unrolled(x[1].clone(), &x[0], false, |h, input| add(
            &h.pool([3, 1, 1], |taps| reference::sum(taps) / 9.0),
            input
        )
        .map(f64::tanh))
    );
}

#[test]
fn integers_tables_and_no_steps() {
    let sums = evaluate(|graph| {
        let table = graph.constant::<i64, Shape![3]>([10, 20, 30]);
        let indices = graph.constant::<u32, Shape![4, 1]>([2, 0, 1, 2]);
        scan(graph.constant::<i64, Shape![1]>([1]), indices, |sum, index| {
            (sum * 2i64 + table.gather::<0, _>(index), sum)
        })
        .1
    });
    assert_eq!(sums, [1, 32, 74, 168]);
    let first = evaluate(|graph| {
        scan(graph.constant::<f32, Shape![2]>([1.0, 2.0]), Tensor::<f32, Shape![0, 2]>::zeros(), |h, x| (h + x, h)).0
    });
    assert_eq!(first, [1.0, 2.0]);
}

#[test]
fn dropout_draws_anew_in_each_step() {
    let kept = evaluate(|graph| {
        scan((), graph.constant::<f32, Shape![2, 64]>(Init::fill(1.0)), |(), x| ((), x.dropout(0.5, Mode::Train))).1
    });
    assert!(kept[..64] != kept[64..] && kept.iter().all(|&value| value == 0.0 || value == 2.0));
}

#[test]
fn padding_may_hold_anything() {
    let gradient = evaluate(|graph| {
        let weight = graph.variable::<f32, Shape![1, 1]>("weight", [3.0]);
        let x = graph.constant::<f32, Shape![2, 2, 1]>([1.0, 2.0, 4.0, f32::NAN]);
        let scan = Scan::new().lengths(graph.constant::<u32, Shape![2]>([2, 1]));
        let (last, ()) = scan.run(Tensor::<f32, Shape![2, 1]>::zeros(), x, |h, x| (h + (1.0 / x).matmul(weight), ()));
        last.sum_all().backward(weight).of(weight)
    });
    assert_eq!(gradient, [1.75]);
}

/// A training program for a GRU, which gives the outputs and every gradient.
fn gru_training<T: Float>(
    graph: &Graph,
    steps: usize,
    configure: impl FnOnce(Pass<T>) -> Pass<T>,
) -> (Program, Vec<Any<f32>>) {
    graph.bind(Steps(steps));
    let gru: Gru<5, 70> = graph.module("gru");
    let x = graph.variable::<f32, Shape![Steps, 3, 5]>("x", Init::uniform(1.0));
    let (results, step) = graph.fwd(|| {
        let y = configure(gru.over(x.cast::<T>())).outputs().cast::<f32>();
        let gradients = (y * y).sum_all().backward((&gru, x));
        gru.weights().into_iter().chain([x.fit()]).map(|leaf| gradients.of(leaf)).chain([y.fit()]).collect::<Vec<_>>()
    });
    // An assignment keeps the compiler from working on `x` ahead of the runs.
    let touch = graph.update(|| x.assign(x));
    (graph.program("train", sequence![step, touch, Step::sequence(results.iter().copied().map(download))]), results)
}

dim!(Steps);
type Pass<T> = Recurrence<GruCell, T, Steps, Const<3>, Const<70>, Forward>;

#[test]
fn tiles_threads_splits_and_shards_change_no_bit() {
    fn all_agree<T: Float>() {
        let bits = |options: Options, split: Split, shards: usize| {
            let graph = Graph::new();
            let (program, results) = gru_training::<T>(&graph, 11, |pass| pass.split(split).shards(shards));
            let mut session = graph.compile_with(&options).unwrap();
            session.run(&program, ()).unwrap();
            results
                .iter()
                .flat_map(|&result| session.read(result).unwrap().iter().map(|x| x.to_bits()).collect::<Vec<_>>())
                .collect::<Vec<_>>()
        };
        let mut random = Random(4);
        for isa in every_isa() {
            let expected = bits(isa.clone().threads(1).tiles(1), Split::Batch, 1);
            for shards in [1, 1, 2, 4, 11, 50] {
                let options = isa.clone().threads(2 + random.below(11)).tiles(2 + random.below(20));
                let split = [Split::Batch, Split::Hidden][random.below(2)];
                assert!(bits(options.clone(), split, shards) == expected, "{options:?} {split:?} {shards}");
            }
        }
    }
    all_agree::<f32>();
    all_agree::<bf16>();
}

#[test]
fn a_step_costs_one_barrier_or_none() {
    let listing = |split: Split| {
        let graph = Graph::new();
        let gru: Gru<8, 128> = graph.module("gru");
        let x = graph.input::<f32, Shape![9, 4, 8]>("x");
        graph.program("infer", sequence![upload(x), download(gru.over(x).split(split).outputs())]);
        graph.compile_with(&Options::new().threads(2)).unwrap().to_string()
    };
    let by_batch = listing(Split::Batch);
    let by_hidden = listing(Split::Hidden);
    assert!(by_batch.contains("9 times on each tile") && !by_batch.contains("repeat"), "{by_batch}");
    assert!(by_hidden.contains("repeat 9") && by_hidden.matches("\n    phase").count() == 1, "{by_hidden}");
}

#[test]
fn longer_sequences_need_no_more_code_and_shards_less_memory() {
    let compile = |steps: usize, shards: usize, options: Options| {
        let graph = Graph::new();
        gru_training::<bf16>(&graph, steps, |pass| if shards > 0 { pass.shards(shards) } else { pass });
        graph.compile_with(&options.threads(2).tiles(2)).unwrap()
    };
    let [short, long, sharded] =
        [(400, 0), (4000, 0), (4000, 10)].map(|(steps, shards)| compile(steps, shards, Options::new()));
    // A large result gets a phase of its own, which is no more code.
    let sets = |session: &Session| session.to_string().lines().filter(|line| !line.contains("phase")).count();
    assert!(sets(&long) <= sets(&short), "{long}\n{short}");
    assert!(sharded.compiled().memory().tensor_bytes() * 3 < long.compiled().memory().tensor_bytes());
    let limit = long.compiled().memory().bytes_per_tile() / 2;
    assert!(compile(4000, 0, Options::new().bytes_per_tile(limit)).compiled().memory().bytes_per_tile() <= limit);
}

#[test]
fn mistakes_are_named() {
    let sequence = |graph: &Graph, shape: &[usize]| graph.constant_with_shape::<f32>(shape, Init::zeros());
    let unequal =
        compile_error(|graph| _ = scan((), (sequence(graph, &[3, 2]), sequence(graph, &[4])), |(), _| ((), ())));
    assert_mentions(&unequal, &["scan at", "[3, 2]", "[4]"]);
    let changing = compile_error(|graph| _ = scan(sequence(graph, &[1]), sequence(graph, &[3, 2]), |h, x| (h + x, ())));
    assert_mentions(&changing, &["a state is f32 [1]", "f32 [2]"]);
    let assigned = compile_error(|graph| {
        let total = graph.variable_with_shape("total", &[2], Init::zeros());
        let _ = graph.fwd(|| scan((), sequence(graph, &[3, 2]), |(), x| ((), total.assign(x))));
    });
    assert_mentions(&assigned, &["`total` is assigned inside a scan"]);
    let leaked = compile_error(|graph| {
        let mut inner = None;
        let _ = scan((), sequence(graph, &[3, 2]), |(), x| ((), inner = Some(x + 1.0)));
        graph.program("leak", download(inner.unwrap()));
    });
    assert_mentions(&leaked, &["body of the scan at tests/suite/scan.rs", "outside"]);
    let rows = compile_error(|graph| {
        let _ = Scan::new().lengths(graph.constant::<u32, Shape![5]>(Init::zeros())).run(
            (),
            sequence(graph, &[3, 2]),
            |(), x| ((), x),
        );
    });
    assert_mentions(&rows, &["5 rows", "[2]"]);
}

#[test]
fn a_shard_of_one_step_sums_in_the_same_order() {
    let differences = evaluate(|graph| {
        let x = graph.variable::<f32, Shape![4, 70, 5]>("x", Init::uniform(1.0));
        let [whole, sharded] = [1, 4].map(|shards| {
            Scan::new()
                .shards(shards)
                .run(Tensor::<f32, Shape![5, 70]>::zeros(), x, |h, x| (x.transpose(), h.sum::<1>()))
                .1
        });
        whole - sharded
    });
    assert_eq!(differences, [0.0; 20]);
}

#[test]
fn threads_that_outnumber_the_panels_split_the_batch_too() {
    let graph = Graph::new();
    let gru: Gru<4, 128> = graph.module("gru");
    let x: Tensor![f32; 9, 16, 4] = graph.input("x");
    graph.program("infer", sequence![upload(x), download(gru.over(x).split(Split::Hidden).outputs())]);
    let compiled = graph.build(&Options::new().isa(tilewright::Isa::Avx2).threads(32).tiles(32)).unwrap().to_string();
    assert!(compiled.split("repeat 9").nth(1).unwrap().contains("matmul with add, on 32 tiles"), "{compiled}");
}
