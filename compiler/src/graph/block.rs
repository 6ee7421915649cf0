//! Blocks, which are runs of nodes that are compiled together, and the programs that are made of them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Result, fail};

use super::{Graph, Node, Origin, Value, numbered};

/// A node of a program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Steps in order.
    Sequence(Vec<Step>),
    /// A step, so many times.
    Repeat(usize, Box<Step>),
    /// The block of this number.
    Block(usize),
    /// Fills an input from the host.
    Upload(Value),
    /// Downloads the second value. The first is the tensor that the user asked for, of which that may be a copy.
    Download(Value, Value),
    /// Looks at a scalar `bool`. It ends the first step of an `If` or a `While`.
    Test(Value),
    /// A test, the step for true, and the step for false.
    If(Box<[Step; 3]>),
    /// A test, and the step that runs before the next test for as long as that gives true.
    While(Box<[Step; 2]>),
    /// A step whose time a profile counts under this name.
    Labelled(String, Box<Step>),
}

impl Step {
    /// Visits the steps that hold no others. One that is repeated no times is skipped.
    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        match self {
            Self::Sequence(steps) => steps.iter().for_each(|step| step.visit(visit)),
            Self::Repeat(0, _) => {}
            Self::Repeat(_, body) | Self::Labelled(_, body) => body.visit(visit),
            Self::If(steps) => steps.iter().for_each(|step| step.visit(visit)),
            Self::While(steps) => steps.iter().for_each(|step| step.visit(visit)),
            step => visit(step),
        }
    }
}

/// A scan whose body is being traced into the graph around it.
#[derive(Clone, Debug)]
pub(crate) struct OpenScan {
    pub steps: usize,
    /// Each first state or sequence, with what stands for it in a step.
    pub states: Vec<[Value; 2]>,
    pub sequences: Vec<[Value; 2]>,
    /// Which rows of a step are within their lengths.
    pub live: Option<Value>,
}

impl Graph {
    /// Starts a block, which takes the nodes that are added until it is closed.
    pub fn open_block(&mut self) -> Result<usize> {
        if self.open_block.is_some() || !self.scans.is_empty() {
            fail!(Graph, "a step cannot be built inside another step, a `#[program]` or a scan");
        }
        self.open_block = Some(self.blocks);
        self.blocks += 1;
        Ok(self.blocks - 1)
    }

    /// Ends the open block.
    pub fn close_block(&mut self) {
        self.open_block = None;
        self.adopted.clear();
    }

    /// Marks the nodes that are added until [`Self::end_recomputed`] to be computed again for their gradients. It
    /// returns false, and needs no end, within a part that is marked already.
    pub fn start_recomputed(&mut self) -> bool {
        let is_outermost = self.recomputed.is_none();
        self.recomputed.get_or_insert(self.nodes.len());
        is_outermost
    }

    /// Ends the marked part.
    pub fn end_recomputed(&mut self) {
        self.recomputed = None;
    }

    pub(crate) fn current_block(&self) -> Option<usize> {
        self.open_block
    }

    fn is_unscoped(&self, value: Value) -> bool {
        self.producer(value).is_some_and(|node| node.block.is_none())
    }

    /// `value`, or the open block's copy of it if it was computed outside any block.
    pub fn adopt(&mut self, value: Value) -> Value {
        if self.open_block.is_none() || !self.is_unscoped(value) {
            return value;
        }
        let mut missing = BTreeSet::new();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            if let Some(index) = self.producer_index(value)
                && self.is_unscoped(value)
                && !self.adopted.contains_key(&value)
                && missing.insert(index)
            {
                pending.extend(&self.nodes[index].inputs);
            }
        }
        for index in missing {
            let node = self.nodes[index].clone();
            let inputs = node.inputs.iter().map(|input| *self.adopted.get(input).unwrap_or(input)).collect();
            let originals = node.outputs.clone();
            let types: Vec<_> = originals.iter().map(|&output| self.ty(output).clone()).collect();
            let copies = self.push(Node { inputs, block: self.open_block, ..node }, types);
            self.detours.copies.extend(copies.iter().zip(&originals).map(|(&copy, &original)| [copy, original]));
            self.adopted.extend(originals.into_iter().zip(copies));
        }
        *self.adopted.get(&value).unwrap_or(&value)
    }

    /// The name and the body of each program.
    pub fn programs(&self) -> &[(String, Step)] {
        &self.programs
    }

    /// Adds a program, and returns its number. A name that is taken gets a number too.
    pub fn add_program(&mut self, name: &str, body: Step) -> Result<usize> {
        let body = self.complete(body)?;
        let name = numbered(name, |name| self.programs.iter().all(|(other, _)| other != name));
        self.programs.push((name, body));
        Ok(self.programs.len() - 1)
    }

    /// Removes all other programs.
    pub fn keep_only_program(&mut self, index: usize) -> Result {
        if index >= self.programs.len() {
            fail!(Graph, "the program is not one of this graph's");
        }
        self.programs = vec![self.programs.swap_remove(index)];
        Ok(())
    }

    /// Checks uploads and tests, and gives each download or test of an unscoped value a block that computes it.
    fn complete(&mut self, step: Step) -> Result<Step> {
        Ok(match step {
            Step::Sequence(steps) => {
                Step::Sequence(steps.into_iter().map(|step| self.complete(step)).collect::<Result<_>>()?)
            }
            Step::Repeat(count, body) => Step::Repeat(count, Box::new(self.complete(*body)?)),
            Step::Upload(value) if !matches!(self.values[value.0].origin, Origin::Input) => {
                fail!(
                    Graph,
                    "{} cannot be uploaded: only an input can, and `Session::write` sets a variable",
                    self.describe(value)
                );
            }
            Step::Labelled(label, body) => Step::Labelled(label, Box::new(self.complete(*body)?)),
            Step::If(steps) => {
                let [test, then, otherwise] = steps.map(|step| self.complete(step));
                Step::If(Box::new([test?, then?, otherwise?]))
            }
            Step::While(steps) => {
                let [test, body] = steps.map(|step| self.complete(step));
                Step::While(Box::new([test?, body?]))
            }
            Step::Test(value) if self.ty(value).elements() != 1 => {
                fail!(Graph, "a condition must have one element, but {} is {}", self.describe(value), self.ty(value));
            }
            Step::Test(value) => self.computed(value, Step::Test)?,
            Step::Download(handle, value) => self.computed(value, |value| Step::Download(handle, value))?,
            step => step,
        })
    }

    fn computed(&mut self, value: Value, user: impl FnOnce(Value) -> Step) -> Result<Step> {
        if !self.is_unscoped(value) {
            return Ok(user(value));
        }
        let block = self.open_block()?;
        let value = self.adopt(value);
        self.close_block();
        Ok(Step::Sequence(vec![Step::Block(block), user(value)]))
    }
}
