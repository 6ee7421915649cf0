//! Losses of each element, and their means under a mask.

use tilewright::prelude::*;

use crate::harness::{assert_close, check_f32, check_floats, evaluate, widen};
use crate::reference::{self, Array};

fn scalar(value: f64) -> Array {
    Array { shape: vec![], data: vec![value] }
}

#[test]
fn binary_cross_entropy_is_its_definition() {
    let each = |x: &[Array]| {
        x[0].zip(&x[1], |x, target| {
            let chance = 1.0 / (1.0 + (-x).exp());
            -target * chance.ln() - (1.0 - target) * (1.0 - chance).ln()
        })
    };
    for shape in [&[][..], &[37], &[9, 131]] {
        check_floats!(&[shape, shape], |x| x[0].binary_cross_entropy_each(x[1]).cast(), each);
        check_f32!(&[shape, shape], |x| x[0].binary_cross_entropy(x[1]), |x| scalar(reference::mean(&each(x).data)));
    }
}

#[test]
fn binary_cross_entropy_holds_at_zero_and_far_from_it() {
    let parts = |graph: &Graph| {
        let x: Tensor![f32; 6] = graph.variable("x", [0.0, 0.0, 200.0, 200.0, -200.0, -200.0]);
        let each = x.binary_cross_entropy_each(Tensor::<f32, _>::constant([0.0, 1.0, 0.0, 1.0, 0.0, 1.0]));
        (each, each.sum_all().backward(x).of(x))
    };
    let even = std::f64::consts::LN_2;
    assert_close("the loss", &widen(&evaluate(|graph| parts(graph).0)), &[even, even, 200.0, 0.0, 0.0, 200.0], 1e-8);
    assert_eq!(evaluate(|graph| parts(graph).1), [0.5, -0.5, 1.0, 0.0, 0.0, -1.0]);
}

#[test]
fn a_mask_leaves_rows_out_of_the_loss() {
    let labels = [3u32, 0, 18, 1, 0, 7];
    let lengths = [3u32, 1];
    check_f32!(
        &[&[3, 2, 19]],
        |x| {
            let labels = Tensor::<_, Shape![3, 2]>::constant(labels);
            let is_real = labels.positions::<0>().less(Tensor::<_, Shape![2]>::constant(lengths));
            x[0].fit::<Shape![3, 2, 19]>().cross_entropy_each(labels).mean_where(is_real)
        },
        |x| scalar(reference::mean(
            &[0, 1, 2, 4].map(|row| -x[0].log_softmax(2).data[row * 19 + labels[row] as usize])
        ))
    );
    let mean = |mask: [bool; 2]| {
        let x = || Tensor::<f32, Shape![2, 2]>::constant([1.0, f32::NAN, 5.0, f32::INFINITY]);
        evaluate(|_| x().mean_where(Tensor::<_, Shape![2]>::constant(mask)))
    };
    assert_eq!([mean([true, false]), mean([false; 2])], [[3.0], [0.0]]);
}
