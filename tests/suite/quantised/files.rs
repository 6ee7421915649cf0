//! Narrow weights in files and saved programs.

use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use tilewright::prelude::*;
use tilewright::{Isa, Quantisation};

use crate::harness::{assert_close, widen};

#[derive(Module)]
struct Net {
    tokens: Embedding<70, 40>,
    conv: Conv1d<40, 40, 3>,
    head: Linear<40, 70>,
}

type Tokens = Tensor![u32; 1, 5];
type Logits = Tensor![f32; 1, 5, 70];

const TOKENS: [u32; 5] = [3, 69, 0, 3, 41];

#[program]
fn logits(net: &Net, tokens: Tensor![u32; 1, 5]) -> Logits {
    let mixed = net.conv.forward(net.tokens.forward(tokens).transpose()).silu();
    net.head.forward(mixed.transpose())
}

fn build(quantisation: Quantisation) -> Result<Compiled> {
    let graph = Graph::new();
    graph.tie("net.head.weight", "net.tokens.weight");
    graph.quantise("", quantisation);
    logits(&graph, &graph.module("net"));
    graph.build(&Options::new().isa(Isa::Portable).tiles(2))
}

fn results(session: &mut Session) -> Result<Vec<f64>> {
    let program = session.compiled().program::<Tokens, Logits>("logits")?;
    session.run(&program, TOKENS).map(widen)
}

#[test]
fn files_keep_the_narrow_weights() -> Result {
    let folder = tempfile::tempdir().unwrap();
    let [floats, narrow, program] = ["floats", "narrow", "program"].map(|name| folder.path().join(name));
    let mut simulated = build(Quantisation::int4().simulated())?.start()?;
    let expected = results(&mut simulated)?;
    simulated.save_weights(&floats)?;

    let compiled = build(Quantisation::int4())?;
    let mut session = compiled.start()?;
    session.load_weights(&floats)?;
    session.save_weights(&narrow)?;
    session.save(&program)?;
    let bytes = std::fs::read(&narrow).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let ty = |name: &str| tensors.tensor(name).map(|tensor| (tensor.dtype(), tensor.shape().to_vec())).unwrap();
    assert_eq!(ty("net.tokens.weight"), (Dtype::U8, vec![70, 32]));
    assert_eq!(ty("net.tokens.weight_scale"), (Dtype::F32, vec![70, 2]));
    assert_eq!(ty("net.conv.weight"), (Dtype::I8, vec![40, 40, 3]));

    let stored = ["weights-1-quantised.safetensors", "program-1-quantised.tw"];
    let stored = stored.map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name));
    for (new, stored) in [&narrow, &program].into_iter().zip(&stored) {
        if std::env::var_os("WRITE_STORED_FILES").is_some() && !stored.exists() {
            std::fs::copy(new, stored).unwrap();
        }
    }
    for [weights, program] in [[narrow, program], stored] {
        let mut session = compiled.start()?;
        session.load_weights(weights)?;
        assert_eq!(results(&mut session)?, expected);
        let mut saved = Compiled::load(program, &Options::new().isa(Isa::Portable).tiles(4))?.start()?;
        assert!(saved.to_string().contains("int4 matmul"));
        assert_close("the saved program", &results(&mut saved)?, &expected, 1e-6);
    }
    Ok(())
}
