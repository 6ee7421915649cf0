//! Every layer takes tensors whose shapes only the graph checks.

use tilewright::prelude::*;
use tilewright::shape::AnyDim;

use crate::harness::{Any, assert_mentions, compile_error};

fn random(graph: &Graph, shape: &[usize]) -> Any<f32> {
    graph.variable_with_shape("x", shape, Init::uniform(1.0))
}

/// The elements of what `build` makes.
fn computed<S: Shape>(build: impl FnOnce(&Graph) -> Tensor<f32, S>) -> Vec<f32> {
    let graph = Graph::new();
    let (result, step) = graph.fwd(|| build(&graph).fit::<AnyShape>());
    let program = graph.program("computed", sequence![step, download(result)]);
    let mut session = graph.compile().unwrap();
    session.run(&program, ()).unwrap();
    session.read(result).unwrap().to_vec()
}

#[test]
fn layers_give_the_same_results_with_and_without_types() {
    macro_rules! check {
        ($layer:ty, [$($size:tt),*] $(, $argument:expr)?) => {
            let typed = computed(|graph| {
                let x = random(graph, &[$($size),*]).fit::<Shape![$($size),*]>();
                graph.module::<$layer>("layer").forward(x $(, $argument)?)
            });
            let untyped = computed(|graph| {
                let x = random(graph, &[$($size),*]);
                graph.module::<$layer>("layer").forward_any(x $(, $argument)?)
            });
            assert_eq!(typed, untyped, stringify!($layer));
        };
    }
    check!(Conv1d<3, 4, 3>, [2, 3, 5]);
    check!(Conv2d<3, 4, 3, Stride<2>>, [2, 3, 5, 4]);
    check!(Conv3d<3, 4, 2, Unit, Valid>, [2, 3, 2, 3, 4]);
    check!(ConvTranspose1d<3, 4, 3, Stride<2>>, [2, 3, 5]);
    check!(ConvTranspose2d<3, 4, 3>, [2, 3, 5, 4]);
    check!(ConvTranspose3d<3, 4, 2>, [2, 3, 2, 3, 4]);
    check!(BatchNorm<3>, [2, 3, 5], Mode::Train);
    check!(GroupNorm<2, 4>, [2, 4, 5]);
    check!(Gru<3, 4, 2, Bidirectional>, [5, 2, 3]);
    check!(Lstm<3, 4>, [5, 2, 3]);
    check!(MultiHeadAttention<4, 2>, [2, 3, 4], &Attention::new().causal());
}

#[test]
fn any_dim_gives_a_rank_to_what_needs_one() {
    fn build<L: Dim, B: Dim>(graph: &Graph) -> Any<f32> {
        let x = random(graph, &[3, 2, 4]).fit::<Shape![L, B, 4]>();
        let lengths = graph.constant_with_shape::<u32>(&[2], [2, 0]);
        let outputs = graph.module::<Gru<4, 4>>("gru").over(x).lengths(lengths.fit()).outputs();
        let attention = Attention::new().key_mask(x.at::<2>(0).greater(-0.5));
        let attended = graph.module::<MultiHeadAttention<4, 2>>("attention").cross(outputs, x, &attention);
        let picked = attended.gather::<0, B>(lengths.fit()).pad::<1, 1, 0>();
        picked.reshape_to(&[2, 3, 4]).fit::<Shape![B, tilewright::shape::Padded<1, 0, B>, 4]>().fit()
    }
    assert_eq!(computed(build::<AnyDim, AnyDim>), computed(build::<Const<3>, Const<2>>));
}

#[test]
fn the_graph_names_a_shape_that_does_not_fit() {
    type Use = fn(&Graph, Any<f32>) -> Any<f32>;
    let uses: [Use; 8] = [
        |graph, x| graph.module::<Conv2d<3, 4, 3>>("layer").forward_any(x),
        |graph, x| graph.module::<ConvTranspose1d<3, 4, 3>>("layer").forward_any(x),
        |graph, x| graph.module::<BatchNorm<3>>("layer").forward_any(x, Mode::Train),
        |graph, x| graph.module::<GroupNorm<1, 3>>("layer").forward_any(x),
        |graph, x| graph.module::<Gru<3, 4>>("layer").forward_any(x),
        |graph, x| graph.module::<MultiHeadAttention<4, 2>>("layer").forward_any(x, &Attention::new()),
        |_, x| Attention::new().apply_any(x, x, x.transpose()),
        |_, x| x.fit::<Shape![AnyDim, AnyDim, 3]>().fit(),
    ];
    for (apply, shape) in
        uses.into_iter().flat_map(|apply| [&[7][..], &[2, 7, 7], &[2, 7, 5, 7]].map(|shape| (apply, shape)))
    {
        assert_mentions(&compile_error(|graph| _ = apply(graph, random(graph, shape))), &["any_shape.rs", "7"]);
    }
    let unsized_zeros = compile_error(|graph| _ = graph.fwd(Tensor::<f32, Shape![AnyDim]>::zeros));
    assert_mentions(&unsized_zeros, &["`AnyDim` has no size"]);
}
