//! `tilewright conv-layer`.

mod flags;
mod layer;
mod operand;
mod programs;
mod reference;
mod report;

use std::time::Instant;

pub use flags::Flags;
use layer::{Layer, Storage};
use programs::{OPERANDS, Programs};
use tilewright::plan::{Pass, Plan};
use tilewright::prelude::*;

use crate::data::{Array, Random, Sum, Tensors, bits, check_host_memory, validate, widened, with_float};
use crate::failure::{Failure, Outcome};
use crate::{bench, files, raw::Raw, runtime::note_ignored};

pub fn run(flags: &Flags) -> Outcome {
    flags.ignored.0.iter().for_each(|flag| note_ignored(flag));
    let input = flags.fwd_in_file.as_ref().map(|path| files::read(path, "input", "fwd-in-file")).transpose()?;
    let layer = Layer::new(flags, input.as_ref())?;
    let given = given_operands(flags, &layer, input.map(|(array, _)| array))?;
    check_outputs(flags, &layer)?;

    let options = flags.common.options(flags.test_planner || flags.test_planner_report_all_tiles)?;
    let elements = layer.shapes.each_ref().map(|shape| shape.iter().map(|&size| size as f64).product());
    check_host_memory(&elements, !(flags.plan_only || flags.common.compile_only))?;
    // Under a memory limit, only compiling shows how much room the plans have.
    let is_limited = flags.common.bytes_per_tile.is_some();
    if (flags.preplan || flags.plan_only) && !is_limited {
        let start = Instant::now();
        let plans = plan_ahead(&layer, &options)?;
        if flags.plan_only {
            let time = start.elapsed();
            report::plans(plans);
            say!("planned in {:.3} ms", time.as_secs_f64() * 1e3);
            return Ok(());
        }
    }
    with_float!(layer.result_type, |U| execute(flags, &layer, &Programs::<U>::new(flags, &layer), &options, given))
}

fn given_operands(flags: &Flags, layer: &Layer, input: Option<Array>) -> Outcome<Tensors> {
    let mut given: Tensors = input.map(|array| ("input", array)).into_iter().collect();
    if let Some(path) = &flags.bwd_in_file {
        let (array, _) = files::read(path, "output_grad", "bwd-in-file")?;
        if array.shape != layer.shapes[2] {
            return Err(Failure::bad_flags(format!(
                "--bwd-in-file has the shape {:?}, but the output has {:?}",
                array.shape, layer.shapes[2]
            )));
        }
        if let layer::Storage::Float(kind) = layer.storage[2] {
            kind.check_range(array.values.iter().map(|&value| value.into()))
                .map_err(|problem| Failure::bad_flags(format!("--bwd-in-file {problem}")))?;
        }
        given.insert("output_grad", array);
    }
    Ok(given)
}

/// Refuses to be asked for a file that this run would not write.
fn check_outputs(flags: &Flags, layer: &Layer) -> Outcome {
    let has_results = !(flags.plan_only || flags.common.compile_only || flags.common.ignore_data);
    let wishes = [
        ("save-tensors", &flags.common.save_tensors, true),
        ("fwd-out-file", &flags.fwd_out_file, layer.passes.contains(&Pass::Forward)),
        ("bwd-out-file", &flags.bwd_out_file, layer.passes.contains(&Pass::Input)),
    ];
    match wishes.iter().find(|(_, path, runs)| path.is_some() && !(has_results && *runs)) {
        Some((flag, ..)) => Err(Failure::bad_flags(format!(
            "--{flag} has nothing to write, since the other flags skip that pass or its data"
        ))),
        None => Ok(()),
    }
}

fn plan_ahead(layer: &Layer, options: &Options) -> Result<Vec<Plan>> {
    let [input, weights, gradient] = layer.storage.map(Storage::dtype);
    let plan = |&pass: &Pass| {
        let types = match pass {
            Pass::Input => [gradient, weights],
            Pass::Weights => [input, gradient],
            _ => [input, weights],
        };
        layer.convolution.plan(pass, &layer.shapes[0], &layer.shapes[1], types, options).transpose()
    };
    layer.passes.iter().filter_map(plan).collect()
}

