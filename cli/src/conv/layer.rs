//! The layer that the flags describe, with every invalid combination refused by the flag's name.

use std::path::PathBuf;

use tilewright::plan::{Constraints, Pass};
use tilewright::{Convolution, DType, Window};

use super::flags::{DataType, Flags, Format, Phase};
use crate::data::{Array, FloatType};
use crate::failure::{Failure, Outcome};
use crate::values::Sizes;

/// What is done to one axis of the input or the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub size: usize,
    pub truncation: [usize; 2],
    pub dilation: usize,
    pub padding: [usize; 2],
    pub flip: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub input: Side,
    pub kernel: Side,
    pub truncation: [usize; 2],
    pub stride: usize,
    pub padding: [usize; 2],
    pub output: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Storage {
    Float(FloatType),
    Quarter(Format, i32),
}

impl Storage {
    pub fn dtype(self) -> DType {
        match self {
            Self::Float(FloatType::Float) => DType::F32,
            Self::Float(FloatType::Half) => DType::F16,
            Self::Float(FloatType::Bfloat16) => DType::Bf16,
            Self::Quarter(Format::F143, _) => DType::F143,
            Self::Quarter(Format::F152, _) => DType::F152,
        }
    }
}

pub struct Layer {
    pub batch: usize,
    pub groups: usize,
    pub input_channels: usize,
    pub output_channels: usize,
    pub axes: Vec<Axis>,
    pub convolution: Convolution,
    /// Of the input, the weights and the output's gradient.
    pub shapes: [Vec<usize>; 3],
    pub storage: [Storage; 3],
    pub result_type: FloatType,
    pub has_bias: bool,
    pub passes: Vec<Pass>,
}

fn refuse<T>(message: String) -> Outcome<T> {
    Err(Failure::bad_flags(message))
}

/// The value of each transform flag along one axis.
struct Lookup<'a> {
    flags: &'a Flags,
    rank: usize,
    axis: usize,
}

impl Lookup<'_> {
    fn number(&self, flag: &str, default: usize) -> Outcome<usize> {
        self.flags.transforms.0.get(flag).map_or(Ok(default), |sizes| Ok(sizes.of_rank(self.rank, flag)?[self.axis]))
    }

    fn step(&self, flag: &str) -> Outcome<usize> {
        match self.number(flag, 1)? {
            0 => refuse(format!("--{flag} is 0 in dimension {}, but must be at least 1", self.axis)),
            step => Ok(step),
        }
    }

    fn ends(&self, flag: &str) -> Outcome<[usize; 2]> {
        let both = self.number(flag, 0)?;
        Ok([self.number(&format!("{flag}-lower"), both)?, self.number(&format!("{flag}-upper"), both)?])
    }

    /// The ends that `flag` cuts off `size`, and what is left.
    fn truncation(&self, flag: &str, size: usize) -> Outcome<([usize; 2], usize)> {
        let ends = self.ends(flag)?;
        let Some(kept) = size.checked_sub(ends[0].saturating_add(ends[1])) else {
            let given = ["", "-lower", "-upper"].map(|end| format!("{flag}{end}")).into_iter();
            let given: Vec<String> = given.filter(|name| self.flags.transforms.0.contains_key(name)).collect();
            return refuse(format!(
                "--{} would drop {} + {} of {size} elements in dimension {}",
                given.join(" and --"),
                ends[0],
                ends[1],
                self.axis
            ));
        };
        Ok((ends, kept))
    }

    /// A side, and its size after the transform.
    fn side(&self, size: usize, [truncation, dilation, padding, flip]: [&str; 4]) -> Outcome<(Side, usize)> {
        let (truncation, kept) = self.truncation(truncation, size)?;
        let dilation = self.step(dilation)?;
        let padding = self.ends(padding)?;
        let flip = match self.number(flip, 0)? {
            number @ 2.. => {
                return refuse(format!("--{flip} is {number} in dimension {}, but must be 0 or 1", self.axis));
            }
            number => number == 1,
        };
        let span = kept.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(dilation).saturating_add(1));
        Ok((
            Side { size, truncation, dilation, padding, flip },
            span.saturating_add(padding[0]).saturating_add(padding[1]),
        ))
    }

    fn axis(&self, field: usize) -> Outcome<Axis> {
        let (input, size) = self.side(field, ["truncation", "in-dilation", "padding", "flip-input"])?;
        let (kernel, span) = self.side(
            self.number("kernel-size", 1)?,
            ["kernel-truncation", "kernel-dilation", "kernel-padding", "flip-kernel"],
        )?;
        if span == 0 {
            return refuse(format!(
                "--kernel-size, after any --kernel-truncation, leaves no kernel in dimension {}",
                self.axis
            ));
        }
        if size < span {
            return refuse(format!(
                "--kernel-size spans {span} elements in dimension {}, but --field has {size} after its transforms",
                self.axis
            ));
        }
        let (truncation, _) = self.truncation("output-truncation", size - span + 1)?;
        let stride = self.step("stride")?;
        let padding = self.ends("output-padding")?;
        let axis = Axis { input, kernel, truncation, stride, padding, output: 0 };
        let too_big =
            |error| Failure::out_of_memory(format!("--field, a --padding or a dilation flag is too large: {error}"));
        Ok(Axis { output: axis.window().output_size(field, kernel.size).map_err(too_big)?, ..axis })
    }
}

