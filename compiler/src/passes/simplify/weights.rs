//! Rules that move work into invariant weights. The new weights are computed ahead of the runs, like the packed ones,
//! and again whenever the old ones change.

use tilewright_codelets::expr::{Binary, Builder, Expr, Id, Op, Unary};
use tilewright_runtime::DType;

use super::Site;
use super::term::Term;
use crate::graph::{Node, Type, Value, Values};
use crate::ops::conv::Pass;
use crate::ops::{Primitive, replaced};

/// Where the output channels are, in a product whose second input is invariant weights.
#[derive(Clone, Copy)]
struct Channels {
    /// The axis of the result's channels.
    of_result: usize,
    /// The axis of the weights that gives those.
    of_weights: usize,
}

fn channels(site: &Site<'_>, product: &Node) -> Option<Channels> {
    let weights = *product.inputs.get(1).filter(|&&weights| site.is_invariant(weights))?;
    let (round, channels) = match product.op.primitive()? {
        Primitive::Matmul { round } if site.graph.shape(weights).len() == 2 => {
            (round, Channels { of_result: site.graph.shape(product.outputs[0]).len() - 1, of_weights: 1 })
        }
        Primitive::Conv { pass: Pass::Forward, round, .. } => (round, Channels { of_result: 1, of_weights: 0 }),
        Primitive::Conv { pass: Pass::Input, round, shape } if shape.groups == 1 => {
            (round, Channels { of_result: 1, of_weights: 1 })
        }
        _ => return None,
    };
    // Scaled weights must neither leave the range of their type, nor be rounded where they were exact.
    let is_scalable = round == DType::F32 || round == DType::Bf16 && site.graph.dtype(weights) == DType::F32;
    is_scalable.then_some(channels)
}

/// What `operand` repeats, if that is one invariant float for each channel along `axis`, or one for all.
fn per_channel(site: &Site<'_>, operand: Value, axis: usize) -> Option<Value> {
    let rank = site.graph.shape(operand).len();
    let source = Term::new(site, operand).tensor()?;
    let Type { dtype, shape } = site.graph.ty(source);
    let is_along_axis = shape.iter().enumerate().all(|(own, &size)| size == 1 || own + rank - shape.len() == axis);
    (is_along_axis && dtype.is_float() && !dtype.is_wide() && site.is_invariant(source)).then_some(source)
}

/// A number of an expression, as a function of a product's sum `y`.
#[derive(Clone, Copy)]
enum Form {
    /// It does not depend on `y`.
    Fixed(Id),
    /// `y · scale + shift`, where a part that is missing changes nothing.
    Affine { scale: Option<Id>, shift: Option<Id> },
}

impl Form {
    fn plus(self, builder: &mut Builder, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Affine { scale, shift }, Self::Fixed(term)) | (Self::Fixed(term), Self::Affine { scale, shift }) => {
                let shift = shift.map_or(term, |shift| builder.binary(Binary::Add, shift, term));
                Some(Self::Affine { scale, shift: Some(shift) })
            }
            (Self::Fixed(a), Self::Fixed(b)) => Some(Self::Fixed(builder.binary(Binary::Add, a, b))),
            _ => None,
        }
    }

    /// Multiplied or divided by `other`.
    fn scaled(self, builder: &mut Builder, op: Binary, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Affine { scale, shift }, Self::Fixed(factor)) => {
                let scale = scale.unwrap_or_else(|| builder.constant(1.0));
                let [scale, shift] = [Some(scale), shift].map(|part| part.map(|part| builder.binary(op, part, factor)));
                Some(Self::Affine { scale, shift })
            }
            (Self::Fixed(_), Self::Affine { .. }) if op == Binary::Mul => other.scaled(builder, op, self),
            (Self::Fixed(a), Self::Fixed(b)) => Some(Self::Fixed(builder.binary(op, a, b))),
            _ => None,
        }
    }

    fn negated(self, builder: &mut Builder) -> Option<Self> {
        let minus_one = Self::Fixed(builder.constant(-1.0));
        self.scaled(builder, Binary::Mul, minus_one)
    }

    /// The one result of `expr`, unless that is not affine in `y`.
    fn of(builder: &mut Builder, expr: &Expr, inputs: &[Self]) -> Option<Self> {
        let mut forms: Vec<Self> = Vec::new();
        for node in &expr.nodes {
            let arguments: Vec<Self> = node.arguments.iter().map(|argument| forms[argument.0]).collect();
            let fixed = arguments.iter().map(|form| if let Self::Fixed(id) = form { Some(*id) } else { None });
            forms.push(match (&node.op, &arguments[..], fixed.collect::<Option<Vec<Id>>>()) {
                (Op::Integer(_), ..) => return None,
                (&Op::Input(input), ..) => inputs[input],
                (op, _, Some(ids)) => Self::Fixed(builder.push(op.clone(), &ids)),
                (Op::Binary(Binary::Add), &[a, b], _) => a.plus(builder, b)?,
                (Op::Binary(Binary::Sub), &[a, b], _) => b.negated(builder)?.plus(builder, a)?,
                (&Op::Binary(op @ (Binary::Mul | Binary::Div)), &[a, b], _) => a.scaled(builder, op, b)?,
                (Op::MulAdd, &[a, b, c], _) => a.scaled(builder, Binary::Mul, b)?.plus(builder, c)?,
                (Op::Unary(Unary::Neg), &[a], _) => a.negated(builder)?,
                _ => return None,
            });
        }
        let &[output] = &expr.outputs[..] else { return None };
        Some(forms[output.0])
    }
}

