//! Serialising expressions. An element codelet is stored as its body. The reader uses its compiled code if that is linked in.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tilewright_runtime::text;

use super::{Callee, Expr, Function, Id, Node, Op};

/// An element codelet of this program, by name. `#[codelet]` submits one.
pub struct LinkedElement(pub &'static str, pub fn() -> Function);
#[cfg(feature = "dynamic")]
inventory::collect!(LinkedElement);

#[derive(Serialize, Deserialize)]
struct Stored<Name, Body> {
    name: Name,
    body: Body,
    /// Used only by the compile cache, to tell builds of the codelet apart.
    is_compiled: bool,
}

impl Serialize for Callee {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Stored { name: self.0.name, body: &self.0.body, is_compiled: self.0.native.is_some() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Callee {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Stored::<String, Expr> { name, body, .. } = Stored::deserialize(deserializer)?;
        let source = name.strip_suffix(" gradient").unwrap_or(&name);
        #[cfg(feature = "dynamic")]
        let all = inventory::iter::<LinkedElement>();
        #[cfg(not(feature = "dynamic"))]
        let all = std::iter::empty::<&LinkedElement>();
        let linked = all.filter(|linked| linked.0 == source).map(|linked| linked.1());
        let mut candidates =
            linked.filter_map(|own| if source == name { Some(own) } else { own.generated.map(|trace| trace()) });
        let function = candidates.find(|function| function.body.is_same_as(&body));
        Ok(Self(Arc::new(function.unwrap_or_else(|| Function {
            name: text::intern(&name),
            body,
            native: None,
            derivative: None,
            generated: None,
            is_generated: false,
        }))))
    }
}

impl Expr {
    /// Whether both compute the same in the same way. Codelets that they call compare by their bodies.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let same_node = |(a, b): (&Node, &Node)| match (&a.op, &b.op) {
            _ if a.arguments != b.arguments => false,
            (Op::Call(a), Op::Call(b)) => a.0.body.is_same_as(&b.0.body),
            (a, b) => a == b,
        };
        self.outputs == other.outputs
            && self.nodes.len() == other.nodes.len()
            && self.nodes.iter().zip(&other.nodes).all(same_node)
    }
}

#[derive(Deserialize)]
pub(super) struct Unchecked {
    nodes: Vec<Node>,
    outputs: Vec<Id>,
}

impl TryFrom<Unchecked> for Expr {
    type Error = &'static str;

    fn try_from(Unchecked { nodes, outputs }: Unchecked) -> Result<Self, Self::Error> {
        let users = nodes.iter().map(|node| &node.arguments[..]).chain([&outputs[..]]);
        let is_ordered =
            users.enumerate().all(|(position, arguments)| arguments.iter().all(|argument| argument.0 < position));
        match is_ordered {
            true => Ok(Self { nodes, outputs }),
            false => Err("an expression uses a node before it is computed"),
        }
    }
}
