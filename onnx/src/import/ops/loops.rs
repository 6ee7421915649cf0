//! `Loop`. It becomes one of three things:
//!
//! | Form | Needs | Has gradients |
//! |---|---|---|
//! | A scan | A constant count, and states that keep their shapes. It has no scan output if it may stop early | Yes |
//! | A while loop | States that keep their shapes, and no scan output | No |
//! | Its steps, unrolled | Conditions that are constants, or that can become constants | Yes |
//!
//! A predictor drives any other loop from the host.

use tilewright_compiler::ops::control::Arm;
use tilewright_runtime::ErrorKind;

use super::branch::select;
use super::control::{items, scan, step, tensors};
use super::prelude::*;

table! {
    n;
    "Loop" => repeat(n),
}

/// A loop without a count is unrolled if a constant condition ends it within this many steps. A shape may then depend
/// on its results.
const SHORT_LOOP: usize = 256;

fn repeat(n: &Node<'_>) -> Result<Vec<Item>> {
    // A predictor would need another plan for each count that became a constant.
    if n.is_stage()
        && n.optional(0)?.is_some_and(|count| !count.is_constant())
        && let Ok(results) = as_while(n, None)
    {
        return Ok(results);
    }
    let count = match n.optional(0)?.map(Tensor::one_integer).transpose() {
        Ok(count) => count.map_or(usize::MAX, |count| saturated(count.max(0))),
        Err(unknown) => {
            return as_while(n, None)
                .inspect_err(|_| n.lacks_elements.set(true))
                .map_err(|obstacle| unknown.about(format_args!("it needs a count ({obstacle})")));
        }
    };
    let rolled = if count <= limits::TABLE { counted(n, count) } else { uncounted(n, count)? };
    rolled.or_else(|obstacle| {
        let unrolled = unrolled(n, count, |step, condition| {
            if n.is_stage() && step > SHORT_LOOP {
                fail!(Graph, "it has more than {SHORT_LOOP} steps, so the host drives it");
            }
            condition.truth().map(Some)
        });
        let about = format!("it cannot stay a loop ({obstacle}), and cannot be unrolled");
        unrolled.map(Option::unwrap_or_default).map_err(|error| error.about(about))
    })
}

fn counted(n: &Node<'_>, count: usize) -> Result<Vec<Item>> {
    let Scanned { results, may_stop } = as_scan(n, count)?;
    // A scan still copies its states in each step after the stop, so it is kept only for its gradient or random numbers.
    let sooner = (may_stop && !n.settings.has_gradients).then(|| as_while(n, Some(count)).ok()).flatten();
    Ok(sooner.unwrap_or(results))
}

/// The outer error is final. After the inner one, the loop may still be unrolled with its inputs as constants.
fn uncounted(n: &Node<'_>, count: usize) -> Result<Result<Vec<Item>>> {
    let if_constant = |step: usize, condition: Tensor<'_>| {
        let is_worthwhile = step <= SHORT_LOOP || n.settings.has_gradients;
        (is_worthwhile && condition.is_constant()).then(|| condition.truth()).transpose()
    };
    match unrolled(n, count, if_constant) {
        Ok(Some(results)) => Ok(Ok(results)),
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
        _ => Ok(as_while(n, Some(count))),
    }
}

/// Whether the first step runs, as far as the input `cond` says.
fn first_condition<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    n.optional(1)?.map_or_else(|| n.importer.table(&[], |_| true), |condition| condition.boolean()?.scalar())
}

fn first_states<'n>(n: &'n Node<'_>) -> &'n [Item] {
    n.inputs.get(2..).unwrap_or_default()
}

/// What one step of the body gives.
struct Stepped<'a> {
    /// Whether the loop goes on. It counts even if the loop has no input `cond`, which is how a `break` is written.
    again: Tensor<'a>,
    states: Vec<Item>,
    outputs: Vec<Tensor<'a>>,
}

fn run_body<'a>(n: &Node<'a>, counter: Tensor<'a>, states: &[Item]) -> Result<Stepped<'a>> {
    // A step runs only while the condition is true.
    let arguments = items(&[counter, n.importer.table(&[], |_| true)?]);
    let [mut carried, outputs] = step(n, [&arguments, states].concat(), states.len() + 1)?;
    let states = carried.split_off(1);
    Ok(Stepped { again: tensors(n, &carried)?[0].boolean()?.scalar()?, states, outputs: tensors(n, &outputs)? })
}

impl<'a> Stepped<'a> {
    /// The next states of a loop that may stop early.
    fn only_states(&self, n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
        if !self.outputs.is_empty() {
            fail!(Graph, "it may stop early, so the size of its outputs depends on the data");
        }
        tensors(n, &self.states)
    }
}

