//! The value and the gradient of every operator.

use tilewright::prelude::*;

use crate::harness::{Any, check_f32, check_floats, evaluate, every_isa, ramp};
use crate::reference::{self, Array, Random, erf, with};

#[test]
fn functions_of_one_tensor() {
    for shape in [&[][..], &[37], &[9, 131]] {
        macro_rules! each {
            ($($name:ident $reference:expr),*) => {$(
                check_floats!(&[shape], |x| x[0].$name(), |x| x[0].map($reference));
            )*};
        }
        each!(exp f64::exp, tanh f64::tanh, sin f64::sin, cos f64::cos, erf erf, abs f64::abs, relu |x| x.max(0.0));
        each!(sigmoid | x | 1.0 / (1.0 + (-x).exp()), silu | x | x / (1.0 + (-x).exp()));
        each!(gelu | x | x * (1.0 + erf(x / 2f64.sqrt())) / 2.0);
        check_floats!(&[shape], |x| -x[0], |x| x[0].map(|x| -x));
        check_floats!(&[shape], |x| (x[0] + 3.0).ln(), |x| x[0].map(|x| (x + 3.0).ln()));
        check_floats!(&[shape], |x| x[0].abs().ln_1p(), |x| x[0].map(|x| x.abs().ln_1p()));
        check_floats!(&[shape], |x| (3.0 - x[0]).sqrt(), |x| x[0].map(|x| (3.0 - x).sqrt()));
        check_f32!(&[shape], |x| x[0].clamp(-0.5, 1.0), |x| x[0].map(|x| x.clamp(-0.5, 1.0)));
        check_f32!(&[shape], |x| x[0] * x[0].floor(), |x| x[0].map(|x| x * x.floor()));
        check_f32!(&[shape], |x| x[0] * x[0].round_ties_even(), |x| x[0].map(|x| x * x.round_ties_even()));
    }
}

#[test]
fn arithmetic_broadcasts() {
    let pairs: [[&[usize]; 2]; 6] = [
        [&[], &[]],
        [&[5, 19], &[19]],
        [&[5, 19], &[]],
        [&[3, 5, 7], &[5, 1]],
        [&[2, 1, 3, 2, 3, 2], &[3, 1, 3, 2]],
        [&[67, 259], &[67, 1]],
    ];
    for shapes in &pairs {
        check_floats!(shapes, |x| x[0] + x[1], |x| x[0].zip(&x[1], |a, b| a + b));
        check_floats!(shapes, |x| x[1] - x[0], |x| x[0].zip(&x[1], |a, b| b - a));
        check_floats!(shapes, |x| x[0] * x[1], |x| x[0].zip(&x[1], |a, b| a * b));
        check_f32!(shapes, |x| x[0] / (x[1] + 3.0), |x| x[0].zip(&x[1], |a, b| a / (b + 3.0)));
    }
    for shapes in &pairs[..4] {
        check_f32!(shapes, |x| (x[0] + 3.0).powf(x[1]), |x| x[0].zip(&x[1], |a, b| (a + 3.0).powf(b)));
        check_f32!(shapes, |x| x[0].maximum(x[1]), |x| x[0].zip(&x[1], f64::max));
        check_f32!(shapes, |x| x[0].minimum(x[1]), |x| x[0].zip(&x[1], f64::min));
        check_f32!(shapes, |x| x[0].less(x[1]).select(x[0] * 2.0, x[1]), |x| x[0].zip(&x[1], |a, b| if a < b {
            2.0 * a
        } else {
            b
        }));
    }
}

#[test]
fn reductions() {
    let cases: [(&[usize], &[usize]); 9] = [
        (&[], &[]),
        (&[37], &[0]),
        (&[3, 5, 7], &[1]),
        (&[3, 5, 7], &[0, 2]),
        (&[3, 1, 7, 2], &[1, 3]),
        (&[2, 3, 2, 3, 2], &[0, 2, 4]),
        (&[5, 1031], &[0]),
        (&[1033, 37], &[0]),
        (&[40_003], &[0]),
    ];
    for (shape, axes) in cases {
        check_floats!(&[shape], |x| x[0].sum_over(axes), |x| x[0].reduce(axes, reference::sum));
        check_f32!(&[shape], |x| x[0].mean_over(axes), |x| x[0].reduce(axes, reference::mean));
        check_f32!(&[shape], |x| x[0].max_over(axes), |x| x[0].reduce(axes, reference::max));
        check_f32!(&[shape], |x| x[0].min_over(axes), |x| x[0].reduce(axes, reference::min));
    }
    check_floats!(&[&[3, 5, 7]], |x| x[0].swap_axes::<0, 2>().sum::<1>(), |x| x[0]
        .permuted(&[2, 1, 0])
        .reduce(&[1], reference::sum));
    check_f32!(&[&[4, 9]], |x| x[0] - x[0].mean_along::<0>(), |x| x[0]
        .zip(&x[0].fold(&[0], reference::mean), |a, b| a - b));
    check_f32!(&[&[4, 0, 3]], |x| x[0].sum::<1>(), |x| x[0].reduce(&[1], reference::sum));
}

