//! `GroupQueryAttention`: causal attention with grouped keys, in which each sequence has a past of its own length.

use tilewright_compiler::ops::attention::Masking;

use super::attention::into_heads;
use super::norm::look_up;
use crate::import::ops::attention::rotate;
use crate::import::ops::prelude::*;
use crate::import::ops::product::{product, rounding};
use crate::import::ops::reduce::softmax;

table! {
    n;
    "GroupQueryAttention" => group_query_attention(n),
}

/// The queries, the keys and the values as heads. All three may be packed into the first input.
fn heads<'a>(n: &Node<'a>) -> Result<[Tensor<'a>; 3]> {
    let [heads, groups] = [n.count("num_heads", None)?, n.count("kv_num_heads", None)?];
    if !heads.is_multiple_of(groups) {
        fail!(Graph, "{heads} heads cannot share {groups} evenly");
    }
    let first = n.input(0)?.float()?;
    match (n.optional(1)?, n.optional(2)?) {
        (Some(k), Some(v)) => {
            Ok([into_heads(first, heads)?, into_heads(k.like(first)?, groups)?, into_heads(v.like(first)?, groups)?])
        }
        (None, None) => {
            let all = into_heads(first, heads + 2 * groups)?;
            Ok([
                all.slice(1, 0..heads)?,
                all.slice(1, heads..heads + groups)?,
                all.slice(1, heads + groups..heads + 2 * groups)?,
            ])
        }
        _ => fail!(Graph, "it must have both keys and values, or neither"),
    }
}

/// So many `rows` for each sequence: those of `past` up to its start, then the `new` ones, and then zeros.
fn present<'a>(past: Option<Tensor<'a>>, new: Tensor<'a>, starts: Tensor<'a>, rows: usize) -> Result<Tensor<'a>> {
    let importer = new.importer;
    let [batch, groups, count, width] = new.dims()?;
    let held = past.map_or(0, |past| past.size(2));
    let zeros = importer.full(new.dtype(), &[batch, groups, 1, width], 0.0)?;
    let all = importer.concat(&Vec::from_iter(past.into_iter().chain([new, zeros])), 2)?;
    let operands =
        [importer.iota(batch * groups, 1)?.reshape(&[batch, groups, 1])?, importer.iota(rows, 0)?, starts.along(0, 3)?];
    let picks = map(operands, DType::I64, |[head, row, start]| {
        let [held, count] = [held, count].map(|size| size as f64);
        let is_old = row.lt(start) & row.lt(held);
        let is_new = row.ge(start) & row.lt(start + count);
        head * (held + count + 1.0) + is_old.select(row, is_new.select(row - start + held, held + count))
    })?;
    all.merge(0..3)?.gather(0, picks)
}

/// The softmax of capped scores, or one that shares its weight with a sink. The kernel has neither.
fn by_formula<'a>(
    n: &Node<'a>,
    [q, k, v]: [Tensor<'a>; 3],
    starts: Tensor<'a>,
    lengths: Tensor<'a>,
    masking: Masking,
    scale: f64,
) -> Result<Tensor<'a>> {
    let importer = n.importer;
    let [batch, heads, queries, _] = q.dims()?;
    let keys = k.size(2);
    let [k, v] = [k, v].map(|grouped| grouped.repeat_each(1, heads / grouped.size(1)));
    let cap = n.float("softcap", 0.0)?;
    let mut scores = product(q, k?.transpose()?)?
        .map(|score| if cap > 0.0 { (score * scale / cap).tanh() * cap } else { score * scale })?;
    if let Some(bias) = masking.mask {
        scores = scores.zip(importer.tensor(bias), |score, bias| score + bias)?;
    }
    let operands = [importer.iota(keys, 0)?, importer.iota(queries, 1)?, starts.along(0, 4)?, lengths.along(0, 4)?];
    let seen = map(operands, DType::Bool, |[key, query, start, length]| {
        let distance = start + query - key;
        let is_near = masking.window.map_or(key.lt(length), |window| key.lt(length) & distance.lt(window as f64));
        if masking.is_causal { is_near & distance.ge(0.0) } else { is_near }
    })?;
    scores = scores.zip(seen, |score, seen| seen.select(score, f64::NEG_INFINITY))?;
    let sink = match n.optional(11)? {
        Some(sinks) => sinks.shaped(&[heads])?.cast(scores.dtype())?.along(0, 3)?,
        None => importer.full(
            scores.dtype(),
            &[],
            if n.int("smooth_softmax", 0)? == 1 { 0.0 } else { f64::NEG_INFINITY },
        )?,
    };
    let with_sink = importer.concat(&[scores, sink.broadcast(&[batch, heads, queries, 1])?], 3)?;
    product(softmax(with_sink, 3, false)?.slice(3, 0..keys)?, v?.cast(scores.dtype())?)?.cast(q.dtype())
}

