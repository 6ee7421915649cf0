//! Merges maps into the maps that use them, and maps into the products that feed them. No result changes.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tilewright_codelets::expr::{Builder, Id};
use tilewright_runtime::DType;

use super::prune::Blocks;
use crate::Optimisation;
use crate::graph::{Graph, Node, Value};
use crate::ops::map::{Map, compact, expression};

/// Beyond these, a fused map's registers no longer fit the nearest cache.
const MAX_OPERANDS: usize = 24;
const MAX_NODES: usize = 160;

pub fn fuse(graph: &Graph, blocks: Blocks, skipped: &[Optimisation]) -> Blocks {
    if skipped.contains(&Optimisation::Fusion) {
        return blocks;
    }
    let fuse_block = |nodes: Vec<Node>| {
        let mut block = Block::new(graph, nodes, &blocks.exported);
        (0..block.nodes.len()).for_each(|user| block.absorb_maps(user));
        (0..block.nodes.len()).for_each(|user| block.absorb_product(user));
        block.nodes.into_iter().flatten().collect()
    };
    Blocks { nodes: blocks.nodes.into_iter().map(fuse_block).collect(), ..blocks }
}

/// A producer always moves down to its user's position, and leaves `None` behind.
struct Block<'a> {
    graph: &'a Graph,
    exported: &'a FxHashSet<Value>,
    nodes: Vec<Option<Node>>,
    producers: FxHashMap<Value, usize>,
    /// In rising order.
    users: FxHashMap<Value, SmallVec<[usize; 2]>>,
    writers: FxHashMap<Value, Vec<usize>>,
}

impl<'a> Block<'a> {
    fn new(graph: &'a Graph, nodes: Vec<Node>, exported: &'a FxHashSet<Value>) -> Self {
        let (producers, users, writers) = Default::default();
        let mut block = Self { graph, exported, nodes: vec![None; nodes.len()], producers, users, writers };
        block.producers.reserve(nodes.len());
        block.users.reserve(2 * nodes.len());
        for (position, node) in nodes.into_iter().enumerate() {
            node.writes.iter().for_each(|&target| block.writers.entry(target).or_default().push(position));
            block.put(position, node);
        }
        block
    }

    fn put(&mut self, position: usize, node: Node) {
        self.producers.extend(node.outputs.iter().map(|&output| (output, position)));
        for input in node.reads() {
            let users = self.users.entry(input).or_default();
            if let Err(index) = users.binary_search(&position) {
                users.insert(index, position);
            }
        }
        self.nodes[position] = Some(node);
    }

    fn take(&mut self, position: usize) -> Node {
        let node = self.nodes[position].take().expect("only a node that is in place is moved");
        node.outputs.iter().for_each(|output| _ = self.producers.remove(output));
        for &input in &node.inputs {
            let users = self.users.entry(input).or_default();
            if let Ok(index) = users.binary_search(&position) {
                users.remove(index);
            }
        }
        node
    }

    fn users(&self, value: Value) -> impl Iterator<Item = usize> {
        self.users.get(&value).into_iter().flatten().copied()
    }

    fn is_only_for(&self, value: Value, user: usize) -> bool {
        !self.exported.contains(&value) && self.users(value).all(|other| other == user)
    }

    /// The producer of `value`, if nothing before `user` needs its results or changes its inputs.
    fn movable(&self, value: Value, user: usize) -> Option<(usize, &Node)> {
        let position = *self.producers.get(&value)?;
        let node = self.nodes[position].as_ref()?;
        let needed = node.outputs.iter().any(|&output| self.users(output).next().is_some_and(|first| first < user));
        let mut writes = node.inputs.iter().filter_map(|&input| self.writers.get(&self.graph.root(input))).flatten();
        (!needed && !writes.any(|write| (position..user).contains(write))).then_some((position, node))
    }

    fn absorb_maps(&mut self, position: usize) {
        while let Some(user) = &self.nodes[position]
            && let Some(Map(expr)) = user.op()
        {
            let fits = |producer: &Node| {
                let operands = [producer, user].map(|node| node.inputs.len() + node.outputs.len() + node.writes.len());
                let is_consumed = || producer.outputs.iter().all(|&output| self.is_only_for(output, position));
                // Reading codes again costs less than storing what they are widened to, which a merged map would.
                let are_codes =
                    producer.outputs.iter().all(|&output| matches!(self.graph.dtype(output), DType::U8 | DType::I8));
                // An assignment has no other results, and must not fail halfway.
                producer.op().is_some_and(|Map(own)| {
                    own.nodes.len() + expr.nodes.len() <= MAX_NODES
                        && operands[0] + operands[1] <= MAX_OPERANDS
                        && (!are_codes || is_consumed())
                        && (user.writes.is_empty() || is_consumed() && !own.is_fallible())
                })
            };
            // A map is the epilogue of one product at most, so another product keeps its own. Of two, the later moves,
            // which keeps fewer tensors alive.
            let has_product = self.product(position).is_some();
            let candidates = user.inputs.iter().filter_map(|&input| self.movable(input, position));
            let candidates =
                candidates.filter(|&(from, producer)| fits(producer) && !(has_product && self.product(from).is_some()));
            let Some(from) = candidates.map(|(from, _)| from).max() else {
                return;
            };
            let producer = self.take(from);
            let user = self.take(position);
            let merged = self.merged(&producer, user, position);
            self.put(position, merged);
        }
    }

    fn merged(&self, producer: &Node, user: Node, position: usize) -> Node {
        let graph = self.graph;
        let mut builder = Builder::default();
        let inputs = [&producer.inputs[..], &user.inputs].concat();
        let ids: Vec<Id> =
            inputs.iter().enumerate().map(|(index, &input)| builder.input(index, graph.dtype(input))).collect();
        let (first_ids, user_ids) = ids.split_at(producer.inputs.len());
        let results = builder.inline(expression(producer), first_ids);
        let mut user_ids = user_ids.to_vec();
        for (id, &input) in user_ids.iter_mut().zip(&user.inputs) {
            if let Some(index) = producer.outputs.iter().position(|&output| output == input) {
                let dtype = graph.dtype(input);
                *id = if dtype.is_float() && !dtype.is_wide() {
                    builder.cast(results[index], dtype)
                } else {
                    results[index]
                };
            }
        }
        let mut ids = builder.inline(expression(&user), &user_ids);
        let mut outputs = user.outputs;
        for (&output, id) in
            producer.outputs.iter().zip(results).filter(|(output, _)| !self.is_only_for(**output, position))
        {
            outputs.push(output);
            ids.push(id);
        }
        let (expr, inputs) = compact(graph, builder.finish(&ids), &inputs);
        Node { op: Arc::new(Map(expr)), inputs, outputs, ..user }
    }

    /// The last product whose epilogue the node at `position` could be.
    fn product(&self, position: usize) -> Option<usize> {
        let user = self.nodes[position].as_ref().filter(|user| user.op::<Map>().is_some() && user.writes.is_empty())?;
        let own_inputs = user.inputs.iter().filter(|&&input| self.is_only_for(input, position));
        let products = own_inputs.filter_map(|&input| self.movable(input, position));
        products.filter(|(_, node)| node.op.takes_epilogue() && node.epilogue.is_none()).map(|(from, _)| from).max()
    }

    fn absorb_product(&mut self, position: usize) {
        if let Some(from) = self.product(position) {
            let product = self.take(from);
            let map = self.take(position);
            self.put(position, Node { epilogue: Some(Box::new(map)), ..product });
        }
    }
}
