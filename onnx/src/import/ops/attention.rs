//! Attention, and what goes with it.

use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::attention::Masking;

use super::control::scan;
use super::prelude::*;
use super::product::{product, rounding};
use super::reduce::{extreme, softmax};

table! {
    n;
    "Attention" => attention(n),
    "RotaryEmbedding" => rotary(n),
    "LinearAttention" => linear_attention(n),
}

/// Rearranges `x` as `[batch, heads, positions, width]`. If it has rank 3, the attribute `count` gives its heads.
fn split_heads<'a>(n: &Node<'a>, x: Tensor<'a>, count: &str) -> Result<Tensor<'a>> {
    let x = if x.float()?.rank() == 3 { x.divide(2, n.count(count, None)?)?.move_axis(2, 1)? } else { x };
    x.dims::<4>().map(|_| x)
}

/// The reverse of [`split_heads`], for what had the rank of `original`.
pub(super) fn merge_heads<'a>(x: Tensor<'a>, original: Tensor<'a>) -> Result<Tensor<'a>> {
    if original.rank() == 3 { x.move_axis(1, 2)?.merge(2..4) } else { Ok(x) }
}

/// Repeats each head along `axis` until there are `heads`, as grouped-query attention needs.
fn repeat_heads(x: Tensor<'_>, axis: usize, heads: usize) -> Result<Tensor<'_>> {
    if x.size(axis) == 0 || !heads.is_multiple_of(x.size(axis)) {
        fail!(Graph, "{heads} heads cannot share {} evenly", x.size(axis));
    }
    x.repeat_each(axis, heads / x.size(axis))
}

/// The numbers of positions in an attention.
#[derive(Clone, Copy)]
struct Positions {
    queries: usize,
    keys: usize,
    /// How many of the keys come before the first query.
    past: usize,
}

/// How far a query sees, to earlier and to later keys.
type Reach = [Option<usize>; 2];

/// What is added to the scores for the mask, the lengths and the windows.
fn bias<'a>(
    n: &Node<'a>,
    dtype: DType,
    Positions { queries, keys, past }: Positions,
    reach: Reach,
) -> Result<Option<Tensor<'a>>> {
    let importer = n.importer;
    let mut terms = Vec::new();
    let as_bias = |allowed: Tensor<'a>| {
        map([importer.full(dtype, &[], 0.0)?, allowed], dtype, |[zero, allowed]| {
            allowed.select(zero, f64::NEG_INFINITY)
        })
    };
    if let Some(mask) = n.optional(3)? {
        let term = if mask.dtype() == DType::Bool { as_bias(mask)? } else { mask.cast(dtype)? };
        let last = term.at_least(1)?.rank() - 1;
        let lacking = if n.opset < 24 { 0 } else { keys.saturating_sub(term.size(last)) };
        terms.push(term.pad_with(last, [0, lacking], f64::NEG_INFINITY)?);
    }
    let key = importer.iota(keys, 0)?;
    let mut offset = importer.full(DType::I64, &[], past as f64)?;
    if let Some(lengths) = n.optional(6)? {
        let lengths = lengths.integer()?.along(0, 4)?;
        terms.push(as_bias(map([key, lengths], DType::Bool, |[key, length]| key.lt(length))?)?);
        offset = if n.optional(4)?.is_none() { lengths.map(|length| length - queries as f64)? } else { offset };
    }
    if reach != [None; 2] {
        let [left, right] = reach.map(|size| size.map_or(f64::from(u32::MAX) * 2.0, |size| size as f64));
        terms.push(as_bias(map([key, importer.iota(queries, 1)?, offset], DType::Bool, |[key, query, offset]| {
            let distance = key - query - offset;
            distance.le(right) & distance.ge(-left)
        })?)?);
    }
    terms.pop().map(|last| terms.into_iter().try_fold(last, |total, term| total.zip(term, |a, b| a + b))).transpose()
}

