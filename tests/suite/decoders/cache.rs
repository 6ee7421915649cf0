//! The cache of keys and values.

use tilewright::layers::{GroupedAttention, KeyValueCache};
use tilewright::prelude::*;
use tilewright::{AnySize, DType};

use super::attention::{attend, only};
use crate::harness::{assert_close, assert_mentions, compile_error, every_isa, narrow, widen};
use crate::reference::{Array, Random};

dim!(Batch);
dim!(Tokens);
dim!(Width);

type Cache<C> = KeyValueCache<C, Batch, Const<1>, Width>;
/// Each token has three heads of queries, and then one of keys and one of values.
type Rows = Tensor![f32; Batch, Tokens, 5, Width];
type Heads = Tensor![f32; Batch, Tokens, 3, Width];

#[program]
fn feed<T: Float, C: Float>(
    cache: &Cache<C>,
    window: usize,
    tokens: Tokens,
    rows: Tensor![f32; Batch, Tokens, 5, Width],
    counts: Tensor![i32; Batch],
) -> Heads {
    let x = rows.cast::<T>().swap_axes::<1, 2>();
    let held = cache.extend_each(counts).store(1, x.slice::<1, 1>(3), x.slice::<1, 1>(4));
    Attention::new().causal().window(window).apply_cached(x.slice::<1, 3>(0), held).swap_axes::<1, 2>().cast()
}

#[program]
fn reorder<C: Float>(cache: &Cache<C>, sources: Tensor![u32; Batch]) {
    cache.reorder(sources);
}

#[program]
fn truncate<C: Float>(cache: &Cache<C>, lengths: Tensor![u32; Batch]) {
    cache.truncate(lengths);
}

type Counts = Tensor![i32; Batch];

struct Model<C> {
    graph: Graph,
    cache: Cache<C>,
    window: usize,
    width: usize,
    feed: AnySize<'static, Tokens, (Rows, Counts), Heads>,
    reorder: Program<Tensor![u32; Batch], ()>,
    truncate: Program<Tensor![u32; Batch], ()>,
}

impl<C: Float> Model<C> {
    fn new<T: Float>(batch: usize, width: usize, capacity: usize, window: usize) -> Self {
        let graph = Graph::new();
        graph.bind(Batch(batch));
        graph.bind(Width(width));
        let cache = Cache::new(&graph, "cache", 2, capacity);
        let own = cache.clone();
        let feed = graph.for_any_size(Tokens(1), move |graph, tokens| feed::<T, C>(graph, &own, window, tokens));
        Self { reorder: reorder(&graph, &cache), truncate: truncate(&graph, &cache), graph, cache, window, width, feed }
    }

    /// So many tokens, whose elements every float type holds.
    fn tokens(&self, count: usize, seed: u64) -> Vec<f32> {
        Random(seed).floats(count * 5 * self.width).into_iter().map(|x| (x * 32.0).round() / 32.0).collect()
    }

    /// What the last `count` tokens of a sequence should get.
    fn expected(&self, sequence: &[f32], count: usize) -> Vec<f64> {
        let length = sequence.len() / (5 * self.width);
        let all = Array { shape: vec![length, 5, self.width], data: widen(sequence) };
        let part = |head: usize, heads: usize, start: usize| {
            Array::from_fn(&[1, heads, length - start, self.width], |at| all.at(&[start + at[2], head + at[1], at[3]]))
        };
        let is_seen =
            |at: &[usize]| (length - count + at[2]).checked_sub(at[3]).is_some_and(|distance| distance < self.window);
        attend([&part(0, 3, length - count), &part(3, 1, 0), &part(4, 1, 0)], |at| only(is_seen(at)))
            .permuted(&[0, 2, 1, 3])
            .data
    }
}

