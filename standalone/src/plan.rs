//! A model as it is planned for one target, and its encoding. That may change with any release.
//!
//! The bytes are DEFLATE of postcard: the executable, its [`Description`], and then each vertex's kernel after its name.

use serde::{Deserialize, Serialize};
use tilewright_codelets::boxes::BoxCopy;
use tilewright_codelets::registry::{self, Reader};
use tilewright_runtime::{DType, Executable, Result, fail};

/// What running an executable takes. All `usize` are indices of its bound buffers, unless they say otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    /// For each bound buffer.
    pub sources: Vec<Source>,
    /// Each comes after those whose results it reads.
    pub tasks: Vec<Task>,
    /// The executable's first programs.
    pub programs: Vec<Program>,
    /// Those that a program depends on.
    pub variables: Vec<Variable>,
}

/// What a bound buffer starts with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    /// Nothing, since no program depends on it.
    Unused,
    /// Zeros.
    Zeros,
    /// The embedded weights, from this offset on.
    Embedded(usize),
    /// A result of the task at this position.
    Task(usize),
}

/// Work on weights, such as packing, which is repeated only after one of them has changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Task {
    /// The executable's program that runs it.
    pub program: usize,
    /// Its inputs.
    pub reads: Vec<usize>,
    /// Its results.
    pub writes: Vec<usize>,
}

/// One of the model's programs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    /// The stream of each argument.
    pub inputs: Vec<usize>,
    /// What it gives.
    pub outputs: Vec<Output>,
    /// The variables that it changes.
    pub assigns: Vec<usize>,
    /// The number and the name of each tensor that an earlier run must have left.
    pub needs: Vec<(usize, String)>,
    /// The numbers of those that it leaves, and that some program needs.
    pub leaves: Vec<usize>,
}

/// A tensor that a program downloads.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Output {
    pub stream: usize,
    pub bytes: usize,
}

/// A tensor that keeps its contents between runs: a weight, an optimiser's moment or a state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variable {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    pub(crate) buffer: usize,
    /// From row-major order to its buffer.
    pub(crate) layout: Vec<BoxCopy>,
}

impl Variable {
    #[doc(hidden)]
    pub fn new(name: &str, dtype: DType, shape: &[usize], buffer: usize, layout: Vec<BoxCopy>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), buffer, layout }
    }

    /// Its name in the graph or in the ONNX model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its sizes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

/// The bytes of a plan, or `None` if a kernel cannot be stored.
#[inline]
pub fn encode(executable: &Executable, description: &Description) -> Option<Vec<u8>> {
    const SMALLEST: u8 = 9;
    let mut bytes = postcard::to_allocvec(&(executable, description)).ok()?;
    for vertex in executable.phases.iter().flat_map(|phase| &phase.tiles).flat_map(|work| &work.vertices) {
        let (name, kernel) = registry::for_reader(&*vertex.kernel)?;
        bytes = postcard::to_extend(name, bytes).ok()?;
        bytes.extend(kernel);
    }
    Some(miniz_oxide::deflate::compress_to_vec(&bytes, SMALLEST))
}

pub(crate) fn decode(bytes: &[u8], readers: &[Reader]) -> Result<(Executable, Description)> {
    let Some(plan) = miniz_oxide::inflate::decompress_to_vec(bytes).ok().and_then(|bytes| read(&bytes, readers)) else {
        fail!(File, "the model's plan is damaged, or is from another build of Tilewright: generate the model again");
    };
    Ok(plan)
}

fn read(bytes: &[u8], readers: &[Reader]) -> Option<(Executable, Description)> {
    let ((mut executable, description), mut rest): ((Executable, _), _) = postcard::take_from_bytes(bytes).ok()?;
    for vertex in executable.phases.iter_mut().flat_map(|phase| &mut phase.tiles).flat_map(|work| &mut work.vertices) {
        let name: &str;
        (name, rest) = postcard::take_from_bytes(rest).ok()?;
        let reader = readers.iter().find(|reader| reader.name == name)?;
        vertex.kernel = (reader.read)(&mut rest).ok()?;
    }
    rest.is_empty().then_some((executable, description))
}
