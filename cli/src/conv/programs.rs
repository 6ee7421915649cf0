//! The layer as a graph, with an upload, a compute and a download program.

use tilewright::plan::Pass;
use tilewright::prelude::*;

use super::flags::Flags;
use super::layer::{Layer, Storage};
use super::operand::{Any, ConvTensor, with_factor};

pub const OPERANDS: [&str; 3] = ["input", "weights", "output_grad"];

pub struct Programs<U> {
    pub graph: Graph,
    /// In the order of [`OPERANDS`].
    pub operands: Vec<ConvTensor>,
    pub bias: Option<ConvTensor>,
    pub results: Vec<(&'static str, Any<U>)>,
    pub upload: Program,
    pub compute: Program,
    pub download: Program,
}

impl<U: Float> Programs<U> {
    pub fn new(flags: &Flags, layer: &Layer) -> Self {
        let graph = Graph::new();
        let Layer { convolution, shapes, .. } = layer;
        let mut operands = Vec::new();
        let mut uploads = Vec::new();
        for index in 0..2 + usize::from(layer.has_gradients()) {
            // A flat tensor gives the compiler no axes to reorder.
            let flat = [shapes[index].iter().fold(1usize, |elements, &size| elements.saturating_mul(size))];
            let shape = if flags.use_create_input || index == 2 { &shapes[index][..] } else { &flat };
            let (operand, step) = ConvTensor::new(
                &graph,
                OPERANDS[index],
                shape,
                layer.storage[index],
                flags.inference_only && index == 1,
            );
            operands.push(operand);
            uploads.push(step);
        }
        let make_bias = || {
            ConvTensor::new(&graph, "bias", &shapes[2][1..2], Storage::Float(layer.result_type), flags.inference_only)
        };
        let (bias, bias_upload) = layer.has_bias.then(make_bias).unzip();
        uploads.extend(bias_upload);

        let operand = |index: usize| operands[index].reshaped(&shapes[index]);
        let forward = || {
            let mut output: Any<U> = with_factor!(operand(0), |x| with_factor!(operand(1), |w| match bias {
                Some(bias) => convolution.forward_with_bias(x, w, bias.widened()),
                None => convolution.forward(x, w),
            }));
            if flags.use_create_output {
                let allocated = graph.variable_with_shape("output", &shapes[2], Init::zeros());
                allocated.assign(output);
                output = allocated;
            }
            vec![(
                "output",
                if flags.remap_output_tensor { output.reshape_to(&[output.shape().iter().product()]) } else { output },
            )]
        };
        let backward = || {
            vec![(
                "input_grad",
                with_factor!(operand(2), |dy| with_factor!(operand(1), |w| convolution
                    .input_gradient(dy, w, &shapes[0]))),
            )]
        };
        let weight_update = || {
            let gradient = with_factor!(operand(0), |x| with_factor!(operand(2), |dy| convolution
                .weights_gradient(x, dy, &shapes[1])));
            let pixel_axes: Vec<usize> = (0..shapes[2].len()).filter(|&axis| axis != 1).collect();
            let of_bias = layer.has_bias.then(|| ("bias_grad", operand(2).widened().sum_over(&pixel_axes).cast()));
            [("weights_grad", gradient)].into_iter().chain(of_bias).collect()
        };
        let build = |pass: &Pass| match pass {
            Pass::Input => graph.step("bwd", backward),
            Pass::Weights => graph.step("wu", weight_update),
            _ => graph.fwd(forward),
        };
        let (results, steps): (Vec<Vec<_>>, Vec<Step>) = layer.passes.iter().map(build).unzip();
        let results = results.concat();
        Self {
            upload: graph.program("upload", Step::sequence(uploads)),
            compute: graph.program("compute", Step::sequence(steps)),
            download: graph.program("download", Step::sequence(results.iter().map(|(_, result)| download(*result)))),
            graph,
            operands,
            bias,
            results,
        }
    }
}
