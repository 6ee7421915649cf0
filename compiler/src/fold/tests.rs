//! Direct evaluation must give the bits that the kernels give.

use tilewright_codelets::expr::{Binary, Comparison, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::Element;

use super::*;
use crate::Type;

fn constant<T: Element>(graph: &mut Graph, shape: &[usize], element: impl FnMut(usize) -> T) -> Result<Value> {
    let elements: Vec<T> = (0..shape.iter().product()).map(element).collect();
    let contents = Contents::from(bytemuck::cast_slice::<T, u8>(&elements));
    graph.leaf(None, Type::new(T::DTYPE, shape), Origin::Constant(Initial::Bytes(contents)))
}

#[track_caller]
fn check(graph: &Graph, value: Value) -> Result {
    let direct = Folder::default().fold_directly(graph, value).expect("it can be evaluated directly");
    assert_eq!(direct[..], Folder::default().fold_by_kernels(graph, value)?[..], "{}", graph.describe(value));
    Ok(())
}

#[test]
fn rearranged_elements_agree_with_the_kernels() -> Result {
    let mut graph = Graph::default();
    let wide = constant(&mut graph, &[2, 3, 4], |position| position as i64 - 5)?;
    let narrow = constant(&mut graph, &[2, 3, 4], |position| position as u8)?;
    let indices = constant(&mut graph, &[2, 2], |position| [2i32, 0, 1, 2][position])?;
    for x in [wide, narrow] {
        let part = graph.slice(x, 1, 1..2)?;
        let turned = graph.permute(x, &[2, 0, 1])?;
        let results = [
            part,
            turned,
            graph.slice(x, 2, 3..3)?,
            graph.reshape(turned, &[6, 4])?,
            graph.broadcast(part, &[2, 2, 5, 4])?,
            graph.concat(&[x, x], 0)?,
            graph.concat(&[part, x, part], 1)?,
            graph.gather(x, 1, indices)?,
        ];
        results.into_iter().try_for_each(|result| check(&graph, result))?;
    }
    for reduction in [Reduction::Sum, Reduction::Max, Reduction::Min] {
        let result = graph.reduce(reduction, wide, &[0, 1, 2])?;
        check(&graph, result)?;
    }
    Ok(())
}

#[test]
fn maps_agree_with_the_kernels() -> Result {
    // The last of several strips is short.
    const SHAPE: [usize; 2] = [3, 401];
    const SPECIAL: [f32; 6] = [f32::INFINITY, f32::NEG_INFINITY, -0.0, 1e-40, 3e9, 0.5];
    let mut graph = Graph::default();
    let floats = constant(&mut graph, &SHAPE, |at| SPECIAL.get(at).copied().unwrap_or(at as f32 * 0.37 - 200.0))?;
    let divisors = constant(&mut graph, &SHAPE[1..], |at| at as i64 % 7 + 1)?;
    for dtype in [DType::F32, DType::F16, DType::Bf16, DType::F64, DType::I64, DType::I32, DType::U8] {
        let x = graph.cast(floats, dtype)?;
        let y = graph.cast(divisors, dtype)?;
        let results = graph.map(&[x, y], &[dtype, dtype, DType::Bool], |builder, inputs| {
            let quotient = builder.binary_of(dtype, Binary::Div, inputs[0], inputs[1]);
            let is_less = builder.compare_of(dtype, Comparison::Less, inputs[0], inputs[1]);
            let picked = builder.select(is_less, quotient, inputs[1]);
            vec![picked, builder.unary_of(dtype, Unary::Exp, quotient), is_less]
        })?;
        let filled = graph.zeros(dtype, &[3])?;
        results.into_iter().chain([x, filled]).try_for_each(|result| check(&graph, result))?;
    }
    Ok(())
}

#[test]
fn the_kernels_take_over_where_evaluation_gives_up() -> Result {
    let mut graph = Graph::default();
    let table = constant(&mut graph, &[3], |position| position as i64)?;
    let last = constant(&mut graph, &[], |_| -1i64)?;
    let wrapped = graph.gather_wrapping(table, 0, last, true)?;
    assert_eq!(Folder::default().fold(&graph, wrapped)?[..], 2i64.to_ne_bytes());

    let outside = graph.gather(table, 0, last)?;
    let quotient =
        graph.map_one(&[table], DType::I64, |builder, x| builder.binary_of(DType::I64, Binary::Div, x[0], x[0]))?;
    for (value, message) in [(outside, "holds -1 at position 0"), (quotient, "has the divisor 0")] {
        let error = Folder::default().fold(&graph, value).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    Ok(())
}
