//! The two ends of an exchange of bytes between replicas. Whatever lies between them runs meanwhile.

use tilewright_runtime::{Collective, Pattern, Result, Step, fail};

use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{Life, Lowering};
use crate::ops::{Operator, registry::StoredOperator};

/// Its result has memory, but no contents until it has passed through a [`Finish`].
#[derive(Debug)]
struct Start(Pattern);

#[derive(Debug)]
struct Finish;

// Only expansion makes these, and graphs are saved before that.
impl StoredOperator for Start {}
impl StoredOperator for Finish {}

impl Graph {
    pub(super) fn start(&mut self, pattern: Pattern, value: Value, shape: &[usize]) -> Result<Value> {
        self.apply(Start(pattern), &[value], Type::new(self.dtype(value), shape))
    }

    pub(super) fn finish(&mut self, started: Value) -> Result<Value> {
        self.apply(Finish, &[started], self.ty(started).clone())
    }
}

impl Operator for Start {
    fn name(&self) -> String {
        "a collective".into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut from = lowering.view_of(node.inputs[0]).clone();
        let to = lowering.for_host(node.outputs[0]);
        let storage = &mut lowering.storage[from.buffer.0];
        if from.is_row_major()
            && storage.life == Life::Temporary
            && storage.bytes == from.elements() * from.dtype.bytes()
        {
            storage.life = Life::Persistent;
        } else {
            let source = std::mem::replace(&mut from, lowering.for_host(node.inputs[0]));
            lowering.copy_into(&source, &from, &from.order(), "a collective sends from a buffer of its own");
        }
        lowering.push_host(Step::Start(lowering.collectives.len()));
        lowering.collectives.push(Collective { pattern: self.0, from: from.buffer, to: to.buffer });
        lowering.alias(node.outputs[0], to);
        Ok(())
    }
}

impl Operator for Finish {
    fn name(&self) -> String {
        "the end of a collective".into()
    }

    /// Assignments wait for what can fail, so a replica whose partner has failed keeps its variables.
    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let view = lowering.view_of(node.inputs[0]).clone();
        let Some(index) = lowering.collectives.iter().rposition(|collective| collective.to == view.buffer) else {
            fail!(Internal, "a collective was not started");
        };
        lowering.push_host(Step::Finish(index));
        lowering.alias(node.outputs[0], view);
        Ok(())
    }
}
