//! The node that a rule is tried on, and what the rule may ask about the graph around it.

use std::cell::RefCell;

use tilewright_codelets::expr::{Binary, Op};

use super::Rule;
use super::term::Term;
use super::walk::Walk;
use crate::Folder;
use crate::graph::{Graph, Node, Value};
use crate::ops::Primitive;

pub(crate) struct Site<'a> {
    /// It ends with the node, or with what rules have added for it.
    pub graph: &'a mut Graph,
    pub folder: &'a RefCell<Folder>,
    pub node: Node,
    /// What the pass knows of later nodes. There are none while the graph is still being built.
    pub(super) walk: Option<&'a mut Walk>,
}

impl Graph {
    /// What the first rule that matches makes of `value`, which has just been computed; or else `value`.
    pub fn simplify_now(&mut self, value: Value, rules: &[Rule], folder: &RefCell<Folder>) -> Value {
        let is_here = |node: &&Node| node.block == self.current_block() && node.outputs[0] == value;
        let Some(node) = self.producer(value).filter(is_here).cloned() else { return value };
        let Some(better) = (Site { graph: self, folder, node, walk: None }).try_rules(rules) else { return value };
        self.detours.rewrites.push([better, value]);
        better
    }
}

impl Site<'_> {
    /// Applies the first rule that matches, and notes that.
    pub(super) fn try_rules(&mut self, rules: &[Rule]) -> Option<Value> {
        let result = *self.node.outputs.first()?;
        rules.iter().find_map(|rule| {
            let better = (rule.apply)(self).filter(|&better| self.graph.ty(better) == self.graph.ty(result))?;
            // A result keeps its elements when a variable is assigned later.
            let better = if self.graph.is_variable(better) { self.graph.snapshot(better).ok()? } else { better };
            *self.graph.fired.entry(rule.name.into()).or_default() += 1;
            Some(better)
        })
    }

    /// The node's first result.
    pub fn value(&self) -> Value {
        self.node.outputs[0]
    }

    /// The same, as the root of a pattern. Patterns are for floats of 16 and 32 bits.
    pub(super) fn result(&self) -> Option<Term<'_>> {
        let ty = self.graph.ty(self.value());
        let is_common = ty.dtype.is_float() && !ty.dtype.is_wide() && !ty.dtype.is_fp8();
        (is_common && ty.elements() > 0 && !self.node.op.is_view()).then(|| Term::new(self, self.value()))
    }

    /// The node that computes `value`, if its inputs can be read here and are still what they were there.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        let index = self.graph.producer_index(value)?;
        let node = &self.graph.nodes[index];
        let has_changed = |&input: &Value| {
            self.graph.is_variable(input)
                && match &self.walk {
                    Some(walk) => walk.is_assigned_since(input, index),
                    None => self.graph.nodes[index..].iter().any(|later| later.writes.contains(&input)),
                }
        };
        (node.block == self.node.block && !node.inputs.iter().any(has_changed)).then_some(node)
    }

    /// Whether nothing would need `piece` once the node is replaced. Otherwise a rule would only add work.
    pub(super) fn frees(&self, piece: Value) -> bool {
        self.walk.as_ref().is_none_or(|walk| walk.only_leads_here(piece))
    }

    /// Whether the only user of the node's result is `op` of that and of something smaller, such as a row of weights.
    pub(super) fn meets_a_row(&self, op: Binary) -> bool {
        let Some(walk) = self.walk.as_ref().filter(|walk| !walk.is_exported(self.value())) else { return false };
        let [user] = walk.users(self.value()).collect::<Vec<_>>()[..] else { return false };
        let is_row = |&input: &Value| {
            let source = Term::new(self, walk.current(input)).shape();
            source.iter().rev().skip(1).all(|&size| size == 1)
        };
        matches!(user.op.primitive(), Some(Primitive::Map(expr)) if expr.output(0).op == Op::Binary(op))
            && user.inputs.len() == 2
            && user.inputs.iter().filter(|&&input| input != self.value()).any(is_row)
    }

    /// Whether `value` stays the same from one run to the next, so that work on it is hoisted out of the runs.
    pub(super) fn is_invariant(&self, value: Value) -> bool {
        self.walk.as_ref().is_some_and(|walk| walk.is_invariant(self.node.block, value))
    }
}