/// The one input of a map that changes between runs, if nothing else needs that.
fn varying_input(site: &Site<'_>, map: &Node) -> Option<Value> {
    let Primitive::Map(_) = map.op.primitive()? else { return None };
    let dtype = site.graph.dtype(*map.outputs.first()?);
    let varying: Values = map.inputs.iter().copied().filter(|&input| !site.is_invariant(input)).collect();
    let &[input] = &varying[..] else { return None };
    (matches!(dtype, DType::F32 | DType::F16 | DType::Bf16) && site.frees(input)).then_some(input)
}

/// `(product(x, w) + bias) · scale + shift` is `product(x, w · scale) + (bias · scale + shift)`, where all but `x` are
/// invariant and the same in a channel. A batch norm in inference is such. What remains is added in the registers.
pub fn fold_scale(site: &mut Site<'_>) -> Option<Value> {
    // The maps after the product, each with its input that comes from the product. The first of two adds a bias.
    let mut maps = vec![(site.node.clone(), varying_input(site, &site.node)?)];
    let mut product = site.producer(maps[0].1)?;
    if let Some(sums) = varying_input(site, product) {
        maps.insert(0, (product.clone(), sums));
        product = site.producer(sums)?;
    }
    let channels = channels(site, product)?;
    let product = product.clone();

    let mut builder = Builder::default();
    let mut operands = Vec::new();
    let mut form = Form::Affine { scale: None, shift: None };
    for (map, varying) in &maps {
        let mut inputs = Vec::new();
        for input in &map.inputs {
            if input == varying {
                inputs.push(form);
            } else {
                inputs.push(Form::Fixed(builder.input(operands.len(), DType::F32)));
                operands.push(per_channel(site, *input, channels.of_result)?);
            }
        }
        let Primitive::Map(expr) = map.op.primitive()? else { return None };
        form = Form::of(&mut builder, expr, &inputs)?;
    }
    let Form::Affine { scale, shift } = form else { return None };
    // One number alone is applied in the registers as it is, and is not worth a second copy of the weights.
    let has_channels = |map: &Node| {
        let sources = map.inputs.iter().filter_map(|&input| per_channel(site, input, channels.of_result));
        sources.into_iter().any(|source| site.graph.ty(source).elements() > 1)
    };
    let is_gain = (scale.is_some() || maps.len() == 2) && maps.iter().any(|(map, _)| has_channels(map));
    is_gain.then_some(())?;

    let Type { dtype, shape } = site.graph.ty(site.value()).clone();
    let graph = &mut *site.graph;
    let mut vectors = Vec::new();
    for operand in operands {
        let count = graph.ty(operand).elements();
        vectors.push(graph.reshape(operand, &[count]).ok()?);
    }
    let mut along = |id: Id, axis: usize, rank: usize| {
        let expr = builder.finish(&[id]);
        let vector = graph.map_one(&vectors, DType::F32, |builder, inputs| builder.inline(&expr, inputs)[0]).ok()?;
        let count = graph.ty(vector).elements();
        graph.reshape(vector, &replaced(&vec![1; rank], axis, count)).ok()
    };
    let [x, mut weights] = [0, 1].map(|index| product.inputs[index]);
    let weights_rank = if let Some(Primitive::Matmul { .. }) = product.op.primitive() { 2 } else { shape.len() };
    let scale = scale.map_or(Some(None), |scale| along(scale, channels.of_weights, weights_rank).map(Some))?;
    let shift = shift.map_or(Some(None), |shift| along(shift, channels.of_result, shape.len()).map(Some))?;
    if let Some(scale) = scale {
        weights = graph.binary(Binary::Mul, weights, scale).ok()?;
    }
    let sums_type = Type::new(if shift.is_some() { DType::F32 } else { dtype }, &shape);
    let sums = graph.add_as(&product, product.op.clone(), &[x, weights], vec![sums_type]).ok()?[0];
    let Some(shift) = shift else { return Some(sums) };
    graph.map_one(&[sums, shift], dtype, |builder, x| builder.binary(Binary::Add, x[0], x[1])).ok()
}

