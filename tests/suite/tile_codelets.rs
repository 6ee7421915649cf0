//! Tile codelets in graphs: blocks, gradients, errors and saving.

use std::path::Path;

use tilewright::prelude::*;
use tilewright::tile::{self, Point, Scratch, View, ViewMut, chunk, result_like};
use tilewright::{Error, ErrorKind, Isa, Mapping};

use crate::harness::{
    Any, assert_close, assert_mentions, check_floats, compile_error, evaluate, every_isa, ramp, widen,
};
use crate::reference::Array;

#[path = "../../examples/tile_attention/kernel.rs"]
mod kernel;

/// `gain` times the product of each element and its right neighbour.
#[codelet(derivative = neighbours_gradient::<T>)]
fn neighbours<T: Float>(x: View<T>, mut y: ViewMut<T>, gain: f32) {
    for (x, y) in x.iter().zip(y.iter_mut()) {
        y.iter_mut().zip(x.array_windows()).for_each(|(y, [a, b])| *y = T::from_f32(gain * a.to_f32() * b.to_f32()));
    }
}

#[codelet]
fn neighbours_gradient<T: Float>(
    x: View<T>,
    seed: View<T>,
    mut gradient: ViewMut<T>,
    #[size(x.rows(), x.columns())] mut sums: Scratch<f32>,
    gain: f32,
) {
    for row in 0..x.rows() {
        for (column, seed) in seed.row(row).iter().enumerate() {
            sums[[row, column]] += gain * seed.to_f32() * x[[row, column + 1]].to_f32();
            sums[[row, column + 1]] += gain * seed.to_f32() * x[[row, column]].to_f32();
        }
        gradient.row_mut(row).iter_mut().zip(sums.row(row)).for_each(|(gradient, &sum)| *gradient = T::from_f32(sum));
    }
}

/// The last axis gets shorter by one. The blocks that are read overlap.
fn apply_neighbours<T: Float>(x: Any<T>, parts: usize) -> Any<T> {
    let [outer, middle, columns] = x.shape()[..] else { panic!("it has three axes") };
    let own = |part| chunk(part, parts, columns - 1);
    let read = x.blocks(|[index, part]| (.., index, own(part).start..=own(part).end));
    let written = tile::result_with_shape(&[outer, middle, columns - 1]).blocks(|[index, part]| (.., index, own(part)));
    neighbours::call([middle, parts], read, written, 0.5)
}

#[test]
fn overlapping_blocks_have_their_value_and_gradient() {
    for (shape, parts) in [([3, 2, 20], 3), ([1, 1, 2], 1), ([2, 3, 4], 5)] {
        check_floats!(&[&shape], |x| apply_neighbours(x[0], parts), |x| {
            Array::from_fn(&[shape[0], shape[1], shape[2] - 1], |at| {
                0.5 * x[0].at(at) * x[0].at(&[at[0], at[1], at[2] + 1])
            })
        });
    }
}

/// Its derivative reads the result.
#[codelet(derivative = grow_gradient)]
fn grow(x: View<f32>, rates: View<f32>, is_live: View<bool>, mut y: ViewMut<f32>, mut counts: ViewMut<u32>) {
    for column in (0..x.columns()).filter(|&column| is_live[[0, column]]) {
        y[[0, column]] = (x[[0, column]] * rates[[0, column]]).exp();
        counts[[0, 0]] += 1;
    }
}

#[codelet]
fn grow_gradient(
    x: View<f32>,
    rates: View<f32>,
    _is_live: View<bool>,
    y: View<f32>,
    _counts: View<u32>,
    seed: View<f32>,
    mut of_x: ViewMut<f32>,
    mut of_rates: ViewMut<f32>,
) {
    for at in (0..x.columns()).map(|column| [0, column]) {
        of_x[at] = seed[at] * y[at] * rates[at];
        of_rates[at] = seed[at] * y[at] * x[at];
    }
}

type Triples<B> = Tensor![f32; B, 3];

#[graph]
fn apply_grow<B: Dim>(x: Triples<B>, rates: Tensor![f32; 3]) -> (Triples<B>, Tensor![u32; B]) {
    let is_live = Tensor::<bool, Shape![3]>::constant([true, false, true]);
    let row = |[row]: [usize; 1]| (row, ..);
    let counts = tile::result::<Shape![B]>().blocks(|[row]| row);
    grow::call([x.shape()[0]], x.blocks(row), rates.whole(), is_live.whole(), result_like(x).blocks(row), counts)
}