/// Gives the result, the keys and the values.
fn group_query_attention<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let importer = n.importer;
    let [mut q, mut k, v] = heads(n)?;
    let [batch, _, count, _] = q.dims()?;
    let lengths = n.input(5)?.integer()?.reshape(&[batch])?.cast(DType::I64)?.map(|last| last + 1.0)?;
    // A first prompt may be padded at its end, and is then longer than its sequence.
    let starts = lengths.map(|length| length.gt(count as f64).select(length - count as f64, 0.0))?;
    if n.flag("do_rotary", false)? {
        let positions = match n.optional(9)? {
            Some(given) => given.integer()?.dims::<2>().and(given.slice(1, 0..count))?,
            None => starts.unsqueeze(1)?.zip(importer.iota(count, 0)?, |start, row| start + row)?,
        };
        let [cos, sin] = [7, 8].map(|index| look_up(n.input(index)?.like(q)?, positions)?.unsqueeze(1));
        let (cos, sin, is_interleaved) = (cos?, sin?, n.flag("rotary_interleaved", false)?);
        q = rotate(q, cos, sin, is_interleaved)?;
        k = rotate(k, cos, sin, is_interleaved)?;
    }

    let pasts = [n.optional(3)?, n.optional(4)?];
    let (k, v) = match pasts {
        [Some(keys), Some(values)] if keys.is_past() => {
            (importer.concat(&[keys, k], 2)?, importer.concat(&[values, v], 2)?)
        }
        [Some(_), None] | [None, Some(_)] => fail!(Graph, "it must have both past keys and past values, or neither"),
        _ => {
            let held = pasts[0].map_or(Ok(0), |past| past.dims::<4>().map(|shape| shape[2]))?;
            let rows = limits::size(n.input(6)?.one_integer()?)?.max(held);
            (present(pasts[0], k, starts, rows)?, present(pasts[1], v, starts, rows)?)
        }
    };
    let bias = n
        .optional(10)?
        .map(|bias| bias.dims::<4>().and(bias.pad_with(3, [0, k.size(2).saturating_sub(bias.size(3))], 0.0)));
    let masking = Masking {
        mask: bias.transpose()?.map(|bias| bias.value),
        is_causal: n.flag("causal", true)?,
        window: usize::try_from(n.int("local_window_size", -1)?).ok(),
        live: Some(starts.then(|graph, starts| graph.live_lengths(starts, lengths.value, batch))?.value),
        round: Some(rounding(q)),
        ..Masking::default()
    };
    let scale = Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0).unwrap_or((q.size(3) as f64).sqrt().recip());
    let heads = if n.float("softcap", 0.0)? > 0.0 || n.int("smooth_softmax", 0)? == 1 || n.optional(11)?.is_some() {
        by_formula(n, [q, k, v], starts, lengths, masking, scale)?
    } else {
        q.then(|graph, q| graph.attention([q, k.value, v.value], masking, Some(scale as f32)))?
    };
    Ok(vec![heads.move_axis(1, 2)?.merge(2..4)?, k, v])
}
