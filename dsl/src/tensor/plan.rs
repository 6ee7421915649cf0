//! Plans of convolutions and scans: reading them, and constraining them.
//!
//! The planner picks a method from the shapes, the types and the instruction set, and then a split over tiles and a
//! blocking from a model of time and memory. Only the method can change a result.

use tilewright_compiler::ops::conv;
pub use tilewright_compiler::ops::conv::{Method, Pass};
pub use tilewright_compiler::ops::scan::Split;
use tilewright_runtime::{Result, fail};
pub use tilewright_session::plan::{Measured, Plan};

/// Whether this is a method of PopLibs, which writes one as `{"type": "AMP", …}`, or in older releases as `"AMP"`.
fn is_ipu_method(method: &serde_json::Value) -> bool {
    const NAMES: [&str; 6] = ["AMP", "HMAC", "MAC", "OUTER_PRODUCT", "SLIC", "VMAC"];
    method.is_object() || method.as_str().is_some_and(|text| NAMES.iter().any(|name| name.eq_ignore_ascii_case(text)))
}

/// Parts of a plan that the planner must keep. One that it cannot keep makes compiling fail.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Constraints(pub(crate) conv::Constraints);

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, count: usize) -> Self {
            self.0.limits.$name = Some(count);
            self
        }
    )*};
}

impl Constraints {
    /// No constraints.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the method.
    pub fn method(mut self, method: Method) -> Self {
        self.0.method = Some(method);
        self
    }

    limits! {
        /// Fixes over how many tiles the pixels are split.
        row_parts,
        /// Fixes over how many tiles the result's channels are split.
        column_parts,
    }

    /// Adds the constraints of a JSON object, such as a [`Plan`] prints.
    ///
    /// The keys that have no method here fix the kernels' blocking, and may change between releases. A key that is not
    /// known is ignored, and given to `on_unknown`. So is a `method` of an IPU, such as `{"type": "AMP"}`.
    pub fn with_json(mut self, json: &str, mut on_unknown: impl FnMut(&str)) -> Result<Self> {
        let object: serde_json::Map<_, _> = match serde_json::from_str(json.trim_start_matches('\u{FEFF}')) {
            Ok(object) => object,
            Err(error) => fail!(Options, "the constraints are not a JSON object: {error}"),
        };
        for (key, value) in object {
            // PopLibs writes numbers in its options as strings.
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_string);
            if key == "method" && !is_ipu_method(&value) {
                self.0.method = Some(text.parse()?);
            } else if let Some((_, field)) = self.0.limits.fields().into_iter().find(|(name, _)| *name == key) {
                let Ok(count @ 1..) = text.parse() else {
                    fail!(Options, "`{key}` must be a whole number above 0, not {value}")
                };
                *field = Some(count);
            } else {
                on_unknown(&key);
            }
        }
        Ok(self)
    }
}
