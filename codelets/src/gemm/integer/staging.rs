//! Copies a block of rows into the form that Arm's instructions take. All panels then share that work.
//!
//! For `sdot`, a row's steps follow one another, and each byte is the signed one that is 128 less. For `usmmla`, two rows
//! alternate in steps of 8 bytes:
//!
//! ```text
//! row 0, step 0 | row 1, step 0 | row 0, step 1 | row 1, step 1 | …
//! row 2, step 0 | row 3, step 0 | …
//! ```

use tilewright_runtime::ByteProduct;

use super::step_bytes;
use crate::gemm::MAX_BLOCK_ROWS;

/// The sizes of the staged rows of a product.
#[derive(Clone, Copy)]
pub struct Staging<'a> {
    instruction: ByteProduct,
    /// The offset in A of each step.
    offsets: &'a [u32],
}

impl<'a> Staging<'a> {
    /// None if the instruction reads A where it lies.
    pub fn new(instruction: ByteProduct, offsets: &'a [u32]) -> Option<Self> {
        Self::is_needed(instruction).then_some(Self { instruction, offsets })
    }

    pub const fn is_needed(instruction: ByteProduct) -> bool {
        matches!(instruction, ByteProduct::SignedQuads | ByteProduct::Matrices)
    }

    /// How many rows lie together.
    fn group_rows(self) -> usize {
        if self.instruction == ByteProduct::Matrices { 2 } else { 1 }
    }

    /// The memory for so many rows.
    pub fn bytes(self, rows: usize) -> usize {
        rows.next_multiple_of(self.group_rows()) * self.offsets.len() * step_bytes(self.instruction)
    }

    /// The length of the equal runs of consecutive steps that the offsets consist of.
    fn run_length(self) -> usize {
        let step = step_bytes(self.instruction) as u32;
        let mut runs = self.offsets.chunk_by(|&offset, &next| offset.checked_add(step) == Some(next)).map(<[u32]>::len);
        let first = runs.next().unwrap_or(1);
        if runs.all(|length| length == first) { first } else { 1 }
    }
}

/// The staged rows of a running vertex.
pub struct StagedRows<'a> {
    pub staging: Staging<'a>,
    run_length: usize,
    memory: &'a mut [u8],
    /// For each row, where its group starts in `memory`.
    starts: [usize; MAX_BLOCK_ROWS],
    /// What `memory` was last filled for.
    key: Option<[usize; 2]>,
}

impl<'a> StagedRows<'a> {
    pub fn new(staging: Staging<'a>, memory: &'a mut [u8]) -> Self {
        let starts = std::array::from_fn(|row| staging.bytes(row - row % staging.group_rows()));
        Self { staging, run_length: staging.run_length(), memory, starts, key: None }
    }

    /// The rows that start at `sources` in `a`, and the start of each one's group. A last odd row is paired with itself.
    /// They are copied only if `key` differs from that of the last call.
    pub fn fill(&mut self, key: [usize; 2], a: &[u8], sources: &[usize]) -> (&[u8], &[usize]) {
        if self.key.replace(key) != Some(key) {
            let Self { staging, run_length, .. } = *self;
            let length = run_length * step_bytes(staging.instruction);
            let mut targets = self.memory.chunks_exact_mut(length * staging.group_rows());
            for group in sources.chunks(staging.group_rows()) {
                for (&offset, target) in staging.offsets.iter().step_by(run_length).zip(&mut targets) {
                    let run = |source: usize| &a[source + offset as usize..][..length];
                    match staging.instruction {
                        ByteProduct::Matrices => interleave([run(group[0]), run(group[group.len() - 1])], target),
                        _ => target.iter_mut().zip(run(group[0])).for_each(|(signed, byte)| *signed = byte ^ 0x80),
                    }
                }
            }
        }
        (self.memory, &self.starts[..sources.len()])
    }
}

fn interleave([first, second]: [&[u8]; 2], target: &mut [u8]) {
    let steps = first.as_chunks::<8>().0.iter().zip(second.as_chunks().0);
    for (pair, (&first, &second)) in bytemuck::cast_slice_mut::<u8, [[u8; 8]; 2]>(target).iter_mut().zip(steps) {
        *pair = [first, second];
    }
}
