//! Matrix products.

use super::integer::dequantised_matmul;
use super::prelude::*;

table! {
    n;
    "MatMul" => n.alike().and_then(|[a, b]| matmul(a, b, product)?.cast(a.dtype())),
    "Gemm" => gemm(n),
    "GroupedMatMul" => grouped_matmul(n),
}

/// `alpha · a b + beta · c`.
pub(super) fn gemm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [mut a, mut b] = n.alike()?;
    let alpha = n.float("alpha", 1.0)?;
    let beta = n.float("beta", 1.0)?;
    b.dims::<2>()?;
    a = if n.int("transA", 0)? != 0 && a.rank() > 1 { a.transpose()? } else { a };
    b = if n.int("transB", 0)? != 0 { b.transpose()? } else { b };
    let sums = matmul(a, b, product)?;
    match n.optional(2)?.filter(|_| beta != 0.0) {
        Some(c) => map([sums, c.like(a)?.widened()?.broadcast(&sums.shape())?], a.dtype(), |[sum, c]| {
            scaled(sum, alpha) + scaled(c, beta)
        }),
        None => map([sums], a.dtype(), |[sum]| scaled(sum, alpha)),
    }
}

fn grouped_matmul<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, weights] = n.alike()?;
    let groups = n.input(2)?;
    x.dims::<2>().and(weights.dims::<3>()).and(groups.dims::<2>())?;
    let weights = if n.int("transB", 0)? != 0 { weights.transpose()? } else { weights };
    // Every group's product is taken, which needs less memory than a copy of the weights for each row.
    let all = product(x.unsqueeze(0)?, weights)?;
    let all = n.optional(3)?.map_or(Ok(all), |bias| all.zip(bias.unsqueeze(1)?, |sum, bias| sum + bias))?;
    let rows = x.size(0);
    let count = weights.size(0);
    let positions =
        n.importer.iota(rows, 1)?.zip(groups.integer()?, |row, group| group.index(count) * rows as f64 + row)?;
    all.merge(0..2)?.gather(0, positions)?.cast(x.dtype())
}

pub(super) fn scaled(x: Term<'_>, factor: f64) -> Term<'_> {
    match factor {
        1.0 => x,
        _ if x.dtype.is_integer() && factor.fract() != 0.0 => x.to(DType::F64) * factor,
        _ => x * factor,
    }
}

/// What the operands of a product with `x` are rounded to.
pub(super) fn rounding(x: Tensor<'_>) -> DType {
    if x.dtype() == DType::F32 { x.importer.settings.precision } else { x.dtype() }
}

/// The product of batches of matrices, in the type that sums have.
pub(super) fn product<'a>(a: Tensor<'a>, b: Tensor<'a>) -> Result<Tensor<'a>> {
    if is_common_float(a.dtype()) {
        let mut b = b;
        if b.rank() == 2 && b.affine().is_some() {
            if let Some(sums) = dequantised_matmul(a, b)? {
                return Ok(sums);
            }
            b = b.transpose()?.as_stored_rows()?.transpose()?;
        }
        let round = rounding(a);
        return a.then(|graph, a| graph.matmul(a, b.value, round, DType::F32));
    }
    let dtype = summed_as(a.numeric()?.dtype());
    let a = a.cast(dtype)?;
    let b = b.cast(dtype)?;
    a.then(|graph, a| match dtype {
        DType::F32 => graph.matmul(a, b.value, dtype, dtype),
        _ => graph.wide_matmul(a, b.value),
    })
}

/// The type in which a product of `dtype` is summed. Narrow integers wrap around later, to the same result.
pub(super) fn summed_as(dtype: DType) -> DType {
    match dtype {
        _ if !dtype.is_wide() => DType::F32,
        _ if dtype.bytes() < 4 => DType::I32,
        _ => dtype,
    }
}

/// Applies `multiply` with NumPy's rule for vectors: they become matrices, and the added axis is dropped afterwards.
pub(super) fn matmul<'a>(
    a: Tensor<'a>,
    b: Tensor<'a>,
    multiply: impl FnOnce(Tensor<'a>, Tensor<'a>) -> Result<Tensor<'a>>,
) -> Result<Tensor<'a>> {
    let mut sums =
        multiply(if a.rank() == 1 { a.unsqueeze(0)? } else { a }, if b.rank() == 1 { b.unsqueeze(1)? } else { b })?;
    if a.rank() == 1 {
        sums = sums.at(sums.rank() - 2, 0)?;
    }
    if b.rank() == 1 { sums.at(sums.rank() - 1, 0) } else { Ok(sums) }
}
