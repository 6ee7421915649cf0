//! Checks a request's inputs against what the model declares and what the user allows, before anything is planned.

use tilewright_compiler::Type;
use tilewright_runtime::{Result, fail};
use tilewright_session::serving::Input;

use crate::import::listed;
use crate::sizes::Sizes;
use crate::{Model, Port, limits};

pub struct Admission {
    /// The inputs that must be given, and then those that have a default.
    pub ports: Vec<Port>,
    required: usize,
    pub sizes: Sizes,
}

impl Admission {
    pub fn new(model: &Model, sizes: Sizes) -> Result<Self> {
        let mut ports = model.inputs();
        ports.iter().try_for_each(|port| port.dtype().map(drop))?;
        let required = ports.len();
        ports.extend(model.optional_inputs());
        sizes.check_names(&ports)?;
        for port in &ports {
            sizes.shapes.get(port.name()).map_or(Ok(()), |shape| sizes.check(port, shape))?;
        }
        Ok(Self { ports, required, sizes })
    }

    pub fn required(&self) -> &[Port] {
        &self.ports[..self.required]
    }

    /// The position of an input among the ports.
    pub fn position(&self, name: &str) -> Result<usize> {
        let Some(position) = self.ports.iter().position(|port| port.name() == name) else {
            fail!(Input, "the model has no input `{}`; it has {}", name.escape_debug(), self.names());
        };
        Ok(position)
    }

    fn names(&self) -> String {
        listed(self.required().iter().map(Port::name))
    }

    /// Fails unless a port takes this type.
    pub fn check(&self, position: usize, Type { dtype, shape }: &Type) -> Result {
        let port = &self.ports[position];
        let name = port.name().escape_debug();
        let own = port.dtype()?;
        if own != *dtype {
            fail!(Input, "the input `{name}` must hold {own}, but holds {dtype}");
        }
        self.sizes.check(port, shape)?;
        limits::check_shape(shape).map_err(|error| error.about(format_args!("the input `{name}`")))
    }

    pub fn check_complete(&self, given: &[Input<'_>]) -> Result {
        match self.required().iter().find(|port| given.iter().all(|input| input.name != port.name())) {
            Some(port) => {
                fail!(Input, "the input `{}` is missing: the model takes {}", port.name().escape_debug(), self.names())
            }
            None => Ok(()),
        }
    }
}
