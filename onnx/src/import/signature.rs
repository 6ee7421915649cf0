//! The inputs and the attributes that a node may have. Any other would be ignored, and so is refused.
//!
//! An operator's lowering reads every attribute that is listed here, except these, which change no result:
//!
//! | Attribute | Why it is harmless |
//! |---|---|
//! | `chunk_size`, `sorted` | They only allow a faster method |
//! | `softmax_precision`, `stash_type` | They ask for a precision, and all is computed in at least `f32` |
//! | `is_packed_batching` | It only lifts a check of the length against the rotary tables |
//! | `mask_index_type` | It tells whether the output is used |
//! | `ratio` | Before opset 12, dropout never trains |
//! | `round_mode` | It is about `float8e8m0`, which is refused |
//! | `seed` | The session's seed decides random numbers |
//! | `spatial` | The shapes of a batch norm's parameters say the same |
//! | `type` | An empty optional never becomes a tensor |

use std::collections::HashSet;

use tilewright_runtime::{Result, fail};

use super::listed;
use crate::proto;

const ANY: usize = usize::MAX;

/// The most inputs that an operator takes, and its attributes. Those of other opsets are listed if they are read in this one.
fn signature(op: &str, opset: i64) -> Option<(usize, &'static str)> {
    Some(match op {
        "Abs"
        | "Acos"
        | "Acosh"
        | "Asin"
        | "Asinh"
        | "Atan"
        | "Atanh"
        | "BitwiseNot"
        | "Ceil"
        | "Cos"
        | "Cosh"
        | "Det"
        | "DynamicQuantizeLinear"
        | "Erf"
        | "Exp"
        | "Expm1"
        | "Floor"
        | "GlobalAveragePool"
        | "GlobalMaxPool"
        | "HardSwish"
        | "Identity"
        | "IsNaN"
        | "Log"
        | "Log1p"
        | "Mish"
        | "Neg"
        | "NonZero"
        | "Not"
        | "OptionalGetElement"
        | "OptionalHasElement"
        | "Reciprocal"
        | "Relu"
        | "Round"
        | "SequenceLength"
        | "Sigmoid"
        | "Sign"
        | "Sin"
        | "Sinh"
        | "Size"
        | "Softplus"
        | "Softsign"
        | "Sqrt"
        | "Tan"
        | "Tanh" => (1, ""),
        "Add" | "And" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" | "Div" | "Equal" | "Expand" | "Greater"
        | "GreaterOrEqual" | "Less" | "LessOrEqual" | "MatMul" | "Mul" | "Or" | "PRelu" | "Pow" | "SequenceAt"
        | "SequenceErase" | "Sub" | "Tile" | "Xor" => (2, ""),
        "MatMulInteger" => (4, ""),
        "Max" | "Mean" | "Min" | "SequenceConstruct" | "Sum" => (ANY, ""),
        "QLinearMatMul" => (8, ""),
        "SequenceInsert" | "Where" => (3, ""),
        "AffineGrid" => (2, "align_corners"),
        "ArgMax" | "ArgMin" => (1, "axis keepdims select_last_index"),
        "Attention" => (
            7,
            "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
            right_window_size scale softcap softmax_precision",
        ),
        "AveragePool" => (1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides"),
        "BatchNormalization" => (5, "epsilon momentum spatial training_mode"),
        "Bernoulli" => (1, "dtype seed"),
        "BitCast" => (1, "to"),
        "BitShift" => (2, "direction"),
        "BlackmanWindow" | "HannWindow" => (1, "output_datatype periodic"),
        "Cast" => (1, "round_mode saturate to"),
        "CastLike" => (2, "round_mode saturate"),
        "CausalConvWithState" => (4, "activation dilation"),
        "Celu" | "Elu" | "LeakyRelu" | "Swish" | "ThresholdedRelu" => (1, "alpha"),
        "CenterCropPad" | "Squeeze" | "Unsqueeze" => (2, "axes"),
        "Clip" => (3, "max min"),
        "Col2Im" => (3, "dilations pads strides"),
        "Compress" | "Gather" | "GatherElements" => (2, "axis"),
        "Concat" => (ANY, "axis"),
        "ConcatFromSequence" => (1, "axis new_axis"),
        "Constant" => {
            (0, "sparse_value value value_float value_floats value_int value_ints value_string value_strings")
        }
        "ConstantOfShape" => (1, "value"),
        "Conv" => (3, "auto_pad dilations group kernel_shape pads strides"),
        "ConvInteger" => (4, "auto_pad dilations group kernel_shape pads strides"),
        "ConvTranspose" => (3, "auto_pad dilations group kernel_shape output_padding output_shape pads strides"),
        "CumProd" | "CumSum" => (2, "exclusive reverse"),
        "DFT" => (3, "axis inverse onesided"),
        "DeformConv" => (5, "dilations group kernel_shape offset_group pads strides"),
        "DepthToSpace" | "SpaceToDepth" => (1, "blocksize mode"),
        "DequantizeLinear" => (3, "axis block_size output_dtype"),
        "Dropout" => (3, "ratio seed"),
        "Einsum" => (ANY, "equation"),
        "EyeLike" => (1, "dtype k"),
        "Flatten" | "Hardmax" | "LogCumSumExp" | "LogSoftmax" | "Softmax" => (1, "axis"),
        "GRU" => {
            (6, "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset")
        }
        "GatherND" => (2, "batch_dims"),
        "GeGLU" => (2, "approximate"),
        "Gelu" => (1, "approximate"),
        "Gemm" => (3, "alpha beta transA transB"),
        "GlobalLpPool" => (1, "p"),
        "GridSample" => (2, "align_corners mode padding_mode"),
        "GroupNormalization" => (3, "epsilon num_groups stash_type"),
        "GroupedMatMul" => (4, "transB"),
        "HammingWindow" if opset < 29 => (1, "output_datatype periodic"),
        "HammingWindow" => (1, "alpha beta output_datatype periodic"),
        "HardSigmoid" => (1, "alpha beta"),
        "If" => (1, "else_branch then_branch"),
        "InstanceNormalization" => (3, "epsilon"),
        "IsInf" => (1, "detect_negative detect_positive"),
        "LRN" => (1, "alpha beta bias size"),
        "LSTM" => (8, "activation_alpha activation_beta activations clip direction hidden_size input_forget layout"),
        "LayerNormalization" => (3, "axis epsilon stash_type"),
        "LinearAttention" => (6, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"),
        "Loop" => (ANY, "body"),
        "LpNormalization" => (1, "axis p"),
        "LpPool" => (1, "auto_pad ceil_mode dilations kernel_shape p pads strides"),
        "MaxPool" => (1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"),
        "MaxUnpool" => (3, "kernel_shape pads strides"),
        "MeanVarianceNormalization" => (1, "axes epsilon"),
        "MelWeightMatrix" => (5, "output_datatype"),
        "Mod" => (2, "fmod"),
        "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" => (3, "ignore_index reduction"),
        "NonMaxSuppression" => (5, "center_point_box"),
        "OneHot" | "Scatter" => (3, "axis"),
        "Optional" => (1, "type"),
        "Pack" => (1, "axis bits group_size output_type radix"),
        "Pad" => (4, "mode pads value"),
        "QLinearConv" => (9, "auto_pad dilations group kernel_shape pads strides"),
        "QuantizeLinear" => (3, "axis block_size output_dtype precision saturate"),
        "RMSNormalization" | "SimplifiedLayerNormalization" => (2, "axis epsilon stash_type"),
        "RNN" => (6, "activation_alpha activation_beta activations clip direction hidden_size layout"),
        "RandomNormal" => (0, "dtype mean scale seed shape"),
        "RandomNormalLike" => (1, "dtype mean scale seed"),
        "RandomUniform" => (0, "dtype high low seed shape"),
        "RandomUniformLike" => (1, "dtype high low seed"),
        "Range" => (3, "stash_type"),
        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax" | "ReduceMean" | "ReduceMin"
        | "ReduceProd" | "ReduceSum" | "ReduceSumSquare" => (2, "axes keepdims noop_with_empty_axes"),
        "Reshape" => (2, "allowzero"),
        "Resize" if opset < 11 => (2, "mode scales"),
        "Resize" => (
            4,
            "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
            keep_aspect_ratio_policy mode nearest_mode",
        ),
        "ReverseSequence" => (2, "batch_axis time_axis"),
        "RoiAlign" => {
            (3, "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale")
        }
        "RotaryEmbedding" => (4, "interleaved num_heads rotary_embedding_dim"),
        "STFT" => (4, "onesided"),
        "Scan" if opset < 9 => (ANY, "body directions num_scan_inputs"),
        "Scan" => {
            (ANY, "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions")
        }
        "ScatterElements" => (3, "axis reduction"),
        "ScatterND" => (3, "reduction"),
        "Selu" => (1, "alpha gamma"),
        "SequenceEmpty" => (0, "dtype"),
        "Shape" => (1, "end start"),
        "Shrink" => (1, "bias lambd"),
        "Slice" => (5, "axes ends starts"),
        "Split" => (2, "axis num_outputs split"),
        "SplitToSequence" => (2, "axis keepdims"),
        "SwiGLU" => (2, "alpha"),
        "TensorScatter" => (3, "axis mode"),
        "TopK" => (2, "axis k largest sorted"),
        "Transpose" => (1, "perm"),
        "Trilu" => (2, "upper"),
        "Unique" => (1, "axis sorted"),
        "Unpack" => (2, "axis bits group_size radix"),
        "Upsample" => (2, "mode scales"),
        _ => return None,
    })
}

/// As [`signature`], for the domain `com.microsoft`.
fn microsoft_signature(op: &str) -> Option<(usize, &'static str)> {
    Some(match op {
        "Attention" => (
            7,
            "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim \
            scale unidirectional",
        ),
        "BiasAdd" => (3, ""),
        "BiasGelu" | "BiasSplitGelu" | "FastGelu" => (2, ""),
        "DequantizeLinear" | "QuantizeLinear" => (3, "axis"),
        "DynamicQuantizeLSTM" => {
            (12, "activation_alpha activation_beta activations clip direction hidden_size input_forget")
        }
        "DynamicQuantizeMatMul" => (5, ""),
        "EmbedLayerNormalization" => (9, "epsilon mask_index_type"),
        "FusedConv" => (4, "activation activation_params auto_pad dilations group kernel_shape pads strides"),
        "FusedGemm" => (3, "activation activation_alpha activation_beta activation_gamma alpha beta transA transB"),
        "FusedMatMul" => (2, "alpha transA transB transBatchA transBatchB"),
        "GatherBlockQuantized" => (4, "bits block_size gather_axis quantize_axis"),
        "Gelu" => (1, ""),
        "GroupQueryAttention" => (
            12,
            "causal do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale smooth_softmax softcap",
        ),
        "MatMulIntegerToFloat" => (7, ""),
        "MatMulNBits" => (6, "K N accuracy_level bits block_size weight_prepacked"),
        "MultiHeadAttention" => (10, "mask_filter_value num_heads scale unidirectional"),
        "QAttention" => (9, "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"),
        "QEmbedLayerNormalization" => (18, "epsilon"),
        "QGemm" => (9, "alpha transA transB"),
        "QLinearAdd" | "QLinearMul" => (8, ""),
        "QLinearAveragePool" => (5, "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"),
        "QLinearConcat" => (ANY, "axis"),
        "QLinearConv" => (9, "auto_pad channels_last dilations group kernel_shape pads strides"),
        "QLinearGlobalAveragePool" => (5, "channels_last"),
        "QLinearLeakyRelu" => (5, "alpha"),
        "QLinearReduceMean" => (5, "axes keepdims"),
        "QLinearSigmoid" => (5, ""),
        "QLinearSoftmax" => (5, "axis opset"),
        "QLinearWhere" => (9, ""),
        "QuickGelu" => (1, "alpha"),
        "RelativePositionBias" => (3, "is_bidirectional max_distance"),
        "RotaryEmbedding" => (4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale"),
        "SkipLayerNormalization" => (5, "epsilon"),
        "SkipSimplifiedLayerNormalization" => (4, "epsilon"),
        _ => return None,
    })
}

/// Checks a node of an operator that has a lowering.
pub(super) fn check_operator(node: &proto::Node, opset: i64) -> Result {
    let known = match &*node.domain {
        proto::MICROSOFT => microsoft_signature(&node.op),
        proto::OWN => Some((2, "bits rotated shape to transposed")),
        _ => signature(&node.op, opset),
    };
    let Some((most, attributes)) = known else {
        fail!(Internal, "the operator has a lowering, but no signature");
    };
    let given = node.inputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if given > most {
        fail!(Graph, "it has {given} inputs, but can have only {most}");
    }
    check_attributes(node, attributes.split_whitespace().collect())
}

/// Checks a call of one of the model's functions.
pub(super) fn check_call(node: &proto::Node, function: &proto::Function) -> Result {
    if node.inputs.len() > function.inputs.len() {
        fail!(Graph, "it has {} inputs, but the function takes {}", node.inputs.len(), function.inputs.len());
    }
    let declared = function.attribute_names.iter().chain(function.defaults.iter().map(|default| &default.name));
    let mut known: Vec<&str> = declared.map(String::as_str).collect();
    let mut pending: Vec<&proto::Node> = function.nodes.iter().collect();
    while let Some(inner) = pending.pop() {
        pending.extend(inner.graphs().flat_map(|graph| &graph.nodes));
        known.extend(inner.attributes.iter().map(|attribute| &*attribute.reference).filter(|name| !name.is_empty()));
    }
    known.sort_unstable();
    known.dedup();
    check_attributes(node, known)
}

/// `known` is sorted.
fn check_attributes(node: &proto::Node, known: Vec<&str>) -> Result {
    let mut seen = HashSet::new();
    // ONNX leaves the names that start with two underscores to tools, for their own notes.
    for name in node.attributes.iter().map(|attribute| &*attribute.name).filter(|name| !name.starts_with("__")) {
        if known.binary_search(&name).is_err() {
            fail!(Graph, "it has the attribute `{}`, but takes only these: {}", name.escape_debug(), listed(known));
        }
        if !seen.insert(name) {
            fail!(Graph, "it has the attribute `{name}` twice");
        }
    }
    Ok(())
}
