//! Weights files.

use std::{borrow::Cow, fmt, path::Path};

use safetensors::SafeTensors;
use tilewright_compiler::{Role, Value};
use tilewright_runtime::{DType, Error, ErrorKind, Float, Result, sorting};

use super::{Session, checkpoint, tensor_file};
use crate::compiled::listed;
use crate::files;
use crate::layers::BATCH_COUNT;

/// How a file differs from a graph. It prints as all of that.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mismatch {
    missing: Vec<String>,
    extra: Vec<String>,
    /// Each with what is wrong.
    misshapen: Vec<(String, String)>,
}

impl Mismatch {
    /// The graph's names that the file lacks.
    pub fn missing(&self) -> impl Iterator<Item = &str> {
        self.missing.iter().map(String::as_str)
    }

    /// The file's names that the graph lacks.
    pub fn extra(&self) -> impl Iterator<Item = &str> {
        self.extra.iter().map(String::as_str)
    }

    /// The names whose shape or type does not fit.
    pub fn misshapen(&self) -> impl Iterator<Item = &str> {
        self.misshapen.iter().map(|(name, _)| name.as_str())
    }

    /// Whether there is no difference.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn refuse(&self) -> Result {
        if self.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::File, format!("it does not fit the graph: {self}")))
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        parts.extend((!self.missing.is_empty()).then(|| format!("missing: {}", listed(self.missing()))));
        parts.extend((!self.extra.is_empty()).then(|| format!("extra: {}", listed(self.extra()))));
        parts.extend(self.misshapen.iter().map(|(name, problem)| format!("`{name}` {problem}")));
        f.write_str(if parts.is_empty() { "no difference" } else { "" }).and(f.write_str(&parts.join("; ")))
    }
}

/// The new contents of variables.
pub(super) type Matched<'a> = Vec<(Value, Cow<'a, [u8]>)>;

impl Session {
    /// Writes the modules' variables and those of [`Graph::variable`](crate::Graph::variable) as safetensors, with
    /// PyTorch's names and layouts. The file is replaced in one step, so a failure leaves the old one whole.
    pub fn save_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.write_weights(path.as_ref(), None)
    }

    /// As [`save_weights`](Self::save_weights), with floats rounded to `T`. One that overflows is an error.
    pub fn save_weights_as<T: Float>(&mut self, path: impl AsRef<Path>) -> Result {
        self.write_weights(path.as_ref(), Some(T::DTYPE))
    }

    fn write_weights(&mut self, path: &Path, floats: Option<DType>) -> Result {
        let weights = self.compiled.graph.variables(|role| role == Role::Weight).collect();
        files::write(path, |writer| self.write_tensors(writer, weights, floats, serde_json::json!({"format": "pt"})))
    }

    /// Sets every weight from safetensors of any float type, or from a checkpoint.
    ///
    /// If any name is missing, extra or misshapen, the error lists them all, and no variable changes.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.read_weights(path.as_ref(), Mismatch::refuse).map(drop)
    }

    /// Sets those weights that the file has with the right shape, and tells of the rest.
    pub fn load_matching_weights(&mut self, path: impl AsRef<Path>) -> Result<Mismatch> {
        self.read_weights(path.as_ref(), |_| Ok(()))
    }

    fn read_weights(&mut self, path: &Path, accept: impl FnOnce(&Mismatch) -> Result) -> Result<Mismatch> {
        files::read(path, |bytes| {
            let (file, metadata) = tensor_file::parse(bytes)?;
            let (mut matched, mut mismatch) = self.matched(&file, |role| role == Role::Weight);
            if checkpoint::verify(&file, &metadata)?.is_some() {
                mismatch.extra.clear();
            }
            // Nothing is computed from these counts, and older files have none.
            for name in mismatch.missing.extract_if(.., |name| name.ends_with(BATCH_COUNT)) {
                let count = self.compiled.graph.variable_named(&name);
                matched.extend(count.map(|count| (count, vec![0; self.compiled.graph.ty(count).bytes()].into())));
            }
            accept(&mismatch)?;
            self.store_all(matched).map(|()| mismatch)
        })
    }

    pub(super) fn matched<'a>(
        &self,
        file: &SafeTensors<'a>,
        has_role: impl Fn(Role) -> bool,
    ) -> (Matched<'a>, Mismatch) {
        let (graph, mut matched, mut mismatch) = (&self.compiled.graph, Vec::new(), Mismatch::default());
        for value in graph.variables(&has_role) {
            match file.tensor(graph.name(value)).map(|tensor| self.fitted(value, &tensor)) {
                Ok(Ok(bytes)) => matched.push((value, bytes)),
                Ok(Err(problem)) => mismatch.misshapen.push((graph.name(value).into(), problem)),
                Err(_) => mismatch.missing.push(graph.name(value).into()),
            }
        }
        let is_known =
            |name: &str| graph.variable_named(name).is_some_and(|value| has_role(graph.values()[value.0].role));
        mismatch.extra = file.names().into_iter().filter(|name| !is_known(name)).map(String::from).collect();
        sorting::sort(&mut mismatch.extra);
        (matched, mismatch)
    }

    /// Stores all or none.
    pub(crate) fn store_all(&mut self, matched: Matched<'_>) -> Result {
        matched.iter().try_for_each(|(value, _)| self.check_writable(*value))?;
        matched.into_iter().try_for_each(|(value, bytes)| self.store(value, &bytes))
    }
}
