//! Copies a graph node by node, and lets the rules replace each node as it arrives.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tilewright_runtime::Result;

use super::{CLEAN_UP, RESTRUCTURE, Rule, Site};
use crate::Folder;
use crate::graph::{Graph, Initial, InnerGraph, Node, Origin, Value, Values};
use crate::ops::map::{Map, compact, has_repeats};
use crate::passes::prune::{Blocks, prune, prune_body};

/// Constants up to this size are settings and shapes. Rules compare and read those.
const SMALL_BYTES: usize = 256;

/// The leaves that are the same in every run of a block, each after that block.
type Invariants = FxHashSet<(Option<usize>, Value)>;

/// The simplified graph. Leaves, and the tensors that are used outside their block, keep their numbers.
pub(crate) fn simplify(graph: &Graph, blocks: &Blocks, is_invariant: impl Fn(usize, Value) -> bool) -> Result<Graph> {
    let reads = blocks.nodes.iter().flatten().flat_map(|node| node.inputs.iter().map(|&input| (node.block, input)));
    let invariants = reads.filter(|&(block, input)| block.is_some_and(|block| is_invariant(block, input))).collect();
    walk_twice(graph, blocks, prune, &invariants, true)
}

/// Cleans `graph` up, and then restructures what `prune` leaves of it.
fn walk_twice(
    graph: &Graph,
    blocks: &Blocks,
    prune: impl Fn(&Graph) -> Result<Blocks>,
    invariants: &Invariants,
    is_outermost: bool,
) -> Result<Graph> {
    let cleaned = Walk::new(graph, blocks, invariants, is_outermost).run(graph.without_nodes(), CLEAN_UP, false)?;
    Walk::new(&cleaned, &prune(&cleaned)?, invariants, is_outermost).run(
        cleaned.into_without_nodes(),
        RESTRUCTURE,
        true,
    )
}

/// What is known of the old graph, and of the new one so far.
pub(super) struct Walk {
    /// The live nodes of the old graph, in the order in which they are copied.
    nodes: Vec<Node>,
    /// The position of the node that is being copied.
    position: usize,
    /// For each tensor of the old graph, the positions of its users.
    users: Vec<SmallVec<[usize; 2]>>,
    /// For each tensor of the old graph, the block that computes it.
    homes: Vec<Option<usize>>,
    /// The tensors that other blocks or the host know by their numbers.
    exported: FxHashSet<Value>,
    /// Leaves and computed tensors.
    invariants: Invariants,
    /// What stands for a tensor of the old graph in its own block.
    replacements: FxHashMap<Value, Value>,
    /// The reverse.
    originals: FxHashMap<Value, Value>,
    /// For each variable, the last node of the new graph that assigns it.
    assignments: FxHashMap<Value, usize>,
    /// The nodes of the new graph that later ones may repeat, by a hash of their block, inputs and first result's type.
    pub computed: FxHashMap<u64, Values>,
    /// Only the outermost graph can get new constants.
    pub is_outermost: bool,
}

