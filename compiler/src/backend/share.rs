//! Lets vertices with equal kernels share one. The tiles of a product and the layers of a network mostly have equal
//! ones, and their lists of jobs would be the largest part of an executable.

use std::any::Any;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilewright_codelets::registry::KernelWriter;
use tilewright_codelets::tile::TileVertex;
use tilewright_codelets::{map::Map, slice::SliceVertex};
use tilewright_runtime::Kernel;

/// Kernels are equal if they are stored as the same bytes, which is all that a saved program has of them.
#[derive(Default)]
pub struct SharedKernels {
    known: FxHashMap<Box<[u8]>, Arc<dyn Kernel>>,
    /// Each kernel that several vertices have already, by its address, and what replaces it.
    seen: FxHashMap<usize, [Arc<dyn Kernel>; 2]>,
    /// Kept for its room.
    stored: Vec<u8>,
}

impl SharedKernels {
    /// An earlier kernel that equals `kernel`, or else that one.
    pub fn share(&mut self, kernel: Arc<dyn Kernel>) -> Arc<dyn Kernel> {
        let any: &dyn Any = &*kernel;
        // The vertices of a map share their plan already, and a user's codelet may hold more than is stored.
        if any.is::<Map>() || any.is::<SliceVertex>() || any.is::<TileVertex>() {
            return kernel;
        }
        if Arc::strong_count(&kernel) == 1 {
            return self.find(kernel);
        }
        let address = Arc::as_ptr(&kernel).addr();
        if let Some([_, shared]) = self.seen.get(&address) {
            return shared.clone();
        }
        let shared = self.find(kernel.clone());
        self.seen.insert(address, [kernel, shared.clone()]);
        shared
    }

    fn find(&mut self, kernel: Arc<dyn Kernel>) -> Arc<dyn Kernel> {
        self.stored.clear();
        let Ok(stored) = postcard::to_extend(&KernelWriter(&*kernel), std::mem::take(&mut self.stored)) else {
            return kernel;
        };
        self.stored = stored;
        if let Some(earlier) = self.known.get(&self.stored[..]) {
            return earlier.clone();
        }
        self.known.insert(self.stored[..].into(), kernel.clone());
        kernel
    }
}
