//! Reverse-mode differentiation.

mod computed;

use std::cell::RefCell;
use std::iter;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Result, fail};

pub(crate) use self::computed::Detours;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::identity;
use crate::passes::simplify::SUM_OF_PADDED;

/// The step that the nodes of gradients are reported under.
pub(crate) const STEP: &str = "bwd";

/// Keeps some rows of a graph out of its gradients, as a scan does with the rows that have ended.
pub(crate) trait RowMask {
    /// Changes what the gradient rule of node `index` reads.
    fn mask_operands(
        &self,
        graph: &mut Graph,
        index: usize,
        node: &mut Node,
        seeds: &mut [Option<Value>],
        wanted: &[bool],
    ) -> Result;

    /// Changes what it has given.
    fn mask_gradients(&self, graph: &mut Graph, index: usize, gradients: &mut [Option<Value>]) -> Result;
}

/// A variable, an input or another block's result that must not change between two blocks, since the second has the gradient of the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Reread {
    pub forward: usize,
    pub backward: usize,
    pub variable: Value,
}

/// What an operator's gradient rule works with.
pub(crate) struct Backward<'a> {
    pub graph: &'a mut Graph,
    pub node: &'a Node,
    /// The node's index.
    position: usize,
    /// The gradient of each output. Its type is any float type, whatever the output's is.
    pub seeds: Vec<Option<Value>>,
    /// The inputs whose gradients are needed.
    pub wanted: Vec<bool>,
}

