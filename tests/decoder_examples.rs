//! The examples `llm`, `lora` and `transcribe`, on the tiny models of `record_decoders.py`. Build the examples first.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

const PROMPT: &str = "w3 w17 w9 w30 w22";

fn model(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pytorch/decoders").join(name)
}

fn run(example: &str, folder: &Path, arguments: &[&str]) -> Output {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join("examples").join(example);
    Command::new(path).arg(folder).args(arguments).output().expect("the example has been built")
}

fn printed(example: &str, folder: &Path, arguments: &[&str]) -> String {
    let output = run(example, folder, arguments);
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn expected(folder: &Path) -> String {
    std::fs::read_to_string(folder.join("expected.txt")).unwrap().trim().into()
}

fn numbers(line: &str) -> Vec<f64> {
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

#[test]
fn llm_writes_the_tokens_of_transformers() {
    let arguments = ["--raw", "--prompt", PROMPT, "--max-tokens", "20"];
    for folder in ["llama", "mistral", "qwen2", "qwen3"].map(model) {
        for piece in ["512", "2"] {
            assert_eq!(printed("llm", &folder, &[&arguments[..], &["--piece", piece]].concat()), expected(&folder));
        }
    }
    // The chat template adds the first and the last word.
    let folder = model("llama");
    assert_eq!(printed("llm", &folder, &["--prompt", " w17 w9 w30", "--max-tokens", "20"]), expected(&folder));
}

#[test]
fn llm_names_a_full_cache_and_a_missing_file() {
    let error = |folder: &Path, arguments: &[&str]| {
        let output = run("llm", folder, arguments);
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(error(&model("llama"), &["--raw", "--prompt", PROMPT, "--capacity", "7"]).contains("is full"));
    assert!(error(&model("absent"), &[]).contains("config.json"));
}

#[test]
fn lora_learns_adapters_that_llm_uses() {
    let folder = tempfile::tempdir().unwrap();
    let [text, adapters] = ["text", "adapters"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&text, format!("{PROMPT} ").repeat(100)).unwrap();
    for weights in ["float", "bfloat16", "int8", "int4"] {
        let flags =
            ["--weights", weights, "--text", &text, "--output", &adapters, "--tokens", "16", "--learning-rate=0.01"];
        let losses = numbers(printed("lora", &model("llama"), &flags).lines().last().unwrap());
        assert!(losses[1] < 0.8 * losses[0], "{weights}: {losses:?}");

        let flags = ["--weights", weights, "--perplexity", &text, "--adapters", &adapters];
        let [before, after] = [&flags[..4], &flags].map(|flags| numbers(&printed("llm", &model("llama"), flags))[0]);
        assert!(after < 0.8 * before, "{weights}: the perplexity went from {before} to {after}");
    }
}

#[test]
fn transcribe_writes_the_tokens_of_transformers() {
    let folder = model("whisper");
    assert_eq!(printed("transcribe", &folder, &[folder.join("sound.wav").to_str().unwrap()]), expected(&folder));
}
