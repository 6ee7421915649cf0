//! Rounds a float model's weights, and measures what that costs.

use std::collections::{HashMap, HashSet};
use std::fmt;

use tilewright_codelets::quantise::Bits;
use tilewright_compiler::Rounding;
use tilewright_dsl::Quantisation;
use tilewright_dsl::interop::Selection;
use tilewright_runtime::{DType, Result, zeroed_vec};
use tilewright_session::serving::Outputs;

use crate::export::{int, ints};
use crate::tensor::{Data, code};
use crate::weights::Weights;
use crate::{Model, proto};

/// The operator that gives the floats of rounded weights. Its domain is [`proto::OWN`].
pub const ROUNDED_WEIGHTS: &str = "RoundedWeights";

/// A node that reads rounded weights.
struct Layer {
    /// Its position in the float model.
    node: usize,
    /// Which of its inputs the weights are, and the name of what replaces them.
    input: usize,
    rounded: String,
}

/// The rounded weights of a model.
pub struct Rounded<'a> {
    model: &'a Model,
    layers: Vec<Layer>,
    nodes: Vec<proto::Node>,
    initializers: Vec<proto::Tensor>,
}

/// Which input of `node` may be weights, and whether those have a column for each output and not a row.
fn weights_input(node: &proto::Node) -> Option<(usize, bool)> {
    let attribute = |name: &str| node.attributes.iter().find(|own| own.name == name).map_or(0, proto::Attribute::int);
    match (proto::is_default(&node.domain), node.domain == proto::MICROSOFT, &*node.op) {
        (true, _, "MatMul" | "Gemm") | (_, true, "FusedMatMul" | "FusedGemm" | "Attention") => {
            Some((1, attribute("transB") == 0))
        }
        (true, _, "Conv") | (_, true, "FusedConv") => Some((1, false)),
        (true, _, "Gather") if attribute("axis") == 0 => Some((0, false)),
        (_, true, "EmbedLayerNormalization") => Some((2, false)),
        _ => None,
    }
}

fn layer_name(node: &proto::Node) -> &str {
    if node.name.is_empty() { node.outputs.first().map_or("", String::as_str) } else { &node.name }
}

impl<'a> Rounded<'a> {
    /// Rounds the weights of the main graph's products and tables. `replaced` stand in for the model's own.
    pub fn new(model: &'a Model, replaced: &Weights, quantisation: &Quantisation) -> Result<Self> {
        let graph = model.graph();
        let names: HashSet<&str> = model.weights().collect();
        let floats = graph.initializers.iter().filter(|tensor| names.contains(&*tensor.name));
        let floats: HashMap<&str, &proto::Tensor> = floats.map(|tensor| (&*tensor.name, tensor)).collect();
        // A language model's head is often its table of embeddings, transposed.
        let swaps =
            |node: &&proto::Node| node.op == "Transpose" && node.attributes.iter().all(|perm| perm.ints == [1, 0]);
        let sources = graph.nodes.iter().filter(swaps).filter_map(|node| node.outputs.first().zip(node.inputs.first()));
        let transposed: HashMap<&String, &String> = sources.collect();

        let mut selection = Selection::new(quantisation);
        let mut rounded = Self { model, layers: Vec::new(), nodes: Vec::new(), initializers: Vec::new() };
        let mut made = HashSet::new();
        for (position, node) in graph.nodes.iter().enumerate() {
            let Some((input, by_columns)) = weights_input(node) else { continue };
            let Some(read) = node.inputs.get(input) else { continue };
            let source = transposed.get(read).copied();
            let Some(tensor) = floats.get(&**source.unwrap_or(read)) else { continue };
            let (ty, contents) = replaced.of(tensor)?;
            if ty.shape.len() != 2 && (source.is_some() || !node.op.ends_with("Conv")) {
                continue;
            }
            let is_swapped = by_columns != source.is_some();
            let shape = if is_swapped { vec![ty.shape[1], ty.shape[0]] } else { ty.shape.clone() };
            let Some(bits) = selection.bits(&[layer_name(node), &tensor.name], &shape) else { continue };

            let stored = format!("{}.{}", tensor.name, if is_swapped { "columns" } else { "rows" });
            let inputs = ["codes", "scales"].map(|part| format!("{stored}.{part}"));
            let dtype = ty.dtype;
            if made.insert(stored.clone()) {
                let parts = round(Data { ty, contents }, is_swapped, &shape, bits);
                let parts = parts.map_err(|error| error.about(format_args!("`{}`", tensor.name.escape_debug())))?;
                rounded.initializers.extend(parts.into_iter().zip(&inputs).map(|(data, name)| data.into_proto(name)));
            }
            let output = format!("{stored}.{position}");
            rounded.nodes.push(proto::Node {
                op: ROUNDED_WEIGHTS.into(),
                domain: proto::OWN.into(),
                name: tensor.name.clone(),
                inputs: inputs.into(),
                outputs: vec![output.clone()],
                attributes: vec![
                    int("bits", if bits == Bits::Four { 4 } else { 8 }),
                    int("rotated", usize::from(bits == Bits::Rotated)),
                    ints("shape", shape),
                    int("to", code(dtype) as usize),
                    int("transposed", usize::from(by_columns)),
                ],
                ..proto::Node::default()
            });
            rounded.layers.push(Layer { node: position, input, rounded: output });
        }
        selection.check().map(|()| rounded)
    }