#[test]
fn a_whole_input_gets_the_sum_of_its_gradients_also_in_a_scan() {
    let grown = |x: &Array, rates: &Array| {
        Array::from_fn(&x.shape, |at| f64::from(at[1] != 1) * (x.at(at) * rates.at(&at[1..])).exp())
    };
    crate::harness::check::<f32>(&[&[4, 3], &[3]], |x| apply_grow::<Const<4>>(x[0].fit(), x[1].fit()).0.fit(), &|x| {
        grown(&x[0], &x[1])
    });
    let stepped = |x: &[Any<f32>]| {
        let (first, steps) = (x[0].fit::<Shape![2, 3]>(), x[2].fit::<Shape![3, 2, 3]>());
        scan(first, steps, |state, step| (apply_grow(state * step, x[1].fit()).0, ())).0.fit()
    };
    crate::harness::check::<f32>(&[&[2, 3], &[3], &[3, 2, 3]], stepped, &|x| {
        (0..3).fold(x[0].clone(), |state, step| {
            grown(&Array::from_fn(&[2, 3], |at| state.at(at) * x[2].at(&[step, at[0], at[1]])), &x[1])
        })
    });
    assert_eq!(evaluate(|_| apply_grow::<Const<2>>(Tensor::zeros(), Tensor::zeros()).1), [2, 2]);
}

/// A scalar that is not `Copy`.
#[derive(Clone)]
struct Offsets(Vec<i32>);

#[codelet]
fn label([row, column]: Point<2>, mut y: ViewMut<i32>, offset: &Offsets) {
    y.fill(offset.0[0] + 10 * row as i32 + column as i32);
}

#[test]
fn a_codelet_knows_its_point_and_what_no_point_writes_is_zero() {
    let labels = evaluate(|_| {
        label::call(
            [2, 2],
            tile::result::<Shape![2, 5]>().blocks(|[row, column]| (row, 2 * column..2 * column + 2)),
            Offsets(vec![100]),
        )
    });
    assert_eq!(labels, [100, 100, 101, 101, 0, 110, 110, 111, 111, 0]);
    assert_eq!(evaluate(|_| label::call([0, 2], tile::result::<Shape![2]>().whole(), Offsets(vec![1]))), [0, 0]);
    assert_eq!(evaluate(|_| label::call([1, 1], tile::result::<()>().whole(), Offsets(vec![7]))), [7]);
    assert_eq!(
        evaluate(|_| label::call(
            [3, 1],
            tile::result::<Shape![3, 0]>().blocks(|[row, _]| (row, ..)),
            Offsets(vec![7])
        )),
        [0i32; 0]
    );
}

#[codelet]
fn add_to(x: View<f32>, mut y: ViewMut<f32>) {
    x.iter().zip(y.iter_mut()).for_each(|(x, y)| y.iter_mut().zip(x).for_each(|(y, x)| *y += x));
}

#[test]
fn an_update_reads_the_old_contents_and_keeps_what_it_does_not_write() {
    let graph = Graph::new();
    let x: Tensor![f32; 2, 3] = graph.variable("x", ramp(6));
    let step =
        graph.update(|| add_to::update([2], x.blocks(|[column]| (.., column)), x.blocks(|[column]| (.., column + 1))));
    let program = graph.program("shift", step);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        assert_eq!(session.read(x).unwrap(), [1.0, 3.0, 5.0, 4.0, 9.0, 11.0]);
    }
}

#[test]
fn a_transposed_or_repeated_input_is_read() {
    let all = |x: Tensor![f32; 3, 2]| add_to::call([1], x.whole(), result_like(x).whole());
    assert_eq!(
        evaluate(|_| all(Tensor::<f32, Shape![2, 3]>::constant(ramp(6)).transpose())),
        [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]
    );
    assert_eq!(
        evaluate(|_| all(Tensor::<f32, Shape![2]>::constant(ramp(2)).insert_axis::<0>())),
        [1.0, 2.0, 1.0, 2.0, 1.0, 2.0]
    );
}

#[test]
fn wrong_blocks_name_their_grid_point() {
    let error = |build: &dyn Fn(Tensor![f32; 2, 4, 6])| {
        compile_error(|graph| _ = graph.update(|| build(graph.variable("x", Init::zeros()))))
    };
    let plane = |[index]: [usize; 1]| (index, .., ..);
    assert_mentions(
        &error(&|x| {
            _ = add_to::call([3], x.whole(), result_like(x).blocks(|[part]| (0, .., 2 * part..2 * part + 2 + part % 2)))
        }),
        &[
            "add_to at tests/suite/tile_codelets.rs",
            "grid point [1] writes [0..1, 0..4, 2..5] of `y`",
            "grid point [2]",
            "overlap",
        ],
    );
    assert_mentions(
        &error(&|x| _ = add_to::call([3], x.blocks(plane), result_like(x).blocks(plane))),
        &["`x` is [2, 4, 6]", "[2..3, 0..4, 0..6] of grid point [2] is not within"],
    );
    assert_mentions(
        &error(&|x| _ = add_to::call([1], x.blocks(|_| (.., ..2, ..)), result_like(x).whole())),
        &["no matrix"],
    );
    assert_mentions(
        &error(&|x| _ = add_to::call([1], x.fit::<AnyShape>().blocks(|_| (0, 0)), result_like(x).whole())),
        &["each axis"],
    );
    assert_mentions(
        &error(&|x| _ = add_to::call([usize::MAX / 2; 2], x.whole(), result_like(x).whole())),
        &["65536 points"],
    );
    assert_mentions(&error(&|x| add_to::update([1], x.whole(), (x + x).whole())), &["not a variable"]);
    assert_mentions(
        &error(&|x| _ = add_to::call([1], x.whole(), result_like(x).whole()).sum_all().backward(x)),
        &["`add_to`", "no derivative"],
    );
}

