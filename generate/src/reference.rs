//! Runs the programs in sessions, for the results that a crate's test must reproduce.

use std::borrow::Cow;
use std::collections::BTreeSet;

use tilewright_compiler::Value;
use tilewright_runtime::{Blob, Cpu, DType, Result, fail};
use tilewright_session::{Compiled, Data, Extent, Streams, listed};
use tilewright_standalone::testing::{Results, made_up};

use crate::Samples;
use crate::interface::{Interface, Port};

/// The second round shows what the first has done to the variables.
pub const ROUNDS: usize = 2;

pub struct Test {
    pub calls: Vec<Call>,
    pub results: Results,
}

/// A run of one program.
pub struct Call {
    pub program: usize,
    pub inputs: Vec<Input>,
    /// A run need not download every output. If one is missing, its method fails, so the test expects that.
    pub is_complete: [bool; ROUNDS],
}

pub struct Input {
    /// What [`made_up`] takes. It also numbers the file of data that were given.
    pub seed: u32,
    pub is_given: bool,
    pub bytes: Blob,
    elements: usize,
}

impl Data for Input {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn extent(&self) -> Extent<'_> {
        Extent::Flat(self.elements)
    }
}

impl Input {
    fn new(port: &Port, seed: u32, samples: &Samples) -> Result<Self> {
        let Port { name, ty, .. } = port;
        let given = samples.get(name).into_iter().flatten().rfind(|sample| fits(sample, port));
        let bytes = match given {
            Some((_, bytes)) => Blob::copy_of(bytes)?,
            None => made_up(ty.dtype, ty.elements(), seed)?,
        };
        Ok(Self { seed, is_given: given.is_some(), bytes, elements: ty.elements() })
    }
}

fn fits((dtype, bytes): &(DType, Vec<u8>), port: &Port) -> bool {
    *dtype == port.ty.dtype && bytes.len() == port.ty.bytes()
}

/// Fails unless each sample fits some input of its name.
fn check_samples(interface: &Interface, samples: &Samples) -> Result {
    let inputs = || interface.programs.iter().flat_map(|program| &program.inputs);
    for (name, given) in samples {
        let named = || inputs().filter(|port| port.name == *name);
        let Some(Port { ty, .. }) = named().next() else {
            let names = BTreeSet::from_iter(inputs().map(|port| &*port.name));
            fail!(Input, "a sample is given for `{}`, but the inputs are {}", name.escape_debug(), listed(names));
        };
        if let Some((dtype, bytes)) = given.iter().find(|sample| !named().any(|port| fits(sample, port))) {
            fail!(Input, "the input `{name}` is {ty}, but its sample has {} of {dtype}", bytes.len() / dtype.bytes());
        }
    }
    Ok(())
}

/// Runs the programs in their order, except those that need a tensor that none before them has left.
pub fn run(compiled: &Compiled, interface: &Interface, samples: &Samples, rounds_coarsely: bool) -> Result<Test> {
    check_samples(interface, samples)?;
    let mut seeds = 0..;
    let mut left = BTreeSet::<Value>::new();
    let mut calls = Vec::new();
    for (program, ports) in interface.programs.iter().enumerate() {
        let info = compiled.program_info(program);
        if info.needs.is_subset(&left) {
            left.extend(&info.leaves);
            let inputs = ports.inputs.iter().zip(&mut seeds).map(|(port, seed)| Input::new(port, seed, samples));
            calls.push(Call { program, inputs: inputs.collect::<Result<_>>()?, is_complete: [true; ROUNDS] });
        }
    }
    let mut outputs = Vec::new();
    for target in Cpu::all().map(Cpu::target) {
        let own = outputs_of(&compiled.for_isa(target.isa)?, interface, &mut calls);
        let advice = "the crate's test cannot run on its inputs, so give it samples that suit the model";
        outputs.push((target, own.map_err(|error| error.about(advice))?));
    }
    Ok(Test { calls, results: Results { outputs, tolerance: if rounds_coarsely { 0.1 } else { 1e-3 } } })
}

fn outputs_of(compiled: &Compiled, interface: &Interface, calls: &mut [Call]) -> Result<Vec<Vec<u8>>> {
    let mut session = compiled.start()?;
    let mut outputs = Vec::new();
    for round in 0..ROUNDS {
        for call in &mut *calls {
            let ports = &interface.programs[call.program];
            let mut downloads = Vec::from_iter(ports.outputs.iter().map(|_| None));
            let mut streams = Streams::default();
            for (port, download) in ports.outputs.iter().zip(&mut downloads) {
                let keep = |bytes: &[u8]| {
                    *download = Some(bytes.to_vec());
                    Ok(())
                };
                streams.add_output(port.value, Box::new(keep));
            }
            for port in compiled.signature(call.program).inputs {
                let given = ports.inputs.iter().zip(&call.inputs).find(|(own, _)| own.value == port.value);
                let empty = Input { seed: 0, is_given: false, bytes: Blob::default(), elements: 0 };
                session.write(port.value, given.map_or(&empty, |(_, input)| input))?;
            }
            let program = [tilewright_session::Program::new(&ports.name, call.program, Vec::new(), Vec::new())];
            session.run(&program, None, &|_| {}, &mut streams, &|_| Ok(()))?;
            drop(streams);
            let downloads: Option<Vec<_>> = downloads.into_iter().collect();
            call.is_complete[round] = downloads.is_some();
            outputs.extend(downloads.into_iter().flatten());
        }
    }
    Ok(outputs)
}
