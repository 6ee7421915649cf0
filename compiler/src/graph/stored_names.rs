//! The names under which files may hold a graph's variables, beside the variables' own.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Rounding;

/// What the readers and writers of weights and checkpoints must know beyond each variable's name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredNames {
    /// Each further name of a tied weight, with the name of its variable.
    pub aliases: BTreeMap<String, String>,
    /// Each weight that an exporter had merged into another, with that one's name. Older files hold only the latter.
    pub split_from: BTreeMap<String, String>,
    /// The weights that do not learn by default, though older checkpoints may hold an optimiser's state for them.
    pub once_learnt: BTreeSet<String>,
    /// Each variable of quantised codes, for which a file may hold floats.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rounded: BTreeMap<String, Rounding>,
}

impl StoredNames {
    /// Whether the variables' own names are all that there is.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