fn check_pieces<T: Float, C: Float>(width: usize, window: usize) -> Result {
    const LENGTH: usize = 531;
    let model = Model::<C>::new::<T>(1, width, LENGTH, window);
    let tokens = model.tokens(LENGTH, 1);
    let expected = model.expected(&tokens, 30);
    for options in every_isa() {
        let run = |options: &Options, piece: usize| -> Result<Vec<f32>> {
            let mut session = model.graph.compile_with(options)?;
            // What is beyond the length must not matter.
            session.run(&model.feed, (vec![f32::NAN; tokens.len()], [LENGTH as i32]))?;
            session.cut_back(&model.cache, &[0])?;
            let mut results = Vec::new();
            for rows in tokens.chunks(piece * 5 * width) {
                results.extend(session.run(&model.feed, (rows, [(rows.len() / 5 / width) as i32]))?);
            }
            Ok(results)
        };
        let whole = run(&options, LENGTH)?;
        let tolerance = if T::DTYPE == DType::F32 { 1e-5 } else { 3e-2 };
        assert_close("the last tokens", &widen(&whole[whole.len() - expected.len()..]), &expected, tolerance);
        for (piece, threads) in [(1, 1), (1, 2), (2, 3), (37, 2), (300, 1)] {
            let pieces = run(&options.clone().threads(threads), piece)?;
            assert!(pieces == whole, "{} in {} differs in pieces of {piece} with {options:?}", T::DTYPE, C::DTYPE);
        }
    }
    Ok(())
}

#[test]
fn a_prompt_has_the_same_bits_whole_and_in_pieces() -> Result {
    check_pieces::<f32, f32>(5, usize::MAX)?;
    check_pieces::<f32, f16>(64, usize::MAX)?;
    check_pieces::<f32, bf16>(40, 270)?;
    check_pieces::<f16, f32>(17, 3)?;
    check_pieces::<bf16, bf16>(32, usize::MAX)
}

#[test]
fn keys_and_values_are_rounded_to_the_type_of_the_cache() -> Result {
    let model = Model::<bf16>::new::<f32>(1, 19, 1, 1);
    let token = Random(2).floats(5 * 19);
    for options in every_isa() {
        let result = model.graph.compile_with(&options)?.run(&model.feed, (&token, [1]))?.to_vec();
        assert_eq!(widen(&result[..19]), widen(&narrow::<bf16>(&token[4 * 19..])));
    }
    Ok(())
}

#[test]
fn sequences_stand_at_their_own_positions_and_can_be_copied() -> Result {
    const ROW: usize = 5 * 6;
    let model = Model::<f16>::new::<f32>(3, 6, 150, usize::MAX);
    for options in every_isa() {
        let mut session = model.graph.compile_with(&options)?;
        let mut held: [Vec<f32>; 3] = Default::default();
        let feed = |session: &mut Session, held: &mut [Vec<f32>; 3], counts: [usize; 3]| -> Result {
            let most = counts.into_iter().max().unwrap();
            let rows = model.tokens(3 * most, held[0].len() as u64);
            let results = session.run(&model.feed, (&rows, counts.map(|count| count as i32)))?;
            for (index, count) in counts.into_iter().enumerate() {
                held[index].extend(&rows[index * most * ROW..][..count * ROW]);
                let own = &results[index * most * 18..][..count * 18];
                assert_close(&format!("sequence {index}"), &widen(own), &model.expected(&held[index], count), 1e-5);
            }
            Ok(())
        };
        feed(&mut session, &mut held, [140, 3, 65])?;
        feed(&mut session, &mut held, [1, 0, 1])?;
        session.run(&model.reorder, [2, 0, 0])?;
        held = [2, 0, 0].map(|source| held[source].clone());
        feed(&mut session, &mut held, [20, 9, 2])?;
        session.run(&model.truncate, [100, 64, 0])?;
        assert_eq!(session.read(model.cache.lengths())?, [86, 64, 0]);
        held.iter_mut().zip([86, 64, 0]).for_each(|(rows, length)| rows.truncate(length * ROW));

        let mut other = session.compiled().start()?;
        other.restore(&session.snapshot_of(&model.cache)?)?;
        session.reset(&model.cache)?;
        feed(&mut other, &mut held, [1, 1, 1])?;
        feed(&mut session, &mut Default::default(), [2, 2, 2])?;
    }
    Ok(())
}

