//! Turns the names of tensors and programs into identifiers.

use std::collections::HashSet;

use heck::{ToSnakeCase, ToUpperCamelCase};

const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else enum extern false final fn \
                        for gen if impl in let loop macro match mod move mut override priv pub ref return self static struct \
                        super trait true try type typeof unsafe unsized use virtual where while yield";

/// Names that a library cannot have, beside its test and its example.
const TAKEN_CRATES: [&str; 13] = [
    "alloc",
    "bench",
    "build",
    "core",
    "deps",
    "examples",
    "incremental",
    "proc_macro",
    "results",
    "std",
    "test",
    "tilewright_runtime",
    "tilewright_standalone",
];

/// The identifiers that are in use in one place.
pub struct Scope(HashSet<String>);

impl Scope {
    pub fn reserving(names: &[&str]) -> Self {
        Self(KEYWORDS.split_whitespace().chain(names.iter().copied()).map(String::from).collect())
    }

    /// A new identifier for a function, a parameter or a field.
    pub fn value(&mut self, name: &str) -> String {
        self.unused(&words(name, "tensor").to_snake_case(), "_")
    }

    /// A new identifier for a type.
    pub fn ty(&mut self, name: &str) -> String {
        self.unused(&words(name, "program").to_upper_camel_case(), "")
    }

    fn unused(&mut self, base: &str, separator: &str) -> String {
        let mut names = [base.to_string()].into_iter().chain((1..).map(|number| format!("{base}{separator}{number}")));
        names.find(|name| self.0.insert(name.clone())).unwrap_or_default()
    }
}

/// The ASCII letters and digits of `name`, after `prefix` unless they start with a letter.
fn words(name: &str, prefix: &str) -> String {
    let plain = name.replace(|character: char| !character.is_ascii_alphanumeric(), " ");
    if plain.trim_start().starts_with(char::is_alphabetic) { plain } else { format!("{prefix} {plain}") }
}

/// The name of the package in a folder, which is also that of its library.
pub fn of_crate(folder: &str) -> String {
    Scope::reserving(&TAKEN_CRATES).unused(&words(folder, "model").to_snake_case(), "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_becomes_a_distinct_identifier() {
        let mut scope = Scope::reserving(&["new"]);
        let names = ["input.1", "input_1", "stateN", "495", "", "größe", "type", "new", "/encoder/Add:0"];
        let expected =
            ["input_1", "input_1_1", "state_n", "tensor_495", "tensor", "gr_e", "type_1", "new_1", "encoder_add_0"];
        assert_eq!(names.map(|name| scope.value(name)), expected);
        assert_eq!(["resnet-18", "3d", "test"].map(of_crate), ["resnet_18", "model_3d", "test_1"]);
    }
}
