//! `Scan`, and what `If` and `Loop` share with it.

use tilewright_compiler::ops::scan::Settings;

use super::prelude::*;
use crate::import::Importer;

table! {
    n;
    "Scan" => if n.opset < 9 { batched_scan(n) } else { plain_scan(n) },
}

/// The states, and then the outputs, of one step or of a whole scan.
type Results<'a> = [Vec<Tensor<'a>>; 2];

/// Gives the last states, and the outputs of all steps.
pub(super) fn scan<'a>(
    importer: &'a Importer,
    initial: &[Tensor<'a>],
    sequences: &[Tensor<'a>],
    lengths: Option<Tensor<'a>>,
    is_reversed: bool,
    body: impl FnOnce(&[Tensor<'a>], &[Tensor<'a>]) -> Result<Results<'a>>,
) -> Result<Results<'a>> {
    let initial = values(initial);
    let sequences = values(sequences);
    let lengths = lengths.map(|lengths| lengths.value);
    let [states, steps] = importer.graph.borrow_mut().open_scan(&initial, &sequences, lengths)?;
    let stepped = body(&importer.as_narrow_as(states, &initial), &importer.as_narrow_as(steps, &sequences));
    let [next, outputs] = stepped.inspect_err(|_| importer.graph.borrow_mut().abandon_scan())?.map(|all| values(&all));
    let settings = Settings { is_reversed, ..Settings::default() };
    let [last, all] = importer.graph.borrow_mut().close_scan(&next, &outputs, settings)?;
    Ok([importer.as_narrow_as(last, &initial), importer.as_narrow_as(all, &outputs)])
}

pub(super) fn tensors<'a>(n: &Node<'a>, items: &[Item]) -> Result<Vec<Tensor<'a>>> {
    let tensor = |item: &Item| match item {
        &Item::Tensor(value) => Ok(n.importer.tensor(value)),
        _ => fail!(Graph, "a sequence or an empty optional stands where a tensor must"),
    };
    items.iter().map(tensor).collect()
}

pub(super) fn items(tensors: &[Tensor<'_>]) -> Vec<Item> {
    values(tensors).into_iter().map(Item::Tensor).collect()
}

/// Imports the node's body once. Returns its first `carried` results, and then the others.
pub(super) fn step(n: &Node<'_>, arguments: Vec<Item>, carried: usize) -> Result<[Vec<Item>; 2]> {
    let results = n.enter(n.graph("body")?, arguments)?;
    let Some((states, outputs)) = results.split_at_checked(carried) else {
        fail!(Graph, "its body has {} outputs, but must have at least {carried}", results.len());
    };
    Ok([states.into(), outputs.into()])
}

/// One number for each of `count` tensors, which is 0 unless the attribute says otherwise.
fn for_each(n: &Node<'_>, name: &str, count: usize) -> Result<Vec<i64>> {
    match n.ints(name)?.unwrap_or(vec![0; count]) {
        numbers if numbers.len() == count => Ok(numbers),
        numbers => fail!(Graph, "`{name}` is {numbers:?}, but must have {count} numbers"),
    }
}

/// Runs the body on the states and sequences in `inputs`, and gives the states and the outputs.
fn scan_body<'a>(n: &Node<'a>, mut inputs: Vec<Tensor<'a>>, directions: &str) -> Result<Vec<Tensor<'a>>> {
    let count = n.count("num_scan_inputs", None)?;
    let Some(carried) = inputs.len().checked_sub(count) else {
        fail!(Graph, "it scans {count} inputs, but has {}", inputs.len())
    };
    let axes = for_each(n, "scan_input_axes", count)?;
    let reversals = for_each(n, directions, count)?;
    let is_reversed = !reversals.contains(&0);
    let turned = |x: Tensor<'a>, reversal: i64| if (reversal != 0) == is_reversed { Ok(x) } else { x.flip(0) };
    for (index, x) in inputs[carried..].iter_mut().enumerate() {
        *x = turned(x.move_axis(x.axis(axes[index])?, 0)?, reversals[index])?;
    }
    let [mut results, outputs] =
        scan(n.importer, &inputs[..carried], &inputs[carried..], None, is_reversed, |states, steps| {
            let [next, outputs] = step(n, items(&[states, steps].concat()), carried)?;
            Ok([tensors(n, &next)?, tensors(n, &outputs)?])
        })?;
    let axes = for_each(n, "scan_output_axes", outputs.len())?;
    let reversals = for_each(n, "scan_output_directions", outputs.len())?;
    for (index, output) in outputs.into_iter().enumerate() {
        results.push(turned(output, reversals[index])?.move_axis(0, output.axis(axes[index])?)?);
    }
    Ok(results)
}

fn plain_scan<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    scan_body(n, n.inputs_from(0)?, "scan_input_directions")
}

/// In opset 8, every tensor has a batch as its first axis.
fn batched_scan<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    if n.optional(0)?.is_some() {
        fail!(Graph, "sequence lengths are not supported: they were dropped in opset 9");
    }
    let [_, results] = scan(n.importer, &[], &n.inputs_from(1)?, None, false, |_, sample| {
        Ok([Vec::new(), scan_body(n, sample.into(), "directions")?])
    })?;
    Ok(results)
}