impl Backward<'_> {
    /// The gradient of the first output, for an operator that has no other differentiable one.
    pub fn seed(&self) -> Value {
        self.seeds[0].expect("a rule runs only when an output has a gradient")
    }

    /// An input. A view is taken again here, so that no step has to keep a copy of it for another.
    pub fn input(&mut self, index: usize) -> Result<Value> {
        let mut value = self.node.inputs[index];
        let mut views = Vec::new();
        let root = self.graph.root(value);
        // A view keeps the contents that its root had when it was taken.
        let mut checked_from = self.position;
        let mut is_current = |view: usize| {
            let mut since = self.graph.nodes[view..std::mem::replace(&mut checked_from, view)].iter();
            self.graph.nodes[view].block == self.node.block
                && !(self.graph.is_variable(root) && since.any(|node| node.writes.contains(&root)))
        };
        while let Some(node) = self.graph.producer(value).filter(|node| node.op.is_view())
            && self.graph.producer_index(value).is_some_and(&mut is_current)
        {
            views.push((node.op.clone(), value));
            value = node.inputs[0];
        }
        for (op, original) in views.into_iter().rev() {
            value = self.graph.add(op, &[value], vec![self.graph.ty(original).clone()], &[])?[0];
            self.graph.detours.copies.push([value, original]);
        }
        Ok(value)
    }

    /// The gradients of an operator that computes what `formula` builds from other operators. The formula takes the
    /// inputs, and gives the results.
    pub fn of_formula(
        &mut self,
        formula: impl FnOnce(&mut Graph, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Option<Value>>> {
        let inputs = (0..self.wanted.len()).map(|index| self.input(index)).collect::<Result<Vec<_>>>()?;
        let graph = &mut *self.graph;
        let first = graph.nodes.len();
        // Each input gets a view of its own, since one tensor may be several of them.
        let own_view = |&input: &Value| Ok(graph.add(identity(), &[input], vec![graph.ty(input).clone()], &[])?[0]);
        let views = inputs.iter().map(own_view).collect::<Result<Vec<_>>>()?;
        let results = formula(graph, &views)?;
        let seeds =
            Vec::from_iter(results.into_iter().zip(&self.seeds).filter_map(|(result, &seed)| Some((result, seed?))));
        let targets =
            Vec::from_iter(views.iter().zip(&self.wanted).filter_map(|(&view, wanted)| wanted.then_some(view)));
        let mut gradients = graph.sweep_from(first, &seeds, &targets, &FxHashMap::default(), None)?.into_iter();
        Ok(self.wanted.iter().map(|wanted| wanted.then(|| gradients.next()).flatten().flatten()).collect())
    }

    /// The error of an operator whose gradient cannot be differentiated again.
    pub fn no_second_derivative<T>(&self, operator: &str) -> Result<T> {
        let location = self.node.location;
        fail!(
            Graph,
            "{operator} at {location} has no second derivative: write it with other operations, or `.detach()` its gradient"
        );
    }

    /// The gradients that `rule` gives for the wanted inputs.
    pub fn each(&mut self, mut rule: impl FnMut(&mut Self, usize) -> Result<Value>) -> Result<Vec<Option<Value>>> {
        (0..self.wanted.len()).map(|index| self.wanted[index].then(|| rule(self, index)).transpose()).collect()
    }
}

impl Graph {
    /// The gradient of `sum(output * seed)` for each of `leaves`, or `None` for one that `output` does not depend on.
    /// A leaf may be a computed tensor too.
    pub fn gradients(&mut self, output: Value, seed: Value, leaves: &[Value]) -> Result<Vec<Option<Value>>> {
        if self.shape(seed) != self.shape(output) {
            let output = self.shape(output);
            let seed = self.shape(seed);
            fail!(Graph, "the tensor has the shape {output:?}, but its gradient has the shape {seed:?}");
        }
        let step = std::mem::replace(&mut self.step, STEP);
        let output = self.adopt(output);
        let seed = self.snapshot(seed)?;
        let gradients = self.sweep_with_detours(output, seed, leaves);
        let typed =
            |(&leaf, sum): (&Value, Option<Value>)| sum.map(|sum| self.cast(sum, self.gradient_type(leaf))).transpose();
        let gradients: Result<Vec<_>> = gradients.and_then(|sums| leaves.iter().zip(sums).map(typed).collect());
        self.step = step;
        let shared = |(&leaf, own): (&Value, Option<Value>)| match own {
            Some(own) if self.is_variable(leaf) => self.averaged_gradient(own).map(Some),
            own => Ok(own),
        };
        let gradients: Vec<_> = leaves.iter().zip(gradients?).map(shared).collect::<Result<_>>()?;
        if gradients.iter().all(Option::is_none) {
            let output = self.describe(output);
            fail!(Graph, "{output} depends on none of the {} tensors whose gradients were asked for", leaves.len());
        }
        Ok(gradients)
    }

    /// As [`Self::sweep`], also along the paths that use a computed leaf without reading it.
    fn sweep_with_detours(&mut self, output: Value, seed: Value, leaves: &[Value]) -> Result<Vec<Option<Value>>> {
        let groups = leaves.iter().map(|&leaf| self.with_copies(leaf)).collect::<Result<Vec<_>>>()?;
        let all = groups.concat();
        let mut redirected = self.rewrites_around(&all);
        redirected.extend(self.detours.stand_ins.iter().map(|&[result, stand_in]| (result, stand_in)));
        let mut parts = self.sweep_from(0, &[(output, seed)], &all, &redirected, None)?.into_iter();
        let mut sum_of_group = |group: &Vec<Value>| {
            let mut own = parts.by_ref().take(group.len()).flatten();
            own.next().map(|first| own.try_fold(first, |sum, part| self.add_gradients(sum, part))).transpose()
        };
        groups.iter().map(&mut sum_of_group).collect()
    }

    /// The gradients of `leaves`, in any float type, given those of some values.
    ///
    /// In the body of a scan with lengths, `padding` masks the rows that have ended.
    pub(crate) fn sweep(
        &mut self,
        seeds: &[(Value, Value)],
        leaves: &[Value],
        padding: Option<&dyn RowMask>,
    ) -> Result<Vec<Option<Value>>> {
        self.sweep_from(0, seeds, leaves, &FxHashMap::default(), padding)
    }

    /// As [`Self::sweep`], through the nodes from `first` on. The gradient of each key of `redirected` goes to
    /// its value, which is an earlier tensor with the same elements.
    fn sweep_from(
        &mut self,
        first: usize,
        seeds: &[(Value, Value)],
        leaves: &[Value],
        redirected: &FxHashMap<Value, Value>,
        padding: Option<&dyn RowMask>,
    ) -> Result<Vec<Option<Value>>> {
        let flow = Flow::new(self, first, leaves, redirected);
        let location = self.location;
        let mut sums = FxHashMap::default();
        let count = self.nodes.len();
        seeds.iter().try_for_each(|&(value, seed)| self.accumulate(&mut sums, value, seed))?;
        for index in (first..count).rev() {
            let mut seeds: Vec<Option<Value>> =
                self.nodes[index].outputs.iter().map(|value| sums.get(value).copied()).collect();
            if let Some(Some(seed)) = seeds.first()
                && let Some(&earlier) = redirected.get(&self.nodes[index].outputs[0])
            {
                self.accumulate(&mut sums, earlier, *seed)?;
                continue;
            }
            if seeds.iter().all(Option::is_none) {
                continue;
            }
            let node = self.nodes[index].clone();
            if let Some(&variable) = flow.cut_reads.get(&index) {
                let variable = self.describe(variable);
                fail!(
                    Graph,
                    "the gradient would stop at {variable}, which was assigned earlier in this step: use the assigned \
                     tensor itself, or assign its `.detach()`"
                );
            }
            let wanted: Vec<bool> = node.inputs.iter().map(|input| flow.varying.contains(input)).collect();
            if !wanted.contains(&true) {
                continue;
            }
            let first_new = self.nodes.len();
            self.location = node.location;
            let mut operands = node.clone();
            if let Some(padding) = padding {
                padding.mask_operands(self, index, &mut operands, &mut seeds, &wanted)?;
            }
            let mut gradients =
                node.op.gradient(&mut Backward { graph: self, node: &operands, position: index, seeds, wanted })?;
            if let Some(padding) = padding {
                padding.mask_gradients(self, index, &mut gradients)?;
            }
            flow.check_unchanged(self, index, first_new)?;
            self.note_rereads(&node, first_new);
            for (&input, gradient) in node.inputs.iter().zip(gradients) {
                if let Some(gradient) = gradient {
                    self.accumulate(&mut sums, input, gradient)?;
                }
            }
        }
        self.location = location;
        Ok(leaves.iter().map(|leaf| sums.get(leaf).copied()).collect())
    }

    /// Notes what the nodes from `first_new` on read again for `node`, if that is in another block.
    fn note_rereads(&mut self, node: &Node, first_new: usize) {
        let Some((forward, backward)) = node.block.zip(self.current_block()).filter(|(a, b)| a != b) else { return };
        // The gradient of a view reads no operand.
        if node.op.is_view() {
            return;
        }
        let is_foreign = |value: Value| match self.producer(value) {
            Some(producer) => producer.block != node.block,
            None => matches!(self.values()[value.0].origin, Origin::Input),
        };
        // A rule takes views again, and so may read what the node saw only through one.
        let viewed = |&view: &Value| self.producer(view).filter(|view| view.op.is_view()).map(|view| view.inputs[0]);
        let seen: FxHashSet<Value> =
            node.inputs.iter().flat_map(|&input| iter::successors(Some(input), viewed)).collect();
        let inputs = self.nodes[first_new..].iter().flat_map(|node| &node.inputs);
        let rereads: Vec<_> = inputs
            .filter(|input| self.is_variable(**input) || seen.contains(input) && is_foreign(**input))
            .map(|&variable| Reread { forward, backward, variable })
            .collect();
        self.rereads.extend(rereads);
    }

    fn accumulate(&mut self, sums: &mut FxHashMap<Value, Value>, value: Value, mut gradient: Value) -> Result {
        if let Some(&earlier) = sums.get(&value) {
            let sum = self.add_gradients(earlier, gradient)?;
            gradient = self.simplify_now(sum, &[SUM_OF_PADDED], &RefCell::default());
        }
        sums.insert(value, gradient);
        Ok(())
    }
}

/// What depends on the leaves, and how assignments interfere.
#[derive(Default)]
struct Flow {
    varying: FxHashSet<Value>,
    /// The nodes that read a variable which their own block has assigned a varying value.
    cut_reads: FxHashMap<usize, Value>,
    /// For each block and variable, the last node that assigns it.
    last_writes: FxHashMap<(Option<usize>, Value), usize>,
}

impl Flow {
    fn new(graph: &Graph, first: usize, leaves: &[Value], redirected: &FxHashMap<Value, Value>) -> Self {
        let mut flow = Self { varying: leaves.iter().copied().collect(), ..Self::default() };
        // Variables that hold a varying value, and what is computed from them.
        let mut cut = FxHashMap::<(Option<usize>, Value), Value>::default();
        for (index, node) in graph.nodes.iter().enumerate().skip(first) {
            let results = |inputs: &[bool]| node.op.varies(inputs, node.outputs.len() + node.writes.len());
            let varying = results(&node.inputs.iter().map(|input| flow.varying.contains(input)).collect::<Vec<_>>());
            let causes: Vec<Option<Value>> =
                node.inputs.iter().map(|&input| cut.get(&(node.block, input)).copied()).collect();
            let is_cut = results(&causes.iter().map(Option::is_some).collect::<Vec<_>>());
            let cause = causes.into_iter().flatten().next();
            for (position, &result) in node.outputs.iter().chain(&node.writes).enumerate() {
                let is_float = graph.dtype(result).is_float();
                let key = (node.block, result);
                if position >= node.outputs.len() {
                    flow.last_writes.insert(key, index);
                    match is_float && (varying[position] || is_cut[position]) {
                        true => cut.insert(key, result),
                        false => cut.remove(&key),
                    };
                    continue;
                }
                if is_float && varying[position]
                    || redirected.get(&result).is_some_and(|old| flow.varying.contains(old))
                {
                    flow.varying.insert(result);
                }
                if let Some(cause) = cause.filter(|_| is_float && is_cut[position]) {
                    cut.insert(key, cause);
                    flow.cut_reads.insert(index, cause);
                }
            }
        }
        flow
    }

    /// Fails if the nodes from `first_new` on read a variable that was assigned after node `index` read it.
    fn check_unchanged(&self, graph: &Graph, index: usize, first_new: usize) -> Result {
        let node = &graph.nodes[index];
        for &input in graph.nodes[first_new..].iter().flat_map(|node| &node.inputs) {
            let written = |block| self.last_writes.get(&(block, input)).is_some_and(|&write| write > index);
            if written(node.block) || written(graph.current_block()) {
                let variable = graph.describe(input);
                let name = node.op.name();
                let location = node.location;
                fail!(
                    Graph,
                    "the gradient of {name} at {location} needs {variable} as it was, but it has been assigned since: take \
                     all gradients before any update"
                );
            }
        }
        Ok(())
    }
}
