//! Replaces nodes by cheaper ones that give the same values, up to rounding.
//!
//! The pass walks each block twice, and at each node applies the first rule that matches. The first walk takes
//! `CLEAN_UP`, so that the second, with `RESTRUCTURE`, can trust its count of each tensor's users.
//!
//! The pass runs after gradients have been taken, so they stay those of the graph as it was written. A few rules make
//! a gradient cheaper too, and whoever builds the graph applies those at once, with `Graph::simplify_now`.

mod activations;
mod attention;
mod convolutions;
mod norms;
mod one_hot;
mod quantised;
mod redundancy;
mod reorder;
mod site;
mod term;
mod views;
mod walk;
mod weights;

use std::collections::BTreeMap;

pub(crate) use site::Site;
pub(crate) use walk::simplify;

use crate::graph::Value;

/// A rewrite of one node, which may look at the nodes before and after it.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// What reports call it.
    pub name: &'static str,
    /// Adds the new nodes and gives what replaces the node's first result, or gives nothing if it does not match.
    apply: fn(&mut Site<'_>) -> Option<Value>,
}

/// How often each rule has fired, by its name.
pub type Fired = BTreeMap<String, usize>;

const CLEAN_UP: &[Rule] = &[
    Rule { name: "common subexpression", apply: redundancy::common_subexpression },
    Rule { name: "quantised product", apply: quantised::product },
    Rule { name: "quantised gradient", apply: quantised::gradient },
    Rule { name: "quantised rows", apply: quantised::gather },
    Rule { name: "constant", apply: redundancy::constant },
    Rule { name: "chain of views", apply: views::chain },
];

const RESTRUCTURE: &[Rule] = &[
    GELU,
    SILU,
    RMS_NORM,
    LAYER_NORM,
    Rule { name: "norm without parameters", apply: norms::without_parameters },
    ATTENTION,
    RELU_AFTER_POOL,
    Rule { name: "softmax", apply: norms::softmax },
    Rule { name: "log softmax", apply: norms::log_softmax },
    Rule { name: "padding into convolution", apply: convolutions::absorb_padding },
    Rule { name: "padding of a long kernel", apply: convolutions::store_padding },
    Rule { name: "transposed convolution by windows", apply: convolutions::transposed_by_windows },
    Rule { name: "product with one-hot rows", apply: one_hot::product },
    Rule { name: "gelu by tanh", apply: activations::gelu_tanh },
    Rule { name: "hard swish", apply: activations::hard_swish },
    Rule { name: "reduction of narrow floats", apply: reorder::reduce_without_widening },
    Rule { name: "product with narrow floats", apply: reorder::multiply_without_widening },
    Rule { name: "rows of narrow floats", apply: reorder::gather_before_widening },
    Rule { name: "scale into weights", apply: weights::fold_scale },
    Rule { name: "merged products", apply: weights::merge_products },
    Rule { name: "narrow between layers", apply: reorder::round_before_storing },
];

const GELU: Rule = Rule { name: "gelu", apply: activations::gelu };
const SILU: Rule = Rule { name: "silu", apply: activations::silu };
const RMS_NORM: Rule = Rule { name: "rms norm", apply: norms::rms_norm };
const LAYER_NORM: Rule = Rule { name: "layer norm", apply: norms::layer_norm };
/// An imported decoder needs it at once, since only the whole operation can use a cache.
pub const ATTENTION: Rule = Rule { name: "attention", apply: attention::attention };

/// It also leaves the ReLU's gradient the smaller tensor.
pub const RELU_AFTER_POOL: Rule = Rule { name: "relu after pool", apply: reorder::relu_after_pool };

/// For a model that an exporter took apart, and that will be trained. The whole operations have faster gradients than
/// their pieces.
pub const FOR_TRAINING: &[Rule] = &[GELU, SILU, RMS_NORM, LAYER_NORM, ATTENTION, RELU_AFTER_POOL];

/// For the same models. It decides what the pieces' gradient is, so it is not an optimisation.
pub const SAFE_SOFTMAX: Rule = Rule { name: "safe softmax", apply: attention::safe_softmax };

/// For the sums that make up a gradient. It must be applied to the gradient of a scan's body, which the pass cannot change.
pub(crate) const SUM_OF_PADDED: Rule = Rule { name: "sum of padded", apply: reorder::sum_of_padded };
