//! `If`, `Loop` and `Scan`, driven from the host. Each body is staged as the main graph is.

use std::sync::Arc;

use tilewright_runtime::{DType, Result, fail};

use crate::stages::array::{Array, View};
use crate::stages::outline::{Body, Slot, Step, check_outputs};
use crate::stages::request::Request;
use crate::stages::values::Held;
use crate::{Port, Size, limits};

pub enum Control {
    /// The bodies for true and for false.
    If([usize; 2]),
    Loop(Loop),
    Scan(Scan),
}

pub struct Loop {
    pub body: usize,
    /// What the body says of its outputs.
    pub declared: Vec<Port>,
    /// Whether the body gives the same condition in every step.
    pub has_fixed_condition: bool,
}

pub struct Scan {
    pub body: usize,
    pub declared: Vec<Port>,
    pub axes: ScanAxes,
}

/// The attributes of a `Scan`.
pub struct ScanAxes {
    /// How many inputs are scanned.
    pub inputs: usize,
    pub input_axes: Option<Vec<i64>>,
    pub input_directions: Option<Vec<i64>>,
    pub output_axes: Option<Vec<i64>>,
    pub output_directions: Option<Vec<i64>>,
}

impl Control {
    pub fn run(&self, step: &Step<'_>, request: &mut Request<'_, '_>) -> Result {
        let results = match self {
            Self::If(bodies) => {
                let is_true = request.values.input(&step.inputs, 0)?.one_bool("the condition")?;
                let taken = bodies[usize::from(!is_true)];
                let body = checked_body(request, taken, 0, 0)?;
                request.run(taken)?;
                contents(request, &body.results)
            }
            Self::Loop(repeated) => repeated.run(step, request)?,
            Self::Scan(scan) => scan.run(step, request)?,
        };
        check_outputs(step.node, results.len())?;
        bind(request, &step.outputs, results);
        Ok(())
    }
}

fn checked_body<'o>(request: &Request<'o, '_>, body: usize, arguments: usize, carried: usize) -> Result<&'o Body<'o>> {
    let body = request.outline.body(body)?;
    if body.arguments.len() != arguments {
        fail!(Graph, "its graph takes {} inputs, but must take {arguments}", body.arguments.len());
    }
    if body.results.len() < carried {
        fail!(Graph, "its body has {} outputs, but must have at least {carried}", body.results.len());
    }
    Ok(body)
}

fn contents(request: &Request<'_, '_>, slots: &[Slot]) -> Vec<Held> {
    slots.iter().map(|&slot| request.values.slots[slot].clone()).collect()
}

fn bind(request: &mut Request<'_, '_>, slots: &[Slot], contents: impl IntoIterator<Item = Held>) {
    slots.iter().zip(contents).for_each(|(&slot, held)| request.values.slots[slot] = held);
}

/// Copies states. They may change places, so all are read before any is written.
fn carry(request: &mut Request<'_, '_>, from: &[Slot], to: &[Slot]) {
    let states = contents(request, from);
    bind(request, to, states.into_iter().map(Held::into_data));
}

fn scalar(dtype: DType, bytes: &[u8]) -> View<'_> {
    View { dtype, shape: &[], bits: None, bytes }
}

impl Loop {
    fn run(&self, step: &Step<'_>, request: &mut Request<'_, '_>) -> Result<Vec<Held>> {
        let first_states = step.inputs.get(2..).unwrap_or_default();
        let body = checked_body(request, self.body, 2 + first_states.len(), 1 + first_states.len())?;
        let states = &body.arguments[2..];
        let (next_states, outputs) = body.results[1..].split_at(states.len());
        // Exporters write the largest `i64` for "no count".
        let count =
            request.values.optional(&step.inputs, 0)?.map_or(Ok(i64::MAX), |count| count.one_integer("the count"))?;
        let mut again =
            request.values.optional(&step.inputs, 1)?.map_or(Ok(true), |go| go.one_bool("the condition"))?;

        carry(request, first_states, states);
        // A step runs only while the condition is true.
        request.values.slots[body.arguments[1]] = Held::Known(Arc::new(scalar(DType::Bool, &[1]).to_array()?));
        let run_step = |request: &mut Request<'_, '_>, counter: i64| {
            request.values.assign(body.arguments[0], scalar(DType::I64, &counter.to_ne_bytes()))?;
            request.run(self.body)
        };
        let mut stacks = Stacks::default();
        let mut counter = 0;
        while again && counter < count {
            run_step(request, counter)?;
            again = request.values.input(&body.results, 0)?.one_bool("the body's condition")?;
            if again && self.has_fixed_condition && count == i64::MAX {
                fail!(Graph, "it has no count, and its condition is always true");
            }
            stacks.push(request, outputs)?;
            carry(request, next_states, states);
            counter += 1;
        }
        let mut results = contents(request, states);
        if counter <= 0 {
            let declared = &self.declared[1 + states.len()..];
            stacks = Stacks::empty(request, outputs, declared, |request| run_step(request, 0))?;
        }
        results.extend(stacks.0.into_iter().map(|stack| Held::Data(stack.into())));
        Ok(results)
    }
}

