//! Saved programs: the portable graph, the executable, and the contents of variables and constants.
//!
//! Saving and loading are generic over the writer and the reader, so only programs that use them compile the code that
//! serialises executables.

use std::io::{BufReader, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tilewright_compiler::{self as compiler, Contents, Initial, Origin, Value};
use tilewright_runtime::{Error, ErrorKind, Result, fail};

use super::checkpoint::is_saved;
use super::container;
use crate::options::SavedOptions;
use crate::{Compiled, Options, Session, files};

/// The first section.
#[derive(Serialize, Deserialize)]
struct Manifest {
    graph: compiler::Graph,
    options: SavedOptions,
    /// The tensors whose contents are the sections after the executable.
    contents: Vec<Value>,
}

/// The error for a manifest that cannot be read, although its checksum is right.
///
/// Serde gives an unknown operator the same category as a missing codelet, so the advice is conditional.
fn unreadable(error: serde_json::Error) -> Error {
    let message = if error.is_data() {
        format!("its graph cannot be read ({error}); if a newer Tilewright saved it, it needs that release")
    } else {
        format!("it is damaged: its graph is not JSON ({error})")
    };
    Error::new(ErrorKind::File, message)
}

impl Compiled {
    /// Writes a saved program whose variables have their first contents.
    pub fn save(&self, path: impl AsRef<Path>) -> Result {
        files::replace_file(path, |writer| self.save_to(writer))
    }

    /// As [`save`](Self::save), to a writer.
    pub fn save_to(&self, mut writer: impl Write) -> Result {
        let (graph, contents) = self.graph().portable()?;
        let manifest =
            Manifest { graph, options: self.options().saved.clone(), contents: contents.keys().copied().collect() };
        let manifest =
            serde_json::to_vec(&manifest).map_err(|error| Error::new(ErrorKind::Graph, error.to_string()))?;
        let code = self.code().encode().unwrap_or_default();
        let sections = Vec::from_iter([manifest.into(), code.into()].into_iter().chain(contents.into_values()));
        container::write(&mut writer, &sections)
    }

    /// Reads a saved program. It is compiled again if its executable does not fit this CPU, this release or `options`.
    ///
    /// The tiles, the memory limit, the seed and the choice of Winograd are the saved ones, unless `options` set them.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        files::read(path.as_ref(), |file| Self::load_from(BufReader::new(file), options))
    }

    /// As [`load`](Self::load), from a reader.
    pub fn load_from(mut reader: impl Read, options: &Options) -> Result<Self> {
        let mut sections = container::read(&mut reader)?.into_iter();
        let (Some(manifest), Some(code)) = (sections.next(), sections.next()) else { fail!(File, "it holds no graph") };
        let Manifest { mut graph, options: saved, contents } = serde_json::from_slice(&manifest).map_err(unreadable)?;
        for (value, bytes) in contents.into_iter().zip(sections) {
            graph.set_initial(value, Initial::Bytes(Contents::from(bytes).shared()))?;
        }
        if graph.values().iter().any(|info| matches!(info.origin, Origin::Constant(Initial::Missing))) {
            fail!(File, "it lacks the contents of a constant");
        }
        let options = options.with_defaults(saved);
        if let Some(code) = compiler::Compiled::decode(&code, &graph)
            && options.accepts(&graph, &code.settings)?
        {
            return Ok(Self::with_code(graph, code, options));
        }
        // The checksum does not rule out a graph that was made to break the operators' shape rules.
        catch_unwind(AssertUnwindSafe(|| Self::new(graph, options)))
            .unwrap_or_else(|panic| Err(Error::of_panic(ErrorKind::File, "its graph is not valid", panic)))
    }
}

impl Session {
    /// The compiled graph, with the session's present variables and seed as those that it starts with.
    pub fn snapshot(&mut self) -> Result<Compiled> {
        let mut snapshot = self.compiled().clone();
        snapshot.set_seed(self.seed());
        let graph = self.compiled().graph().clone();
        for variable in graph.variables(is_saved) {
            let contents = self.snapshot_of(variable)?;
            let starts_as_zeros = matches!(graph.values()[variable.0].origin, Origin::Variable(Initial::Zeros));
            // A variable that is still all zeros takes no room in a file.
            if !starts_as_zeros || contents.bytes()?.iter().any(|&byte| byte != 0) {
                snapshot.set_initial(variable, Initial::Bytes(contents))?;
            }
        }
        Ok(snapshot)
    }
}
