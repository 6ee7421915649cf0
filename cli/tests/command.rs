//! The command, as a process.

use std::process::Command;

use tilewright::Isa;

const LAYER: &str = "conv-layer --input-channels=3 --output-channels=5 --field={6,7}";
const GRU: &str = "gru-layer --sequence-size=5 --batch-size=3 --input-size=4 --output-size=19";

struct Outcome {
    status: i32,
    output: String,
    errors: String,
}

fn run_with(environment: &[(&str, &str)], words: &str) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilewright"));
    let done = command.args(words.split_whitespace()).envs(environment.iter().copied()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { status: done.status.code().unwrap(), output: text(done.stdout), errors: text(done.stderr) }
}

#[track_caller]
fn succeed(words: &str) -> Outcome {
    let outcome = run_with(&[], words);
    assert_eq!(outcome.status, 0, "{words}: {}", outcome.errors);
    outcome
}

#[track_caller]
fn assert_fails(words: &str, status: i32, part: &str) {
    let outcome = run_with(&[], words);
    assert!(
        outcome.status == status && outcome.errors.contains(part),
        "{words} gave {}: {}",
        outcome.status,
        outcome.errors
    );
}

#[test]
fn layers_validate_on_every_instruction_set() {
    let transforms = "--batch-size 2 --conv-groups=2 --kernel-size={3,2} --truncation-lower=1 --in-dilation={2,1} --padding={1,2} \
        --flip-input={1,0} --kernel-truncation-upper={1,0} --kernel-dilation=2 --kernel-padding-lower=1 --flip-kernel=1 \
        --output-truncation={1,0} --stride={2,3} --output-padding-upper=1 --num-determinism-checks=1";
    let layers = [
        "matmul --m 13 --k 38 --n 21".into(),
        "matmul --m=0 --k=3 --n=2 --data-type=half".into(),
        "matmul --m=7 --k=64 --n=65 --data-type=bfloat16 --tiles=3".into(),
        format!("{LAYER} {transforms} --data-type=float"),
        format!(
            "{LAYER} {transforms} --input-type=half --output-type=float32 --use-create-input=No --use-create-output=ON"
        ),
        format!(
            "{LAYER} {transforms} --input-type=quarter --output-type=half --fp8-format-bwd=F152 --fp8-scale-fwd -3"
        ),
        format!("{LAYER} --data-type=bfloat16 --inference-only --bias=0 --remap-output-tensor=1 --ipus=2"),
        format!("{GRU} --phase=all --with-attention=1 --with-real-time-steps=1 --shards=2 --runs=2"),
        format!(
            "{GRU} --phase=wu --data-type=bfloat16 --reset-after=1 --cell-order={{cell,reset,update}} --ignore-input-gradient"
        ),
        format!(
            "{GRU} --phase=bwd --data-type=float --output-all-sequence=0 --variable-time-steps={{0,5,2}} --recurrent-activation=softmax"
        ),
        format!("{GRU} --data-type=float --activation=relu --bytes-per-tile=100000 --available-memory-proportion=0.01"),
        "conv-layer --input-channels=0 --output-channels=2 --field={}".into(),
    ];
    for isa in Isa::available() {
        for words in &layers {
            let outcome = run_with(&[("TILEWRIGHT_ISA", &isa.to_string()), ("TILEWRIGHT_THREADS", "3")], words);
            assert!(outcome.status == 0 && outcome.output.contains("validation passed"), "{words}: {}", outcome.errors);
        }
    }
    assert_fails(&format!("{LAYER} --tolerance=0 --absolute-tolerance=0"), 1, "validation failed");
}

#[test]
fn the_environment_is_checked() {
    let missing = ["avx512", "avx2"].into_iter().filter(|name| Isa::available().all(|isa| isa.to_string() != *name));
    let settings = missing.chain(["sse9"]).map(|name| ("TILEWRIGHT_ISA", name));
    for (name, value) in settings.chain([("TILEWRIGHT_THREADS", "0"), ("TILEWRIGHT_THREADS", "many")]) {
        let outcome = run_with(&[(name, value)], "matmul --m=1 --k=1 --n=1");
        assert!(outcome.status == 2 && outcome.errors.contains(name), "{name}={value}: {}", outcome.errors);
    }
}

