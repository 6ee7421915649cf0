//! The cache of a decoder's keys and values.

use std::sync::Arc;
use std::{fmt, marker::PhantomData};

use tilewright_codelets::expr::{Binary, Comparison};
use tilewright_compiler::ops::attention::CachedHeads;
use tilewright_compiler::{self as compiler, Initial, Role, Type, Value};
use tilewright_runtime::{DType, Float, Integer, Result, fail};

use crate::layers::module::{ParameterList, Scope};
use crate::shape::{AnyShape, Dim};
use crate::tensor::handle::Handle;
use crate::{Graph, Module, Session, Tensor};

type Sizes<B, G, D> = PhantomData<fn() -> (B, G, D)>;

/// The keys and the values that a decoder's layers keep from run to run, as `T`: for `B` sequences, in `G` heads of
/// width `D`. Each sequence has a length of its own, which all layers share.
///
/// A run costs time only for the positions in use, whatever the capacity. Its variables belong to the session, and
/// weights files leave them out. As a [`Module`] it is those variables, so a session can reset it or take its snapshot.
pub struct KeyValueCache<T, B, G, D> {
    lengths: Handle,
    /// The keys and the values of each layer.
    layers: Arc<[[Handle; 2]]>,
    capacity: usize,
    element: PhantomData<fn() -> T>,
    sizes: Sizes<B, G, D>,
}

/// `Q` new positions in each sequence of a [`KeyValueCache`], which every layer fills.
#[must_use = "give each layer's keys and values to `store`"]
pub struct Extension<T, B, G, D, Q> {
    cache: KeyValueCache<T, B, G, D>,
    /// The lengths before it.
    starts: Handle,
    /// Those and the lengths after it, as the compiler takes them.
    live: Handle,
    count: usize,
    size: PhantomData<fn() -> Q>,
}

/// What one layer of a [`KeyValueCache`] holds, for [`Attention::apply_cached`](super::Attention::apply_cached).
#[must_use]
pub struct CachedLayer<B, G, D> {
    /// The keys, the values and the live lengths.
    pub(super) handles: [Handle; 3],
    sizes: Sizes<B, G, D>,
}

fn heads(variables: &[Value]) -> CachedHeads {
    CachedHeads { keys: variables[0], values: variables[1] }
}

impl<T: Float, B: Dim, G: Dim, D: Dim> KeyValueCache<T, B, G, D> {
    /// An empty cache for so many `layers`, with room for `capacity` positions in each sequence.
    #[track_caller]
    pub fn new(graph: &Graph, name: &str, layers: usize, capacity: usize) -> Self {
        let made = graph.id.record("KeyValueCache", &[], |state, _| {
            let mut shape = state.sizes.required::<(B, G, D)>()?;
            shape.insert(2, capacity);
            let graph = &mut state.graph;
            let lengths = Type::new(DType::U32, &shape[..1]);
            let lengths = graph.variable(&format!("{name}.lengths"), lengths, Initial::Zeros, Role::State)?;
            let keys = Type::new(T::DTYPE, &shape);
            let layers =
                (0..layers).map(|layer| graph.cached_heads(&format!("{name}.{layer}"), &keys, shape[3], Role::State));
            Ok((lengths, layers.collect::<Result<Vec<_>>>()?))
        });
        let (lengths, layers) = made.unzip();
        let handles = |own: CachedHeads| [own.keys, own.values].map(|variable| graph.id.handle(Some(variable)));
        let layers = layers.into_iter().flatten().map(handles).collect();
        Self { lengths: graph.id.handle(lengths), layers, capacity, element: PhantomData, sizes: PhantomData }
    }

    /// The positions that each sequence has room for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The variable with the number of positions that each sequence holds.
    pub fn lengths(&self) -> Tensor<u32, (B,)> {
        Tensor::new(self.lengths)
    }

    /// Makes every sequence `Q` positions longer. A run in which one has no room for them fails, and adds none.
    #[track_caller]
    pub fn extend<Q: Dim>(&self) -> Extension<T, B, G, D, Q> {
        self.extension(None)
    }

