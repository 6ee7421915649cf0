//! The layer as a graph, with an upload, a compute and a download program.

use std::collections::BTreeMap;

use tilewright::prelude::*;

use super::flags::{Flags, Phase};
use crate::data::{Array, Tensors, narrowed, widened};

dim!(Steps);
dim!(Rows);
dim!(Features);
dim!(Hidden);

/// The `f32` values that a step keeps for each hidden unit of a row: the gates, their sums and their gradients.
const KEPT_PER_UNIT: usize = 16;

type Any<T> = Tensor<T, AnyShape>;

pub struct Programs<T> {
    pub graph: Graph,
    pub compute: Program,
    upload: Program,
    download: Program,
    operands: BTreeMap<&'static str, Any<T>>,
    lengths: Option<Tensor![u32; Rows]>,
    /// With the shapes that they are saved in.
    results: Vec<(&'static str, Vec<usize>, Any<T>)>,
}

impl<T: Float> Programs<T> {
    pub fn new(flags: &Flags, has_lengths: bool, tiles: usize) -> Self {
        let graph = Graph::new();
        let [steps, rows, features, hidden] = flags.sizes();
        graph.bind(Steps(steps));
        graph.bind(Rows(rows));
        graph.bind(Features(features));
        graph.bind(Hidden(hidden));
        let mut operands = BTreeMap::new();
        let mut uploads = Vec::new();
        for super::LayerTensor { name, shape, .. } in flags.operands() {
            let shape = match shape[..] {
                [3, terms, _] if name.ends_with("weights") => vec![3 * hidden, terms],
                _ if name.ends_with("bias") => vec![3 * hidden],
                _ => shape,
            };
            // The compiler may pack a variable ahead of the runs, but not an input.
            let is_constant = flags.phase == Phase::Fwd && (name.ends_with("weights") || name.ends_with("bias"));
            let tensor = if is_constant {
                graph.variable_with_shape(name, &shape, Init::zeros())
            } else {
                graph.input_with_shape(name, &shape)
            };
            uploads.extend((!is_constant).then(|| upload(tensor)));
            operands.insert(name, tensor);
        }
        let lengths = has_lengths.then(|| graph.input("lengths"));
        uploads.extend(lengths.map(upload));

        let (results, step) = graph.fwd(|| {
            let output = forward(flags, &operands, lengths, tiles);
            let asked: Vec<_> = flags
                .operands()
                .into_iter()
                .filter_map(|operand| Some((operand.gradient?, operand.shape, operands[operand.name])))
                .collect();
            let leaves: Vec<Any<T>> = asked.iter().map(|(.., leaf)| *leaf).collect();
            let gradients = operands.get("output_grad").map(|&seed| output.backward_with(seed, &leaves));
            let of_leaf = |(name, shape, leaf)| Some((name, shape, gradients.as_ref()?.of(leaf)));
            asked.into_iter().filter_map(of_leaf).chain([("output", flags.output_shape(), output)]).collect::<Vec<_>>()
        });
        Self {
            upload: graph.program("upload", Step::sequence(uploads)),
            compute: graph.program("compute", step),
            download: graph.program("download", Step::sequence(results.iter().map(|(.., result)| download(*result)))),
            graph,
            operands,
            lengths,
            results,
        }
    }

    pub fn write(&self, session: &mut Session, tensors: &Tensors, lengths: Option<&[u32]>) -> Result {
        for (name, &operand) in &self.operands {
            let Array { shape, values } = &tensors[name];
            let values =
                if name.ends_with("weights") { transposed(values, shape[1], shape[2]) } else { values.clone() };
            session.write(operand, narrowed::<T>(&values))?;
        }
        self.lengths.zip(lengths).into_iter().try_for_each(|(tensor, lengths)| session.write(tensor, lengths))
    }

    pub fn results(&self, session: &mut Session) -> Result<Tensors> {
        [&self.upload, &self.compute, &self.download].into_iter().try_for_each(|program| session.run(program, ()))?;
        let read = |(name, shape, result): &(&'static str, Vec<usize>, Any<T>)| {
            let values = widened(session.read(*result)?);
            let values = if name.contains("weights") { transposed(&values, shape[2], shape[1]) } else { values };
            Ok((*name, Array { shape: shape.clone(), values }))
        };
        self.results.iter().map(read).collect()
    }
}

fn forward<T: Float>(
    flags: &Flags,
    operands: &BTreeMap<&str, Any<T>>,
    lengths: Option<Tensor![u32; Rows]>,
    tiles: usize,
) -> Any<T> {
    let layer = GruOf::<Features, Hidden>::new()
        .without_bias()
        .with_weights(operands["input_weights"], operands["recurrent_weights"])
        .gate_order(flags.cell_order)
        .activation(flags.activation)
        .gate_activation(flags.recurrent_activation);
    let layer = if flags.reset_after { layer } else { layer.reset_before() };
    let layer = operands.get("bias").into_iter().fold(layer, |layer, &bias| layer.with_input_bias(bias));
    let layer = operands.get("recurrent_bias").into_iter().fold(layer, |layer, &bias| layer.with_recurrent_bias(bias));
    let input = operands["input"].fit::<Shape![Steps, Rows, Features]>();
    let mut pass = layer.over(input).initial(&RecurrentState::new([operands["initial_state"].fit()]));
    if let Some(lengths) = lengths {
        pass = pass.lengths(lengths);
    }
    if let Some(scores) = operands.get("attention") {
        pass = pass.attention(scores.fit());
    }
    let kept = [flags.sequence_size, flags.batch_size, flags.output_size, KEPT_PER_UNIT, size_of::<f32>()]
        .map(|size| size as f64);
    let room = flags
        .available_memory_proportion
        .zip(flags.common.bytes_per_tile)
        .map(|(share, bytes)| share * bytes as f64 * tiles as f64);
    if let Some(shards) = flags
        .shards
        .map(usize::from)
        .or(room.map(|room| (kept.iter().product::<f64>() / room).ceil().max(1.0) as usize))
    {
        pass = pass.shards(shards);
    }
    if flags.output_all_sequence { pass.outputs().fit() } else { pass.last().fit() }
}

/// Transposes each matrix. The file multiplies rows from the left, and the layer has PyTorch's layout.
fn transposed(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    let source = |at: usize| at / (rows * columns) * rows * columns + at % rows * columns + at / rows % columns;
    (0..values.len()).map(|at| values[source(at)]).collect()
}