#[test]
fn invalid_flags_are_named() {
    let cases = [
        ("--stride={1,0}", "--stride"),
        ("--in-dilation=0", "--in-dilation"),
        ("--kernel-dilation=0", "--kernel-dilation"),
        ("--padding={1}", "--padding"),
        ("--flip-input=2", "--flip-input"),
        ("--truncation=4", "--truncation"),
        ("--kernel-truncation-upper=2", "--kernel-truncation-upper"),
        ("--kernel-truncation-lower=1", "--kernel-truncation"),
        ("--kernel-size=0", "--kernel-size"),
        ("--kernel-size=7", "--kernel-size"),
        ("--output-truncation-lower=7", "--output-truncation-lower"),
        ("--padding=1 --padding-upper=1", "--padding-upper"),
        ("--input-type=half", "--output-type"),
        ("--data-type=half --input-type=half --output-type=half", "--data-type"),
        ("--input-type=quarter --output-type=float", "--output-type"),
        ("--input-type=half --output-type=quarter", "--output-type"),
        ("--data-type=quarter", "--data-type"),
        ("--fp8-scale-bwd=32", "--fp8-scale-bwd"),
        ("--bias=1 --bias=1", "--bias"),
        ("--bias=maybe", "--bias"),
        ("--kernel-size={3,x}", "--kernel-size"),
        ("--fwd-plan-constraints={", "--fwd-plan-constraints"),
        ("--wu-plan-constraints-file=/no/such", "--wu-plan-constraints-file"),
        ("--inference-only --bwd-out-file=x.npy", "--bwd-out-file"),
    ];
    cases.into_iter().for_each(|(flags, part)| assert_fails(&format!("{LAYER} {flags}"), 2, part));
    succeed(&format!("{LAYER} --output-truncation-lower={{6,7}}"));
}

#[test]
fn the_method_of_an_ipu_is_ignored_with_a_warning() {
    for method in [r#"{"type":"AMP","convUnits":16}"#, r#""OUTER_PRODUCT""#] {
        let constraints = format!(r#"{{"method":{method},"block_rows":3}}"#);
        let outcome = succeed(&format!("{LAYER} --report-plan=1 --fwd-plan-constraints={constraints}"));
        assert!(outcome.errors.contains("warning: --fwd-plan-constraints: the `method`"), "{}", outcome.errors);
        assert!(outcome.output.contains("\"block_rows\": 3"), "{}", outcome.output);
    }
    assert_fails(
        &format!(r#"{LAYER} --fwd-plan-constraints={{"method":"winogard"}}"#),
        2,
        "`winogard` is not a method",
    );
}

#[test]
fn too_little_memory_has_its_own_status() {
    assert_fails(&format!("{LAYER} --bytes-per-tile=100"), 77, "largest tensors");
    assert_fails("conv-layer --input-channels=999 --output-channels=999 --field={99999,99999}", 77, "this machine");
    assert_fails(&format!("{LAYER} --padding=18446744073709551615"), 77, "elements");
    assert_fails("matmul --m=9999999 --k=9999999 --n=1", 77, "this machine");
}

#[test]
fn reports() {
    let folder = tempfile::tempdir().unwrap();
    let flags = r#"--report-plan=1 --report-var-storage=1 --profile --device-type=Sim2 --convolution-options={"block_rows":3,"x":1}"#;
    let outcome = succeed(&format!("{LAYER} {flags} --profile-dir={}", folder.path().display()));
    for part in ["wu plan: {", "\"block_rows\": 3", "largest tensors", "exchange ms", "\nbwd "] {
        assert!(outcome.output.contains(part), "`{part}` is missing from {}", outcome.output);
    }
    assert!(outcome.errors.contains("--device-type") && outcome.errors.contains("`x`"), "{}", outcome.errors);
    assert!(folder.path().join("profile.txt").is_file());
    assert!(!succeed(&format!("{LAYER} --plan-only")).output.contains("validation"));
    assert!(succeed(&format!("{LAYER} --test-planner-report-all-tiles")).output.contains("  tile 0"));
    assert!(succeed(&format!("{LAYER} --bench")).output.lines().last().unwrap().starts_with("{\"median_ms\": "));
}

#[test]
fn one_layers_results_feed_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    for (kind, name) in [("half", "y.npy"), ("float", "y.npy"), ("bfloat16", "y.safetensors")] {
        succeed(&format!(
            "{LAYER} --batch-size=2 --data-type={kind} --fwd-out-file={} --save-tensors={}",
            path(name),
            path("first")
        ));
        let next = format!(
            "conv-layer --input-channels=5 --output-channels=5 --fwd-in-file={0} --bwd-in-file={0}",
            path(name)
        );
        succeed(&format!("{next} --save-tensors={}", path("second")));
        let [first, second] = ["first", "second"].map(|name| std::fs::read(path(name)).unwrap());
        let [first, second] = [&first, &second].map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
        assert!(
            ["input", "output_grad"].iter().all(|name| second.tensor(name).unwrap() == first.tensor("output").unwrap())
        );
        assert_fails(&format!("{next} --batch-size=3"), 2, "--fwd-in-file");
        let bytes = std::fs::read(path(name)).unwrap();
        std::fs::write(path(name), &bytes[..bytes.len() - 3]).unwrap();
        assert_fails(&next, 2, name);
    }
}

#[test]
fn a_column_major_npy_file_is_read_in_its_own_order() {
    let folder = tempfile::tempdir().unwrap();
    let [input, saved] = ["x.npy", "saved"].map(|name| folder.path().join(name));
    let header = format!("{:<117}\n", "{'descr': '>f4', 'fortran_order': True, 'shape': (2, 3), }");
    let data = [1f32, 4.0, 2.0, 5.0, 3.0, 6.0].map(f32::to_be_bytes).concat();
    std::fs::write(&input, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &data].concat()).unwrap();
    succeed(&format!(
        "conv-layer --input-channels=3 --output-channels=1 --fwd-in-file={} --save-tensors={}",
        input.display(),
        saved.display()
    ));
    let bytes = std::fs::read(saved).unwrap();
    let expected = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0].map(f32::to_le_bytes).concat();
    assert_eq!(safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("input").unwrap().data(), expected);
}