struct Scanned {
    results: Vec<Item>,
    may_stop: bool,
}

/// State 0 of the scan is the condition.
fn as_scan(n: &Node<'_>, count: usize) -> Result<Scanned> {
    let importer = n.importer;
    let first = first_condition(n)?;
    let initial = [vec![first], tensors(n, first_states(n))?].concat();
    let mut may_stop = false;
    let [last, outputs] = scan(importer, &initial, &[importer.iota(count, 0)?], None, false, |states, counter| {
        let start = importer.graph.borrow().mark();
        let stepped = run_body(n, counter[0], &items(&states[1..]))?;
        may_stop = first.known() != Some(1.0) || stepped.again.known() != Some(1.0);
        if !may_stop {
            return Ok([[vec![states[0]], tensors(n, &stepped.states)?].concat(), stepped.outputs]);
        }
        let next = [vec![stepped.again], stepped.only_states(n)?].concat();
        Ok([select(states[0], start, [&next[..], states].map(|arm| Arm::Runs(values(arm))))?, Vec::new()])
    })?;
    Ok(Scanned { results: items(&[&last[1..], &outputs].concat()), may_stop })
}

/// State 0 of the while loop is the condition, and state 1 the counter. `known_count` is the count, if that is a constant.
fn as_while<'a>(n: &Node<'a>, known_count: Option<usize>) -> Result<Vec<Item>> {
    let importer = n.importer;
    let count = n.optional(0)?.map(|count| count.integer()?.scalar()).transpose()?;
    let within_count = |condition: Tensor<'a>, counter: Tensor<'a>| match count {
        Some(count) => {
            map([condition, counter, count], DType::Bool, |[again, counter, count]| again & counter.lt(count))
        }
        None => Ok(condition),
    };
    let zero = importer.table(&[], |_| 0i64)?;
    let initial =
        values(&[vec![within_count(first_condition(n)?, zero)?, zero], tensors(n, first_states(n))?].concat());

    let start = importer.graph.borrow().mark();
    let states = importer.graph.borrow_mut().open_while(&initial)?;
    let states = importer.as_narrow_as(states, &initial);
    let stepped = run_body(n, states[1], &items(&states[2..]))?;
    // Exporters write the largest `i64` for "no count".
    if stepped.again.known() == Some(1.0) && known_count.is_some_and(|count| count >= saturated(i64::MAX)) {
        fail!(Graph, "it has no count, and its condition is always true");
    }
    let counter = states[1].map(|counter| counter + 1.0)?;
    let next = [vec![within_count(stepped.again, counter)?, counter], stepped.only_states(n)?].concat();
    let last = importer.graph.borrow_mut().close_while(start, &initial, &values(&states), &values(&next))?;
    Ok(items(&importer.as_narrow_as(last, &initial)[2..]))
}

/// `decide` gives the value of the condition before a step. If it gives none, neither does this.
fn unrolled<'a>(
    n: &Node<'a>,
    count: usize,
    decide: impl Fn(usize, Tensor<'a>) -> Result<Option<bool>>,
) -> Result<Option<Vec<Item>>> {
    let mut condition = first_condition(n)?;
    let mut states = first_states(n).to_vec();
    let mut steps = Vec::new();
    while steps.len() < count {
        // Folding a condition takes as long as importing many nodes.
        n.spend(if condition.is_at_hand() { 0 } else { 20 })?;
        match decide(steps.len(), condition)? {
            Some(true) => {}
            Some(false) => break,
            None => return Ok(None),
        }
        let stepped = run_body(n, n.importer.table(&[], |_| steps.len() as i64)?, &states)?;
        condition = stepped.again;
        states = stepped.states;
        steps.push(stepped.outputs);
    }
    if steps.is_empty() && n.proto.outputs.len() > states.len() {
        return Ok(Some([states, items(&empty_outputs(n)?)].concat()));
    }
    for index in 0..steps.first().map_or(0, Vec::len) {
        states.push(Item::Tensor(n.stack(&Vec::from_iter(steps.iter().map(|outputs| outputs[index])), 0)?.value));
    }
    Ok(Some(states))
}

/// The outputs of a loop that never runs. Its body is imported once, for their shapes.
fn empty_outputs<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let Stepped { outputs, .. } = run_body(n, n.importer.table(&[], |_| 0i64)?, first_states(n))?;
    let empty = |output: Tensor<'a>| n.importer.full(output.dtype(), &[&[0], &output.shape()[..]].concat(), 0.0);
    outputs.into_iter().map(empty).collect()
}

/// On 32 bits, a count that does not fit is as good as none.
fn saturated(count: i64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}
