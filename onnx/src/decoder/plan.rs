//! The program of a decoder for new tokens of one shape, after a past of any length.

use std::borrow::Cow;
use std::collections::BTreeMap;

use tilewright_compiler::{Origin, Step, Type};
use tilewright_runtime::{Result, fail, zeroed_vec};
use tilewright_session::Compiled;
use tilewright_session::serving::{Call, Inputs, LentMemory, Output, Outputs, SharedProgram};

use super::Shared;
use super::probe::{self, Import, Probes, SHORTEST_PAST};
use super::side::{Crossing, Side};
use crate::import::Item;

/// The types of some inputs, by their names.
pub type Signature = BTreeMap<String, Type>;

pub struct Plan {
    pub given: Signature,
    pub held: Signature,
    /// The sequences, and the positions that a run adds to each.
    pub batch: usize,
    pub count: usize,
    pub program: SharedProgram,
    side: Side,
    /// The crossings that the program uploads, and those that have become its constants.
    crossings: Vec<(String, bool)>,
    /// For each input of the program.
    uploads: Vec<Upload>,
}

enum Upload {
    Live,
    Given(String),
    /// By its position in [`Plan::crossings`].
    Crossing(usize),
}

/// Fails unless the program can take a crossing at every length, either as an input or as a constant.
fn check_crossing(
    Crossing { names, growth, reader }: &Crossing,
    is_uploaded: bool,
    room: usize,
    past: usize,
) -> Result {
    let name = names[0].escape_debug();
    let grows_as_mask = growth.shape.steps().rev().skip(1).all(|step| step == 0)
        && growth.shape.steps().last() == Some(1)
        && growth.ty(past)?.shape.last() == Some(&room);
    if growth.shape.grows() && !grows_as_mask {
        fail!(Graph, "`{name}` grows with the past, but has not one column for each position, as a mask has");
    }
    match reader {
        Some(reader) if !is_uploaded && growth.elements.as_ref().is_some_and(|elements| elements.grows()) => {
            fail!(Graph, "`{name}` follows from the length of the past, and decides what {reader} does")
        }
        _ => Ok(()),
    }
}

impl Plan {
    /// `length` is that of the conversation that first needs it, which is refused early if it has no room.
    pub fn new(shared: &Shared, given: Signature, held: Signature, length: usize, call: &mut Call<'_>) -> Result<Self> {
        let busy = call.occupy_core();
        let outputs = Vec::from_iter(shared.outputs.iter().map(|name| &**name));
        let present = shared.ties.present();
        let mut probes = Probes::new(shared, &given, &held, &[&outputs[..], &[present]].concat())?;
        let count = probes.shape(present).map_or(0, |shape| shape.at(0)[2] as usize);
        if count == 0 {
            fail!(Input, "a run must add at least one position");
        }
        shared.check_room(length, count)?;
        let side = Side::new(shared, &given, &outputs, &mut probes)?;
        drop(probes);

        // The bulk is imported with as long a past as leaves room for the new positions.
        let room = shared.capacity + SHORTEST_PAST;
        let past = room - count;
        let mut import = Import::leaves(shared, &given, &held, past)?;
        let given_leaves = Vec::from_iter(
            given.keys().filter(|name| !shared.ties.grows(name)).map(|name| (name, import.known[name].clone())),
        );
        let mut leaves = Vec::new();
        for (name, Crossing { names, growth, .. }) in &side.crossings {
            let leaf = import.graph.leaf(Some(name), growth.ty(past)?, Origin::Input)?;
            import.offered.extend(growth.contents(past).map(|contents| (leaf, contents)));
            import.known.extend(names.iter().map(|name| (name.clone(), Item::Tensor(leaf))));
            leaves.push(leaf);
        }
        let results = import.nodes(shared, &outputs)?;
        let Import { mut graph, block, live, .. } = import;
        let masks = leaves.iter().zip(side.crossings.values()).filter(|(_, crossing)| crossing.growth.shape.grows());
        let needed = graph.check_pasts(&results, &Vec::from_iter(masks.map(|(&leaf, _)| leaf)))?;

        let mut inputs = vec![(live, Upload::Live)];
        for (name, item) in given_leaves {
            if let Item::Tensor(leaf) = item {
                inputs.push((leaf, Upload::Given(name.clone())));
            }
        }
        let mut crossings = Vec::new();
        for (leaf, (name, crossing)) in leaves.into_iter().zip(&side.crossings) {
            let is_uploaded = matches!(graph.values()[leaf.0].origin, Origin::Input);
            if needed.contains(&leaf) || !is_uploaded {
                check_crossing(crossing, is_uploaded, room, past)?;
                inputs.extend(is_uploaded.then_some((leaf, Upload::Crossing(crossings.len()))));
                crossings.push((name.clone(), is_uploaded));
            }
        }
        inputs.retain(|(leaf, _)| needed.contains(leaf));

        let mut steps = Vec::from_iter(inputs.iter().map(|&(leaf, _)| Step::Upload(leaf)).chain([Step::Block(block)]));
        for (name, result) in outputs.into_iter().zip(results) {
            let value = graph.named(result, name)?;
            steps.push(Step::Download(value, value));
        }
        graph.close_block();
        graph.add_program("main", Step::Sequence(steps))?;
        let compiled = Compiled::new(graph, shared.options.clone())?;
        // Packing runs on the workers.
        drop(busy);
        let program = SharedProgram::new(&compiled, 0, call)?;
        let uploads = inputs.into_iter().map(|(_, upload)| upload).collect();
        Ok(Self { batch: probe::batch(shared, &given), given, held, count, program, side, crossings, uploads })
    }

