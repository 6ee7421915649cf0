//! One instance of a model, which generated code gives its types.

use std::collections::BTreeSet;
use std::fmt;

use tilewright_runtime::{Blob, Element, Host, Result, fail};

use crate::embedded::Embedded;
use crate::memory::Memory;
use crate::plan::{Program, Variable};
use crate::{Options, Tensor, shaped, tensor};

/// A model with its own variables and threads.
pub struct Instance {
    memory: Memory,
    /// For each program.
    states: Vec<State>,
    /// The tensors that earlier runs have left.
    left: BTreeSet<usize>,
}

struct State {
    outputs: Vec<Download>,
    /// The bound buffers that a run changes or outdates.
    changes: Vec<usize>,
}

struct Download {
    bytes: Blob,
    /// Whether the latest run has reached it, which one in a branch need not.
    is_filled: bool,
}

struct Transfers<'a> {
    program: &'a Program,
    inputs: &'a [&'a [u8]],
    outputs: &'a mut [Download],
}

impl Host for Transfers<'_> {
    fn upload(&mut self, stream: usize, bytes: &mut [u8]) -> Result {
        // A tensor without elements is no argument.
        match self.program.inputs.iter().zip(self.inputs).find(|(own, _)| **own == stream) {
            _ if bytes.is_empty() => {}
            Some((_, input)) if input.len() == bytes.len() => bytes.copy_from_slice(input),
            _ => fail!(File, "the model's code and its plan differ in an input: generate it again"),
        }
        Ok(())
    }

    fn download(&mut self, stream: usize, bytes: &[u8]) -> Result {
        if let Some(position) = self.program.outputs.iter().position(|output| output.stream == stream) {
            self.outputs[position].bytes.copy_from_slice(bytes);
            self.outputs[position].is_filled = true;
        }
        Ok(())
    }
}

impl Instance {
    /// Reads the plan for this CPU and packs the weights, unless another instance has.
    pub fn new(model: &Embedded, options: &Options) -> Result<Self> {
        let memory = Memory::new(model.plan(options.cpu()?)?, options.thread_count()?)?;
        let state = |program: &Program| {
            let download = |bytes| Ok(Download { bytes: Blob::zeroed(bytes)?, is_filled: false });
            let outputs = program.outputs.iter().map(|output| download(output.bytes)).collect::<Result<_>>()?;
            Ok(State { outputs, changes: memory.dependents(&program.assigns) })
        };
        let states = memory.plan.description.programs.iter().map(state).collect::<Result<_>>()?;
        Ok(Self { memory, states, left: BTreeSet::new() })
    }

    /// Runs the program at this position.
    pub fn run(&mut self, index: usize, inputs: &[&[u8]]) -> Result {
        let plan = self.memory.plan.clone();
        let program = &plan.description.programs[index];
        if let Some((_, needed)) = program.needs.iter().find(|(tensor, _)| !self.left.contains(tensor)) {
            let name = &plan.code.executable().programs[index].name;
            fail!(Input, "`{name}` needs {needed}, which no earlier step has surely uploaded or computed");
        }
        let State { outputs, changes } = &mut self.states[index];
        outputs.iter_mut().for_each(|output| output.is_filled = false);
        let outcome = self.memory.run(index, &mut Transfers { program, inputs, outputs });
        self.memory.outdate(changes);
        match outcome {
            Ok(()) => self.left.extend(&program.leaves),
            Err(_) => self.left.retain(|tensor| !program.leaves.contains(tensor)),
        }
        outcome
    }

    /// An output of a program's latest run, by its position. `name` is for the error.
    pub fn output<T: Tensor>(&self, program: usize, position: usize, name: &str) -> Result<&T> {
        let Download { bytes, is_filled } = &self.states[program].outputs[position];
        if !is_filled {
            fail!(Input, "the run has not reached the step that downloads `{name}`");
        }
        shaped(tensor::elements(bytes)?)
    }

    /// The variables that its programs depend on.
    pub fn variables(&self) -> &[Variable] {
        &self.memory.plan.description.variables
    }

    fn variable<T: Element>(&self, name: &str) -> Result<&Variable> {
        let Some(variable) = self.variables().iter().find(|variable| variable.name() == name) else {
            fail!(Input, "the model has no variable `{}`; `variables` lists its own", name.escape_debug());
        };
        if variable.dtype() != T::DTYPE {
            fail!(Input, "`{name}` holds {}, and not {}", variable.dtype(), T::DTYPE);
        }
        Ok(variable)
    }

    /// The elements of a variable, in row-major order.
    pub fn read<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let variable = self.variable::<T>(name)?;
        let mut plain = Blob::zeroed(variable.shape().iter().product::<usize>() * size_of::<T>())?;
        variable.layout.iter().for_each(|copy| copy.undo(&mut plain, self.memory.contents(variable.buffer)));
        Ok(tensor::elements(&plain)?.to_vec())
    }

    /// Replaces them.
    pub fn write<T: Element>(&mut self, name: &str, elements: &[T]) -> Result {
        let variable = self.variable::<T>(name)?.clone();
        let (shape, given) = (variable.shape(), elements.len());
        let count: usize = shape.iter().product();
        if given != count {
            fail!(Input, "`{name}` is {} {shape:?}, which has {count} elements, but {given} were given", T::DTYPE);
        }
        self.memory.make_own(&[variable.buffer])?;
        let stored = self.memory.contents_mut(variable.buffer);
        variable.layout.iter().for_each(|copy| copy.apply(bytemuck::cast_slice(elements), stored));
        self.memory.outdate(&self.memory.dependents(&[variable.buffer]));
        Ok(())
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Instance").field("isa", &self.memory.plan.code.executable().target.isa).finish_non_exhaustive()
    }
}
