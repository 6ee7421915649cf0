//! Calls of host functions, and the results of calls of a graph's own functions.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_runtime::{DType, Result, Step, fail};

use super::{Operator, identity};
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::Lowering;

/// The function of this name. Its inputs are views of its own, whose numbers are its streams.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct HostCall(String);

/// A copy of its first input. The others are the call's arguments, so that a gradient cannot stop here unnoticed.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Returned;

impl Graph {
    /// Hands `arguments` to a host function, and gives its results.
    pub fn host_call(&mut self, name: &str, arguments: &[Value], results: Vec<Type>) -> Result<Vec<Value>> {
        if self.current_block().is_none() || !self.scans.is_empty() {
            fail!(Graph, "a host function can be called only in a step or a `#[program]`, and not in a scan");
        }
        let mark = self.zeros(DType::U8, &[0])?;
        let own = |&value: &Value| Ok(self.add(identity(), &[value], vec![self.ty(value).clone()], &[])?[0]);
        let inputs: Vec<Value> = [mark].iter().chain(arguments).map(own).collect::<Result<_>>()?;
        self.add(Arc::new(HostCall(name.into())), &inputs, results, &[])
    }

    /// A function's `result` as it is after a call on `arguments`.
    pub fn returned(&mut self, result: Value, arguments: &[Value]) -> Result<Value> {
        self.apply(Returned, &[&[result], arguments].concat(), self.ty(result).clone())
    }
}

impl Operator for HostCall {
    fn name(&self) -> String {
        format!("the host function `{}`", self.0)
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn has_effect(&self) -> bool {
        true
    }

    fn host_function(&self) -> Option<&str> {
        Some(&self.0)
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut steps = Vec::new();
        for &argument in &node.inputs[1..] {
            let staged = lowering.for_host(argument);
            lowering.copy_into(
                &lowering.view_of(argument).clone(),
                &staged,
                &staged.order(),
                "a host function needs its argument in a row-major buffer",
            );
            steps.push(Step::Download(argument.0, staged.buffer));
        }
        steps.push(Step::Call(node.inputs[0].0));
        for &result in &node.outputs {
            let staged = lowering.for_host(result);
            steps.push(Step::Upload(result.0, staged.buffer));
            lowering.alias(result, staged);
        }
        lowering.push_host(Step::Sequence(steps));
        Ok(())
    }
}

impl Operator for Returned {
    fn name(&self) -> String {
        "the call of a function".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let source = lowering.view_of(node.inputs[0]).clone();
        let order = lowering.preferred_order(node.outputs[0], std::slice::from_ref(&source));
        let copy = lowering.output(node.outputs[0], &order);
        lowering.copy_into(&source, &copy, &order, "the next call of the function would overwrite its result");
        Ok(())
    }
}