    /// The model with these weights beside its own, after `change`.
    fn extended(&self, change: impl FnOnce(&mut proto::Graph)) -> Model {
        let mut graph = self.model.graph().clone();
        graph.initializers.extend(self.initializers.iter().cloned());
        graph.nodes.extend(self.nodes.iter().cloned());
        change(&mut graph);
        self.model.with_graph(graph)
    }

    /// The model whose layers read these weights. It lacks the floats that nothing else needs for `outputs`.
    pub fn model(&self, outputs: &[&str]) -> Model {
        self.extended(|graph| {
            let mut unread = HashSet::new();
            for Layer { node, input, rounded } in &self.layers {
                unread.insert(std::mem::replace(&mut graph.nodes[*node].inputs[*input], rounded.clone()));
            }
            // A transpose between the weights and their layer goes first, and then the weights.
            for _ in 0..2 {
                let mut pending = Vec::from_iter(&graph.nodes);
                while let Some(node) = pending.pop() {
                    node.inputs.iter().for_each(|name| _ = unread.remove(name));
                    for inner in node.graphs() {
                        inner.outputs.iter().for_each(|output| _ = unread.remove(&output.name));
                        pending.extend(&inner.nodes);
                    }
                }
                outputs.iter().for_each(|name| _ = unread.remove(*name));
                graph.initializers.retain(|tensor| !unread.contains(&tensor.name));
                graph.inputs.retain(|input| !unread.contains(&input.name));
                let dropped =
                    graph.nodes.extract_if(.., |node| node.outputs.first().is_some_and(|name| unread.contains(name)));
                unread = dropped.flat_map(|node| node.inputs).collect();
            }
        })
    }

    /// The float model, in which each layer is also computed with its rounded weights. With it come each layer's name
    /// and two tensors: the sum of the squares of the difference, and that of the float result.
    pub fn compared(&self) -> (Model, Vec<(String, [String; 2])>) {
        let mut layers = Vec::new();
        let model = self.extended(|graph| {
            for Layer { node, input, rounded } in &self.layers {
                let mut twin = graph.nodes[*node].clone();
                let name = layer_name(&twin).to_string();
                twin.inputs[*input].clone_from(rounded);
                let Some(exact) = twin.outputs.first().cloned() else { continue };
                twin.outputs = vec![format!("{rounded}.result")];
                let results = [exact, twin.outputs[0].clone()];
                graph.nodes.push(twin);
                let mut add = |op: &str, inputs: &[&String], attributes| {
                    let output = format!("{rounded}.{}", graph.nodes.len());
                    let (inputs, outputs) = (inputs.iter().copied().cloned().collect(), vec![output.clone()]);
                    graph.nodes.push(proto::Node { op: op.into(), inputs, outputs, attributes, ..Default::default() });
                    output
                };
                let [exact, near] =
                    results.map(|result| add("Cast", &[&result], vec![int("to", code(DType::F32) as usize)]));
                let difference = add("Sub", &[&near, &exact], Vec::new());
                layers.push((name, [difference, exact].map(|terms| add("ReduceSumSquare", &[&terms], Vec::new()))));
            }
        });
        (model, layers)
    }
}

