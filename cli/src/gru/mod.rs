//! `tilewright gru-layer`.

mod flags;
mod programs;
mod reference;

pub use flags::Flags;
use flags::Phase;
use programs::Programs;
use tilewright::prelude::*;

use crate::bench;
use crate::data::{
    Array, FloatType, Random, Sum, Tensors, bits, check_host_memory, narrowed, validate, widened, with_float,
};
use crate::failure::{Failure, Outcome};
use crate::runtime::note_ignored;
use crate::values::Sizes;

/// A float operand, as the saved file has it.
struct LayerTensor {
    name: &'static str,
    shape: Vec<usize>,
    /// Its values are drawn from between these.
    range: [f32; 2],
    /// The name of its gradient, if that is asked for.
    gradient: Option<&'static str>,
}

impl Flags {
    /// Steps, rows, features and hidden units.
    fn sizes(&self) -> [usize; 4] {
        [self.sequence_size, self.batch_size, self.input_size, self.output_size]
    }

    fn output_shape(&self) -> Vec<usize> {
        [self.sequence_size, self.batch_size, self.output_size][usize::from(!self.output_all_sequence)..].into()
    }

    fn operands(&self) -> Vec<LayerTensor> {
        let [steps, rows, features, hidden] = self.sizes();
        let of_data = self.phase > Phase::Fwd;
        let of_weights = self.phase > Phase::Bwd;
        let within = |bound: f32, terms: usize| [-1.0, 1.0].map(|sign| sign * bound / (terms.max(1) as f32).sqrt());
        let operand = |name, shape: &[usize], range, gradient, is_asked: bool| LayerTensor {
            name,
            shape: shape.into(),
            range,
            gradient: is_asked.then_some(gradient),
        };
        let all = [
            Some(operand(
                "input",
                &[steps, rows, features],
                [-2.0, 2.0],
                "input_grad",
                of_data && !self.ignore_input_gradient,
            )),
            Some(operand("initial_state", &[rows, hidden], [-1.0, 1.0], "initial_state_grad", of_data)),
            Some(operand(
                "input_weights",
                &[3, features, hidden],
                within(2.0, features),
                "input_weights_grad",
                of_weights,
            )),
            Some(operand(
                "recurrent_weights",
                &[3, hidden, hidden],
                within(1.0, hidden),
                "recurrent_weights_grad",
                of_weights,
            )),
            Some(operand("bias", &[3, hidden], [-1.0, 1.0], "bias_grad", of_weights)),
            self.reset_after
                .then(|| operand("recurrent_bias", &[3, hidden], [-1.0, 1.0], "recurrent_bias_grad", of_weights)),
            self.with_attention.then(|| operand("attention", &[rows, steps], [0.0, 1.0], "attention_grad", of_data)),
            of_data.then(|| operand("output_grad", &self.output_shape(), [-2.0, 2.0], "", false)),
        ];
        all.into_iter().flatten().collect()
    }

    /// The length of each row, if they have any.
    fn lengths(&self, random: &mut Random) -> Outcome<Option<Vec<u32>>> {
        let [steps, rows, ..] = self.sizes();
        let lengths = match (&self.variable_time_steps, self.with_real_time_steps) {
            (None, false) => return Ok(None),
            (Some(_), true) => Err("--variable-time-steps and --with-real-time-steps both give lengths".into()),
            (None, true) if !self.output_all_sequence => {
                Err("--with-real-time-steps needs --output-all-sequence=1".into())
            }
            (None, true) => {
                // The first row ends early, so that some row does.
                let draws = random.uniform(rows, 0.0..1.0).into_iter().enumerate();
                Ok(draws
                    .map(|(row, draw)| {
                        ((draw * steps.saturating_sub(usize::from(row == 0)) as f32) as usize + 1).min(steps)
                    })
                    .collect())
            }
            (Some(Sizes::Each(length)), _) => Ok(vec![*length; rows]),
            (Some(Sizes::List(list)), _) if list.len() == 1 => Ok(vec![list[0]; rows]),
            (Some(Sizes::List(list)), _) if list.len() == rows => Ok(list.clone()),
            (Some(Sizes::List(list)), _) => {
                Err(format!("--variable-time-steps has {} entries, but needs 1 or {rows}", list.len()))
            }
        };
        let fitting = |(row, length): (usize, usize)| match u32::try_from(length) {
            Ok(fitting) if length <= steps => Ok(fitting),
            _ => Err(format!(
                "--variable-time-steps gives row {row} the length {length}, but the sequence has {steps} steps"
            )),
        };
        let lengths = lengths.and_then(|lengths: Vec<usize>| lengths.into_iter().enumerate().map(fitting).collect());
        lengths.map(Some).map_err(Failure::bad_flags)
    }

