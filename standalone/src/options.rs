//! How a model runs.

use tilewright_runtime::{Cpu, Isa, Result, environment, machine};

/// How a model runs. The threads never change a result.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    threads: Option<usize>,
    isa: Option<Isa>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of threads, with the caller's. The default is `TILEWRIGHT_THREADS`, or else every physical core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Sets the instruction set. The default is `TILEWRIGHT_ISA`, or else the fastest that the CPU has.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    pub(crate) fn thread_count(&self) -> Result<usize> {
        environment::threads(self.threads, machine::physical_cores)
    }

    pub(crate) fn cpu(&self) -> Result<Cpu> {
        let chosen = self.isa.map_or_else(environment::isa, |isa| Ok(Some(isa)))?;
        Cpu::new(chosen.or_else(|| Isa::available().next()).unwrap_or(Isa::Portable))
    }
}