fn attention<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let q = split_heads(n, n.input(0)?, "q_num_heads")?;
    let [k, v] = [1, 2].map(|index| {
        let new = split_heads(n, n.input(index)?, "kv_num_heads")?;
        n.optional(index + 3)?.map_or(Ok(new), |past| n.importer.concat(&[past, new], 2))
    });
    let present_k = k?.like(q)?;
    let present_v = v?;
    let past = n.optional(4)?.map_or(0, |past| past.size(2));
    let dtype = computed(q.dtype());
    let scale = n.maybe_float("scale")?.unwrap_or((q.size(3) as f64).sqrt().recip());
    let cap = n.float("softcap", 0.0)?;
    let sizes = Positions { queries: q.size(2), keys: present_k.size(2), past };
    let window = |name: &str| n.int(name, -1).map(|size| u32::try_from(size).ok().map(|size| size as usize));
    let reach =
        [window("left_window_size")?, if n.flag("is_causal", false)? { Some(0) } else { window("right_window_size")? }];
    let is_cached = n.optional(4)?.is_some_and(Tensor::is_past);
    if is_common_float(q.dtype())
        && present_v.dtype() == q.dtype()
        && cap == 0.0
        && !n.gives(3)
        && q.elements() * present_k.elements() * present_v.elements() > 0
        && (!is_cached || matches!(reach[1], None | Some(0)))
    {
        // The kernel knows the positions if there is no past, or if a cache holds it.
        let skips = is_cached || reach[1] == Some(0) && n.inputs.iter().skip(3).all(|input| *input == Item::Absent);
        let masking = Masking {
            mask: bias(n, dtype, sizes, if skips { [None; 2] } else { reach })?.map(|bias| bias.value),
            is_causal: skips && reach[1] == Some(0),
            window: reach[0].filter(|_| skips).map(|size| size + 1),
            round: Some(rounding(q)),
            ..Masking::default()
        };
        let operands = [q, present_k, present_v].map(|side| side.value);
        let y = n.importer.build(|graph| graph.attention(operands, masking, Some(scale as f32)))?;
        return Ok(vec![merge_heads(y, n.input(0)?)?, present_k, present_v]);
    }
    let k = repeat_heads(present_k, 1, q.size(1))?;
    let v = repeat_heads(present_v, 1, q.size(1))?;
    let scores = product(q, k.transpose()?)?.map(|score| score * scale)?;
    let capped = if cap == 0.0 { scores } else { scores.map(|score| (score / cap).tanh() * cap)? };
    let masked = bias(n, dtype, sizes, reach)?
        .map_or(Ok(capped), |bias| capped.zip(bias.broadcast(&capped.shape())?, |score, bias| score + bias))?;
    // A query that sees no key gets zeros, and the softmax never sees its scores, which would give NaN gradients.
    let sees = map([extreme(masked, Reduction::Max, &[3])?], DType::Bool, |[most]| !most.eq(f64::NEG_INFINITY))?;
    let seen = |x: Tensor<'a>| x.zip(sees, |x, sees| sees.select(x, 0.0));
    let weights = seen(softmax(seen(masked)?, 3, false)?)?;
    let y = merge_heads(product(weights, v.cast(dtype)?)?.cast(q.dtype())?, n.input(0)?)?;
    let shown =
        [scores, capped, masked, weights][position("qk_matmul_output_mode", n.int("qk_matmul_output_mode", 0)?, 4)?];
    Ok(vec![y, present_k, present_v, shown.cast(q.dtype())?])
}

fn rotary<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = split_heads(n, n.input(0)?, "num_heads")?;
    let is_interleaved = n.flag("interleaved", false)?;
    let width = Some(limits::size(n.int("rotary_embedding_dim", 0)?)?).filter(|&width| width > 0).unwrap_or(x.size(3));
    if !width.is_multiple_of(2) {
        fail!(Graph, "it turns {width} elements of each head, but that must be an even number");
    }
    let [cos, sin] = [1, 2].map(|index| {
        let table = n.input(index)?.like(x)?;
        n.optional(3)?.map_or(Ok(table), |positions| table.gather(0, positions))?.unsqueeze(1)?.broadcast(&[
            x.size(0),
            1,
            x.size(2),
            width / 2,
        ])
    });
    merge_heads(rotate(x, cos?, sin?, is_interleaved)?, n.input(0)?)
}

