//! The environment variables that choose the threads and the instruction set.

use std::env::{self, VarError};

use crate::{Cpu, Error, ErrorKind, Isa, Result, fail};

const MAX_THREADS: usize = 1 << 10;

/// The `chosen` number of threads, or else that in `TILEWRIGHT_THREADS`, or else one for each of the `cores`.
pub fn threads(chosen: Option<usize>, cores: impl FnOnce() -> usize) -> Result<usize> {
    if let Some(threads) = chosen {
        return count("thread", threads, MAX_THREADS);
    }
    let set = read("TILEWRIGHT_THREADS", |text| match text.trim().parse() {
        Ok(threads) => count("thread", threads, MAX_THREADS),
        Err(_) => fail!(Options, "`{text}` is not a number of threads"),
    })?;
    Ok(set.unwrap_or_else(|| cores().min(MAX_THREADS)))
}

/// The instruction set in `TILEWRIGHT_ISA`, which this CPU must have.
pub fn isa() -> Result<Option<Isa>> {
    read("TILEWRIGHT_ISA", |text| Ok(Cpu::new(text.parse()?)?.target().isa))
}

/// Fails unless there are from one to `limit` of `what`.
pub fn count(what: &str, count: usize, limit: usize) -> Result<usize> {
    match count {
        0 => fail!(Options, "there must be at least one {what}"),
        _ if count > limit => fail!(Options, "{count} {what}s are more than the limit of {limit}"),
        _ => Ok(count),
    }
}

/// Parses a variable. An empty one counts as unset.
fn read<T>(name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let parsed = match env::var(name) {
        Ok(text) if !text.is_empty() => parse(&text),
        Err(VarError::NotUnicode(text)) => parse(&text.to_string_lossy()),
        _ => return Ok(None),
    };
    parsed.map(Some).map_err(|error| Error::new(ErrorKind::Options, format!("{name}: {error}")))
}
