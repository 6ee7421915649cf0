//! A compiled graph as Rust source, which runs without the compiler.
//!
//! [`Generator::write_crate`] writes a library crate, and [`in_build_script`] a module of the crate that is being built.
//! Either has a type `Model`, with a method for each program. It depends on `tilewright-standalone` of this release.

mod interface;
mod needs;
mod plans;
mod print;
mod reference;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use interface::Interface;
use plans::Plans;
use tilewright_dsl::{Compiled, HostData, interop};
use tilewright_onnx::Model;
use tilewright_runtime::{DType, Element, Error, Result, fail};
use tilewright_session::{Options, replace_file};

/// Data that were given for the test's inputs, by name. Two programs may have different inputs of one name.
type Samples = BTreeMap<String, Vec<(DType, Vec<u8>)>>;

/// Each file's path within the folder, and its bytes.
type Files = Vec<(String, Vec<u8>)>;

/// Writes a compiled graph as Rust source.
///
/// The graph is planned again for each instruction set of x86-64, 64-bit Arm and WebAssembly, with the tiles and the
/// other options that it was compiled with. Its variables start as they do in a new session.
#[derive(Clone, Debug)]
#[must_use]
pub struct Generator {
    compiled: tilewright_session::Compiled,
    checkout: Option<PathBuf>,
    samples: Samples,
}

impl Generator {
    /// For all programs of `compiled`.
    pub fn new(compiled: &Compiled) -> Self {
        Self { compiled: interop::untyped_compiled(compiled).clone(), checkout: None, samples: Samples::new() }
    }

    /// Makes the crate depend on the checkout of Tilewright in this folder, and not on a published release.
    pub fn tilewright_path(self, folder: impl Into<PathBuf>) -> Self {
        Self { checkout: Some(folder.into()), ..self }
    }

    /// Gives the crate's test these data for the inputs of this name that they fit. Others get small floats, or ones.
    pub fn sample<T: Element>(mut self, input: &str, data: impl HostData<T>) -> Self {
        self.samples.entry(input.into()).or_default().push((T::DTYPE, interop::bytes(&data).into_owned()));
        self
    }

    /// Writes a library crate with a test and an example `bench`, and names it after the folder. The folder must be
    /// new, empty, or one that was generated before.
    ///
    /// The test's results come from running each program twice here, with each instruction set of this CPU.
    pub fn write_crate(&self, folder: impl AsRef<Path>) -> Result {
        let folder = folder.as_ref();
        check_free(folder)?;
        let checkout = self.checkout.as_deref().map(standalone_in).transpose()?;
        let absolute = fs::canonicalize(folder).or_else(|_| std::path::absolute(folder))?;
        let name = print::names::of_crate(&absolute.file_name().unwrap_or_default().to_string_lossy());
        let interface = Interface::of(&self.compiled)?;
        let plans = Plans::new(&self.compiled, &interface)?;
        let test = reference::run(&self.compiled, &interface, &self.samples, plans.needs.rounds_coarsely())?;

        // The manifest comes first, since it marks the folder as generated.
        let mut files =
            vec![("Cargo.toml".into(), print::package::manifest(&name, checkout.as_deref(), &plans.needs).into())];
        files.push((
            "src/lib.rs".into(),
            print::package::library(&name, &print::model(&interface, &plans, "model")).into(),
        ));
        files.extend(plans.into_files("src/model"));
        files.extend(print::package::programs(&name, &interface, test));
        write_all(folder, files)
    }

    /// Writes `NAME.rs` for `include!`, and a folder `NAME` with its data, into `folder`.
    pub fn write_module(&self, folder: impl AsRef<Path>, name: &str) -> Result {
        let interface = Interface::of(&self.compiled)?;
        let plans = Plans::new(&self.compiled, &interface)?;
        let mut files = vec![(format!("{name}.rs"), print::model(&interface, &plans, name).into())];
        files.extend(plans.into_files(name));
        write_all(folder.as_ref(), files)
    }
}

/// Writes the module for a saved program, or for an ONNX model whose name ends with `.onnx` and whose sizes are fixed.
///
/// For `models/digits.onnx`, the crate then has `include!(concat!(env!("OUT_DIR"), "/digits.rs"))` in a module of its
/// own. Cargo is told to do this again when the file changes. [`Generator::write_module`] takes any compiled graph.
pub fn in_build_script(model: impl AsRef<Path>) -> Result {
    let path = model.as_ref();
    let Some(folder) = env::var_os("OUT_DIR") else {
        fail!(Options, "OUT_DIR is not set, so this is no build script: call `Generator::write_module`");
    };
    println!("cargo::rerun-if-changed={}", path.display());
    let compiled = match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
        true => Model::open(path)?.inference().build(&Options::new())?,
        false => Compiled::load(path, &Options::new())?,
    };
    Generator::new(&compiled).write_module(folder, &path.file_stem().unwrap_or_default().to_string_lossy())
}

fn write_all(folder: &Path, files: Files) -> Result {
    files.into_iter().try_for_each(|(name, bytes)| replace_file(folder.join(name), |file| Ok(file.write_all(&bytes)?)))
}

/// Fails if writing a crate could replace somebody's own files.
fn check_free(folder: &Path) -> Result {
    if folder.is_file() {
        fail!(Options, "{} is a file, but a crate needs a folder", folder.display());
    }
    let is_generated =
        fs::read_to_string(folder.join("Cargo.toml")).is_ok_and(|text| text.starts_with(print::package::MARK));
    if !is_generated && folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        fail!(Options, "{} holds files and is no generated crate: name a new or an empty folder", folder.display());
    }
    Ok(())
}

/// The folder of `tilewright-standalone` in a checkout, as a manifest can name it from anywhere.
fn standalone_in(checkout: &Path) -> Result<String> {
    let folder = std::path::absolute(checkout.join("standalone"))?;
    let about =
        format_args!("{} is no checkout of Tilewright, since it lacks standalone/Cargo.toml", checkout.display());
    fs::metadata(folder.join("Cargo.toml")).map_err(|error| Error::from(error).about(about))?;
    match folder.to_str() {
        Some(text) => Ok(text.into()),
        None => fail!(Options, "a manifest cannot name {}, which is not Unicode", folder.display()),
    }
}