#[codelet(derivative = add_to)]
fn faulty(
    [index]: Point<1>,
    x: View<f32>,
    mut y: ViewMut<f32>,
    #[size(x.rows() - 1, x.columns() << (usize::BITS - 14))] _room: Scratch<f32>,
) -> Result {
    match x[[0, 0]] {
        1.0 => y[[0, index]] = 1.0,
        2.0 if index == 2 => return Err(Error::new(ErrorKind::Input, "two is too many")),
        _ => {}
    }
    Ok(())
}

#[test]
fn a_fault_in_a_codelet_is_an_error_that_names_the_grid_point() {
    let build = |rows: usize| {
        let graph = Graph::new();
        let x = graph.input_with_shape::<f32>("x", &[rows, 1]);
        let (y, step) =
            graph.fwd(|| faulty::call([4], x.whole(), tile::result::<Shape![4, 3]>().blocks(|[row]| (row, ..))));
        let program = graph.program("run", sequence![upload(x), step, download(y)]);
        graph.compile().map(|session| (session, program, x))
    };
    let (mut session, program, x) = build(1).unwrap();
    let mut run = |value: f32| session.write(x, [value]).and_then(|()| session.run(&program, ()));
    let outside = run(1.0).unwrap_err();
    assert_eq!(outside.kind(), ErrorKind::Codelet);
    assert_mentions(
        &outside.to_string(),
        &["`faulty`", "grid point [3]", "[0, 3] is outside a view of 1 rows and 3 columns", "tile_codelets.rs"],
    );
    assert_mentions(&run(2.0).unwrap_err().to_string(), &["grid point [2]", "two is too many"]);
    run(0.0).unwrap();
    assert_eq!(build(1 << 12).err().map(|error| error.kind()), Some(ErrorKind::OutOfMemory));
    let wrong_derivative = compile_error(|graph| {
        let x: Tensor![f32; 1, 1] = graph.variable("x", [0.0]);
        _ = graph.update(|| _ = faulty::call([1], x.whole(), result_like(x).whole()).sum_all().backward(x));
    });
    assert_mentions(&wrong_derivative, &["the derivative of `faulty`", "[F32, F32]", "`add_to` reads [F32]"]);
}

#[test]
fn a_saved_program_keeps_its_codelets_and_mappings() {
    let graph = Graph::new();
    let x = graph.variable_with_shape::<f32>("x", &[2, 2, 7], ramp(28));
    graph.map_to_tiles(x, Mapping::blocks([1, 1, 2]));
    let (y, step) = graph.fwd(|| (apply_neighbours(x, 2).softmax::<0>() + apply_neighbours(x, 3)).named("y"));
    graph.program("run", sequence![step, download(y)]);
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new().isa(Isa::Portable).tiles(2);
    let run = |compiled: Compiled| {
        let mut session = compiled.start().unwrap();
        session.run(&compiled.program::<(), Any<f32>>("run").unwrap(), ()).map(widen).unwrap()
    };
    let compiled = graph.build(&options).unwrap();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/program-1-tiles.tw");
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !stored.exists() {
        compiled.save(&stored).unwrap();
    }
    let fresh = folder.path().join("program.tw");
    compiled.save(&fresh).unwrap();
    let expected = run(compiled);
    assert_eq!(run(Compiled::load(fresh, &options).unwrap()), expected);
    let loaded = Compiled::load(stored, &Options::new().tiles(4)).unwrap();
    assert!(loaded.exchanges().any(|(name, _)| name == "inputs of neighbours"));
    assert_close("the results", &run(loaded), &expected, 1e-5);

    let cached = options.cache(folder.path().join("cache"), 1 << 20);
    graph.build(&cached).unwrap();
    let again = graph.build(&cached).unwrap();
    assert!(again.passes().is_empty());
    assert_eq!(run(again), expected);
}

#[test]
fn the_window_attention_of_the_example_matches_pytorch() {
    let file = safetensors::SafeTensors::deserialize(include_bytes!("../pytorch/window.safetensors")).unwrap();
    let recorded = |name: &str| {
        Vec::from_iter(file.tensor(name).unwrap().data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)))
    };
    let graph = Graph::new();
    let x: Tensor![f32; 3, 2, 70, 18] = graph.variable("x", recorded("input"));
    let ((y, gradient), step) = graph.fwd(|| {
        let [queries, keys, values] = [0, 1, 2].map(|index| x.blocks(move |[head]| (index, head, .., ..)));
        let result = tile::result_with_shape(&[2, 70, 18]).blocks(|[head]| (head, .., ..));
        let y = kernel::attend::call([2], queries, keys, values, result, 21);
        (y, y.backward_with(graph.constant_with_shape(&[2, 70, 18], recorded("output.grad")), x).of(x))
    });
    let program = graph.program("run", sequence![step, download(y), download(gradient)]);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        assert_close("the result", &widen(session.read(y).unwrap()), &widen(&recorded("output")), 1e-5);
        assert_close("the gradient", &widen(session.read(gradient).unwrap()), &widen(&recorded("input.grad")), 1e-5);
    }
}