#[test]
fn a_full_cache_is_an_error_that_changes_nothing() -> Result {
    let model = Model::<f32>::new::<f32>(2, 2, 5, usize::MAX);
    let mut session = model.graph.compile()?;
    let rows = model.tokens(2 * 4, 1);
    session.run(&model.feed, (&rows, [1, 4]))?;
    let mut error = |counts: [i32; 2]| session.run(&model.feed, (&rows, counts)).unwrap_err().to_string();
    assert_mentions(
        &error([4, 2]),
        &["`cache.1.keys` is full", "sequence 1 holds 4", "get 2 more", "room for 5", "cache.rs"],
    );
    assert_mentions(&error([5, 0]), &["5 positions", "4 new ones"]);
    assert_mentions(&error([-1, 0]), &["-1 positions"]);
    assert_mentions(&session.run(&model.reorder, [1, 2]).unwrap_err().to_string(), &["holds 2", "there are 2"]);
    assert_mentions(&session.cut_back(&model.cache, &[2, 0]).unwrap_err().to_string(), &["holds 1", "back to 2"]);
    assert_eq!(session.read(model.cache.lengths())?, [1, 4]);
    let next = model.tokens(2, 2);
    let result = widen(&session.run(&model.feed, (&next, [1, 1]))?[6..]);
    assert_close("the next token", &result, &model.expected(&[&rows[40..], &next[10..]].concat(), 1), 1e-5);
    Ok(())
}

#[test]
fn the_plan_does_not_grow_with_the_capacity() -> Result {
    let size = |capacity: usize| {
        let compiled = Model::<f16>::new::<f32>(1, 64, capacity, usize::MAX).graph.build(&Options::new().threads(2));
        compiled.map(|compiled| compiled.executable_json().matches("operands").count())
    };
    assert_eq!(size(2048)?, size(1 << 17)?);
    Ok(())
}

#[test]
fn layers_with_a_cache_give_what_they_give_on_the_whole_sequence() -> Result {
    type Layers = (MultiHeadAttention<12, 2>, GroupedAttention<12, 2>);
    type Own = KeyValueCache<f32, Const<2>, Const<2>, Const<6>>;
    #[program]
    fn whole(layers: &Layers, x: Tensor![f32; 2, 3, 12]) -> Tensor![f32; 2, 12] {
        let causal = Attention::new().causal();
        layers.1.forward(layers.0.forward(x, &causal), &causal).at::<1>(2)
    }
    #[program]
    fn step(layers: &Layers, cache: &Own, x: Tensor![f32; 2, 1, 12]) -> (Tensor![f32; 2, 1, 12], Tensor![u32; 2, 1]) {
        let (causal, new) = (Attention::new().causal(), cache.extend());
        (layers.1.forward_cached(layers.0.forward_cached(x, &causal, &new, 0), &causal, &new, 1), new.positions())
    }
    let graph = Graph::new();
    let layers: Layers = graph.module("layers");
    let (whole, step) = (whole(&graph, &layers), step(&graph, &layers, &Own::new(&graph, "cache", 2, 3)));
    let mut session = graph.compile()?;
    let x = Random(3).floats(2 * 3 * 12);
    let expected = widen(session.run(&whole, &x)?);
    for position in 0..3 {
        let (y, positions) =
            session.run(&step, [&x[position * 12..][..12], &x[36 + position * 12..][..12]].concat())?;
        assert_eq!(positions, [position as u32; 2]);
        if position == 2 {
            assert_close("the last token", &widen(y), &expected, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn mistakes_are_named() {
    type Own = KeyValueCache<f16, Const<1>, Const<1>, Const<2>>;
    type New = Tensor![f32; 1, 1, 3, 2];
    let refusal = |work: fn(&Own, New)| {
        compile_error(|g| {
            let (cache, x) = (Own::new(g, "cache", 1, 4), g.input("x"));
            _ = g.fwd(|| work(&cache, x));
        })
    };
    assert_mentions(&refusal(|cache, x| _ = cache.extend().store(1, x, x)), &["no layer 1 among its 1"]);
    assert_mentions(&refusal(|cache, _| _ = cache.extend::<Const<5>>()), &["5 new positions", "room for 4"]);
    assert_mentions(
        &refusal(|cache, x| _ = Attention::new().apply_cached(x, cache.layer(0)).sum_all().backward(x)),
        &["reads a cache", "no gradient"],
    );
    let through_keys = refusal(|cache, x| {
        _ = Attention::new().apply_cached(x.detach(), cache.extend().store(0, x, x)).sum_all().backward(x)
    });
    assert_mentions(&through_keys, &["gradient would stop at `cache.0.keys`"]);
    assert_mentions(
        &refusal(|cache, x| _ = Attention::new().dropout(0.5, Mode::Train).apply_cached(x, cache.layer(0))),
        &["no dropout"],
    );
    assert_mentions(&compile_error(|g| _ = Own::new(g, "cache", 1, 0)), &["a capacity from 1"]);
}
