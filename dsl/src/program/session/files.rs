//! Weights files, checkpoints and saved programs.

use std::io::{Read, Write};
use std::path::Path;

use tilewright_runtime::{Float, Result};

use super::Session;
use crate::Mismatch;

impl Session {
    /// Writes the modules' variables and those of [`Graph::variable`](crate::Graph::variable) as safetensors, with
    /// PyTorch's names and layouts. The file is replaced in one step, so a failure leaves the old one whole.
    ///
    /// A layer that was added under several names is written under each, as in PyTorch's state dicts.
    pub fn save_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.untyped.save_weights(path.as_ref(), None)
    }

    /// As [`save_weights`](Self::save_weights), with floats rounded to `T`. One that overflows is an error.
    pub fn save_weights_as<T: Float>(&mut self, path: impl AsRef<Path>) -> Result {
        self.untyped.save_weights(path.as_ref(), Some(T::DTYPE))
    }

    /// As [`save_weights`](Self::save_weights), to a writer such as a `Vec<u8>`.
    pub fn save_weights_to(&mut self, mut writer: impl Write) -> Result {
        self.untyped.save_weights_to(&mut writer, None)
    }

    /// Sets every weight from safetensors of any float type, from the JSON index of sharded ones, or from a checkpoint.
    ///
    /// If any name is missing, extra or misshapen, the error lists them all, and no variable changes.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.untyped.load_weights(path)
    }

    /// As [`load_weights`](Self::load_weights), from a reader such as a `&[u8]`. It cannot follow an index of shards.
    pub fn load_weights_from(&mut self, mut reader: impl Read) -> Result {
        self.untyped.load_weights_from(&mut reader)
    }

    /// Sets those weights that the file has with the right shape, and reports the rest.
    pub fn load_matching_weights(&mut self, path: impl AsRef<Path>) -> Result<Mismatch> {
        self.untyped.load_matching_weights(path)
    }

    /// Writes every variable as safetensors: weights, running statistics, the optimisers' state, settings and step
    /// counts, remote buffers and the random state. The file is replaced in one step.
    ///
    /// Among data-parallel replicas, only the root writes.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) -> Result {
        self.untyped.save_checkpoint(path)
    }

    /// Sets every variable from a checkpoint of the same graph, or else changes none.
    ///
    /// Data-parallel replicas must all call it. Only the root reads the file.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result {
        self.untyped.load_checkpoint(path)
    }

    /// As [`save_checkpoint`](Self::save_checkpoint), to a writer. Every replica that calls it writes.
    pub fn save_checkpoint_to(&mut self, mut writer: impl Write) -> Result {
        self.untyped.save_checkpoint_to(&mut writer)
    }

    /// As [`load_checkpoint`](Self::load_checkpoint), from a reader. Every replica that calls it reads its own.
    pub fn load_checkpoint_from(&mut self, mut reader: impl Read) -> Result {
        self.untyped.load_checkpoint_from(&mut reader)
    }

    /// Writes a saved program, whose variables start as they are now. [`Compiled::load`](crate::Compiled::load) reads it.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result {
        self.untyped.snapshot()?.save(path)
    }

    /// As [`save`](Self::save), to a writer.
    pub fn save_to(&mut self, writer: impl Write) -> Result {
        self.untyped.snapshot()?.save_to(writer)
    }
}