/// One of several products of one input.
struct Sibling {
    weights: Value,
    bias: Option<Value>,
    sums: Value,
    /// The sums after their bias.
    result: Value,
}

/// `node` as a sibling of the site's product. Its result must be read through views only, or it would lose its epilogue.
fn sibling(site: &Site<'_>, node: &Node) -> Option<Sibling> {
    let walk = site.walk.as_ref()?;
    let is_alike = node.block == site.node.block && node.op.equals(&*site.node.op);
    let sums =
        *node.outputs.first().filter(|&&sums| is_alike && site.graph.dtype(sums) == site.graph.dtype(site.value()))?;
    let weights = walk.current(node.inputs[1]);
    if !site.is_invariant(weights) || site.graph.shape(weights).len() != 2 {
        return None;
    }
    let mut sibling = Sibling { weights, bias: None, sums, result: sums };
    if let [add] = walk.users(sums).collect::<Vec<_>>()[..]
        && let (Some(Primitive::Map(expr)), &[first, second], &[result]) =
            (add.op.primitive(), &add.inputs[..], &add.outputs[..])
        && expr.nodes.len() == 3
        && expr.output(0).op == Op::Binary(Binary::Add)
        && add.block == node.block
        && !walk.is_exported(sums)
    {
        let bias = walk.current(if first == sums { second } else { first });
        sibling.bias = Some(per_channel(site, bias, site.graph.shape(sums).len() - 1)?);
        sibling.result = result;
    }
    let is_viewed = !walk.is_exported(sibling.result) && walk.users(sibling.result).all(|user| user.op.is_view());
    let is_merged = walk.current(sibling.result) != sibling.result;
    (is_viewed && !is_merged).then_some(sibling)
}

/// `x a`, `x b` and `x c` are the columns of `x [a b c]`, with their biases joined alike. The queries, keys and values of
/// attention are such. The input is then read once, and the tiles share one larger product.
pub fn merge_products(site: &mut Site<'_>) -> Option<Value> {
    let Primitive::Matmul { round } = site.node.op.primitive()? else { return None };
    let x = Some(site.node.inputs[0]).filter(|&x| !site.graph.is_variable(x) && !site.is_invariant(x))?;
    let own = sibling(site, &site.node)?;
    let walk = site.walk.as_ref()?;
    let kind = |sibling: &Sibling| [sibling.weights, sibling.result].map(|value| site.graph.dtype(value));
    let readers = walk.remaining_users(x).filter(|node| walk.current(node.inputs[0]) == x);
    let siblings: Vec<Sibling> =
        readers.filter_map(|node| sibling(site, node)).filter(|other| kind(other) == kind(&own)).collect();
    if siblings.len() < 2 {
        return None;
    }

    let graph = &mut *site.graph;
    let weights = graph.concat(&Vec::from_iter(siblings.iter().map(|sibling| sibling.weights)), 1).ok()?;
    let mut all = graph.matmul(x, weights, round, graph.dtype(own.sums)).ok()?;
    let axis = graph.shape(all).len() - 1;
    if siblings.iter().any(|sibling| sibling.bias.is_some()) {
        let mut biases = Vec::new();
        for Sibling { bias, weights, .. } in &siblings {
            // Adding -0 changes no number, not even a zero.
            let bias = bias.map_or_else(|| graph.fill(Op::Constant((-0f32).to_bits()), DType::F32, &[]), Ok).ok()?;
            let row =
                graph.reshape(bias, &[graph.ty(bias).elements()]).and_then(|row| graph.cast(row, DType::F32)).ok()?;
            biases.push(graph.broadcast(row, &[graph.shape(*weights)[1]]).ok()?);
        }
        let bias = graph.concat(&biases, 0).ok()?;
        all = graph
            .map_one(&[all, bias], graph.dtype(own.result), |builder, x| builder.binary(Binary::Add, x[0], x[1]))
            .ok()?;
    }
    let mut start = 0;
    let mut parts = Vec::new();
    for sibling in &siblings {
        let end = start + graph.shape(sibling.weights)[1];
        parts.push(graph.slice(all, axis, start..end).ok()?);
        start = end;
    }

    // The sums before a bias lose their only user, so they stay as they are until they are pruned.
    let walk = site.walk.as_mut()?;
    siblings.iter().zip(parts).for_each(|(sibling, part)| walk.replace(sibling.result, part));
    Some(walk.current(own.sums))
}
