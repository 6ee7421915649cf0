//! The differences between a file's tensors and a graph's variables.

use std::fmt;

use tilewright_runtime::{Result, fail};

use crate::listed;

/// How a file differs from a graph. It prints as a list of all differences.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mismatch {
    pub(super) missing: Vec<String>,
    pub(super) extra: Vec<String>,
    /// Each name, with what is wrong with its tensor.
    pub(super) misshapen: Vec<(String, String)>,
    /// Pairs of the file's names that are one weight in the graph, but whose tensors differ.
    pub(super) untied: Vec<(String, String)>,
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

    /// The second names of tied weights, under which the file has another tensor than under the first.
    pub fn untied(&self) -> impl Iterator<Item = &str> {
        self.untied.iter().map(|(alias, _)| alias.as_str())
    }

    /// Whether there is no difference.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn require_empty(&self) -> Result {
        if !self.is_empty() {
            fail!(File, "it does not fit the graph: {self}");
        }
        Ok(())
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("no difference");
        }
        let mut parts = Vec::new();
        if !self.missing.is_empty() {
            parts.push(format!("missing: {}", listed(self.missing())));
        }
        if !self.extra.is_empty() {
            parts.push(format!("extra: {}", listed(self.extra())));
        }
        parts.extend(self.misshapen.iter().map(|(name, problem)| format!("`{name}` {problem}")));
        for (alias, name) in &self.untied {
            parts.push(format!("`{alias}` and `{name}` differ in the file, but are one tied weight here"));
        }
        f.write_str(&parts.join("; "))
    }
}
