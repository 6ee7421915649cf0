//! The product on views, in every way that its operands can lie.

use tilewright::prelude::*;
use tilewright::tile::{self, Left, Multiplier, Packed, Right, Scratch, View, ViewMut};

use crate::harness::{assert_mentions, every_isa, narrow, widen};
use crate::reference::Random;

/// How the product is taken.
#[derive(Clone, Copy, Debug)]
struct Way {
    transposes_left: bool,
    /// As it is, transposed, packed, packed from its transpose, as a packed block from row 1, or from another result.
    right: usize,
    in_bf16: bool,
}

/// `y = 2 a b`, as a product and one more that is added. `padded_b` has one more row on each side, which holds NaN.
#[codelet]
fn twice<T: Float>(
    multiplier: Multiplier,
    a: View<T>,
    a_transposed: View<T>,
    padded_b: View<T>,
    b_transposed: View<T>,
    mut y: ViewMut<T>,
    mut sums: ViewMut<f32>,
    mut copy_of_b: ViewMut<T>,
    #[size(padded_b.rows(), padded_b.columns())] mut packed: Packed,
    #[size(y.rows(), y.columns())] mut scratch: Scratch<f32>,
    way: Way,
) {
    let multiplier = if way.in_bf16 { multiplier.in_bf16() } else { multiplier };
    let inner = 1..padded_b.rows() - 1;
    let b = padded_b.block(inner.clone(), ..);
    multiplier.copy(b, &mut copy_of_b);
    match way.right {
        2 => multiplier.pack(b, &mut packed),
        3 => multiplier.pack(b_transposed.transposed(), &mut packed),
        _ => multiplier.pack(padded_b, &mut packed),
    }
    let left: Left = if way.transposes_left { a_transposed.transposed().into() } else { a.into() };
    let right: Right = match way.right {
        0 => b.into(),
        1 => b_transposed.transposed().into(),
        2 | 3 => (&packed).into(),
        4 => packed.block(inner, ..),
        _ => (&copy_of_b).into(),
    };
    multiplier.multiply(left, right, &mut y);
    multiplier.multiply_add(left, right, &mut y);
    multiplier.multiply(left, right, &mut scratch);
    multiplier.multiply_add(left, right, &mut scratch);
    multiplier.copy(scratch.view(), &mut sums);
}

/// Small integers make every sum exact, and a fraction that bf16 drops shows whether the operands were rounded.
fn check<T: Float>([rows, terms, columns]: [usize; 3], parts: usize) {
    let mut random = Random((rows + terms) as u64);
    let mut draw =
        |count: usize| narrow::<T>(&Vec::from_iter(random.floats(count).into_iter().map(|x| (2.0 * x).round())));
    let (mut a, b) = (draw(rows * terms), draw(terms * columns));
    a.iter_mut().take(1).for_each(|first| *first = T::from_f32(1.0 + 1.0 / 512.0));
    let hidden = vec![T::from_f32(f32::NAN); columns];

    let graph = Graph::new();
    let left = graph.variable_with_shape("a", &[rows, terms], &a);
    let right = graph.variable_with_shape("b", &[terms, columns], &b);
    let padded = graph.variable_with_shape("padded", &[terms + 2, columns], [&hidden[..], &b, &hidden].concat());
    let ways =
        (0..24).map(|index| Way { transposes_left: index % 2 == 1, in_bf16: index / 2 % 2 == 1, right: index / 4 });
    let (results, step) = graph.fwd(|| {
        let own = |[part]: [usize; 1]| (.., tile::chunk(part, parts, columns));
        let apply = |way| {
            let [y, sums, copy] = [rows, rows, terms].map(|rows| tile::result_with_shape(&[rows, columns]).blocks(own));
            let of_columns = right.transpose().blocks(|point| (own(point).1, ..));
            let (y, sums, _) = twice::call(
                [parts],
                left.whole(),
                left.transpose().whole(),
                padded.blocks(own),
                of_columns,
                y,
                sums,
                copy,
                way,
            );
            (way, y, sums)
        };
        Vec::from_iter(ways.map(apply))
    });
    let downloads = Step::sequence(results.iter().flat_map(|&(_, y, sums)| [download(y), download(sums)]));
    let program = graph.program("run", sequence![step, downloads]);
    let product = |in_bf16: bool| {
        let rounded = |x: T| if in_bf16 { bf16::from_f32(x.to_f32()).to_f32() } else { x.to_f32() };
        let sum = |at: usize| {
            (0..terms)
                .map(|term| rounded(a[at / columns * terms + term]) * b[term * columns + at % columns].to_f32())
                .sum()
        };
        Vec::<f32>::from_iter((0..rows * columns).map(sum))
    };
    let products = [false, true].map(product);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        for &(way, y, sums) in &results {
            let what = format!("{way:?} of {} {:?} with {options:?}", T::DTYPE, [rows, terms, columns]);
            let once = &products[usize::from(way.in_bf16)];
            assert_eq!(session.read(sums).unwrap(), Vec::from_iter(once.iter().map(|sum| 2.0 * sum)), "{what}");
            let stored_twice = once.iter().map(|&sum| T::from_f32(T::from_f32(sum).to_f32() + sum));
            assert_eq!(widen(session.read(y).unwrap()), widen(&Vec::from_iter(stored_twice)), "{what}");
        }
    }
}

#[test]
fn every_way_gives_the_exact_product() {
    for (sizes, parts) in
        [([1, 1, 1], 1), ([7, 6, 32], 1), ([50, 131, 70], 1), ([5, 16, 150], 2), ([3, 0, 5], 1), ([2, 3, 2], 3)]
    {
        check::<f32>(sizes, parts);
        check::<bf16>(sizes, parts);
        check::<f16>(sizes, parts);
    }
}

#[codelet]
fn misused(multiplier: Multiplier, x: View<f32>, y: ViewMut<f32>, #[size(2, 3)] mut packed: Packed, mistake: u8) {
    multiplier.pack(x, &mut packed);
    match mistake {
        0 => multiplier.multiply(x, x, y),
        1 => multiplier.pack(x.transposed(), &mut packed),
        2 => multiplier.in_bf16().multiply(x.block(.., ..2), &packed, y),
        _ => multiplier.multiply(x, packed.block(..3, ..), y),
    }
}

#[test]
fn mistakes_are_named() {
    let causes = ["[2, 3] and [2, 3]", "does not fit", "packed for a product in f32", "outside a packed matrix"];
    for (mistake, cause) in (0..).zip(causes) {
        let graph = Graph::new();
        let x = graph.constant::<f32, Shape![2, 3]>(Init::zeros());
        let program =
            graph.program("run", download(misused::call([1], x.whole(), tile::result_like(x).whole(), mistake)));
        assert_mentions(&graph.compile().unwrap().run(&program, ()).unwrap_err().to_string(), &["`misused`", cause]);
    }
}
