//! The session's own interface, on a graph that no typed tensor has made.

use std::borrow::Cow;

use tilewright_codelets::expr::Binary;
use tilewright_compiler::{Graph, Initial, Origin, Role, Step, Type};
use tilewright_runtime::{DType, ErrorKind, Result, fail};
use tilewright_session::{Compiled, Data, Extent, Options, Port, Program, Session, Streams};

struct Floats<'a>(&'a [f32]);

impl Data for Floats<'_> {
    fn bytes(&self) -> Cow<'_, [u8]> {
        bytemuck::cast_slice(self.0).into()
    }

    fn extent(&self) -> Extent<'_> {
        Extent::Flat(self.0.len())
    }
}

/// For each of `sizes`, a program that multiplies a vector by the weight `gain`, which starts as 2.
fn amplifiers(sizes: &[usize]) -> Result<Compiled> {
    let mut graph = Graph::default();
    let gain = graph.variable("gain", Type::new(DType::F32, &[]), Initial::Fill(2.0), Role::Weight)?;
    for &size in sizes {
        let x = graph.leaf(Some("x"), Type::new(DType::F32, &[size]), Origin::Input)?;
        let block = graph.open_block()?;
        let y = graph.map_one(&[x, gain], DType::F32, |builder, x| builder.binary(Binary::Mul, x[0], x[1]))?;
        graph.close_block();
        graph
            .add_program("amplify", Step::Sequence(vec![Step::Upload(x), Step::Block(block), Step::Download(y, y)]))?;
    }
    Compiled::new(graph, Options::new().threads(1))
}

fn programs(compiled: &Compiled) -> Vec<Program> {
    let values = |ports: Vec<Port>| ports.iter().map(|port| port.value).collect();
    let program = |index| {
        let signature = compiled.signature(index);
        Program::new("amplify", index, values(signature.inputs), values(signature.outputs))
    };
    (0..compiled.programs().len()).map(program).collect()
}

fn amplify(session: &mut Session, x: &[f32]) -> Result<Vec<f32>> {
    let programs = programs(session.compiled());
    let program = session.run(&programs, None, &|visit| visit(&Floats(x)), &mut Streams::default(), &|_| Ok(()))?;
    Ok(bytemuck::cast_slice(session.downloaded(program.outputs()[0])).to_vec())
}

#[test]
fn a_run_takes_the_program_that_fits_its_data() -> Result {
    let mut session = amplifiers(&[2, 3])?.start()?;
    assert_eq!(amplify(&mut session, &[1.0, 2.0, 3.0])?, [2.0, 4.0, 6.0]);
    assert_eq!(amplify(&mut session, &[4.0, 5.0])?, [8.0, 10.0]);
    assert_eq!(amplify(&mut session, &[1.0]).unwrap_err().kind(), ErrorKind::Input);
    Ok(())
}

#[test]
fn a_snapshot_starts_with_the_present_variables() -> Result {
    let compiled = amplifiers(&[2])?;
    let mut session = compiled.start()?;
    session.write(compiled.find_tensor("gain")?, &Floats(&[5.0]))?;
    assert_eq!(amplify(&mut session.snapshot()?.start()?, &[1.0, 2.0])?, [5.0, 10.0]);
    assert_eq!(amplify(&mut compiled.start()?, &[1.0, 2.0])?, [2.0, 4.0]);
    Ok(())
}

#[test]
fn the_callers_check_stops_a_run_before_it_starts() -> Result {
    let mut session = amplifiers(&[2])?.start()?;
    let programs = programs(session.compiled());
    let refuse = |_: &Program| fail!(Options, "not today");
    let outcome = session.run(&programs, None, &|visit| visit(&Floats(&[1.0, 2.0])), &mut Streams::default(), &refuse);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Options);
    assert!(session.read(programs[0].outputs()[0]).is_err(), "nothing has been downloaded");
    Ok(())
}
