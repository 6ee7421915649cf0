//! The portable graph, as JSON. Every later release must read it, so a name in it never changes, and a new field
//! needs a default.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tilewright_runtime::{Error, Result, fail};

use super::{Contents, Graph, Info, Initial, Node, Origin, Step, StoredNames, Value, check_size};
use crate::gradient::Reread;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "struct Graph")]
pub(super) struct Unchecked {
    values: Vec<Info>,
    nodes: Vec<Node>,
    programs: Vec<(String, Step)>,
    blocks: usize,
    rereads: BTreeSet<Reread>,
    stored_names: StoredNames,
}

impl TryFrom<Unchecked> for Graph {
    type Error = Error;

    fn try_from(Unchecked { values, nodes, programs, blocks, rereads, stored_names }: Unchecked) -> Result<Self> {
        let mut graph = Self { values, nodes, programs, blocks, rereads, stored_names, ..Self::default() };
        graph.check_links()?;
        (0..graph.nodes.len()).for_each(|node| graph.note_root(node));
        graph.names = graph.variables(|_| true).map(|value| (graph.name(value).into(), value)).collect();
        Ok(graph)
    }
}

impl Graph {
    /// Takes out the contents that were given, with their values.
    pub(crate) fn take_contents(&mut self) -> BTreeMap<Value, Contents> {
        let mut contents = BTreeMap::new();
        for (index, info) in self.values.iter_mut().enumerate() {
            if let Origin::Variable(initial) | Origin::Constant(initial) = &mut info.origin
                && let Initial::Bytes(bytes) = initial
            {
                contents.insert(Value(index), bytes.clone());
                *initial = Initial::Missing;
            }
        }
        contents
    }

    /// Checks that every index is in range, and that nodes come after what they read.
    fn check_links(&self) -> Result {
        self.values.iter().try_for_each(|info| check_size(&info.ty))?;
        for (index, info) in self.values.iter().enumerate() {
            match &info.origin {
                Origin::Variable(initial) | Origin::Constant(initial) => initial.check(&info.ty)?,
                Origin::Node(node)
                    if !self.nodes.get(*node).is_some_and(|node| node.outputs.contains(&Value(index))) =>
                {
                    fail!(File, "tensor {index} is not a result of its node");
                }
                _ => {}
            }
        }
        let exists = |value: &Value| value.0 < self.values.len();
        for (index, node) in self.nodes.iter().enumerate() {
            let is_ready =
                |value: &Value| exists(value) && self.producer_index(*value).is_none_or(|producer| producer < index);
            let is_own = |value: &Value| exists(value) && self.producer_index(*value) == Some(index);
            let is_whole = node.inputs.iter().all(is_ready)
                && node.outputs.iter().all(is_own)
                && node.writes.iter().all(|target| exists(target) && self.is_variable(*target))
                && node.block.is_none_or(|block| block < self.blocks);
            if !is_whole {
                fail!(File, "node {index} names a tensor or a step that it cannot have");
            }
        }
        let mut is_whole = self.blocks <= u32::MAX as usize >> 8;
        for (_, body) in &self.programs {
            body.visit(&mut |step| {
                is_whole &= match step {
                    Step::Block(block) => *block < self.blocks,
                    Step::Upload(value) | Step::Test(value) => exists(value),
                    Step::Download(first, second) => exists(first) && exists(second),
                    _ => true,
                }
            });
        }
        if !is_whole {
            fail!(File, "a program names a tensor or a step that does not exist");
        }
        Ok(())
    }
}
