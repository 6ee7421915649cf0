//! The one file of weights that all plans of a model share.

use std::collections::HashMap;

use tilewright_compiler::{self as compiler, Contents, Key, Layout};
use tilewright_runtime::{ALIGNMENT, Result};
use tilewright_standalone::__private::Source;

/// Variables and constants as the plans lay them out, each at a multiple of [`ALIGNMENT`]. They are not packed, since
/// each instruction set packs in its own way.
#[derive(Default)]
pub struct Weights {
    pub bytes: Vec<u8>,
    /// By a hash of their bytes.
    offsets: HashMap<Key, usize>,
}

impl Weights {
    /// Where a bound buffer of `code` finds its first `contents`.
    pub fn add(&mut self, code: &compiler::Compiled, buffer: usize, contents: &Contents) -> Result<Source> {
        let plain = contents.bytes()?;
        if plain.iter().all(|&byte| byte == 0) {
            return Ok(Source::Zeros);
        }
        let layout = match &code.sources[buffer] {
            compiler::Source::Leaf(leaf) => code.layout(*leaf),
            compiler::Source::Added(view, _) => Some(Layout { view, placement: None }),
            compiler::Source::Hoisted(_) => None,
        };
        let mut stored = vec![0; code.executable.bound[buffer].bytes];
        layout.expect("a leaf that is bound has a layout").store(&plain, &mut stored);
        let stored = Contents::from(stored);
        let offset = *self.offsets.entry(stored.key()).or_insert_with(|| {
            let offset = self.bytes.len().next_multiple_of(ALIGNMENT);
            self.bytes.resize(offset, 0);
            self.bytes.extend_from_slice(&stored);
            offset
        });
        Ok(Source::Embedded(offset))
    }
}