fn execute<U: Float>(
    flags: &Flags,
    layer: &Layer,
    programs: &Programs<U>,
    options: &Options,
    given: Tensors,
) -> Outcome {
    let mut session = programs.graph.compile_with(options)?;
    if flags.report_plan || flags.plan_only {
        report::plans(session.compiled().plans());
    }
    if flags.report_var_storage {
        say!("{}", session.compiled().memory());
    }
    if flags.common.compile_only || flags.plan_only {
        return Ok(());
    }
    let mut tensors = load(flags, layer, programs, &mut session, given)?;
    let results = compute(layer, programs, &mut session)?;
    for run in 1..=flags.num_determinism_checks {
        if bits(&compute(layer, programs, &mut session)?) != bits(&results) {
            return Err(Failure::failed(format!("determinism check {run} gave other results than the first run")));
        }
    }
    tensors.extend(results);

    let time = flags.common.runtime.bench.then(|| bench::median(|| session.run(&programs.compute, ()))).transpose()?;
    flags.common.runtime.report_profile(&session)?;
    if flags.test_planner || flags.test_planner_report_all_tiles {
        report::estimates(&mut session, &programs.compute, flags.test_planner_report_all_tiles)?;
    }
    for (path, name) in [(&flags.fwd_out_file, "output"), (&flags.bwd_out_file, "input_grad")] {
        path.iter()
            .try_for_each(|path| files::write(path, &[(name, Raw::of_floats(&tensors[name], layer.result_type))]))?;
    }
    flags.common.save(&tensors)?;
    match time {
        Some(time) => bench::report(time, layer.operations()),
        None if flags.common.ignore_data => {}
        None => check(flags, layer, &tensors)?,
    }
    Ok(())
}

/// Gives the session its operands, and returns them as they were stored.
fn load<U>(
    flags: &Flags,
    layer: &Layer,
    programs: &Programs<U>,
    session: &mut Session,
    mut given: Tensors,
) -> Result<Tensors> {
    let mut random = Random::new();
    let mut tensors = Tensors::new();
    let ranges = [-2.0..2.0, -1.0..1.0, -3.0..3.0];
    let operands = programs.operands.iter().zip(OPERANDS).zip(layer.shapes.iter().map(Vec::as_slice).zip(ranges));
    let bias = programs.bias.iter().map(|bias| ((bias, "bias"), (&layer.shapes[2][1..2], -2.0..6.0)));
    for ((operand, name), (shape, range)) in operands.chain(bias) {
        let values = match (given.remove(name), shape.iter().product()) {
            (_, count) if flags.common.ignore_data => vec![0.0; count],
            (Some(array), _) => array.values,
            (None, count) => random.uniform(count, range),
        };
        tensors.insert(name, Array { shape: shape.to_vec(), values: operand.write(session, &values)? });
    }
    Ok(tensors)
}

fn compute<U: Float>(layer: &Layer, programs: &Programs<U>, session: &mut Session) -> Result<Tensors> {
    [&programs.upload, &programs.compute, &programs.download]
        .into_iter()
        .try_for_each(|program| session.run(program, ()))?;
    let read = |&(name, result): &(&'static str, operand::Any<U>)| {
        let shape = if name == "output" { layer.shapes[2].clone() } else { result.shape() };
        Ok((name, Array { shape, values: widened(session.read(result)?) }))
    };
    programs.results.iter().map(read).collect()
}

fn check(flags: &Flags, layer: &Layer, tensors: &Tensors) -> Outcome {
    let values = |name: &str| tensors.get(name).map_or(&[][..], |array| &array.values);
    let allowed_error = |sum: Sum| {
        let (relative, absolute) = sum.allowed_errors(layer.result_type);
        flags.tolerance.unwrap_or(relative) * sum.value.abs() + flags.absolute_tolerance.unwrap_or(absolute)
    };
    let compare = |name: &str, sums: &[Sum]| validate(name, values(name), sums, allowed_error);
    for &pass in &layer.passes {
        let mut sums = layer.reference(pass, OPERANDS.map(values));
        if pass == Pass::Forward && layer.has_bias {
            sums.iter_mut()
                .enumerate()
                .for_each(|(position, sum)| sum.add(values("bias")[layer.channel(position)], 1.0));
        }
        compare(["output", "input_grad", "weights_grad"][pass as usize], &sums)?;
        if pass == Pass::Weights && layer.has_bias {
            let mut sums = vec![Sum::default(); layer.shapes[2][1]];
            values("output_grad")
                .iter()
                .enumerate()
                .for_each(|(position, &seed)| sums[layer.channel(position)].add(seed, 1.0));
            compare("bias_grad", &sums)?;
        }
    }
    match layer.passes.len() {
        0 => say!("nothing ran: --inference-only or quarter input skips the pass of --single-phase"),
        count => say!("validation passed: {count} of 3 passes ran, and match the f64 reference"),
    }
    Ok(())
}
