//! Executables as bytes. The encoding may change with any build.

use std::sync::Arc;

use tilewright_codelets::registry::{KernelReader, KernelWriter};

use crate::{Compiled, Graph};

/// Tells the executables of this build from all others.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("SOURCE_HASH"));

// With `inline`, only programs that store executables compile the code for that, which is a tenth of this crate's.
impl Compiled {
    /// Its bytes, which only this [`BUILD`] reads.
    #[inline]
    pub fn encode(&self) -> Option<Vec<u8>> {
        let vertices = self.executable.phases.iter().flat_map(|phase| &phase.tiles).flat_map(|work| &work.vertices);
        let kernels: Vec<_> = vertices.map(|vertex| KernelWriter(&*vertex.kernel)).collect();
        postcard::to_allocvec(&(BUILD, self, kernels)).ok()
    }

    /// Nothing if the bytes are another build's, or need compiled codelets that this program lacks.
    #[inline]
    pub fn decode(bytes: &[u8], graph: &Graph) -> Option<Self> {
        let (_, rest) = postcard::take_from_bytes::<&str>(bytes).ok().filter(|(build, _)| *build == BUILD)?;
        let (mut compiled, kernels): (Self, Vec<KernelReader>) = postcard::from_bytes(rest).ok()?;
        let phases = Arc::get_mut(&mut compiled.executable)?.phases.iter_mut();
        let vertices = phases.flat_map(|phase| &mut phase.tiles).flat_map(|work| &mut work.vertices);
        vertices.zip(kernels).for_each(|(vertex, kernel)| vertex.kernel = kernel.0);
        (compiled.views.len() == graph.values().len() && compiled.programs.len() == graph.programs.len())
            .then_some(compiled)
    }
}
