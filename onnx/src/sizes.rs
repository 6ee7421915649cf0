//! What the user has said of the inputs' sizes.

use std::collections::{BTreeMap, BTreeSet};

use tilewright_runtime::{Result, fail};

use crate::import::listed;
use crate::{Port, Size};

#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub dims: BTreeMap<String, usize>,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub max_dims: BTreeMap<String, usize>,
    pub max_shapes: BTreeMap<String, Vec<usize>>,
}

impl Sizes {
    /// Fails if an input or a dimension that was named is not among `ports`.
    pub fn check_names(&self, ports: &[Port]) -> Result {
        self.shapes.keys().try_for_each(|name| find_port(ports, name).map(drop))?;
        for (name, largest) in &self.max_shapes {
            let port = find_port(ports, name)?;
            if port.shape().is_some_and(|shape| shape.len() != largest.len()) {
                fail!(Input, "the largest shape {largest:?} has another rank than the input {port}");
            }
        }
        let symbols: BTreeSet<&str> = ports.iter().flat_map(Port::dims).map(|(_, name)| name).collect();
        if let Some(name) = self.dims.keys().chain(self.max_dims.keys()).find(|name| !symbols.contains(name.as_str())) {
            fail!(
                Input,
                "the model's inputs have no dimension `{}`; they have {}",
                name.escape_debug(),
                listed(symbols)
            );
        }
        Ok(())
    }

    /// Fails unless an input may have this shape.
    pub fn check(&self, port: &Port, shape: &[usize]) -> Result {
        port.check(shape, &self.dims)?;
        let name = port.name().escape_debug();
        if let Some(own) = self.shapes.get(port.name()).filter(|own| *own != shape) {
            fail!(Input, "the input `{name}` must have the shape {own:?}, but has {shape:?}");
        }
        for (axis, dim) in port.dims() {
            if let Some(largest) = self.max_dims.get(dim).filter(|&&largest| shape[axis] > largest) {
                let dim = dim.escape_debug();
                fail!(Input, "the input `{name}` has the shape {shape:?}, but `{dim}` may be at most {largest}");
            }
        }
        if let Some(largest) = self.max_shapes.get(port.name())
            && (largest.len() != shape.len() || shape.iter().zip(largest).any(|(size, largest)| size > largest))
        {
            fail!(Input, "the input `{name}` has the shape {shape:?}, but may have at most {largest:?}");
        }
        Ok(())
    }

    /// The shape of an input, if it was given or follows from `dims`.
    pub fn shape_of(&self, port: &Port, dims: &BTreeMap<String, usize>) -> Option<Vec<usize>> {
        let size = |size: &Size| match size {
            Size::Fixed(size) => Some(*size),
            Size::Named(name) => dims.get(name).copied(),
            Size::Unknown => None,
        };
        self.shapes.get(port.name()).cloned().or_else(|| port.shape()?.iter().map(size).collect())
    }
}

pub fn find_port<'p>(ports: &'p [Port], name: &str) -> Result<&'p Port> {
    let Some(port) = ports.iter().find(|port| port.name() == name) else {
        let names = listed(ports.iter().map(Port::name));
        fail!(Input, "the model has no input `{}`; it has {names}", name.escape_debug());
    };
    Ok(port)
}
