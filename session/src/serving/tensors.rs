//! The named tensors that a predictor takes and gives.

use std::{fmt, sync::Arc};

use tilewright_compiler::Type;
use tilewright_runtime::{DType, Element, Result, fail, zeroed_vec};

use crate::listed;

/// The inputs of one request, by name. They borrow their elements.
#[derive(Clone, Default)]
#[must_use]
pub struct Inputs<'a>(Vec<Input<'a>>);

/// One of [`Inputs`].
#[derive(Clone)]
pub struct Input<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its element type and its shape.
    pub ty: Type,
    /// Its elements in row-major order, aligned for their type.
    pub bytes: &'a [u8],
}

impl<'a> Inputs<'a> {
    /// None.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input, or replaces the one of this name. Its elements are in row-major order.
    pub fn with<T: Element>(mut self, name: &'a str, shape: impl AsRef<[usize]>, elements: &'a [T]) -> Self {
        self.0.retain(|input| input.name != name);
        self.0.push(Input { name, ty: Type::new(T::DTYPE, shape.as_ref()), bytes: bytemuck::cast_slice(elements) });
        self
    }

    /// Every input.
    #[doc(hidden)]
    pub fn all(&self) -> &[Input<'a>] {
        &self.0
    }

    /// Fails if an input has not as many elements as its shape says.
    #[doc(hidden)]
    pub fn check(&self) -> Result {
        for Input { name, ty, bytes } in &self.0 {
            let given = bytes.len() / ty.dtype.bytes();
            let elements = ty.shape.iter().fold(1usize, |elements, &size| elements.saturating_mul(size));
            if given != elements {
                let (name, shape) = (name.escape_debug(), &ty.shape);
                fail!(
                    Input,
                    "the input `{name}` has the shape {shape:?}, which has {elements} elements, but {given} were given"
                );
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Inputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|input| format!("{}: {}", input.name, input.ty))).finish()
    }
}

/// The results of one request, in the model's order.
#[derive(Clone, Debug)]
pub struct Outputs(Vec<Output>);

/// One of [`Outputs`]. It prints as its name, type and shape.
#[derive(Clone)]
pub struct Output {
    name: Arc<str>,
    ty: Type,
    /// They are aligned for any element.
    words: Vec<u64>,
}

impl Outputs {
    /// These, in order.
    #[doc(hidden)]
    pub fn new(outputs: Vec<Output>) -> Self {
        Self(outputs)
    }

    /// The elements of an output in row-major order, and its shape.
    pub fn get<T: Element>(&self, name: &str) -> Result<(&[T], &[usize])> {
        let Some(output) = self.iter().find(|output| output.name() == name) else {
            fail!(Input, "there is no output `{name}`, only {}", listed(self.iter().map(Output::name)));
        };
        Ok((output.elements()?, output.shape()))
    }

    /// Every output.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Output> {
        self.0.iter()
    }
}

impl Output {
    /// A copy of `bytes`, which are the elements of a tensor of this type.
    #[doc(hidden)]
    pub fn new(name: Arc<str>, ty: Type, bytes: &[u8]) -> Result<Self> {
        let mut words = zeroed_vec::<u64>(bytes.len().div_ceil(size_of::<u64>()))?;
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Ok(Self { name, ty, words })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// Its sizes.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// Its elements in row-major order. It fails unless they are `T`.
    pub fn elements<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype() {
            fail!(Input, "the output `{}` holds {}, not {}", self.name.escape_debug(), self.dtype(), T::DTYPE);
        }
        Ok(bytemuck::checked::cast_slice(self.bytes()))
    }

    /// The same as bytes.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.ty.bytes()]
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name.escape_debug(), self.ty)
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
