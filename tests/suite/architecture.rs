//! `docs/architecture.md` follows this program through the compiler, and must show what is really printed.

use tilewright::Isa;
use tilewright::prelude::*;

#[derive(Module)]
struct Net {
    conv: Conv2d<8, 16, 1>,
    norm: BatchNorm<16>,
}

#[program]
fn infer(net: &Net, x: Tensor![f32; 4, 8, 32, 32]) -> Tensor![f32; 4, 16, 32, 32] {
    net.norm.forward(net.conv.forward(x), Mode::Infer).relu()
}

#[test]
fn the_page_shows_what_each_stage_prints() {
    let graph = Graph::new();
    infer(&graph, &graph.module(""));
    let compiled = graph.build(&Options::new().isa(Isa::Portable).tiles(4).threads(2)).unwrap();

    // The page leaves out the leaves, the views and the source lines.
    let statements = |pass| {
        let text = compiled.graph_after(pass).unwrap();
        let lines = text
            .lines()
            .filter(|line| line.starts_with(' ') && !line.contains("reshape(") && !line.contains("broadcast("));
        lines.map(|line| format!("{}\n", &line.split("  #").next().unwrap()[2..])).collect::<String>()
    };
    let phases = compiled.to_string();
    let phases =
        phases.lines().skip(1).filter(|line| !line.contains("load ")).map(|line| format!("{line}\n")).collect();
    let page = include_str!("../../docs/architecture.md");
    let missing = Vec::from_iter(
        ["prune", "simplify", "fuse"].map(statements).into_iter().chain([phases]).filter(|text| !page.contains(text)),
    );
    assert!(missing.is_empty(), "the page lacks:\n{}", missing.join("\n"));
}
