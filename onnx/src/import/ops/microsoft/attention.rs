//! Attention with and without its projection, and what tells it about positions. Heads are `[batch, heads, positions, width]`.

use tilewright_compiler::ops::attention::{Masking, Undefined};

use super::fused::biased;
use super::norm::look_up;
use crate::import::ops::attention::{merge_heads, rotate};
use crate::import::ops::prelude::*;
use crate::import::ops::product::{product, rounding};

table! {
    n;
    "Attention" => attention(n),
    "MultiHeadAttention" => multi_head_attention(n),
    "RotaryEmbedding" => rotary_embedding(n),
    "RelativePositionBias" => relative_position_bias(n),
}

/// The base of the wavelengths with which `do_rotary` turns queries and keys.
const ROTARY_BASE: f64 = 10_000.0;
/// The score of a key that comes after its query.
const LATER: f64 = f32::MIN as f64;

/// What both attention operators come down to.
struct Heads<'a> {
    q: Tensor<'a>,
    /// The keys and the values include the past ones.
    k: Tensor<'a>,
    v: Tensor<'a>,
    /// How many of the keys come before the first query.
    past: usize,
    /// Whether a cache holds those, and says how many they are.
    is_cached: bool,
    /// Integers that tell keys from padding.
    mask: Option<Tensor<'a>>,
    /// Floats that are added to the scores.
    bias: Option<Tensor<'a>>,
}

