//! Determinants, by Gaussian elimination.

use super::index::gather_elements;
use super::prelude::*;

table! {
    n;
    "Det" => determinant(n),
}

/// Roughly the nodes that one step of the elimination adds.
const NODES_PER_STEP: usize = 16;

/// Each pivot is the largest element that is left. So it is zero only if all the others are, which keeps the gradient of a
/// singular matrix right too.
fn determinant<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(2)?;
    let importer = n.importer;
    let shape = x.shape();
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    if matrix[0] != matrix[1] {
        fail!(Graph, "it needs square matrices, not {}", x.ty());
    }
    n.spend(matrix[0].saturating_mul(NODES_PER_STEP))?;
    let mut rest = x.widened()?.merge(0..batch.len())?;
    let mut product = importer.full(rest.dtype(), &[rest.size(0), 1, 1], 1.0)?;
    for size in (1..=matrix[0]).rev() {
        let elements = rest.merge(1..3)?;
        let largest = elements.map(|x| x.abs())?.then(|graph, sizes| graph.top_k(sizes, 1, false))?;
        let largest = largest.cast(DType::I64)?.unsqueeze(2)?;
        let row = largest.map(|position| position / size as f64)?;
        let column = largest.map(|position| position.remainder(size as f64))?;

        // The pivot's row and column move to the front, past so many others that the sign may change.
        let moved = |line: Tensor<'a>, trailing: usize| {
            importer
                .iota(size, trailing)?
                .zip(line, |new, line| new.eq(0.0).select(line, new.le(line).select(new - 1.0, new)))
        };
        let sources = moved(row, 1)?.zip(moved(column, 0)?, |row, column| row * size as f64 + column)?;
        let sorted = gather_elements(elements, 1, sources.merge(1..3)?)?.divide(1, size)?;
        let [top, below] = [sorted.slice(1, 0..1)?, sorted.slice(1, 1..size)?];
        let pivot = top.slice(2, 0..1)?;
        product = map([product, pivot, row, column], product.dtype(), |[product, pivot, row, column]| {
            product * (row + column).remainder(2.0).eq(0.0).select(pivot, -pivot)
        })?;

        let factors =
            below.slice(2, 0..1)?.zip(pivot, |x, pivot| x / pivot.eq(0.0).select(pivot.number(1.0), pivot))?;
        let operands = [below.slice(2, 1..size)?, factors, top.slice(2, 1..size)?];
        rest = map(operands, rest.dtype(), |[x, factor, top]| x - factor * top)?;
    }
    product.reshape(batch)?.cast(x.dtype())
}
