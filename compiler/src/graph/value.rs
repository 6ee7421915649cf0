//! What the graph knows of each tensor.

use std::{fmt, panic::Location, sync::Arc};

use serde::{Deserialize, Serialize};
use tilewright_runtime::DType;
use tilewright_runtime::text::{self, Text};

use super::{Initial, Mapping};

/// A line of the user's source.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SourceLocation {
    #[serde(deserialize_with = "text::read")]
    file: Text,
    line: u32,
}

impl SourceLocation {
    /// The caller's location.
    #[track_caller]
    pub fn caller() -> Self {
        Self { file: Location::caller().file(), line: Location::caller().line() }
    }

    /// A location that is no line of source, such as a node of an ONNX model.
    pub fn named(name: &str) -> Self {
        Self { file: text::intern(name), line: 0 }
    }
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(self.file) } else { write!(f, "{}:{}", self.file, self.line) }
    }
}

/// What a variable is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Checkpoints hold it.
    #[default]
    State,
    /// Weights files hold it too.
    Weight,
    /// It is the counter of an operation that draws random numbers.
    Random,
    /// Its first axis counts entries, which lie outside the tiles' memory.
    Remote,
    /// It passes an argument to a function, and no file holds it.
    Argument,
    /// The caller of each run lends its memory, which is row-major. So nothing is hoisted from it.
    Lent,
}

/// The index of a tensor in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Value(pub usize);

/// An element type and a logical shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The sizes.
    pub shape: Vec<usize>,
}

impl Type {
    /// A type whose size the graph has yet to check.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size when stored.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bytes()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// Where a value comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Origin {
    /// The host uploads it.
    Input,
    /// It keeps its contents between runs, and can be assigned.
    Variable(Initial),
    /// It never changes.
    Constant(Initial),
    /// The body of a scan gets it anew in each step.
    Step,
    /// The node of this index computes it.
    Node(usize),
}

/// What the graph knows of a value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    /// Its type.
    pub ty: Type,
    /// Where it comes from.
    pub origin: Origin,
    /// The user's name for it.
    pub name: Option<String>,
    /// Where it was made.
    #[serde(rename = "place")]
    pub location: SourceLocation,
    /// What it is for, if it is a variable.
    pub role: Role,
    /// How it is cut into parts, if it is a variable that the user has mapped to tiles.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) mapping: Option<Arc<Mapping>>,
}