impl<'a> Heads<'a> {
    /// Which keys are not padding, in a shape that broadcasts to the scores.
    fn unpadded(&self, mask: Tensor<'a>) -> Result<Tensor<'a>> {
        let [batch, _, queries, _] = self.q.dims()?;
        let keys = self.k.size(2);
        let key = mask.importer.iota(keys, 0)?;
        let per_sample = |part: usize| mask.slice(0, part * batch..(part + 1) * batch)?.along(0, 4);
        let is_set = |flags: Tensor<'a>| map([flags], DType::Bool, |[flag]| flag.gt(0.0));
        match mask.integer()?.shape()[..] {
            // The longer form goes on with running totals of the lengths, which add nothing.
            [count] if count == batch || count == 3 * batch + 2 => {
                map([key, per_sample(0)?], DType::Bool, |[key, end]| key.lt(end))
            }
            [count] if count == 2 * batch => {
                map([key, per_sample(0)?, per_sample(1)?], DType::Bool, |[key, end, start]| key.lt(end) & key.ge(start))
            }
            [rows, columns] if [rows, columns] == [batch, keys] => is_set(mask.regroup(1..1, &[1, 1])?),
            // One flag for all keys would shift all their scores alike.
            [rows, 1] if rows == batch || rows == 1 => mask.importer.full(DType::Bool, &[], 1.0),
            [samples, rows, columns] if [samples, rows, columns] == [batch, queries, keys] => {
                is_set(mask.unsqueeze(1)?)
            }
            // A square for the longest sequence, of which the queries have the rows after the past.
            [samples, 1, rows, columns]
                if samples == batch && rows == columns && rows >= keys.max(self.past + queries) =>
            {
                is_set(mask.slice(2, self.past..self.past + queries)?.slice(3, 0..keys)?)
            }
            _ => fail!(
                Graph,
                "the mask is {}, but must have the shape [{batch}], [{}], [{}], [{batch}, {keys}], \
                [{batch}, {queries}, {keys}], or [{batch}, 1, n, n] with an n of at least {keys}",
                mask.ty(),
                2 * batch,
                3 * batch + 2
            ),
        }
    }

    /// What is added to the scores for the padding, for later keys if it `hides_later`, and for the bias.
    fn addend(&self, n: &Node<'a>, hides_later: bool) -> Result<Option<Tensor<'a>>> {
        let importer = n.importer;
        let [batch, heads, queries, _] = self.q.dims()?;
        let keys = self.k.size(2);
        let zero = importer.full(DType::F32, &[], 0.0)?;
        let mut addend = None;
        if let Some(mask) = self.mask {
            let filter = filter_value(n)?;
            addend = Some(zero.zip(self.unpadded(mask)?, |zero, is_key| is_key.select(zero, filter))?);
        }
        if hides_later {
            let operands = [addend.unwrap_or(zero), importer.iota(keys, 0)?, importer.iota(queries, 1)?];
            // The last query sees all keys, even if there are more of them than queries.
            addend = Some(map(operands, DType::F32, |[addend, key, query]| {
                (key.le(query + self.past as f64) | query.eq(queries as f64 - 1.0)).select(addend, LATER)
            })?);
        }
        let Some(bias) = self.bias else { return Ok(addend) };
        let [samples, own_heads, rows, columns] = bias.like(self.q)?.dims()?;
        if ![1, batch].contains(&samples) || ![1, heads].contains(&own_heads) || [rows, columns] != [queries, keys] {
            fail!(Graph, "the bias is {}, but must be [{batch} or 1, {heads} or 1, {queries}, {keys}]", bias.ty());
        }
        addend.map_or(bias.widened(), |addend| addend.zip(bias, |addend, bias| addend + bias)).map(Some)
    }

    fn scale(&self, n: &Node<'a>) -> Result<f64> {
        let given = n.float("scale", 0.0)?;
        Ok(if given == 0.0 { (self.q.size(3) as f64).sqrt().recip() } else { given })
    }

    /// The result, as `[batch, queries, heads × width]`.
    fn attend(&self, n: &Node<'a>) -> Result<Tensor<'a>> {
        let Self { q, k, v, .. } = *self;
        let is_causal = n.flag("unidirectional", false)? && q.size(2) > 1;
        // The kernel skips later keys, which is right unless padding or a bias can sink the others as low.
        let is_exact = is_causal
            && self.past == 0
            && k.size(2) == q.size(2)
            && self.bias.is_none()
            && (self.mask.is_none() || filter_value(n)? > LATER / 2.0);
        let skips = is_exact || is_causal && self.is_cached;
        let masking = Masking {
            mask: self.addend(n, is_causal && !skips)?.map(|addend| addend.value),
            is_causal: skips,
            undefined: Undefined::Nan,
            round: Some(rounding(q)),
            ..Masking::default()
        };
        let scale = self.scale(n)? as f32;
        q.then(|graph, q| graph.attention([q, k.value, v.value], masking, Some(scale)))?.move_axis(1, 2)?.merge(2..4)
    }

    /// What the softmax is taken of.
    fn scores(&self, n: &Node<'a>) -> Result<Tensor<'a>> {
        let scale = self.scale(n)?;
        let scores = product(self.q, self.k.transpose()?)?.map(|score| score * scale)?;
        let addend = self.addend(n, n.flag("unidirectional", false)?)?;
        addend.map_or(Ok(scores), |addend| scores.zip(addend, |score, addend| score + addend))?.cast(self.q.dtype())
    }
}

/// What is added to the score of padding.
fn filter_value(n: &Node<'_>) -> Result<f64> {
    n.float("mask_filter_value", -10_000.0)
}

/// Rearranges `[batch, positions, heads × width]` as heads.
pub(super) fn into_heads(x: Tensor<'_>, heads: usize) -> Result<Tensor<'_>> {
    x.dims::<3>()?;
    x.divide(2, heads)?.move_axis(2, 1)
}

fn refuse_shared_buffer<T>() -> Result<T> {
    fail!(Graph, "a past that shares a buffer with the present is not supported: export the model with separate ones");
}

/// Projects its input to queries, keys and values in one product. Gives the result, and the keys and values stacked.
pub(super) fn attention<'a>(n: &Node<'a>) -> Result<Vec<Item>> {
    if n.flag("past_present_share_buffer", false)? || n.optional(6)?.is_some() {
        return refuse_shared_buffer();
    }
    let [x, weights] = n.alike()?;
    let heads = n.count("num_heads", None)?;
    let [batch, ..] = x.float()?.dims::<3>()?;
    let [_, columns] = weights.dims()?;
    let sizes = n.ints("qkv_hidden_sizes")?.filter(|sizes| !sizes.is_empty());
    let sizes = sizes.map_or(Ok(vec![columns / 3; 3]), |sizes| limits::sizes(&sizes))?;
    let key_columns = match sizes[..] {
        [q, k, v] if q == k && q + k + v == columns => k,
        _ => fail!(
            Graph,
            "the weights' {columns} columns cannot be cut into {sizes:?} for queries, keys of that size, and values"
        ),
    };
    let all = biased(product(x, weights)?, n.optional(2)?)?.cast(x.dtype())?;
    let mut q = into_heads(all.slice(2, 0..key_columns)?, heads)?;
    let mut k = into_heads(all.slice(2, key_columns..2 * key_columns)?, heads)?;
    let mut v = into_heads(all.slice(2, 2 * key_columns..columns)?, heads)?;

    let earlier = n.optional(4)?;
    let past = earlier.map_or(Ok(0), |earlier| earlier.dims::<5>().map(|shape| shape[3]))?;
    if n.flag("do_rotary", false)? {
        let [cos, sin] = rotary_tables(n, q, past)?;
        q = rotate(q, cos, sin, false)?;
        k = rotate(k, cos, sin, false)?;
    }
    if (earlier.is_some() || n.gives(1)) && k.size(3) != v.size(3) {
        fail!(Graph, "a past or a present needs keys and values of one size, but the sizes are {sizes:?}");
    }
    if let Some(earlier) = earlier {
        earlier.like(x)?.shaped(&[2, batch, heads, past, k.size(3)])?;
        k = n.importer.concat(&[earlier.at(0, 0)?, k], 2)?;
        v = n.importer.concat(&[earlier.at(0, 1)?, v], 2)?;
    }
    let y = Heads { q, k, v, past, is_cached: false, mask: n.optional(3)?, bias: n.optional(5)? }.attend(n)?;
    let present = if n.gives(1) { Item::Tensor(n.importer.stack(&[k, v], 0)?.value) } else { Item::Absent };
    Ok(vec![Item::Tensor(y.value), present])
}

/// The cosines and the sines by which `do_rotary` turns the queries, as GPT-NeoX does.
fn rotary_tables<'a>(n: &Node<'a>, q: Tensor<'a>, past: usize) -> Result<[Tensor<'a>; 2]> {
    let pairs = rotary_pairs(n, q)?;
    let table = |function: fn(f64) -> f64| {
        n.importer.float_table(q.dtype(), &[q.size(2), pairs], |index| {
            function((past + index / pairs) as f64 / ROTARY_BASE.powf((index % pairs) as f64 / pairs as f64))
        })
    };
    Ok([table(f64::cos)?, table(f64::sin)?])
}

/// How many pairs of each head's elements are turned.
fn rotary_pairs(n: &Node<'_>, x: Tensor<'_>) -> Result<usize> {
    let given = limits::size(n.int("rotary_embedding_dim", 0)?)?;
    let width = if given == 0 { x.size(3) } else { given };
    if width > x.size(3) || !width.is_multiple_of(2) {
        fail!(Graph, "it turns {width} elements, but that must be even and at most a head's {}", x.size(3));
    }
    Ok(width / 2)
}

/// The queries, the keys and the values of `MultiHeadAttention` as heads, with their biases.
fn projections<'a>(n: &Node<'a>) -> Result<[Tensor<'a>; 3]> {
    let heads = n.count("num_heads", None)?;
    let query = n.input(0)?.float()?;
    // From `[batch, positions, heads, parts, width]`.
    let unpacked = |packed: Tensor<'a>, parts: usize, part: usize| {
        let [batch, positions, _, _, width] = packed.dims()?;
        packed.shaped(&[batch, positions, heads, parts, width])?.at(3, part)?.move_axis(2, 1)
    };
    let mut biased_parts = 3;
    let mut parts = match (n.optional(1)?, n.optional(2)?) {
        (None, None) => [unpacked(query, 3, 0)?, unpacked(query, 3, 1)?, unpacked(query, 3, 2)?],
        (Some(packed), None) => [into_heads(query, heads)?, unpacked(packed, 2, 0)?, unpacked(packed, 2, 1)?],
        (Some(k), Some(v)) if k.rank() == 4 => {
            // These come from a cache, so their biases have been added before.
            biased_parts = 1;
            v.dims::<4>()?;
            [into_heads(query, heads)?, k, v]
        }
        (Some(k), Some(v)) => [into_heads(query, heads)?, into_heads(k, heads)?, into_heads(v, heads)?],
        (None, Some(_)) => fail!(Graph, "it has values, but no keys"),
    };
    if let Some(bias) = n.optional(3)? {
        bias.like(query)?.shaped(&[parts.iter().map(|part| heads.saturating_mul(part.size(3))).sum()])?;
        let mut start = 0;
        for part in &mut parts[..biased_parts] {
            // As rows, the sum can be the epilogue of the product that gave them.
            let rows = part.move_axis(1, 2)?.merge(2..4)?;
            let end = start + rows.size(2);
            *part = into_heads(biased(rows, Some(bias.slice(0, start..end)?))?.cast(rows.dtype())?, heads)?;
            start = end;
        }
    }
    Ok(parts)
}

/// Gives the result, the keys, the values and the scores.
fn multi_head_attention<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    if n.optional(8)?.or(n.optional(9)?).is_some() {
        return refuse_shared_buffer();
    }
    let [q, k, v] = projections(n)?;
    let mut heads = Heads { q, k, v, past: 0, is_cached: false, mask: n.optional(4)?, bias: n.optional(5)? };
    match (n.optional(6)?, n.optional(7)?) {
        (Some(past_keys), Some(past_values)) => {
            heads.past = past_keys.dims::<4>()?[2];
            heads.is_cached = past_keys.is_past();
            heads.k = n.importer.concat(&[past_keys, k], 2)?;
            heads.v = n.importer.concat(&[past_values, v], 2)?;
        }
        (None, None) => {}
        _ => fail!(Graph, "it must have both past keys and past values, or neither"),
    }
    let mut results = vec![heads.attend(n)?, heads.k, heads.v];
    if n.gives(3) {
        results.push(heads.scores(n)?);
    }
    Ok(results)
}