/// The codes and the scales of `weights`, whose rows, or columns if it `is_swapped`, become the rows of `shape`.
fn round(weights: Data, is_swapped: bool, shape: &[usize], bits: Bits) -> Result<[Data; 2]> {
    /// So many columns are transposed at once, which uses whole cache lines.
    const COLUMNS: usize = 16;
    let bytes = weights.converted(DType::F32)?.contents.bytes()?;
    let floats: &[f32] = bytemuck::cast_slice(&bytes);
    let mut swapped = zeroed_vec(if is_swapped { floats.len() } else { 0 })?;
    for (block, rows) in swapped.chunks_mut(COLUMNS * shape[1]).enumerate() {
        for (term, source) in floats.chunks(shape[0]).enumerate() {
            let column = rows.iter_mut().skip(term).step_by(shape[1]);
            column.zip(&source[block * COLUMNS..]).for_each(|(target, &weight)| *target = weight);
        }
    }
    let rounded = Rounding { bits, shape: shape.into() }.apply(if is_swapped { &swapped } else { floats })?;
    Ok(rounded.map(|(ty, contents)| Data { ty, contents: contents.shared() }))
}

/// How far a quantised model is from its float one, on some inputs.
///
/// Each error is the root mean square of the difference over that of the float result. It prints as a table.
#[derive(Clone, Debug)]
pub struct QuantisationReport {
    layers: Vec<(String, f64)>,
    outputs: Vec<(String, f64)>,
}

impl QuantisationReport {
    /// `exact` are the results of the model that [`Rounded::compared`] gives with `layers`, and `near` those of the
    /// quantised one.
    pub(crate) fn new(
        layers: Vec<(String, [String; 2])>,
        outputs: &[&str],
        exact: &Outputs,
        near: &Outputs,
    ) -> Result<Self> {
        let error =
            |differences: f64, results: f64| if differences == 0.0 { 0.0 } else { (differences / results).sqrt() };
        let sum = |name: &str| exact.get::<f32>(name).map(|(sum, _)| f64::from(sum[0]));
        let of_layer = |(name, [differences, results]): (String, [String; 2])| {
            Ok((name, error(sum(&differences)?, sum(&results)?)))
        };
        let mut layers: Vec<(String, f64)> = layers.into_iter().map(of_layer).collect::<Result<_>>()?;
        layers.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let of_output = |name: &&str| {
            let (exact, shape) = exact.get::<f32>(name).ok()?;
            let (near, _) = near.get::<f32>(name).ok().filter(|(_, own)| *own == shape)?;
            let differences = exact.iter().zip(near).map(|(exact, near)| f64::from(near - exact).powi(2)).sum();
            Some((name.to_string(), error(differences, exact.iter().map(|&exact| f64::from(exact).powi(2)).sum())))
        };
        Ok(Self { layers, outputs: outputs.iter().filter_map(of_output).collect() })
    }

    /// Each quantised layer with the error that it adds to an exact input, from the largest.
    pub fn layers(&self) -> impl Iterator<Item = (&str, f64)> {
        self.layers.iter().map(|(name, error)| (&**name, *error))
    }

    /// Each output of `f32` with its error, to which all layers contribute. One whose shape has changed is left out.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, f64)> {
        self.outputs.iter().map(|(name, error)| (&**name, *error))
    }
}

impl fmt::Display for QuantisationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (title, errors) in [("layer", &self.layers), ("output", &self.outputs)] {
            writeln!(f, "   error  {title}")?;
            errors
                .iter()
                .try_for_each(|(name, error)| writeln!(f, "{:7.3}%  {}", 100.0 * error, name.escape_debug()))?;
        }
        Ok(())
    }
}
