//! Sequences and optionals, which exist only at compile time.

use tilewright_compiler::Value;

use super::prelude::*;
use super::shape::split;

table! {
    n;
    "SequenceEmpty" => n.dtype("dtype").map(|_| Item::Sequence(Vec::new())),
    "SequenceConstruct" => n.inputs_from(0).map(|parts| Item::Sequence(values(&parts))),
    "SequenceLength" => sequence(n).and_then(|parts| n.table(&[], |_| parts.len() as i64)),
    "SequenceAt" => sequence_at(n),
    "SequenceErase" => sequence_erase(n),
    "SequenceInsert" => sequence_insert(n),
    "SplitToSequence" => split_to_sequence(n),
    "ConcatFromSequence" => concat_from_sequence(n),
    "Optional" => Result::<_>::Ok(content(n)),
    "OptionalHasElement" => n.table(&[], |_| content(n) != Item::Absent),
    "OptionalGetElement" => Some(content(n)).filter(|item| *item != Item::Absent).ok_or_else(|| missing("element")),
}

fn sequence_at(n: &Node<'_>) -> Result<Item> {
    let parts = sequence(n)?;
    let index = position("position", n.input(1)?.one_integer()?, parts.len())?;
    Ok(Item::Tensor(parts[index]))
}

fn sequence_erase(n: &Node<'_>) -> Result<Item> {
    let mut parts = sequence(n)?;
    let index = n.optional(1)?.map_or(Ok(-1), Tensor::one_integer)?;
    parts.remove(position("position", index, parts.len())?);
    Ok(Item::Sequence(parts))
}

fn sequence_insert(n: &Node<'_>) -> Result<Item> {
    let mut parts = sequence(n)?;
    let index = match n.optional(2)?.map(Tensor::one_integer).transpose()? {
        Some(index) if index != parts.len() as i64 => position("position", index, parts.len())?,
        _ => parts.len(),
    };
    parts.insert(index, n.input(1)?.value);
    Ok(Item::Sequence(parts))
}

fn concat_from_sequence<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let parts = Vec::from_iter(sequence(n)?.into_iter().map(|part| n.importer.tensor(part)));
    let stacks = n.flag("new_axis", false)?;
    let rank = parts.first().map_or(1, |first| first.rank() + usize::from(stacks));
    let axis = position("axis", n.maybe_int("axis")?.ok_or_else(|| missing("axis"))?, rank)?;
    if stacks { n.importer.stack(&parts, axis) } else { n.importer.concat(&parts, axis) }
}

fn content(n: &Node<'_>) -> Item {
    n.inputs.first().cloned().unwrap_or(Item::Absent)
}

fn sequence(n: &Node<'_>) -> Result<Vec<Value>> {
    let Item::Sequence(parts) = content(n) else { fail!(Graph, "input 0 must be a sequence") };
    // Each node has a copy of the list.
    n.spend(parts.len() / 256).map(|()| parts)
}

fn split_to_sequence(n: &Node<'_>) -> Result<Item> {
    let x = n.input(0)?;
    let given = n.optional(1)?;
    let axis = x.axis(n.int("axis", 0)?)?;
    let mut sizes = given.map_or(Ok(vec![1]), |given| limits::sizes(&given.integers()?))?;
    if given.is_none_or(|given| given.rank() == 0) && sizes != [0] {
        n.spend(x.size(axis) / sizes[0])?;
        sizes = (0..x.size(axis)).step_by(sizes[0]).map(|start| sizes[0].min(x.size(axis) - start)).collect();
    }
    let drops = given.is_none() && !n.flag("keepdims", true)?;
    let parts = split(x, axis, &sizes)?.into_iter().map(|part| Ok(if drops { part.at(axis, 0)? } else { part }.value));
    parts.collect::<Result<_>>().map(Item::Sequence)
}
