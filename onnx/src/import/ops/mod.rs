//! The lowering of each operator. Each file has a table of its own.

/// Defines `lowering`, which finds an operator's code by its name. That code sees the node as `$node`.
macro_rules! table {
    ($node:ident; $($($name:literal)|+ => $body:expr,)*) => {
        pub(super) fn lowering(op: &str) -> Option<super::Lowering> {
            Some(match op {
                $($($name)|+ => |$node| Ok(super::Outputs::items($body?)),)*
                _ => return None,
            })
        }
    };
}

mod attention;
mod branch;
mod control;
mod conv;
mod determinant;
mod einsum;
mod element;
mod generate;
mod index;
mod integer;
mod loops;
mod loss;
mod microsoft;
mod norm;
mod packing;
mod pool;
mod product;
mod quantise;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod scatter;
mod sequence;
mod shape;
mod signal;

/// What nearly every lowering uses.
mod prelude {
    pub(super) use tilewright_runtime::{DType, Result, fail};

    pub(super) use crate::import::node::missing;
    pub(super) use crate::import::tensor::{distinct_axes, position, values};
    pub(super) use crate::import::term::{Term, computed, map};
    pub(super) use crate::import::{Item, Node, Tensor};
    pub(super) use crate::limits;
    pub(super) use crate::tensor::is_common_float;
}

use prelude::*;

use crate::proto;
use crate::quantise::ROUNDED_WEIGHTS;

pub(super) type Lowering = fn(&Node<'_>) -> Result<Vec<Item>>;

pub(super) fn lowering(node: &proto::Node) -> Option<Lowering> {
    match &*node.domain {
        proto::MICROSOFT => microsoft::lowering(&node.op),
        proto::OWN if node.op == ROUNDED_WEIGHTS => Some(|n| quantise::rounded_weights(n).map(Outputs::items)),
        domain => proto::is_default(domain).then(|| standard_lowering(&node.op))?,
    }
}

/// Applies one of ONNX's own operators to the inputs and the attributes of `node`.
fn standard(op: &str, node: &Node<'_>) -> Result<Vec<Item>> {
    standard_lowering(op).expect("the caller names an operator of a table")(node)
}

fn standard_lowering(op: &str) -> Option<Lowering> {
    let tables = [
        attention::lowering,
        branch::lowering,
        control::lowering,
        conv::lowering,
        determinant::lowering,
        einsum::lowering,
        element::lowering,
        generate::lowering,
        index::lowering,
        integer::lowering,
        loops::lowering,
        loss::lowering,
        norm::lowering,
        packing::lowering,
        pool::lowering,
        product::lowering,
        quantise::lowering,
        recurrent::lowering,
        reduce::lowering,
        resize::lowering,
        sample::lowering,
        scatter::lowering,
        sequence::lowering,
        shape::lowering,
        signal::lowering,
    ];
    tables.iter().find_map(|table| table(op))
}

/// The version that gives a node its meaning.
pub(super) fn opset(node: &proto::Node, version: Option<i64>) -> Result<i64> {
    // Files with one such node name the opset that defined it.
    const UNCHANGED_AT_SEVEN: [&str; 6] =
        ["Not", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "LpNormalization", "LRN"];
    match version {
        // Those domains have had one version, and their operators are built from the latest of ONNX's own.
        _ if [proto::MICROSOFT, proto::OWN].contains(&&*node.domain) => Ok(*limits::OPSETS.end()),
        Some(version) if limits::OPSETS.contains(&version) => Ok(version),
        Some(1..7) if UNCHANGED_AT_SEVEN.contains(&&*node.op) => Ok(*limits::OPSETS.start()),
        Some(version) => fail!(
            Graph,
            "the opset is {version}, but only {} to {} are supported",
            limits::OPSETS.start(),
            limits::OPSETS.end()
        ),
        None => fail!(Graph, "the model names no opset for ONNX's own operators"),
    }
}

trait Outputs {
    fn items(self) -> Vec<Item>;
}

impl Outputs for Tensor<'_> {
    fn items(self) -> Vec<Item> {
        vec![Item::Tensor(self.value)]
    }
}

impl Outputs for Item {
    fn items(self) -> Vec<Item> {
        vec![self]
    }
}

impl<X: Outputs> Outputs for Vec<X> {
    fn items(self) -> Vec<Item> {
        self.into_iter().flat_map(X::items).collect()
    }
}
