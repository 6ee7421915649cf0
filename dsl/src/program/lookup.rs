//! From names to the typed handles of a compiled graph, and from handles back to its values.

use tilewright_compiler::{self as compiler, Type, Value};
use tilewright_runtime::{Element, Error, ErrorKind, Result, fail};
use tilewright_session::{self as untyped, Port, listed};

use crate::shape::Shape;
use crate::tensor::handle::{GraphId, Handle};
use crate::tensor::nested::Declared;
use crate::{Compiled, Program, ProgramInfo, RemoteBuffer, Tensor, TensorInfo, Tensors};

impl Compiled {
    /// Every variable, and every tensor that a program uses.
    pub fn tensors(&self) -> Vec<TensorInfo> {
        self.untyped.tensors()
    }

    /// The inputs of an imported model that became constants because they decide a shape or a setting, each with the
    /// bytes of its elements.
    pub fn constant_inputs(&self) -> impl Iterator<Item = (TensorInfo, &[u8])> {
        self.untyped.constant_inputs()
    }

    /// Every program.
    pub fn programs(&self) -> Vec<ProgramInfo> {
        self.untyped.programs()
    }

    /// The program of this name. With `()` for `In` or `Out`, those tensors go through `write` and `read`, or streams.
    pub fn program<In: Tensors, Out: Tensors>(&self, name: &str) -> Result<Program<In, Out>> {
        Ok(Program::new(self.id, self.untyped_program(name, &In::declared(), &Out::declared())?))
    }

    fn untyped_program(&self, name: &str, inputs: &[Declared], outputs: &[Declared]) -> Result<untyped::Program> {
        let index = self.untyped.find_program(name)?;
        let signature = self.untyped.signature(index);
        let checked = |verb: &str, ports: &[Port], declared: &[Declared]| {
            if !declared.is_empty() && declared.len() != ports.len() {
                let names = listed(ports.iter().map(|port| port.name.as_str()));
                fail!(
                    Input,
                    "`{name}` {verb} {} tensors ({names}), but its type here has {}",
                    ports.len(),
                    declared.len()
                );
            }
            let mut values = Vec::new();
            for (declared, port) in declared.iter().zip(ports) {
                declared.check(&port.name, self.untyped.graph().ty(port.value))?;
                values.push(port.value);
            }
            Ok(values)
        };
        let inputs = checked("takes", &signature.inputs, inputs)?;
        let outputs = checked("gives", &signature.outputs, outputs)?;
        Ok(untyped::Program::new(name, index, inputs, outputs))
    }

    /// A variable, an input or an output by its name. Where programs share a name, write `program.name`.
    pub fn tensor<T: Element, S: Shape>(&self, name: &str) -> Result<Tensor<T, S>> {
        let value = self.untyped.find_tensor(name)?;
        Declared::of::<T, S>().check(name, self.untyped.graph().ty(value))?;
        Ok(Tensor::new(self.id.handle(Some(value))))
    }

    /// The remote buffer of this name.
    pub fn remote_buffer<T: Element, S: Shape>(&self, name: &str) -> Result<RemoteBuffer<T, S>> {
        let value = self.untyped.find_remote_buffer(name)?;
        let Type { dtype, shape } = self.untyped.graph().ty(value);
        Declared::of::<T, S>().check(name, &Type::new(*dtype, &shape[1..]))?;
        Ok(RemoteBuffer::new(self.id.handle(Some(value))))
    }

    /// The value that a handle stands for. It fails if the handle is another graph's, or is newer than this.
    pub(crate) fn value(&self, handle: Handle) -> Result<Value> {
        // While a graph is built, a foreign handle is an error of kind `Graph`. Here it is bad input.
        let value = handle.value_in(self.id).map_err(|error| Error::new(ErrorKind::Input, error.to_string()))?;
        if value.0 >= self.untyped.graph().values().len() {
            let name = handle.inspect(compiler::Graph::describe).unwrap_or_else(|| "a tensor".into());
            fail!(Input, "{name} was made after this session was compiled");
        }
        Ok(value)
    }

    /// Fails unless `graph`, which `program` was added to, is this one.
    pub(crate) fn check_owns(&self, graph: GraphId, program: &untyped::Program) -> Result {
        if graph != self.id {
            fail!(Input, "the program `{}` belongs to another graph", program.name());
        }
        Ok(())
    }
}
