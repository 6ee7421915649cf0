//! What each pass makes of a small graph. `tests/suite/simplify.rs` checks that the values stay.

use tilewright_codelets::expr::{Binary, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{Cpu, DType, Isa};

use super::*;
use crate::graph::{Initial, Role, Step, Type};
use crate::ops::conv::{Conv, ConvShape, Pass as ConvPass, Window};
use crate::ops::replica::Replication;
use crate::{Machine, graph_after};

/// A graph whose one program runs one block, and downloads what `build` gives.
fn traced(build: impl FnOnce(&mut Graph) -> Result<Vec<Value>>) -> Graph {
    let mut graph = Graph::default();
    let block = graph.open_block().unwrap();
    let downloads = build(&mut graph).unwrap().into_iter().map(|result| Step::Download(result, result));
    graph.close_block();
    graph.add_program("main", Step::Sequence([Step::Block(block)].into_iter().chain(downloads).collect())).unwrap();
    graph
}

fn settings() -> Settings {
    let machine = Machine::new(Cpu::new(Isa::Portable).unwrap().target(), 1, 1, false);
    Settings {
        machine,
        bytes_per_tile: None,
        skipped: Vec::new(),
        replication: Replication::ALONE,
        is_terse: false,
        finds_nan: false,
    }
}

fn after<'a>(graph: &'a Graph, last: &str) -> State<'a> {
    let mut state = State::new(graph);
    let count = 1 + PASSES.iter().position(|pass| pass.name == last).unwrap();
    PASSES[..count].iter().for_each(|pass| (pass.run)(&mut state, &settings()).unwrap());
    state
}

/// The names of the operations after a pass, without the views.
fn operations(graph: &Graph, pass: &str) -> Vec<String> {
    let nodes = after(graph, pass).blocks.nodes.concat();
    nodes.iter().filter(|node| !node.op.is_view()).map(|node| node.op.name()).collect()
}

fn fired(graph: &Graph) -> Vec<String> {
    after(graph, "simplify").graph.fired.keys().cloned().collect()
}

fn input(graph: &mut Graph, shape: &[usize]) -> Result<Value> {
    graph.leaf(Some("x"), Type::new(DType::F32, shape), Origin::Input)
}

fn weight(graph: &mut Graph, name: &str, shape: &[usize]) -> Result<Value> {
    graph.variable(name, Type::new(DType::F32, shape), Initial::Zeros, Role::Weight)
}

fn unary(graph: &mut Graph, op: Unary, x: Value) -> Result<Value> {
    graph.map_one(&[x], DType::F32, |builder, x| builder.unary(op, x[0]))
}

fn product(graph: &mut Graph, x: Value, weights: Value) -> Result<Value> {
    graph.matmul(x, weights, DType::F32, DType::F32)
}

#[test]
fn prune_keeps_what_is_downloaded_or_assigned() {
    let graph = traced(|graph| {
        let x = input(graph, &[4])?;
        unary(graph, Unary::Sin, x)?;
        let state = weight(graph, "state", &[4])?;
        let next = unary(graph, Unary::Cos, x)?;
        graph.assign(state, next)?;
        Ok(vec![unary(graph, Unary::Exp, x)?])
    });
    assert_eq!(operations(&graph, "prune"), ["cos", "copy", "exp"]);
}

#[test]
fn simplify_computes_a_repeated_operation_once_unless_its_input_changes() {
    let twice = |assigns: bool| {
        traced(|graph| {
            let state = weight(graph, "state", &[4])?;
            let first = unary(graph, Unary::Exp, state)?;
            if assigns {
                graph.assign(state, first)?;
            }
            Ok(vec![first, unary(graph, Unary::Exp, state)?])
        })
    };
    assert_eq!(operations(&twice(false), "simplify"), ["exp"]);
    assert_eq!(operations(&twice(true), "simplify"), ["exp", "copy", "exp"]);
}

#[test]
fn simplify_merges_a_chain_of_views() {
    let graph = traced(|graph| {
        let mut x = input(graph, &[2, 3])?;
        for _ in 0..4 {
            x = graph.transpose(x)?;
        }
        Ok(vec![unary(graph, Unary::Exp, x)?])
    });
    assert_eq!(after(&graph, "simplify").blocks.nodes[0].len(), 1);
}

#[test]
fn simplify_scales_only_weights_that_stay_and_sums_that_nothing_else_reads() {
    let scaled = |trains: bool, shows_sums: bool| {
        traced(|graph| {
            let x = input(graph, &[5, 3])?;
            let weights = weight(graph, "w", &[3, 4])?;
            let gain = weight(graph, "gain", &[4])?;
            let sums = product(graph, x, weights)?;
            let y = graph.binary(Binary::Mul, sums, gain)?;
            if trains {
                let next = unary(graph, Unary::Neg, weights)?;
                graph.assign(weights, next)?;
            }
            Ok([y].into_iter().chain(shows_sums.then_some(sums)).collect())
        })
    };
    assert_eq!(fired(&scaled(false, false)), ["scale into weights"]);
    assert_eq!(operations(&scaled(false, false), "simplify").last().unwrap(), "matmul");
    assert!(fired(&scaled(true, false)).is_empty() && fired(&scaled(false, true)).is_empty());
}

