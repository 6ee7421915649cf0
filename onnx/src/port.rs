//! What a model declares of its inputs and outputs.

use std::collections::BTreeMap;
use std::fmt;

use tilewright_runtime::{DType, Result, fail};

use crate::{proto, tensor};

/// The size of an axis, as a model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// A number.
    Fixed(usize),
    /// A symbolic dimension.
    Named(String),
    /// Any.
    Unknown,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => name.escape_debug().fmt(f),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// An input or an output of a model. It prints as its name, type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    name: String,
    data_type: Option<i32>,
    shape: Option<Vec<Size>>,
}

impl Port {
    pub(crate) fn new(info: &proto::ValueInfo) -> Self {
        let size = |dim: &proto::Dimension| match (dim.size.and_then(|size| size.try_into().ok()), dim.name()) {
            (Some(size), _) => Size::Fixed(size),
            (_, "" | "?") => Size::Unknown,
            (_, name) => Size::Named(name.into()),
        };
        let ty = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
        let shape = ty.and_then(|ty| ty.shape.as_ref()).map(|shape| shape.dims.iter().map(size).collect());
        Self { name: info.name.clone(), data_type: ty.map(|ty| ty.data_type), shape }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements. It is an error if that is not supported, or if this is no tensor.
    pub fn dtype(&self) -> Result<DType> {
        let name = self.name.escape_debug();
        let Some(code) = self.data_type else { fail!(Graph, "`{name}` is not declared as a tensor") };
        tensor::dtype(code.into()).map_err(|error| error.about(format_args!("`{name}`")))
    }

    /// Its sizes, unless even the rank is open.
    pub fn shape(&self) -> Option<&[Size]> {
        self.shape.as_deref()
    }

    fn sizes(&self) -> String {
        self.shape
            .as_ref()
            .map_or("…".into(), |shape| shape.iter().map(Size::to_string).collect::<Vec<_>>().join(", "))
    }

    /// The axes that have a symbolic dimension, each with its name.
    pub(crate) fn dims(&self) -> impl Iterator<Item = (usize, &str)> {
        let sizes = self.shape.iter().flatten().enumerate();
        sizes.filter_map(|(axis, size)| if let Size::Named(name) = size { Some((axis, &**name)) } else { None })
    }

    /// Fails unless `given` fits. A dimension that `dims` lacks may have any size, also another one on each axis.
    pub(crate) fn check(&self, given: &[usize], dims: &BTreeMap<String, usize>) -> Result {
        let Some(shape) = &self.shape else { return Ok(()) };
        let mut problem = (shape.len() != given.len()).then(String::new);
        for (size, &given) in shape.iter().zip(given).filter(|_| shape.len() == given.len()) {
            match size {
                Size::Fixed(size) if *size != given => problem = Some(String::new()),
                Size::Named(name) if dims.get(name).is_some_and(|bound| *bound != given) => {
                    problem = Some(format!(" with {size} = {}", dims[name]));
                }
                _ => {}
            }
        }
        let Some(binding) = problem else { return Ok(()) };
        fail!(
            Input,
            "the input `{}` must have the shape [{}]{binding}, but has {given:?}",
            self.name.escape_debug(),
            self.sizes()
        );
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.dtype().map_or("?".into(), |dtype| dtype.to_string());
        write!(f, "{}: {dtype} [{}]", self.name.escape_debug(), self.sizes())
    }
}
