//! What a model may ask for. Each limit is far above what real models need.

use std::ops::RangeInclusive;

use tilewright_runtime::{Result, fail};

pub const OPSETS: RangeInclusive<i64> = 7..=29;
/// Protocol buffers end there. External data do not count.
pub const FILE_BYTES: u64 = 2 << 30;
/// Nodes, attributes, tensors, names and other parts of a file.
pub const PARTS: usize = 4_000_000;
/// Those that are imported, with functions expanded and loops unrolled.
pub const NODES: usize = 200_000;
/// The tensors that they become.
pub const VALUES: usize = 2_000_000;
/// Graphs and functions within each other.
pub const NESTING: usize = 16;
pub const RANK: usize = 16;
/// Of one tensor.
const ELEMENTS: u64 = u32::MAX as u64;
/// Of a table of positions or weights that an operator needs, such as the result of `Range`.
pub const TABLE: usize = 1 << 24;
/// Along one axis of a convolution or a pooling, the taps of all distinct windows that overhang the data. A plan
/// lists those, while the windows inside the data share one entry however many they are.
pub const EDGE_TAPS: usize = 1 << 28;

/// Checks the size of a file without its external data.
pub fn check_file(bytes: u64) -> Result {
    if bytes > FILE_BYTES {
        fail!(File, "it has {bytes} bytes, and the limit without external data is {FILE_BYTES}");
    }
    Ok(())
}

/// A size that a model gives.
pub fn size(number: i64) -> Result<usize> {
    match usize::try_from(number) {
        Ok(size) if size as u64 <= ELEMENTS => Ok(size),
        _ => fail!(Graph, "{number} is given as a size, but must be from 0 to {ELEMENTS}"),
    }
}

pub fn sizes(numbers: &[i64]) -> Result<Vec<usize>> {
    numbers.iter().map(|&number| size(number)).collect()
}

/// It saturates, so that a later check fails.
pub fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

pub fn check_shape(shape: &[usize]) -> Result {
    if shape.len() > RANK {
        fail!(Graph, "a tensor has the rank {}, and the limit is {RANK}", shape.len());
    }
    if shape.iter().fold(1u64, |product, &size| product.saturating_mul(size.max(1) as u64)) > ELEMENTS {
        fail!(OutOfMemory, "a tensor has the shape {shape:?}, and the limit is {ELEMENTS} elements");
    }
    Ok(())
}

/// Checks [`EDGE_TAPS`] for so many overhanging windows. Beyond the kernel's size, they repeat.
pub fn check_edges(windows: usize, kernel: usize) -> Result {
    if windows.min(kernel).saturating_mul(kernel) > EDGE_TAPS {
        fail!(
            OutOfMemory,
            "{windows} windows of {kernel} taps overhang the data along one axis, and the limit is {EDGE_TAPS} taps in all"
        );
    }
    Ok(())
}

/// The elements of a table of this shape.
pub fn table(shape: &[usize]) -> Result<usize> {
    if product(shape) > TABLE || shape.iter().any(|&size| size > TABLE) {
        fail!(OutOfMemory, "it needs a table of {shape:?}, and the limit is {TABLE} elements");
    }
    Ok(product(shape))
}