impl Walk {
    fn new(graph: &Graph, blocks: &Blocks, invariant_leaves: &Invariants, is_outermost: bool) -> Self {
        let mut walk = Self {
            nodes: Vec::with_capacity(blocks.nodes.iter().map(Vec::len).sum()),
            position: 0,
            users: vec![SmallVec::new(); graph.values().len()],
            homes: (0..graph.values().len()).map(|value| graph.producer(Value(value))?.block).collect(),
            exported: blocks.exported.clone(),
            invariants: invariant_leaves.clone(),
            replacements: FxHashMap::default(),
            originals: FxHashMap::default(),
            assignments: FxHashMap::default(),
            computed: FxHashMap::default(),
            is_outermost,
        };
        // In each block, work on weights goes first, so that a rule finds the weights of later nodes too.
        let constants = first_equal_constants(graph, blocks);
        for nodes in &blocks.nodes {
            let mut others = Vec::with_capacity(nodes.len());
            for node in nodes {
                let mut node = node.clone();
                node.inputs.iter_mut().for_each(|input| *input = *constants.get(input).unwrap_or(input));
                if walk.note_invariance(graph, &node) { walk.nodes.push(node) } else { others.push(node) }
            }
            walk.nodes.extend(others);
        }
        for (position, node) in walk.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| walk.users[input.0].push(position));
            if node.op.host_function().is_some() {
                walk.exported.extend(&node.inputs);
            }
        }
        walk
    }

    /// Marks the results of `node` as invariant if they are, and says so.
    fn note_invariance(&mut self, graph: &Graph, node: &Node) -> bool {
        for &input in &node.inputs {
            if matches!(graph.values()[input.0].origin, Origin::Constant(_)) {
                self.invariants.insert((node.block, input));
            }
        }
        let is_pure = !node.has_effect() && !node.op.is_fallible() && !node.op.communicates();
        let is_invariant = is_pure && node.inputs.iter().all(|&input| self.is_invariant(node.block, input));
        if is_invariant {
            self.invariants.extend(node.outputs.iter().map(|&output| (node.block, output)));
        }
        is_invariant
    }

    /// Adds the nodes to `graph`, which has the old one's values.
    fn run(mut self, mut graph: Graph, rules: &[Rule], enters_inner_graphs: bool) -> Result<Graph> {
        let folder = RefCell::new(Folder::default());
        // The gradient of a scan names tensors of the scan's body.
        let enters_inner_graphs = enters_inner_graphs && !self.nodes.iter().any(|node| node.op.reads_inner_graph());
        for position in 0..self.nodes.len() {
            self.position = position;
            let mut node = self.nodes[position].clone();
            graph.continue_as(&node);
            if node.outputs.first().is_some_and(|output| self.replacements.contains_key(output)) {
                self.keep_exported(&mut graph, &node);
                continue;
            }
            let keeps_inputs = node.op.host_function().is_some();
            for input in node.inputs.iter_mut().filter(|_| !keeps_inputs) {
                if self.homes[input.0] == node.block {
                    *input = self.current(*input);
                }
            }
            // Two inputs of a map may have become one, which then need be read only once.
            if has_repeats(&node.inputs)
                && let Some(Map(expr)) = node.op()
            {
                let (expr, inputs) = compact(&graph, expr.clone(), &node.inputs);
                node = Node { op: Arc::new(Map(expr)), inputs, ..node };
            }
            if enters_inner_graphs {
                self.simplify_inner_graphs(&mut graph, &mut node, &folder)?;
            }
            let index = graph.nodes.len();
            graph.push_as_it_is(node.clone());
            self.assignments.extend(node.writes.iter().map(|&target| (target, index)));

            let mut site = Site { graph: &mut graph, folder: &folder, node, walk: Some(&mut self) };
            let better = if site.node.has_effect() { None } else { site.try_rules(rules) };
            let node = site.node;
            if let Some(better) = better {
                self.replace(node.outputs[0], better);
                self.keep_exported(&mut graph, &node);
            }
            graph.nodes[index..].iter().for_each(|node| _ = self.note_invariance(&graph, node));
        }
        Ok(graph)
    }

    /// Makes each replaced result that is exported a view of its replacement.
    fn keep_exported(&self, graph: &mut Graph, node: &Node) {
        for &output in node.outputs.iter().filter(|output| self.exported.contains(output)) {
            if let Some(&better) = self.replacements.get(&output) {
                graph.redefine(output, better);
            }
        }
    }

    fn simplify_inner_graphs(&self, graph: &mut Graph, node: &mut Node, folder: &RefCell<Folder>) -> Result {
        let mut simplified = Vec::new();
        for InnerGraph { graph: original, results, captured, hoists } in node.op.inner_graphs() {
            let mut inner = original.clone();
            let mut invariants = Invariants::default();
            let arguments = &node.inputs[node.inputs.len() - captured.len()..];
            for (&leaf, &argument) in captured.iter().zip(arguments) {
                if hoists && self.is_invariant(node.block, argument) {
                    invariants.insert((Some(0), leaf));
                }
                // For the time being it is a constant there too, so that patterns can read it.
                let is_small = graph.ty(argument).bytes() <= SMALL_BYTES;
                if let Some(contents) = is_small.then(|| folder.borrow_mut().try_fold(graph, argument)).flatten() {
                    inner.set_origin(leaf, Origin::Constant(Initial::Bytes(contents)));
                }
            }
            let prune = |inner: &Graph| prune_body(inner, results.iter().copied().collect());
            let mut inner = walk_twice(&inner, &prune(&inner)?, prune, &invariants, false)?;
            captured.iter().for_each(|&leaf| inner.set_origin(leaf, Origin::Input));
            for (rule, count) in std::mem::take(&mut inner.fired) {
                *graph.fired.entry(rule).or_default() += count;
            }
            simplified.push(inner);
        }
        if let Some(op) = node.op.with_inner_graphs(simplified) {
            node.op = op;
        }
        Ok(())
    }

    /// Lets later nodes read `better` in place of a result of this node or a later one.
    pub fn replace(&mut self, result: Value, better: Value) {
        self.replacements.insert(result, better);
        self.originals.entry(better).or_insert(result);
    }

    /// What stands for a tensor of the old graph.
    pub fn current(&self, value: Value) -> Value {
        *self.replacements.get(&value).unwrap_or(&value)
    }

    fn positions_of_users(&self, value: Value) -> &[usize] {
        self.users.get(self.originals.get(&value).unwrap_or(&value).0).map_or(&[], SmallVec::as_slice)
    }

    /// The nodes of the old graph that read `value`.
    pub fn users(&self, value: Value) -> impl Iterator<Item = &Node> {
        self.positions_of_users(value).iter().map(|&position| &self.nodes[position])
    }

    /// Those of them that have not been copied yet, and the one that is being copied.
    pub fn remaining_users(&self, value: Value) -> impl Iterator<Item = &Node> {
        let remaining = self.positions_of_users(value).iter().filter(|&&position| position >= self.position);
        remaining.map(|&position| &self.nodes[position])
    }

    pub fn is_exported(&self, value: Value) -> bool {
        self.exported.contains(self.originals.get(&value).unwrap_or(&value))
    }

    /// Whether every path from `value` ends in the node that is being copied.
    pub fn only_leads_here(&self, value: Value) -> bool {
        let mut seen = FxHashSet::default();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            if self.is_exported(value) {
                return false;
            }
            // The last user comes first, since it is the likeliest to end the search.
            for &position in self.positions_of_users(value).iter().rev().filter(|&&position| position != self.position)
            {
                if position > self.position || self.nodes[position].has_effect() {
                    return false;
                }
                if seen.insert(position) {
                    pending.extend(&self.nodes[position].outputs);
                }
            }
        }
        true
    }

    pub fn is_invariant(&self, block: Option<usize>, value: Value) -> bool {
        self.invariants.contains(&(block, value))
    }

    /// Whether a node of the new graph after node `index` assigns `variable`.
    pub fn is_assigned_since(&self, variable: Value, index: usize) -> bool {
        self.assignments.get(&variable).is_some_and(|&last| last >= index)
    }
}

/// For each small constant that is used, the first with its elements. Exporters write one for each use.
fn first_equal_constants(graph: &Graph, blocks: &Blocks) -> FxHashMap<Value, Value> {
    let mut firsts = FxHashMap::default();
    let mut equals = FxHashMap::default();
    for (value, info) in (0..).map(Value).zip(graph.values()) {
        if let Origin::Constant(Initial::Bytes(bytes)) = &info.origin
            && bytes.len() <= SMALL_BYTES
            && blocks.live.contains(&value)
        {
            equals.insert(value, *firsts.entry((&info.ty, &bytes[..])).or_insert(value));
        }
    }
    equals
}