    /// The multiplications and additions of the products.
    fn operations(&self) -> f64 {
        let [steps, rows, features, hidden] = self.sizes().map(|size| size as f64);
        6.0 * steps * rows * hidden * (features + hidden) * f64::from(1 + self.phase.min(Phase::Wu) as u8)
    }
}

pub fn run(flags: &Flags) -> Outcome {
    let ignored = [("device-type", flags.device_type.is_some()), ("partials-type", flags.partials_type.is_some())];
    ignored.iter().filter(|(_, is_given)| *is_given).for_each(|(flag, _)| note_ignored(flag));
    let common = &flags.common;
    if common.save_tensors.is_some() && (common.compile_only || common.ignore_data) {
        return Err(Failure::bad_flags("--save-tensors has nothing to write, since the other flags skip the data"));
    }
    let [steps, rows, features, hidden] = flags.sizes().map(|size| size as f64);
    let elements = [
        steps * rows * features,
        steps * rows * hidden * 3.0,
        3.0 * hidden * (features + hidden),
        rows * (hidden + 1.0),
    ];
    check_host_memory(&elements, !common.compile_only)?;
    with_float!(flags.data_type, |T| execute::<T>(flags))
}

fn execute<T: Float>(flags: &Flags) -> Outcome {
    let common = &flags.common;
    let mut random = Random::new();
    let mut tensors = Tensors::new();
    let lengths = flags.lengths(&mut random)?;
    let options = common.options(false)?;
    let programs = Programs::<T>::new(flags, lengths.is_some(), options.tile_count()?);
    let mut session = programs.graph.compile_with(&options)?;
    if common.compile_only {
        return Ok(());
    }
    for LayerTensor { name, shape, range: [low, high], .. } in flags.operands() {
        let count = shape.iter().product();
        let values = if common.ignore_data { vec![0.0; count] } else { random.uniform(count, low..high) };
        tensors.insert(name, Array { shape, values: widened(&narrowed::<T>(&values)) });
    }
    programs.write(&mut session, &tensors, lengths.as_deref())?;
    let results = programs.results(&mut session)?;
    for run in 2..=flags.runs.get() {
        if bits(&programs.results(&mut session)?) != bits(&results) {
            return Err(Failure::failed(format!("run {run} gave other results than the first")));
        }
    }
    let time = common.runtime.bench.then(|| bench::median(|| session.run(&programs.compute, ()))).transpose()?;
    common.runtime.report_profile(&session)?;
    let names: Vec<&str> = results.keys().copied().collect();
    tensors.extend(results);
    tensors.extend(lengths.map(|lengths| {
        ("lengths", Array { shape: vec![lengths.len()], values: lengths.iter().map(|&length| length as f32).collect() })
    }));
    common.save(&tensors)?;
    match time {
        Some(time) => bench::report(time, flags.operations()),
        None if common.ignore_data => {}
        None => check(flags, &tensors, &names)?,
    }
    Ok(())
}

fn check(flags: &Flags, tensors: &Tensors, results: &[&str]) -> Outcome {
    let share = match flags.data_type {
        FloatType::Float => 5e-5,
        FloatType::Half => 1e-2,
        FloatType::Bfloat16 => 8e-2,
    };
    let expected = reference::evaluate(flags, tensors);
    let seeds = tensors.get("output_grad").map_or(&[][..], |seeds| &seeds.values);
    let mean_seed = seeds.iter().map(|seed| f64::from(seed.abs())).sum::<f64>() / seeds.len().max(1) as f64;
    for &name in results {
        let values = &expected[name.strip_suffix("_grad").unwrap_or(name)];
        // A sum of terms of random sign and its rounding error both grow like the tensor's typical element.
        let nonzero = values.iter().filter(|&&value| value != 0.0).count().max(1);
        let typical = (values.iter().map(|value| value * value).sum::<f64>() / nonzero as f64).sqrt();
        let absolute =
            flags.abs_tolerance.unwrap_or(share * (typical + if name == "output" { 0.0 } else { 0.05 * mean_seed }));
        let sums: Vec<Sum> = values.iter().map(|&value| Sum { value, magnitude: 0.0 }).collect();
        validate(name, &tensors[name].values, &sums, |sum| {
            flags.rel_tolerance.unwrap_or(share) * sum.value.abs() + absolute
        })?;
    }
    say!("validation passed: {} match the f64 reference", results.join(", "));
    Ok(())
}
