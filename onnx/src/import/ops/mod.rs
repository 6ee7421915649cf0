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
mod loops;
mod loss;
mod microsoft;
mod norm;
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

pub(super) type Lowering = fn(&Node<'_>) -> Result<Vec<Item>>;

pub(super) fn lowering(node: &proto::Node) -> Option<Lowering> {
    if node.domain == proto::MICROSOFT {
        return microsoft::lowering(&node.op);
    }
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
        loops::lowering,
        loss::lowering,
        norm::lowering,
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
    tables.iter().filter(|_| proto::is_default(&node.domain)).find_map(|table| table(&node.op))
}

/// The version that gives a node its meaning.
pub(super) fn opset(node: &proto::Node, version: Option<i64>) -> Result<i64> {
    // Files with one such node name the opset that defined it.
    const UNCHANGED_AT_SEVEN: [&str; 6] =
        ["Not", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "LpNormalization", "LRN"];
    match version {
        // That domain has had one version, and its operators are built from the latest of ONNX's own.
        _ if node.domain == proto::MICROSOFT => Ok(*limits::OPSETS.end()),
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
