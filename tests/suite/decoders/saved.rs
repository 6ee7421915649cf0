//! A decoder in a saved program, in the middle of a conversation.

use std::path::Path;

use tilewright::layers::{KeyValueCache, Rotary, rotary_frequencies};
use tilewright::prelude::*;
use tilewright::{Isa, Quantisation};

use crate::harness::{assert_close, temporary_file, widen};

#[derive(Module)]
struct Net {
    tokens: Embedding<9, 64>,
    head: Linear<64, 3>,
}

type Cache = KeyValueCache<f16, Const<1>, Const<1>, Const<16>>;
type Token = Tensor![u32; 1, 1];
type Logits = Tensor![f32; 1, 1, 3];

#[program]
fn next(net: &Net, cache: &Cache, log: &Tensor![u32; 1, 8], token: Tensor![u32; 1, 1]) -> Logits {
    cache.reorder(Tensor::<u32, _>::zeros());
    let new = cache.extend();
    let position = new.positions().reshape::<()>();
    log.assign(log.with_slice_at::<1>(position, token));
    let heads = net.tokens.forward(log.slice_at::<1, Const<1>>(position)).reshape::<Shape![1, 4, 1, 16]>();
    let heads = Rotary::new(new.positions(), &rotary_frequencies(16, 100.0)).apply(heads);
    let held = new.store(0, heads.slice::<1, 1>(0), heads.slice::<1, 1>(1));
    net.head.forward(Attention::new().causal().window(3).apply_cached(heads, held).reshape::<Shape![1, 1, 64]>())
}

#[test]
fn a_saved_program_goes_on_with_its_cache() -> Result {
    let options = Options::new().isa(Isa::Portable).tiles(2);
    let graph = Graph::new();
    graph.narrow_weights::<bf16>("net.tokens");
    graph.quantise("net.head", Quantisation::int8_rotated().simulated());
    let next =
        next(&graph, &graph.module("net"), &Cache::new(&graph, "cache", 1, 8), &graph.state("log", Init::zeros()));
    let mut session = graph.compile_with(&options)?;
    [3, 8, 0].into_iter().try_for_each(|token| session.run(&next, [token]).map(drop))?;
    let file = temporary_file();
    session.save(&file)?;
    let expected = widen(session.run(&next, [5])?);

    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/program-1-decoder.tw");
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !stored.exists() {
        std::fs::copy(&file, &stored).unwrap();
    }
    for (path, tiles) in [(&*file, 2), (&*file, 4), (&stored, 4)] {
        let mut saved = Compiled::load(path, &options.clone().tiles(tiles))?.start()?;
        let next = saved.compiled().program::<Token, Logits>("next")?;
        assert_close("the next logits", &widen(saved.run(&next, [5])?), &expected, 1e-6);
    }
    Ok(())
}