#[test]
fn softmax_and_losses() {
    for shape in [&[1, 1][..], &[3, 10], &[5, 37, 3], &[131, 70]] {
        check_floats!(&[shape], |x| x[0].softmax::<1>(), |x| x[0].log_softmax(1).map(f64::exp));
        check_floats!(&[shape], |x| x[0].log_softmax::<0>(), |x| x[0].log_softmax(0));
        let (&classes, rows) = shape.split_last().unwrap();
        let labels: Vec<u32> = (0..rows.iter().product::<usize>()).map(|row| (row * 7 % classes) as u32).collect();
        let losses = |x: &Array| {
            let logarithms = x.log_softmax(rows.len()).data;
            labels
                .iter()
                .enumerate()
                .map(|(row, &label)| -logarithms[row * classes + label as usize])
                .collect::<Vec<_>>()
        };
        let in_graph = || vector(&labels).reshape_to(rows);
        let scalar = |value| Array { shape: vec![], data: vec![value] };
        check_f32!(&[shape], |x| x[0].cross_entropy(in_graph()), |x| scalar(reference::mean(&losses(&x[0]))));
        check_floats!(&[shape], |x| (x[0].cross_entropy(in_graph()) * 64.0).cast(), |x| scalar(
            64.0 * reference::mean(&losses(&x[0]))
        ));
        check_f32!(&[shape, shape], |x| x[0].mean_squared_error(x[1]), |x| {
            scalar(reference::mean(&x[0].zip(&x[1], |a, b| (a - b).powi(2)).data))
        });
    }
}

/// A constant whose length is known only at run time.
fn vector(values: &[u32]) -> Tensor<u32, AnyShape> {
    Tensor::concat_all(&values.iter().map(|&value| Tensor::<u32, Shape![1]>::constant([value])).collect::<Vec<_>>(), 0)
}

#[test]
fn matrix_products() {
    let sizes = [
        [1, 1, 1],
        [1, 7, 16],
        [5, 0, 3],
        [0, 4, 3],
        [4, 64, 128],
        [7, 13, 17],
        [13, 2, 65],
        [53, 38, 97],
        [101, 600, 19],
        // The right side's gradient is summed in three chunks.
        [387, 5, 19],
    ];
    for [m, k, n] in sizes {
        check_floats!(&[&[m, k], &[k, n]], |x| x[0].matmul(x[1]), |x| x[0].matmul(&x[1]));
    }
    for [m, k, n] in [[1, 2, 1], [7, 13, 17], [50, 34, 33]] {
        let swap = |x: &Array| x.permuted(&[1, 0]);
        check_floats!(&[&[k, m], &[n, k]], |x| x[0].transpose().matmul(x[1].transpose()), |x| swap(&x[0])
            .matmul(&swap(&x[1])));
        check_floats!(&[&[3, m, k], &[k, n]], |x| x[0].matmul(x[1]), |x| x[0].matmul(&x[1]));
        check_floats!(&[&[2, 3, m, k], &[3, k, n]], |x| x[0].matmul(x[1]), |x| x[0].matmul(&x[1]));
        check_floats!(
            &[&[m, 3, k], &[n, 3, k]],
            |x| x[0].swap_axes::<0, 1>().matmul(x[1].permute::<AnyShape>(&[1, 2, 0])),
            |x| { x[0].permuted(&[1, 0, 2]).matmul(&x[1].permuted(&[1, 2, 0])) }
        );
        check_floats!(
            &[&[m, k + 3], &[n]],
            |x| x[0].slice_range(1, 1..k + 1).matmul(x[1].broadcast_to(&[k, n])),
            |x| {
                Array::from_fn(&[m, k], |at| x[0].at(&[at[0], at[1] + 1]))
                    .matmul(&Array::from_fn(&[k, n], |at| x[1].at(at)))
            }
        );
    }
    check_floats!(&[&[9], &[9, 5]], |x| x[0].matmul(x[1]), |x| x[0].reshaped(&[1, 9]).matmul(&x[1]).reshaped(&[5]));
}