impl Axis {
    fn window(&self) -> Window {
        let Self { input, kernel, .. } = self;
        let window = Window::new().stride(self.stride).flip_input(input.flip).flip_kernel(kernel.flip);
        let window = window.input_dilation(input.dilation).kernel_dilation(kernel.dilation);
        type Setter = fn(Window, usize, usize) -> Window;
        let ends: [(Setter, [usize; 2]); 6] = [
            (Window::input_truncation, input.truncation),
            (Window::input_padding, input.padding),
            (Window::kernel_truncation, kernel.truncation),
            (Window::kernel_padding, kernel.padding),
            (Window::output_truncation, self.truncation),
            (Window::output_padding, self.padding),
        ];
        ends.into_iter().fold(window, |window, (set, [lower, upper])| set(window, lower, upper))
    }
}

/// The type of the operands, or `None` for quarter; and that of the results.
fn types(flags: &Flags, of_file: Option<FloatType>) -> Outcome<(Option<FloatType>, FloatType)> {
    let given = flags.input_type.or(flags.data_type).map(DataType::float);
    if let Some((given, of_file)) = given.flatten().zip(of_file).filter(|(given, of_file)| given != of_file) {
        return refuse(format!("--fwd-in-file holds {of_file}, but --data-type or --input-type says {given}"));
    }
    let input = given.unwrap_or(of_file.or(Some(FloatType::Half)));
    match (input, flags.output_type.map_or(input, DataType::float)) {
        (None, Some(FloatType::Half)) => Ok((None, FloatType::Half)),
        (Some(_), Some(output)) => Ok((input, output)),
        _ if flags.data_type.is_some() => {
            refuse("--data-type cannot be quarter: write --input-type=quarter --output-type=half".into())
        }
        (None, _) => refuse("--input-type=quarter needs --output-type=half".into()),
        (Some(_), None) => refuse("--output-type cannot be quarter".into()),
    }
}

/// The batch and the field.
fn extent(flags: &Flags, file: Option<&Array>) -> Outcome<(usize, Vec<usize>)> {
    let field = flags.field.clone().map(|field| match field {
        Sizes::Each(size) => vec![size],
        Sizes::List(sizes) => sizes,
    });
    let Some(Array { shape, .. }) = file else { return Ok((flags.batch_size.unwrap_or(1), field.unwrap_or_default())) };
    let fits = |[batch, channels]: [usize; 2], own: &[usize]| {
        Some(channels) == flags.conv_groups.checked_mul(flags.input_channels)
            && flags.batch_size.is_none_or(|given| given == batch)
            && field.as_ref().is_none_or(|given| given == own)
    };
    match shape.split_first_chunk() {
        Some((&leading, own)) if fits(leading, own) => Ok((leading[0], own.to_vec())),
        _ => refuse(format!(
            "--fwd-in-file has the shape {shape:?}, which is not --batch-size, --conv-groups × --input-channels, --field"
        )),
    }
}

