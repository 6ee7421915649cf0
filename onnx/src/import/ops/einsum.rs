//! Einstein sums, as diagonals, sums and matrix products from left to right.

use super::prelude::*;
use super::product::product;

table! {
    n;
    "Einsum" => einsum(n),
}

/// The name of an axis: a letter's code, or a negative number for an axis of the ellipsis, where -1 is its last.
type Label = i32;

/// A tensor with a label for each axis.
struct Labelled<'a> {
    tensor: Tensor<'a>,
    labels: Vec<Label>,
}

fn labels(term: &str, rank: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    if !before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()) {
        fail!(Graph, "the term {term:?} must be letters, with at most one ellipsis");
    }
    let letters = before.len() + after.len();
    let hidden = if letters < term.len() { rank(letters).saturating_sub(letters) } else { 0 };
    Ok(before.bytes().map(Label::from).chain(-(hidden as Label)..0).chain(after.bytes().map(Label::from)).collect())
}

fn einsum<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let equation = n.text("equation")?.ok_or_else(|| missing("equation"))?.replace(' ', "");
    let inputs = n.inputs_from(0)?;
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let terms: Vec<Vec<Label>> =
        left.split(',').zip(&inputs).map(|(term, x)| labels(term, |_| x.rank())).collect::<Result<_>>()?;
    n.spend(inputs.len().saturating_mul(inputs.len()))?;
    if left.split(',').count() != inputs.len() || terms.iter().zip(&inputs).any(|(term, x)| term.len() != x.rank()) {
        fail!(Graph, "{equation:?} does not fit the shapes {:?}", Vec::from_iter(inputs.iter().map(|x| x.shape())));
    }
    let mut all = terms.concat();
    all.sort_unstable();
    let hidden = all.first().map_or(0, |&least| -least.min(0));
    let result = match right {
        Some(term) => labels(term, |letters| letters + hidden as usize)?,
        None => (-hidden..0)
            .chain(all.chunk_by(|a, b| a == b).filter(|run| run.len() == 1 && run[0] >= 0).map(|run| run[0]))
            .collect(),
    };
    if result.iter().enumerate().any(|(index, label)| !all.contains(label) || result[..index].contains(label)) {
        fail!(Graph, "the result of {equation:?} has a letter twice, or one that no input has");
    }
    let mut total = Labelled { tensor: inputs[0], labels: terms[0].clone() }.diagonal()?;
    for (index, x) in inputs.iter().enumerate().skip(1) {
        let next = Labelled { tensor: x.like(inputs[0])?, labels: terms[index].clone() }.diagonal()?;
        total = total.times(next, &[&result[..], &terms[index + 1..].concat()].concat())?;
    }
    total.keeping(|label| result.contains(label))?.arranged(&result)?.cast(inputs[0].dtype())
}

impl<'a> Labelled<'a> {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    /// Takes the diagonal of the axes that share a label, until each label occurs once.
    fn diagonal(self) -> Result<Self> {
        let repeated = self
            .labels
            .iter()
            .enumerate()
            .find_map(|(second, label)| self.axis(label).filter(|&first| first < second).zip(Some(second)));
        let Some((first, second)) = repeated else { return Ok(self) };
        let Self { tensor: x, mut labels } = self;
        let size = x.size(first);
        if x.size(second) != size {
            fail!(Graph, "axes {first} and {second} of {} have one letter, but two sizes", x.ty());
        }
        labels.remove(second);
        let flat = x.move_axis(second, first + 1)?.merge(first..first + 2)?;
        Self { tensor: flat.take(first, size, |index| index * (size + 1))?, labels }.diagonal()
    }

    /// Sums over the axes whose labels are not kept.
    fn keeping(self, is_kept: impl Fn(&Label) -> bool) -> Result<Self> {
        let (kept, summed): (Vec<usize>, Vec<usize>) =
            (0..self.labels.len()).partition(|&axis| is_kept(&self.labels[axis]));
        let sums = if summed.is_empty() { self.tensor } else { self.tensor.sum(&summed)? };
        let shape = Vec::from_iter(kept.iter().map(|&axis| self.tensor.size(axis)));
        Ok(Self { tensor: sums.reshape(&shape)?, labels: kept.iter().map(|&axis| self.labels[axis]).collect() })
    }

    fn arranged(&self, labels: &[Label]) -> Result<Tensor<'a>> {
        self.tensor.permute(&Vec::from_iter(labels.iter().filter_map(|label| self.axis(label))))
    }

    /// Multiplies two tensors as a batched matrix product, and sums over the labels that are not `needed` later.
    fn times(self, other: Self, needed: &[Label]) -> Result<Self> {
        let mut a = self.keeping(|label| needed.contains(label) || other.labels.contains(label))?;
        let mut b = other.keeping(|label| needed.contains(label) || a.labels.contains(label))?;
        for (first, label) in a.labels.iter().enumerate() {
            match b.axis(label) {
                Some(second) if a.tensor.size(first) == 1 => {
                    a.tensor = a.tensor.broadcast_axis(first, b.tensor.size(second))?
                }
                Some(second) => b.tensor = b.tensor.broadcast_axis(second, a.tensor.size(first))?,
                None => {}
            }
        }
        let (shared, rows): (Vec<Label>, Vec<Label>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, terms): (Vec<Label>, Vec<Label>) = shared.into_iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> = b.labels.iter().copied().filter(|label| !a.labels.contains(label)).collect();
        let left = a.arranged(&[&batch[..], &rows, &terms].concat())?;
        let right = b.arranged(&[&batch[..], &terms, &columns].concat())?;
        let shape = [&left.shape()[..batch.len() + rows.len()], &right.shape()[batch.len() + terms.len()..]].concat();
        limits::check_shape(&shape)?;
        let matrices = |x: Tensor<'a>, first: usize| {
            x.merge(batch.len() + first..x.rank())?.merge(batch.len()..batch.len() + first)
        };
        let sums = product(matrices(left, rows.len())?, matrices(right, terms.len())?)?;
        Ok(Self { tensor: sums.reshape(&shape)?, labels: [batch, rows, columns].concat() })
    }
}