#[test]
fn epilogues_of_products() {
    for [m, k, n] in [[3, 5, 7], [45, 20, 83]] {
        for other in [&[n][..], &[m, 1], &[m, n], &[]] {
            let shapes: &[&[usize]] = &[&[m, k], &[k, n], other];
            check_f32!(shapes, |x| (x[0].matmul(x[1]) + x[2]).relu(), |x| x[0]
                .matmul(&x[1])
                .zip(&x[2], |a, b| (a + b).max(0.0)));
            check_floats!(shapes, |x| (x[0].matmul(x[1]) * 0.125).tanh() * x[2], |x| {
                x[0].matmul(&x[1]).zip(&x[2], |a, b| (a / 8.0).tanh() * b)
            });
        }
        // These strides cannot be read as one matrix, so the map runs apart.
        check_floats!(&[&[2, m, k], &[k, n], &[m, n]], |x| x[0].matmul(x[1]) + x[2], |x| x[0]
            .matmul(&x[1])
            .zip(&x[2], |a, b| a + b));
    }
}

#[program]
fn extremes(x: Tensor![f32; 5, 75]) -> [Tensor![u32; 5]; 3] {
    [x.argmax::<1>(), x.argmin::<1>(), x.cast::<bf16>().argmax::<1>()]
}

#[test]
fn the_first_extreme_or_nan_of_a_long_row_wins() -> Result {
    let mut x = [[0.0f32; 75]; 5];
    let marks = [(0, 74, 1.0), (0, 16, -1.0), (1, 31, 2.0), (1, 32, 2.0), (1, 0, -0.0), (2, 5, f32::INFINITY)];
    let nans = [(2, 70, f32::NAN), (2, 72, f32::NAN), (3, 17, f32::NAN), (3, 60, -9.0)];
    marks.into_iter().chain(nans).for_each(|(row, column, value)| x[row][column] = value);
    x[4] = [f32::NEG_INFINITY; 75];
    let graph = Graph::new();
    let extremes = extremes(&graph);
    for options in every_isa() {
        let mut session = graph.compile_with(&options)?;
        let [largest, smallest, narrow] = session.run(&extremes, x.as_flattened())?;
        assert_eq!([largest, smallest, narrow], [[74, 31, 70, 17, 0], [16, 0, 70, 17, 0], [74, 31, 70, 17, 0]]);
    }
    Ok(())
}

#[test]
fn a_max_pool_only_reads_a_shared_weight() {
    let pooled = evaluate(|graph| {
        let weight: Tensor![f32; 1, 1, 2, 4] = graph.variable("weight", ramp(8));
        weight.max_pool::<2>()
    });
    assert_eq!(pooled, [6.0, 8.0]);
}

#[test]
fn pooling() {
    for shape in [&[2, 3, 11][..], &[1, 1, 4, 5], &[3, 37, 9, 7], &[1, 70, 6, 6], &[2, 5, 4, 5, 6]] {
        macro_rules! each {
            ($([$k:literal $s:literal $p:literal])*) => {$(
                check_f32!(&[shape], |x| x[0].max_pool_with::<$k, $s, $p>(), |x| x[0].pool([$k, $s, $p], reference::max));
                check_floats!(&[shape], |x| x[0].mean_pool_with::<$k, $s, $p>(), |x| {
                    x[0].pool([$k, $s, $p], |window| reference::sum(window) / f64::from($k).powi(shape.len() as i32 - 2))
                });
            )*};
        }
        each!([2 2 0] [3 2 1] [2 3 0]);
        check_f32!(&[shape], |x| x[0].relu().max_pool::<2>(), |x| x[0]
            .map(|x| x.max(0.0))
            .pool([2, 2, 0], reference::max));
    }
    check_f32!(&[&[1, 3, 18, 35]], |x| x[0].max_pool::<17>(), |x| x[0].pool([17, 17, 0], reference::max));
    check_floats!(&[&[1, 2, 4, 4]], |x| x[0].max_pool::<2>(), |x| x[0].pool([2, 2, 0], reference::max));
}