fn rotary_embedding<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let scale = n.float("scale", 1.0)?;
    if scale != 1.0 {
        fail!(Graph, "`scale` is {scale}, but only 1 is supported");
    }
    let input = n.input(0)?.float()?;
    let [rows, columns] = n.input(2)?.dims()?;
    let x = match limits::size(n.int("num_heads", 0)?)? {
        _ if input.rank() == 4 => input,
        0 if n.int("rotary_embedding_dim", 0)? != 0 => return Err(missing("num_heads")),
        // The tables then tell how wide a head is.
        0 => into_heads(input, input.dims::<3>()?[2].checked_div(2 * columns).unwrap_or(0))?,
        heads => into_heads(input, heads)?,
    };
    let [batch, _, length, _] = x.dims()?;
    let pairs = rotary_pairs(n, x)?;
    let given = n.input(1)?.integer()?;
    let positions = match given.rank() {
        // It is the position of the first token.
        0 | 1 => n.importer.iota(length, 0)?.zip(given.scalar()?, |step, first| step + first)?.unsqueeze(0)?,
        _ => given.shaped(&[batch, length])?,
    };
    let [cos, sin] =
        [2, 3].map(|index| look_up(n.input(index)?.like(x)?.shaped(&[rows, pairs])?, positions)?.unsqueeze(1));
    merge_heads(rotate(x, cos?, sin?, n.flag("interleaved", false)?)?, input)
}