/// Adds the constraints of a flag and of its `-file` form.
fn constrained(
    mut constraints: Constraints,
    flag: &str,
    json: &Option<String>,
    file: &Option<PathBuf>,
) -> Outcome<Constraints> {
    let read = |path: &PathBuf| {
        std::fs::read_to_string(path)
            .map_err(|error| Failure::bad_flags(format!("--{flag}-file: cannot read {}: {error}", path.display())))
    };
    for (suffix, text) in [("-file", file.as_ref().map(read).transpose()?), ("", json.clone())] {
        let Some(text) = text.filter(|text| !text.trim().is_empty()) else { continue };
        let warn = |key: &str| match key {
            "method" => eprintln!("warning: --{flag}{suffix}: the `method` is an IPU's, so it is ignored"),
            _ => eprintln!("warning: --{flag}{suffix}: the planner has no key `{key}`, so it is ignored"),
        };
        constraints = constraints
            .with_json(&text, warn)
            .map_err(|error| Failure::bad_flags(format!("--{flag}{suffix}: {error}")))?;
    }
    Ok(constraints)
}

impl Layer {
    /// `file` is what `--fwd-in-file` holds.
    pub fn new(flags: &Flags, file: Option<&(Array, FloatType)>) -> Outcome<Self> {
        let (input_type, result_type) = types(flags, file.map(|(_, kind)| *kind))?;
        let (batch, field) = extent(flags, file.map(|(array, _)| array))?;
        flags.transforms.0.iter().try_for_each(|(flag, sizes)| sizes.of_rank(field.len(), flag).map(drop))?;
        let axes = field.iter().enumerate().map(|(axis, &size)| Lookup { flags, rank: field.len(), axis }.axis(size));
        let axes: Vec<Axis> = axes.collect::<Outcome<_>>()?;

        let &Flags { conv_groups: groups, input_channels, output_channels, .. } = flags;
        let inputs = groups.saturating_mul(input_channels);
        let outputs = groups.saturating_mul(output_channels);
        let shape =
            |leading: [usize; 2], size: fn(&Axis) -> usize| leading.into_iter().chain(axes.iter().map(size)).collect();
        let shapes = [
            shape([batch, inputs], |axis| axis.input.size),
            shape([outputs, input_channels], |axis| axis.kernel.size),
            shape([batch, outputs], |axis| axis.output),
        ];
        let quarters = [
            Storage::Quarter(flags.fp8_format_fwd, flags.fp8_scale_fwd),
            Storage::Quarter(flags.fp8_format_weights, flags.fp8_scale_weights),
            Storage::Quarter(flags.fp8_format_bwd, flags.fp8_scale_bwd),
        ];

        let common = constrained(
            Constraints::new(),
            "convolution-options",
            &flags.convolution_options,
            &flags.convolution_options_file,
        )?;
        let mut convolution = Convolution::new(axes.iter().map(Axis::window)).groups(groups);
        let mut passes = Vec::new();
        let trains = !flags.inference_only;
        let is_quarter = input_type.is_none();
        for (pass, phase, is_allowed, flag, json, file) in [
            (
                Pass::Forward,
                Phase::Fwd,
                true,
                "fwd-plan-constraints",
                &flags.fwd_plan_constraints,
                &flags.fwd_plan_constraints_file,
            ),
            (
                Pass::Input,
                Phase::Bwd,
                trains,
                "bwd-plan-constraints",
                &flags.bwd_plan_constraints,
                &flags.bwd_plan_constraints_file,
            ),
            (
                Pass::Weights,
                Phase::Wu,
                trains && !is_quarter,
                "wu-plan-constraints",
                &flags.wu_plan_constraints,
                &flags.wu_plan_constraints_file,
            ),
        ] {
            convolution = convolution.constrain(pass, constrained(common.clone(), flag, json, file)?);
            passes.extend((is_allowed && [Phase::All, phase].contains(&flags.single_phase)).then_some(pass));
        }
        let storage = input_type.map_or(quarters, |kind| [Storage::Float(kind); 3]);
        Ok(Self {
            batch,
            groups,
            input_channels,
            output_channels,
            axes,
            convolution,
            shapes,
            storage,
            result_type,
            has_bias: flags.bias,
            passes,
        })
    }

    pub fn has_gradients(&self) -> bool {
        self.passes.iter().any(|&pass| pass != Pass::Forward)
    }
}