    /// As [`extend`](Self::extend), where each sequence takes only so many of the `Q` positions. The rest are padding.
    #[track_caller]
    pub fn extend_each<Q: Dim>(&self, counts: Tensor<impl Integer, (B,)>) -> Extension<T, B, G, D, Q> {
        self.extension(Some(counts.handle))
    }

    #[track_caller]
    fn extension<Q: Dim>(&self, counts: Option<Handle>) -> Extension<T, B, G, D, Q> {
        let id = self.lengths.graph;
        let made = id.record("extend", &Vec::from_iter([self.lengths].into_iter().chain(counts)), |state, x| {
            let count = state.sizes.required::<(Q,)>()?[0];
            if count > self.capacity && counts.is_none() {
                fail!(Input, "{count} new positions do not fit a cache that has room for {}", self.capacity);
            }
            let graph = &mut state.graph;
            x.get(1).map_or(Ok(()), |&counts| one_for_each(graph, counts, x[0]))?;
            // A copy lets the new lengths be assigned after everything that can fail.
            let starts = graph.map_one(&x[..1], DType::I64, |_, x| x[0])?;
            let ends = graph.map_one(&[&[starts], &x[1..]].concat(), DType::I64, |builder, x| {
                let added = x.get(1).copied().unwrap_or_else(|| builder.integer(count as i64));
                builder.binary_of(DType::I64, Binary::Add, x[0], added)
            })?;
            let live = graph.live_lengths(starts, ends, graph.shape(starts)[0])?;
            let lengths = graph.cast(ends, DType::U32)?;
            graph.assign(x[0], lengths).map(|()| ([starts, live], count))
        });
        let [starts, live] = [0, 1].map(|index| id.handle(made.map(|(values, _)| values[index])));
        Extension { cache: self.clone(), starts, live, count: made.map_or(0, |(_, count)| count), size: PhantomData }
    }

    /// What a layer holds now, for queries that add nothing to it, such as those that attend to an encoder's output.
    #[track_caller]
    pub fn layer(&self, index: usize) -> CachedLayer<B, G, D> {
        let live = Handle::build("layer", &[self.lengths], |state, x| {
            state.graph.live_lengths(x[0], x[0], state.graph.shape(x[0])[0])
        });
        self.layer_with(index, live)
    }

    #[track_caller]
    fn layer_with(&self, index: usize, live: Handle) -> CachedLayer<B, G, D> {
        let [keys, values] = self.layers.get(index).copied().unwrap_or_else(|| {
            let count = self.layers.len();
            [Handle::build("the cache", &[live], |_, _| fail!(Graph, "there is no layer {index} among its {count}")); 2]
        });
        CachedLayer { handles: [keys, values, live], sizes: PhantomData }
    }

    /// Shortens each sequence that is longer than its entry of `lengths`. The host can [cut it back](Session::cut_back) too.
    #[track_caller]
    pub fn truncate(&self, lengths: Tensor<u32, (B,)>) {
        self.lengths.graph.record("truncate", &[self.lengths, lengths.handle], |state, x| {
            one_for_each(&state.graph, x[1], x[0])?;
            let shorter = state.graph.map_one(x, DType::U32, |builder, x| {
                let is_shorter = builder.compare_of(DType::U32, Comparison::Less, x[1], x[0]);
                builder.select(is_shorter, x[1], x[0])
            })?;
            state.graph.assign(x[0], shorter)
        });
    }

    /// Makes each sequence a copy of the one that its entry of `sources` names, as beam search does, or as several
    /// answers to one prompt need. An index out of range makes the run fail.
    #[track_caller]
    pub fn reorder(&self, sources: Tensor<impl Integer, (B,)>) {
        let handles = [&[self.lengths, sources.handle], self.layers.as_flattened()].concat();
        self.lengths.graph.record("reorder", &handles, |state, x| {
            let graph = &mut state.graph;
            one_for_each(graph, x[1], x[0])?;
            let lengths = graph.gather(x[0], 0, x[1])?;
            x[2..].chunks(2).try_for_each(|layer| graph.reorder_sequences(heads(layer), x[1], lengths))?;
            graph.assign(x[0], lengths)
        });
    }
}