#[test]
fn views_compose() {
    let mut random = Random(5);
    for _ in 0..40 {
        let shape: Vec<usize> = (0..1 + random.below(6)).map(|_| 1 + random.below(5)).collect();
        let mut order: Vec<usize> = (0..shape.len()).collect();
        (1..order.len()).for_each(|index| order.swap(index, random.below(index + 1)));
        let axis = random.below(shape.len());
        let start = random.below(shape[order[axis]]);
        let length = 1 + random.below(shape[order[axis]] - start);
        let sliced = with(&order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>(), axis, length);
        let cut = random.below(sliced.len() + 1);
        let merged = [sliced[..cut].iter().product(), 1, sliced[cut..].iter().product()];
        check_f32!(
            &[&shape],
            |x| x[0].permute::<AnyShape>(&order).slice_range(axis, start..start + length).reshape_to(&merged).exp(),
            |x| {
                let permuted = x[0].permuted(&order);
                Array::from_fn(&sliced, |at| permuted.at(&with(at, axis, at[axis] + start)))
                    .reshaped(&merged)
                    .map(f64::exp)
            }
        );
    }
    for shape in [&[3, 5, 7][..], &[67, 259]] {
        let order: Vec<usize> = (0..shape.len()).rev().collect();
        check_floats!(&[shape], |x| x[0].permute::<AnyShape>(&order), |x| x[0].permuted(&order));
        check_floats!(&[shape], |x| x[0].at::<0>(2), |x| Array::from_fn(&shape[1..], |at| x[0]
            .at(&[&[2], at].concat())));
    }
}

#[test]
fn concat_and_pad() {
    for (shape, axis) in [(&[3][..], 0), (&[2, 3, 5], 0), (&[2, 3, 5], 1), (&[2, 3, 5], 2), (&[150, 201], 1)] {
        let other = with(shape, axis, 4);
        let size = shape[axis];
        check_floats!(&[shape, &other], |x| Tensor::concat_all(&[x[0], x[1], x[0]], axis), |x| {
            Array::from_fn(&with(shape, axis, 2 * size + 4), |at| match at[axis] {
                first if first < size => x[0].at(at),
                second if second < size + 4 => x[1].at(&with(at, axis, second - size)),
                third => x[0].at(&with(at, axis, third - size - 4)),
            })
        });
    }
    check_floats!(&[&[3, 4, 5]], |x| x[0].pad::<1, 2, 1>(), |x| {
        Array::from_fn(&[3, 7, 5], |at| if (2..6).contains(&at[1]) { x[0].at(&with(at, 1, at[1] - 2)) } else { 0.0 })
    });
}

#[test]
fn gather_and_scatter() {
    const PICKS: [u8; 6] = [4, 0, 4, 2, 4, 1];
    let picks = || Tensor::<u8, Shape![6]>::constant(PICKS);
    macro_rules! each {
        ($($shape:expr, $axis:literal;)*) => {$(
            let picked = with(&$shape, $axis, PICKS.len());
            check_floats!(&[&$shape], |x| x[0].gather::<$axis, _>(picks()), |x| {
                Array::from_fn(&picked, |at| x[0].at(&with(at, $axis, PICKS[at[$axis]].into())))
            });
            check_floats!(&[&$shape, &picked], |x| x[0].scatter_add::<$axis, _>(picks(), x[1]), |x| {
                Array::from_fn(&$shape, |at| {
                    let hits = (0..PICKS.len()).filter(|&pick| usize::from(PICKS[pick]) == at[$axis]);
                    x[0].at(at) + hits.map(|pick| x[1].at(&with(at, $axis, pick))).sum::<f64>()
                })
            });
        )*};
    }
    each!([5], 0; [7, 19], 0; [3, 5, 2], 1; [2, 3, 6], 2; [9, 5003], 0;);
}

#[test]
fn a_product_that_an_epilogue_reads_stays_before_it() {
    check_f32!(
        &[&[7, 3], &[3, 40], &[3, 40]],
        |x| {
            let a = x[0].matmul(x[1]);
            let b = x[0].matmul(x[2]);
            Tensor::concat_all(&[a + b, a.tanh()], 0)
        },
        |x| {
            let a = x[0].matmul(&x[1]);
            let b = x[0].matmul(&x[2]);
            Array { shape: vec![14, 40], data: [a.zip(&b, |a, b| a + b).data, a.map(f64::tanh).data].concat() }
        }
    );
}

#[test]
fn one_row_times_constant_weights_has_the_bits_of_a_larger_product() {
    for width in [1, 5, 9, 17, 24, 31, 40, 47, 56, 64, 75, 100, 128, 700] {
        let differences = evaluate(|graph| {
            let [x, weights, bias] = [&[2, 37][..], &[37, width], &[width]]
                .map(|shape| graph.variable_with_shape::<f32>(&format!("{shape:?}"), shape, Init::uniform(1.0)));
            let first = |all: Any<f32>| all.slice_range(0, 0..1);
            let [plain, biased] = [first(x).matmul(weights), first(x).matmul(weights) + bias];
            Tensor::concat_all(
                &[
                    plain.tanh() - first(x.matmul(weights).tanh()),
                    biased.reshape_to(&[width]) - first(x.matmul(weights) + bias),
                ],
                0,
            )
        });
        assert_eq!(differences, vec![0.0; 2 * width]);
    }
}