#[test]
fn gru_layers_take_every_activation_and_empty_sizes() {
    for activation in ["sigmoid", "relu", "hard_sigmoid", "gelu", "gelu_erf", "swish", "softmax_stable"] {
        succeed(&format!("{GRU} --phase=all --data-type=float --activation={activation}"));
    }
    for empty in ["sequence-size=5", "batch-size=3", "input-size=4", "output-size=19"] {
        succeed(&format!(
            "{} --phase=all",
            GRU.replace(empty, &format!("{}0", empty.trim_end_matches(char::is_numeric)))
        ));
    }
    assert!(succeed(&format!("{GRU} --partials-type=half")).errors.contains("--partials-type is about IPUs"));
}

#[test]
fn gru_layers_refuse_what_is_invalid() {
    for (flags, status, part) in [
        ("--variable-time-steps=2 --with-real-time-steps=1", 2, "both give lengths"),
        ("--with-real-time-steps=1 --output-all-sequence=0", 2, "needs --output-all-sequence=1"),
        ("--variable-time-steps={1,2}", 2, "has 2 entries, but needs 1 or 3"),
        ("--variable-time-steps={1,6,2}", 2, "row 1 the length 6"),
        ("--cell-order={reset,reset,cell}", 2, "once each"),
        ("--data-type=quarter", 2, "quarter"),
        ("--activation=softmax_scaled", 2, "write softmax"),
        ("--bytes-per-tile=64", 77, "64 bytes for each tile"),
        ("--rel-tolerance=0 --abs-tolerance=0", 1, "validation failed"),
    ] {
        assert_fails(&format!("{GRU} {flags}"), status, part);
    }
}

#[test]
fn every_help_has_an_example() {
    assert_eq!(succeed("--version").output, format!("tilewright {}\n", env!("CARGO_PKG_VERSION")));
    for command in ["", "run", "inspect", "compile", "matmul", "conv-layer", "gru-layer"] {
        let help = succeed(&format!("{command} --help")).output;
        let (_, example) = help.split_once("Example: tilewright ").unwrap();
        assert!(example.starts_with(command), "{command}: {example}");
        if !example.contains("model.") {
            succeed(&example.replace('\'', ""));
        }
    }
}