fn one_for_each(graph: &compiler::Graph, numbers: Value, lengths: Value) -> Result {
    let [given, sequences] = [numbers, lengths].map(|value| graph.shape(value)[0]);
    if given != sequences {
        fail!(Graph, "the cache has {sequences} sequences, but {given} numbers were given");
    }
    Ok(())
}

impl<T: Float, B: Dim, G: Dim, D: Dim, Q: Dim> Extension<T, B, G, D, Q> {
    /// Where each of the new rows stands in its sequence, for a [`Rotary`](super::Rotary) or a table of positions.
    #[track_caller]
    pub fn positions(&self) -> Tensor<u32, (B, Q)> {
        Tensor::build("positions", &[self.starts], |graph, x| {
            let inputs = [graph.unsqueeze(x[0], &[1])?, graph.table(self.count, |row| row)?];
            graph.map_one(&inputs, DType::U32, |builder, x| builder.binary_of(DType::U32, Binary::Add, x[0], x[1]))
        })
    }

    /// Rounds a layer's new keys and values to `T`, and writes them in place. It gives all that the layer then holds.
    #[track_caller]
    pub fn store<U: Float>(
        &self,
        layer: usize,
        keys: Tensor<U, (B, G, Q, D)>,
        values: Tensor<U, (B, G, Q, D)>,
    ) -> CachedLayer<B, G, D> {
        self.store_any(layer, keys.retyped(), values.retyped())
    }

    #[track_caller]
    pub(super) fn store_any<U>(
        &self,
        layer: usize,
        keys: Tensor<U, AnyShape>,
        values: Tensor<U, AnyShape>,
    ) -> CachedLayer<B, G, D> {
        let held = self.cache.layer_with(layer, self.live);
        self.live.graph.record("store", &[&held.handles[..], &[keys.handle, values.handle]].concat(), |state, x| {
            state.graph.append(heads(x), [x[3], x[4]], x[2])
        });
        held
    }
}

impl Session {
    /// Makes each sequence of `cache` forget the positions from its entry of `lengths` on. That takes no time, and zeros
    /// empty it. It fails if a sequence does not hold so many.
    pub fn cut_back<T: Float, B: Dim, G: Dim, D: Dim>(
        &mut self,
        cache: &KeyValueCache<T, B, G, D>,
        lengths: &[u32],
    ) -> Result {
        let held = self.read(cache.lengths())?;
        if let Some((sequence, (held, length))) =
            held.iter().zip(lengths).enumerate().find(|(_, (held, length))| held < length)
        {
            fail!(Input, "sequence {sequence} holds {held} positions, so it cannot be cut back to {length}");
        }
        self.write(cache.lengths(), lengths)
    }
}

impl<T, B, G, D> Module for KeyValueCache<T, B, G, D> {
    fn __register(&mut self, _: &Scope<'_>) {}

    fn __parameters(&self, list: &mut ParameterList) {
        [self.lengths].iter().chain(self.layers.as_flattened()).for_each(|&handle| list.other(handle));
    }
}

impl<T, B, G, D> Clone for KeyValueCache<T, B, G, D> {
    fn clone(&self) -> Self {
        Self { layers: self.layers.clone(), ..*self }
    }
}

impl<B, G, D> Clone for CachedLayer<B, G, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B, G, D> Copy for CachedLayer<B, G, D> {}

impl<T, B, G, D> fmt::Debug for KeyValueCache<T, B, G, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyValueCache").field("layers", &self.layers.len()).field("capacity", &self.capacity).finish()
    }
}

impl<T, B, G, D, Q> fmt::Debug for Extension<T, B, G, D, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extension").field("cache", &self.cache).field("count", &self.count).finish()
    }
}

impl<B, G, D> fmt::Debug for CachedLayer<B, G, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CachedLayer").field(&Tensor::<(), AnyShape>::new(self.handles[1])).finish()
    }
}