    pub fn run(
        &self,
        shared: &Shared,
        inputs: &Inputs<'_>,
        past: usize,
        memory: &mut LentMemory,
        call: &mut Call<'_>,
    ) -> Result<Outputs> {
        let wanted = Vec::from_iter(self.crossings.iter().map(|(name, _)| &**name));
        let crossings = self.side.evaluate(shared, inputs, past, &wanted)?;
        for ((name, is_uploaded), (ty, contents)) in self.crossings.iter().zip(&crossings) {
            let growth = &self.side.crossings[name].growth;
            if *ty != growth.ty(past)? || !is_uploaded && growth.contents(past).as_deref() != Some(contents) {
                fail!(
                    Graph,
                    "`{}` does not grow evenly with the past, so no cache can serve {past} positions",
                    name.escape_debug()
                );
            }
        }
        let live = [past as i64, (past + self.count) as i64].repeat(self.batch);
        let bytes = |(upload, transfer): (&Upload, &tilewright_session::serving::Transfer)| match upload {
            Upload::Live => Ok(Cow::Borrowed(bytemuck::cast_slice(&live))),
            Upload::Given(name) => {
                Ok(inputs.all().iter().find(|input| input.name == name).map_or(&[][..], |input| input.bytes).into())
            }
            Upload::Crossing(position) => widened(&crossings[*position].1, &crossings[*position].0, &transfer.ty),
        };
        let uploads = self.uploads.iter().zip(self.program.inputs()).map(bytes).collect::<Result<Vec<_>>>()?;
        let mut outputs = Vec::new();
        self.program.run_on(memory, call, &|position| &uploads[position], &mut |position, bytes| {
            let ty = self.program.outputs()[position].ty.clone();
            Output::new(shared.outputs[position].clone(), ty, bytes).map(|output| outputs.push(output))
        })?;
        Ok(Outputs::new(outputs))
    }
}

/// The elements of a tensor of the type `from`, with zeros after each row, so that it has the type `to`.
fn widened<'a>(bytes: &'a [u8], from: &Type, to: &Type) -> Result<Cow<'a, [u8]>> {
    if from == to || bytes.is_empty() {
        return Ok(bytes.into());
    }
    let [narrow, wide] = [from, to].map(|ty| ty.shape[ty.shape.len() - 1] * ty.dtype.bytes());
    let mut padded = zeroed_vec::<u8>(to.bytes())?;
    padded.chunks_mut(wide).zip(bytes.chunks(narrow)).for_each(|(target, row)| target[..narrow].copy_from_slice(row));
    Ok(padded.into())
}
