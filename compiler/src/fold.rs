//! Constant folding: part of a graph is compiled and run like any other.

use rustc_hash::FxHashMap;

use crate::ops::replica::Replication;
use std::collections::BTreeSet;

use tilewright_runtime::{Engine, Host, Isa, Result, Target, fail, zeroed_vec};

use crate::{Contents, Graph, Initial, Machine, Origin, Settings, Step, Value, compile};

/// No tensor on the way to a folded one may have more.
const MAX_ELEMENTS: usize = 1 << 24;

/// What is known of the constants of one graph, which may grow.
#[derive(Debug, Default)]
pub struct Folder {
    is_constant: Vec<bool>,
    folded: FxHashMap<Value, Contents>,
}

impl Folder {
    /// Whether `value` is computed from constants alone.
    pub fn is_constant(&mut self, graph: &Graph, value: Value) -> bool {
        for index in self.is_constant.len()..=value.0 {
            self.is_constant.push(match graph.producer(Value(index)) {
                Some(node) => node.inputs.iter().all(|input| self.is_constant[input.0]) && !node.has_effect(),
                None => matches!(&graph.values()[index].origin, Origin::Constant(initial) if !matches!(initial, Initial::Replica)),
            });
        }
        self.is_constant[value.0]
    }

    /// The leaves that keep `value` from being a constant.
    pub fn unknowns(&self, graph: &Graph, value: Value) -> BTreeSet<Value> {
        let nodes = graph.ancestors(&[value], |value| self.folded.contains_key(&value));
        let values = nodes.into_iter().flat_map(|node| graph.nodes[node].inputs.iter().copied()).chain([value]);
        values
            .filter(|value| !matches!(graph.values()[value.0].origin, Origin::Node(_) | Origin::Constant(_)))
            .collect()
    }

    /// As [`Graph::fix`].
    pub fn fix(&mut self, graph: &mut Graph, leaf: Value, contents: Contents) -> Result {
        self.is_constant.truncate(leaf.0);
        graph.fix(leaf, contents)
    }

    /// The elements of `value`, if they are at hand.
    pub fn peek<'a>(&'a self, graph: &'a Graph, value: Value) -> Option<&'a Contents> {
        match &graph.values()[value.0].origin {
            Origin::Constant(Initial::Bytes(contents)) => Some(contents),
            _ => self.folded.get(&value),
        }
    }

    /// The elements of a value that [is constant](Self::is_constant).
    pub fn fold(&mut self, graph: &Graph, value: Value) -> Result<Contents> {
        if let Some(contents) = self.peek(graph, value) {
            return Ok(contents.clone());
        }
        let (mut part, mut copies) = (Graph::default(), FxHashMap::default());
        let block = part.open_block()?;
        let copy = |part: &mut Graph, copies: &FxHashMap<Value, Value>, value: Value| {
            let origin = match (copies.get(&value), self.peek(graph, value), &graph.values()[value.0].origin) {
                (Some(&copy), ..) => return Ok(copy),
                (_, Some(contents), _) => Origin::Constant(Initial::Bytes(contents.clone())),
                (.., origin @ Origin::Constant(Initial::Zeros | Initial::Fill(_))) => origin.clone(),
                _ => fail!(Graph, "{} is not known before the program runs", graph.describe(value)),
            };
            part.leaf(None, graph.ty(value).clone(), origin)
        };
        for index in graph.ancestors(&[value], |value| self.folded.contains_key(&value)) {
            let node = &graph.nodes[index];
            if let Some(ty) =
                node.outputs.iter().map(|&output| graph.ty(output)).find(|ty| ty.elements() > MAX_ELEMENTS)
            {
                fail!(
                    OutOfMemory,
                    "a shape or a setting depends on {ty}, and the limit for that is {MAX_ELEMENTS} elements"
                );
            }
            let inputs: Vec<Value> =
                node.inputs.iter().map(|&input| copy(&mut part, &copies, input)).collect::<Result<_>>()?;
            copies.extend(node.outputs.iter().copied().zip(part.import(graph, node, &inputs)?));
        }
        let result = copy(&mut part, &copies, value)?;
        let result = part.named(result, "")?;
        part.close_block();
        part.add_program("fold", Step::Sequence(vec![Step::Block(block), Step::Download(result, result)]))?;
        let contents = Contents::from(run(&part)?);
        self.folded.insert(value, contents.clone());
        Ok(contents)
    }
}

/// Runs a graph's one program on the portable code, so that a shape is the same on every CPU of one architecture.
/// Between architectures, floats may differ: aarch64 fuses multiply-add, and plain x86 does not.
fn run(graph: &Graph) -> Result<Vec<u8>> {
    let machine = Machine::new(Target { isa: Isa::Portable, bf16_pairs: false }, 1, 1, false);
    let code = compile(
        graph,
        &Settings { machine, bytes_per_tile: None, skipped: Vec::new(), replication: Replication::ALONE },
        &mut |_, _| {},
    )?;
    let (mut engine, mut result) = (Engine::new(code.executable.clone(), 1, false, |_| None)?, Download(Vec::new()));
    for (info, place) in graph.values().iter().zip(&code.places) {
        if let (Origin::Constant(initial), Some(place)) = (&info.origin, place) {
            let mut bytes = zeroed_vec(info.ty.bytes())?;
            initial.write(info.ty.dtype, 0, "", &mut bytes);
            place.store(&bytes, engine.buffer(place.buffer));
        }
    }
    engine.run(code.programs[0].prepare, &mut result)?;
    engine.run(code.programs[0].run, &mut result).map(|()| result.0)
}

struct Download(Vec<u8>);

impl Host for Download {
    fn upload(&mut self, _: usize, _: &mut [u8]) -> Result {
        fail!(Internal, "a constant has an upload");
    }

    fn download(&mut self, _: usize, bytes: &[u8]) -> Result {
        self.0 = zeroed_vec(bytes.len())?;
        self.0.copy_from_slice(bytes);
        Ok(())
    }

    fn call(&mut self, _: usize) -> Result {
        fail!(Internal, "a constant calls the host");
    }
}