#[test]
fn simplify_merges_products_unless_they_have_epilogues() {
    let projections = |is_rectified: bool| {
        traced(|graph| {
            let x = input(graph, &[5, 3])?;
            let project = |name| {
                let weights = weight(graph, name, &[3, 4])?;
                let sums = product(graph, x, weights)?;
                let y = if is_rectified { unary(graph, Unary::Relu, sums)? } else { sums };
                graph.reshape(y, &[5, 2, 2])
            };
            ["q", "k", "v"].into_iter().map(project).collect()
        })
    };
    assert_eq!(operations(&projections(false), "simplify"), ["concat", "matmul"]);
    assert!(fired(&projections(true)).is_empty());
}

#[test]
fn simplify_leaves_pieces_that_are_needed_anyway() {
    let silu = |shows_gate: bool| {
        traced(|graph| {
            let x = input(graph, &[4])?;
            let gate = unary(graph, Unary::Sigmoid, x)?;
            Ok([graph.binary(Binary::Mul, x, gate)?].into_iter().chain(shows_gate.then_some(gate)).collect())
        })
    };
    assert_eq!(operations(&silu(false), "simplify"), ["silu"]);
    assert_eq!(operations(&silu(true), "simplify"), ["sigmoid", "mul"]);
}

#[test]
fn simplify_keeps_the_nodes_of_a_block_together() {
    let mut graph = Graph::default();
    for name in ["first", "second"] {
        let block = graph.open_block().unwrap();
        let x = input(&mut graph, &[4]).unwrap();
        let invariant = weight(&mut graph, name, &[4]).unwrap();
        let results = [x, x, invariant].map(|operand| unary(&mut graph, Unary::Exp, operand).unwrap());
        graph.close_block();
        let steps = [Step::Block(block)].into_iter().chain(results.map(|result| Step::Download(result, result)));
        graph.add_program(name, Step::Sequence(steps.collect())).unwrap();
    }
    // Collectives are placed by their neighbours in the graph.
    assert_eq!(fired(&graph), ["common subexpression"]);
    assert!(after(&graph, "simplify").graph.nodes.is_sorted_by_key(|node| node.block));
}

#[test]
fn expand_moves_what_no_step_waits_for_out_of_a_scan() {
    let graph = traced(|graph| {
        let steps = input(graph, &[6, 2, 3])?;
        let first = weight(graph, "first", &[2, 3])?;
        let [states, rows] = graph.open_scan(&[first], &[steps], None)?;
        let term = unary(graph, Unary::Exp, rows[0])?;
        let next = graph.binary(Binary::Add, states[0], term)?;
        let [last, _] = graph.close_scan(&[next], &[], Default::default())?;
        Ok(last)
    });
    assert_eq!(operations(&graph, "simplify"), ["scan"]);
    assert_eq!(operations(&graph, "expand"), ["exp", "scan"]);
}

#[test]
fn defer_moves_an_assignment_behind_what_can_fail() {
    let graph = traced(|graph| {
        let x = input(graph, &[4])?;
        let state = weight(graph, "state", &[4])?;
        graph.assign(state, x)?;
        let index = graph.leaf(Some("index"), Type::new(DType::U32, &[]), Origin::Input)?;
        Ok(vec![graph.gather(x, 0, index)?])
    });
    assert_eq!(operations(&graph, "expand"), ["copy", "gather"]);
    assert_eq!(operations(&graph, "defer"), ["gather", "copy"]);
}

/// `relu(conv(x))`.
fn convolution() -> Graph {
    traced(|graph| {
        let x = input(graph, &[1, 2, 5])?;
        let weights = weight(graph, "w", &[3, 2, 2])?;
        let shape = ConvShape::new(graph.shape(x), graph.shape(weights), 1, &[Window::default()])?;
        let sums = graph.conv(Conv::new(shape, ConvPass::Forward, DType::F32), [x, weights], DType::F32)?;
        Ok(vec![unary(graph, Unary::Relu, sums)?])
    })
}

#[test]
fn layouts_put_channels_last_around_a_convolution() {
    let graph = convolution();
    let state = after(&graph, "layouts");
    let rectified = state.blocks.nodes[0][1].outputs[0];
    assert_eq!(state.layouts[rectified.0], Some(vec![0, 2, 1]));
}

#[test]
fn fuse_merges_maps_but_not_through_a_reduction() {
    let graph = traced(|graph| {
        let x = input(graph, &[4])?;
        let powers = unary(graph, Unary::Neg, x).and_then(|x| unary(graph, Unary::Exp, x))?;
        let sum = graph.reduce(Reduction::Sum, powers, &[0])?;
        Ok(vec![unary(graph, Unary::Ln, sum)?])
    });
    assert_eq!(operations(&graph, "fuse"), ["neg, exp", "sum", "ln"]);
}

#[test]
fn the_text_of_a_graph_has_its_shapes_layouts_and_epilogues() {
    let text = graph_after(&convolution(), &settings(), "fuse").unwrap();
    let lines: Vec<&str> = text.lines().map(|line| line.split("  #").next().unwrap()).collect();
    let expected = [
        "input x: f32 [1, 2, 5] order [0, 2, 1]",
        "variable w: f32 [3, 2, 2] order [2, 1, 0]",
        "block 0, in main",
        "  %2: f32 [1, 3, 4] order [0, 2, 1] = conv(x, w)",
        "    then %3: f32 [1, 3, 4] order [0, 2, 1] = map{relu}(%2)",
    ];
    assert_eq!(lines, expected);
    let unknown = graph_after(&convolution(), &settings(), "fusion").unwrap_err().to_string();
    assert!(unknown.contains("`fusion`") && unknown.contains("prune, simplify"), "{unknown}");
}