/// T5's bias of the scores. Short distances have a bucket each, and longer ones share buckets on a logarithmic scale.
fn relative_position_bias<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let table = n.input(0)?.float()?;
    let [buckets, heads] = table.dims()?;
    let queries = limits::size(n.input(1)?.one_integer()?)?;
    let keys = limits::size(n.input(2)?.one_integer()?)?;
    let is_bidirectional = n.flag("is_bidirectional", false)?;
    let farthest = n.count("max_distance", None)?;
    let per_side = if is_bidirectional { buckets / 2 } else { buckets };
    let exact = per_side / 2;
    if exact == 0 || farthest <= exact {
        fail!(Graph, "{buckets} buckets cannot cover distances up to a `max_distance` of {farthest}");
    }
    let indices = n.importer.table(&[1, queries, keys], |position| {
        let query = position / keys;
        let key = position % keys;
        let distance = if is_bidirectional { query.abs_diff(key) } else { query.saturating_sub(key) };
        let share = (distance as f32 / exact as f32).ln() / (farthest as f32 / exact as f32).ln();
        let bucket = if distance < exact { distance } else { exact + (share * (per_side - exact) as f32) as usize };
        (bucket.min(per_side - 1) + if is_bidirectional && key > query { per_side } else { 0 }) as u32
    })?;
    // Despite its shape, the table holds the buckets of one head after those of another.
    table.reshape(&[heads, buckets])?.gather(1, indices)?.move_axis(1, 0)
}
