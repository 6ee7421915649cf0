//! How a model expects a conversation to begin, and how it ends its answer.

use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, context};
use serde_json::Value;

use crate::common::Outcome;
use crate::hub::{read_json, read_text};

/// A file that not every model has.
fn optional_json(path: &Path) -> Outcome<Value> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}

/// `prompt` as a user's first message, unless the model has no template for that.
pub fn as_message(folder: &Path, prompt: &str) -> Outcome<Option<String>> {
    let settings = optional_json(&folder.join("tokenizer_config.json"))?;
    let own_file = folder.join("chat_template.jinja");
    let template = match &settings["chat_template"] {
        _ if own_file.exists() => Some(read_text(&own_file)?),
        Value::Array(named) => {
            named.iter().find(|one| one["name"] == "default").and_then(|one| one["template"].as_str()).map(String::from)
        }
        other => other.as_str().map(String::from),
    };
    let Some(template) = template else { return Ok(None) };

    // Templates are written for Python's Jinja, with these settings.
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let token = |name: &str| settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or_default();
    let variables = context! {
        messages => vec![context! { role => "user", content => prompt }],
        add_generation_prompt => true,
        bos_token => token("bos_token"),
        eos_token => token("eos_token"),
    };
    let text = environment.render_str(&template, variables);
    Ok(Some(text.map_err(|error| format!("the model's chat template fails: {error}. `--raw` does without it"))?))
}

/// The tokens that end an answer.
pub fn end_tokens(folder: &Path) -> Outcome<Vec<u64>> {
    let mut tokens = Vec::new();
    for file in ["config.json", "generation_config.json"] {
        match &optional_json(&folder.join(file))?["eos_token_id"] {
            Value::Array(several) => tokens.extend(several.iter().filter_map(Value::as_u64)),
            one => tokens.extend(one.as_u64()),
        }
    }
    Ok(tokens)
}