/// Turns as many pairs at the start of each head as `cos` and `sin` have columns. A pair is two neighbours if it
/// `is_interleaved`, and otherwise an element from each half.
pub(super) fn rotate<'a>(x: Tensor<'a>, cos: Tensor<'a>, sin: Tensor<'a>, is_interleaved: bool) -> Result<Tensor<'a>> {
    let importer = x.importer;
    let count = cos.size(cos.rank() - 1);
    if !is_interleaved
        && !importer.settings.has_gradients
        && is_common_float(x.dtype())
        && (cos.rank() < 3 || cos.size(cos.rank() - 3) == 1)
    {
        let angles = |table: Tensor<'a>| table.widened()?.broadcast(&[x.size(0), 1, x.size(2), count])?.at(1, 0);
        let (cos, sin) = (angles(cos)?, angles(sin)?);
        return x.then(|graph, x| graph.rotary(x, cos.value, sin.value));
    }
    let (axis, parts) = if is_interleaved { (4, [count, 2]) } else { (3, [2, count]) };
    let pairs = x.slice(3, 0..2 * count)?.regroup(3..4, &parts)?;
    let inputs = [pairs.at(axis, 0)?, pairs.at(axis, 1)?, cos, sin];
    let turned = [
        map(inputs, x.dtype(), |[a, b, cos, sin]| a * cos - b * sin)?,
        map(inputs, x.dtype(), |[a, b, cos, sin]| a * sin + b * cos)?,
    ];
    importer.concat(&[importer.stack(&turned, axis)?.merge(3..5)?, x.slice(3, 2 * count..x.size(3))?], 3)
}

fn linear_attention<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let query_heads = n.count("q_num_heads", None)?;
    let key_heads = n.count("kv_num_heads", None)?;
    let heads = if n.int("v_num_heads", 0)? == 0 { key_heads } else { n.count("v_num_heads", None)? };
    // As `[steps, batch, heads, 1, width]`.
    let rows = |x: Tensor<'a>, heads: usize| {
        x.dims::<3>().and(x.float())?.cast(DType::F32)?.move_axis(1, 0)?.divide(2, heads)?.unsqueeze(3)
    };
    let query = n.input(0)?;
    let outputs = query_heads.max(heads);
    let q = repeat_heads(rows(query, query_heads)?, 2, outputs)?;
    let k = repeat_heads(rows(n.input(1)?, key_heads)?, 2, heads)?;
    let v = rows(n.input(2)?, heads)?;
    let rule = n.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let is_gated = rule.starts_with("gated");
    let is_delta = rule.ends_with("delta");
    let decay = if is_gated { rows(n.input(4)?, heads)?.map(|decay| decay.exp())?.transpose()? } else { k };
    let rate = if is_delta { n.input(5).and_then(|rate| rows(rate, rate.dims::<3>()?[2]))? } else { k };
    let past = n.optional(3)?;
    let shape = [q.size(1), heads, k.size(4), v.size(4)];
    let first =
        past.map_or_else(|| n.importer.full(DType::F32, &shape, 0.0), |past| past.shaped(&shape)?.cast(DType::F32))?;
    let scale = Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0).unwrap_or((k.size(4) as f64).sqrt().recip());
    let [last, all] = scan(n.importer, &[first], &[q, k, v, decay, rate], None, false, |states, step| {
        let [q, k, v, decay, rate] = [0, 1, 2, 3, 4].map(|index| step[index]);
        let kept = if is_gated { states[0].zip(decay, |state, decay| state * decay)? } else { states[0] };
        let change = if is_delta {
            map([v, product(k, kept)?, rate], DType::F32, |[v, seen, rate]| (v - seen) * rate)?
        } else {
            v
        };
        let state = map([kept, k.transpose()?, change], DType::F32, |[kept, k, change]| kept + k * change)?;
        Ok([vec![state], vec![product(q, repeat_heads(state, 1, outputs)?)?.map(|output| output * scale)?, state]])
    })?;
    let state_type = past.unwrap_or(query).dtype();
    Ok(vec![
        all[0].merge(2..5)?.move_axis(0, 1)?.cast(query.dtype())?,
        last[0].cast(state_type)?,
        all[1].move_axis(0, 1)?.cast(state_type)?,
    ])
}
