//! Functions of one tensor of bytes, such as an activation between quantised layers, become a table of 256 results.
//!
//! Each element-wise node is imported twice: as it is written, and on all the values that its inputs can have. So the
//! table has the bits of the nodes, which are pruned if nothing else reads them.

use std::cell::RefCell;
use std::collections::HashMap;

use tilewright_compiler::Value;
use tilewright_runtime::{DType, Result};

use super::ops::Lowering;
use super::{Item, Node, Tensor};

const ENTRIES: usize = 256;

/// The operators that an epilogue applies in registers, in less time than a table takes.
const CHEAP: [&str; 4] = ["Clip", "DequantizeLinear", "QuantizeLinear", "Relu"];

/// The other operators whose results each depend on one element of each input, and that quantised models have.
const COSTLY: [&str; 25] = [
    "Add",
    "Div",
    "Elu",
    "Erf",
    "Exp",
    "FastGelu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Log",
    "Mish",
    "Mul",
    "Pow",
    "QLinearAdd",
    "QLinearLeakyRelu",
    "QLinearMul",
    "QLinearSigmoid",
    "QuickGelu",
    "Sigmoid",
    "Softplus",
    "Sqrt",
    "Sub",
    "Swish",
    "Tanh",
];

/// A tensor as a function of some codes.
#[derive(Clone, Copy)]
struct Table {
    /// `u8`, in the shape of the tensor.
    codes: Value,
    /// The tensor's element for each code.
    entries: Value,
    is_costly: bool,
}

#[derive(Default)]
pub struct Tables(RefCell<HashMap<Value, Table>>);

fn is_byte(x: Tensor<'_>) -> bool {
    matches!(x.dtype(), DType::U8 | DType::I8)
}

/// The table of the input `x` of `node`. Codes that have none yet are a function of themselves.
fn table_of(node: &Node<'_>, x: Tensor<'_>) -> Result<Option<Table>> {
    // Arithmetic on integers may fail for codes that the tensor does not have.
    if is_byte(x) && node.proto.op != "DequantizeLinear" && !node.proto.op.starts_with("QLinear") {
        return Ok(None);
    }
    let known = x.importer.tables.0.borrow().get(&x.value).copied();
    if known.is_some() || !is_byte(x) || x.is_constant() {
        return Ok(known);
    }
    let all = x.importer.table(&[ENTRIES], |code| code as u8)?;
    let entries = if x.dtype() == DType::I8 { all.signed()? } else { all };
    Ok(Some(Table { codes: x.unsigned()?.value, entries: entries.value, is_costly: false }))
}

/// The table of the node's result, if all its inputs are single numbers or functions of the same codes.
fn tabulate(node: &Node<'_>, lowering: Lowering) -> Result<Option<Table>> {
    let op = &&*node.proto.op;
    if !CHEAP.contains(op) && !COSTLY.contains(op) {
        return Ok(None);
    }
    let mut inputs = node.inputs.clone();
    let mut codes = None;
    let mut is_costly = COSTLY.contains(op);
    for (index, input) in inputs.iter_mut().enumerate() {
        let Some(x) = node.optional(index)?.filter(|x| x.elements() != 1) else { continue };
        let Some(table) = table_of(node, x)?.filter(|table| *codes.get_or_insert(table.codes) == table.codes) else {
            return Ok(None);
        };
        *input = Item::Tensor(table.entries);
        is_costly |= table.is_costly;
    }
    let Some(codes) = codes else { return Ok(None) };
    let entries = node.with_inputs(lowering(&node.with_inputs(inputs))?).input(0)?.reshape(&[ENTRIES])?;
    Ok(Some(Table { codes, entries: entries.value, is_costly }))
}

/// Notes the table of `result`, which `lowering` has given for `node`. If it is bytes, it may be looked up instead.
pub(super) fn follow<'a>(node: &Node<'a>, lowering: Lowering, mut result: Tensor<'a>) -> Result<Tensor<'a>> {
    let importer = node.importer;
    if !importer.settings.keeps_integers || result.elements() <= ENTRIES {
        return Ok(result);
    }
    // If the node refuses inputs in the shape of a table, it stays as it is written.
    let table = tabulate(node, lowering).ok().flatten();
    let Some(table) = table.filter(|table| importer.tensor(table.codes).shape() == result.shape()) else {
        return Ok(result);
    };
    let entries = importer.tensor(table.entries);
    if table.is_costly && is_byte(result) && result.bits().is_none() {
        let found = entries.unsigned()?.then(|graph, entries| graph.look_up(entries, table.codes))?;
        result = if result.dtype() == DType::I8 { found.signed()? } else { found };
    }
    importer.tables.0.borrow_mut().insert(result.value, table);
    Ok(result)
}
