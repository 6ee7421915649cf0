//! The forms in which data goes in and out, and programs for several sizes.

use ndarray::{Array2, arr0, array, s};
use tilewright::prelude::*;

use crate::harness::{assert_mentions, compile_error};

dim!(Rows, Columns);

#[program]
fn sums(
    rows: Rows,
    columns: Columns,
    x: Tensor![f32; Rows, Columns],
) -> (Tensor![f32; Rows], Tensor![f32; Columns, Rows]) {
    (x.sum::<1>(), x.transpose())
}

#[test]
fn rows_are_data() {
    let graph = Graph::new();
    let sums = sums(&graph, Rows(2), Columns(3));
    let mut session = graph.compile().unwrap();
    let rows = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]];
    assert_eq!(session.run(&sums, rows).unwrap().0, [6.0, 15.0]);
    assert_eq!(session.run(&sums, rows.to_vec()).unwrap().0, [6.0, 15.0]);
    assert_mentions(&session.run(&sums, &rows[..1]).unwrap_err().to_string(), &["6 elements, but 3", "for_any_size"]);
}

#[test]
fn arrays_go_in_with_any_layout_and_come_out_as_views() {
    let graph = Graph::new();
    let sums = sums(&graph, Rows(2), Columns(3));
    let variable = graph.variable::<i32, Shape![]>("v", 0);
    let mut session = graph.compile().unwrap();
    let all = Array2::from_shape_fn((6, 4), |(row, column)| (row * 4 + column) as f32);
    let dense = all.slice(s![..2, ..3]).to_owned();
    let turned = all.slice(s![..3, ..2]).to_owned();
    for view in [dense.view(), turned.t(), all.slice(s![..;-3, 1..])] {
        let (totals, transposed) = session.run_arrays(&sums, view).unwrap();
        assert_eq!((totals, transposed), (view.sum_axis(ndarray::Axis(1)).view(), view.t()));
    }
    session.run(&sums, &dense).unwrap();
    assert_eq!(session.read_array(sums.outputs().0).unwrap(), array![3.0, 15.0]);
    assert_mentions(&session.run(&sums, &turned).unwrap_err().to_string(), &["`x` is f32 [2, 3]", "[3, 2]"]);
    session.write(variable, arr0(7)).unwrap();
    assert_eq!(session.read_array(variable).unwrap(), arr0(7));
}

#[test]
fn a_run_takes_the_program_that_its_data_fits() {
    let graph = Graph::new();
    let sums =
        graph.for_sizes([(2, 3), (1, 3), (2, 3), (3, 2)], |(rows, columns)| sums(&graph, Rows(rows), Columns(columns)));
    assert_eq!(sums.iter().len(), 3);
    let mut session = graph.compile().unwrap();
    assert_eq!(session.run(&sums, [1.0; 3]).unwrap().0, [3.0]);
    assert_eq!(session.run(&sums, Array2::<f32>::ones((3, 2))).unwrap().0, [2.0; 3]);
    assert_mentions(&session.run(&sums, [1.0; 6]).unwrap_err().to_string(), &["both ([2, 3]) and ([3, 2])"]);
    assert_mentions(
        &session.run(&sums, [1.0; 4]).unwrap_err().to_string(),
        &["4 elements for `x`", "([1, 3]), ([3, 2])"],
    );
    let error = compile_error(|graph| _ = graph.for_sizes([], |rows| self::sums(graph, Rows(rows), Columns(1))));
    assert_mentions(&error, &["no sizes", "host_data.rs"]);
}

#[test]
fn nested_tuples_and_arrays_keep_their_order() {
    type Digit = Tensor![i32];

    #[program]
    fn number(a: Tensor![i32], b: Tensor![i32], c: Tensor![i32]) -> Tensor![i32] {
        a * 100 + b * 10 + c
    }

    let graph = Graph::new();
    let _ = number(&graph);
    let mut session = graph.compile().unwrap();
    let nested = session.compiled().program::<((Digit, Digit), Digit), Digit>("number").unwrap();
    let listed = session.compiled().program::<[Digit; 3], Digit>("number").unwrap();
    assert_eq!(session.run(&nested, ((1, 2), 3)).unwrap(), 123);
    assert_eq!(session.run(&listed, [4, 5, 6]).unwrap(), 456);
}
