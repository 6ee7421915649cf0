//! The operators that move, repeat or pick elements by their positions.

use tilewright::prelude::*;

use crate::harness::{Any, assert_mentions, check_f32, check_floats, compile_error, evaluate};
use crate::reference::{Array, with};

#[test]
fn shifts_rolls_and_flips() {
    for shape in [&[3, 1][..], &[2, 5, 3], &[37, 19], &[2, 0]] {
        let size = shape[1] as isize;
        let moved = |x: &Array, source: &dyn Fn(isize) -> isize| {
            Array::from_fn(shape, |at| match source(at[1] as isize) {
                from if (0..size).contains(&from) => x.at(&with(at, 1, from as usize)),
                _ => 0.0,
            })
        };
        for by in [-40, -2, 0, 1, 5] {
            check_f32!(&[shape], |x| x[0].shift::<1>(by) + x[0], |x| moved(&x[0], &|at| at - by)
                .zip(&x[0], |a, b| a + b));
            check_f32!(&[shape], |x| x[0].roll::<1>(by), |x| moved(&x[0], &|at| (at - by).rem_euclid(size)));
        }
        check_floats!(&[shape], |x| x[0].flip::<1>(), |x| moved(&x[0], &|at| size - 1 - at));
    }
    let row = || Tensor::<i32, Shape![3]>::constant([1, 2, 3]);
    assert_eq!(evaluate(|_| row().shift::<0>(isize::MIN)), [0; 3]);
    assert_eq!(evaluate(|_| row().roll::<0>(isize::MAX)), [3, 1, 2]);
}

#[test]
fn slices_are_replaced_and_tensors_stacked() {
    for start in [0, 3, 5] {
        check_floats!(&[&[3, 7, 5], &[3, 2, 5]], |x| x[0].with_slice::<1>(start, x[1]), |x| {
            Array::from_fn(&[3, 7, 5], |at| match at[1].checked_sub(start) {
                Some(inner @ ..2) => x[1].at(&with(at, 1, inner)),
                _ => x[0].at(at),
            })
        });
    }
    check_floats!(&[&[4, 19], &[4, 19]], |x| Tensor::stack::<1, _>([x[0], x[1], x[0]]), |x| {
        Array::from_fn(&[4, 3, 19], |at| x[at[1] % 2].at(&[at[0], at[2]]))
    });
    check_floats!(&[&[5], &[5], &[5]], |x| x.iter().map(|x| x.square()).sum::<Any<_>>(), |x| {
        Array::from_fn(&[5], |at| x.iter().map(|x| x.at(at).powi(2)).sum())
    });
    assert_eq!(evaluate(|_| std::iter::empty().sum::<Tensor![i32; 2]>()), [0, 0]);
    let error = compile_error(|graph| {
        let x: Tensor![f32; 4] = graph.input("x");
        let _ = x.with_slice::<0>(3, x.slice::<0, 2>(0));
    });
    assert_mentions(&error, &["2 positions from 3", "[4]", "positions.rs"]);
}

#[test]
fn axes_are_inserted_and_enlarged() {
    type Rows<T> = Tensor![T; 3, 5];
    check_floats!(
        &[&[3, 5], &[3, 7, 5]],
        |x| x[1].fit::<Shape![3, 7, 5]>() * Rows::insert_axis::<1>(x[0].fit()),
        |x| x[1].zip(&x[0].reshaped(&[3, 1, 5]), |a, b| a * b)
    );
    for shape in [&[2, 3, 5][..], &[1, 19, 3, 4], &[2, 2, 1, 2, 3]] {
        let enlarged: Vec<usize> =
            shape.iter().enumerate().map(|(axis, size)| size * if axis < 2 { 1 } else { 3 }).collect();
        check_floats!(&[shape], |x| x[0].upsample::<3>(), |x| {
            Array::from_fn(&enlarged, |at| {
                x[0].at(&[at[..2].to_vec(), at[2..].iter().map(|at| at / 3).collect()].concat())
            })
        });
    }
}

#[test]
fn elements_are_picked_from_rows() {
    let picks = [4u8, 0, 36, 4, 17, 1];
    check_floats!(&[&[2, 3, 37]], |x| x[0].pick(Tensor::<_, Shape![2, 3]>::constant(picks).fit()), |x| {
        Array::from_fn(&[2, 3], |at| x[0].at(&[at[0], at[1], picks[at[0] * 3 + at[1]].into()]))
    });
    check_f32!(&[&[2, 37, 3]], |x| x[0].top_k::<1, 4>().0, |x| {
        Array::from_fn(&[2, 4, 3], |at| {
            let mut column: Vec<f64> = (0..37).map(|row| x[0].at(&with(at, 1, row))).collect();
            column.sort_by(|a, b| b.total_cmp(a));
            column[at[1]]
        })
    });
    let table = || Tensor::<i32, Shape![2, 3]>::constant([5, 9, 5, -1, -3, 0]);
    assert_eq!(evaluate(|_| table().top_k::<1, 2>().1), [1, 0, 2, 0]);
    assert_eq!(evaluate(|_| table().positions::<0>() * 10 + table().positions::<1>()), [0, 1, 2, 10, 11, 12]);
    let hot = evaluate(|_| Tensor::<i64, Shape![2]>::constant([2, 0]).one_hot::<f32, Const<3>>());
    assert_eq!(hot, [0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
}

#[test]
fn an_index_beyond_its_row_fails_the_run() {
    #[program]
    fn pick(x: Tensor![f32; 2, 3], index: Tensor![i32; 2]) -> Tensor![f32; 2] {
        x.pick(index)
    }

    #[program]
    fn hot(index: Tensor![i32; 2]) -> Tensor![f32; 2, 3] {
        index.one_hot()
    }

    let graph = Graph::new();
    let pick = pick(&graph);
    let hot = hot(&graph);
    let mut session = graph.compile().unwrap();
    assert_mentions(
        &session.run(&pick, ([0.0; 6], [3, 0])).unwrap_err().to_string(),
        &["`index` holds 3", "positions.rs"],
    );
    assert_mentions(&session.run(&hot, [0, -1]).unwrap_err().to_string(), &["`index` holds -1"]);
}

#[test]
fn either_branch_of_a_select_may_be_a_number() {
    check_f32!(&[&[3, 19]], |x| x[0].less(0.0).select(2.0, x[0]), |x| x[0].map(|x| if x < 0.0 { 2.0 } else { x }));
    let mask = || Tensor::<bool, Shape![2]>::constant([true, false]);
    assert_eq!(evaluate(|_| mask().select(1.5, 0.0)), [1.5, 0.0]);
    assert_eq!(evaluate(|_| mask().select(7u32, 3)), [7, 3]);
    assert_eq!(evaluate(|_| mask().select(-1, Tensor::<i64, Shape![2]>::constant([4, 5]))), [-1, 5]);
}