impl Scan {
    fn run(&self, step: &Step<'_>, request: &mut Request<'_, '_>) -> Result<Vec<Held>> {
        let count = self.axes.inputs;
        let Some(carried) = step.inputs.len().checked_sub(count).filter(|_| count > 0) else {
            fail!(Graph, "it scans {count} inputs, but has {}", step.inputs.len());
        };
        let body = checked_body(request, self.body, step.inputs.len(), carried)?;
        let (states, slices) = body.arguments.split_at(carried);
        let (next_states, outputs) = body.results.split_at(carried);
        let mut axes = Vec::new();
        let mut lengths = Vec::new();
        for (index, axis) in (carried..).zip(for_each(&self.axes.input_axes, "scan_input_axes", count)?) {
            let sequence = request.values.input(&step.inputs, index)?;
            axes.push(sequence.axis(axis)?);
            lengths.push(sequence.shape[sequence.axis(axis)?]);
        }
        let length = lengths[0];
        if lengths.iter().any(|&other| other != length) {
            fail!(Graph, "the inputs that it scans must have one length, but have {lengths:?}");
        }
        let directions = for_each(&self.axes.input_directions, "scan_input_directions", count)?;

        carry(request, &step.inputs[..carried], states);
        let mut stacks = Stacks::default();
        for time in 0..length {
            for (index, &slot) in slices.iter().enumerate() {
                let position = if directions[index] == 0 { time } else { length - 1 - time };
                let mut slice = request.values.recycle(slot);
                let sequence = request.values.input(&step.inputs, carried + index)?;
                slice.get().assign_slices(sequence, Some(axes[index]), &[position])?;
                slice.get().ty.shape.remove(axes[index]);
                request.values.slots[slot] = slice.into();
            }
            request.run(self.body)?;
            stacks.push(request, outputs)?;
            carry(request, next_states, states);
        }
        if length == 0 {
            let undeclared = |_: &mut Request<'_, '_>| fail!(Graph, "it has no step, and its body declares no types");
            stacks = Stacks::empty(request, outputs, &self.declared[carried..], undeclared)?;
        }

        let mut results = contents(request, states);
        let axes = for_each(&self.axes.output_axes, "scan_output_axes", outputs.len())?;
        let directions = for_each(&self.axes.output_directions, "scan_output_directions", outputs.len())?;
        for (index, stack) in stacks.0.iter().enumerate() {
            results.push(Held::Data(arranged(stack.view(), axes[index], directions[index] != 0)?.into()));
        }
        Ok(results)
    }
}

/// One number for each of `count` tensors, which is 0 unless the attribute says otherwise.
fn for_each(numbers: &Option<Vec<i64>>, name: &str, count: usize) -> Result<Vec<i64>> {
    match numbers.clone().unwrap_or(vec![0; count]) {
        numbers if numbers.len() == count => Ok(numbers),
        numbers => fail!(Graph, "`{name}` is {numbers:?}, but must have {count} numbers"),
    }
}

/// `stack` with its first axis moved to `axis`, and perhaps reversed.
fn arranged(stack: View<'_>, axis: i64, is_reversed: bool) -> Result<Array> {
    let axis = stack.axis(axis)?;
    let mut shape = stack.shape.to_vec();
    shape[..=axis].rotate_left(1);
    let mut array = Array::default();
    array.start(stack.dtype, &shape, stack.bits)?;
    let steps = shape[axis];
    let rows = limits::product(&shape[..axis]);
    let row_bytes = limits::product(&shape[axis + 1..]) * stack.dtype.bytes();
    for row in (0..rows).take_while(|_| !stack.bytes.is_empty()) {
        for time in 0..steps {
            let time = if is_reversed { steps - 1 - time } else { time };
            array.bytes.extend_from_slice(&stack.bytes[(time * rows + row) * row_bytes..][..row_bytes]);
        }
    }
    Ok(array)
}

/// The outputs of all steps so far, each along a new first axis.
#[derive(Default)]
struct Stacks(Vec<Array>);

impl Stacks {
    fn push(&mut self, request: &Request<'_, '_>, outputs: &[Slot]) -> Result {
        for (index, &slot) in outputs.iter().enumerate() {
            let output = tensor(request, slot)?;
            if index == self.0.len() {
                self.0.push(without_steps(output)?);
            }
            let stack = &mut self.0[index];
            if stack.ty.dtype != output.dtype || stack.ty.shape[1..] != *output.shape {
                let name = request.outline.names[slot].escape_debug();
                fail!(Graph, "the steps so far gave `{name}` as {}, which {} cannot join", stack.ty, output.ty());
            }
            stack.ty.shape[0] += 1;
            limits::check_shape(&stack.ty.shape)?;
            stack.reserve(output.bytes.len())?;
            stack.bytes.extend_from_slice(output.bytes);
        }
        Ok(())
    }

    /// The outputs of no steps. Their types are as `declared`, with 0 for an open size, or else as `trial` leaves them.
    fn empty(
        request: &mut Request<'_, '_>,
        outputs: &[Slot],
        declared: &[Port],
        trial: impl FnOnce(&mut Request<'_, '_>) -> Result,
    ) -> Result<Self> {
        let as_declared = |port: &Port| {
            let size = |size: &Size| if let Size::Fixed(size) = size { *size } else { 0 };
            let shape = Vec::from_iter(port.shape()?.iter().map(size));
            without_steps(View { dtype: port.dtype().ok()?, shape: &shape, bits: None, bytes: &[] }).ok()
        };
        if let Some(stacks) = declared.iter().map(as_declared).collect() {
            return Ok(Self(stacks));
        }
        trial(request)?;
        outputs.iter().map(|&slot| without_steps(tensor(request, slot)?)).collect::<Result<_>>().map(Self)
    }
}

fn tensor<'c>(request: &'c Request<'_, '_>, slot: Slot) -> Result<View<'c>> {
    let Some(view) = request.values.view(slot) else {
        fail!(Graph, "a sequence or an empty optional stands where a tensor must");
    };
    Ok(view)
}

/// An empty stack of tensors like `output`.
fn without_steps(output: View<'_>) -> Result<Array> {
    View { shape: &[&[0], output.shape].concat(), bytes: &[], ..output }.to_array()
}
