//! Finds the kernels that plans use, so that a crate compiles and links no others.

use std::any::Any;
use std::collections::BTreeSet;

use tilewright_codelets::built_in::Family;
use tilewright_codelets::gemm::{Gemm, VectorAxis};
use tilewright_codelets::registry::{self, KernelWriter, readers};
use tilewright_codelets::slice::SliceVertex;
use tilewright_codelets::tile::TileVertex;
use tilewright_compiler::Graph;
use tilewright_runtime::{Executable, Kernel, Result, fail};

/// Features of `tilewright-standalone`, each with the variants that call for it.
///
/// Those lie deep within many kinds of operators and kernels, so they are looked for in the JSON of either. A tensor that
/// has such a name only costs code that is never run.
const FEATURES: [(&str, &[&str]); 10] = [
    ("activations", &["Gelu", "GeluTanh", "Silu", "HardSwish"]),
    ("bf16", &["Bf16", "Bf16Pairs"]),
    ("depthwise", &["Channels"]),
    ("f16", &["F16"]),
    ("fp8", &["F143", "F152", "E4M3", "E5M2"]),
    ("small-integers", &["I8", "I16", "U16"]),
    ("winograd-2x2", &["Square2"]),
    ("winograd-3", &["Line3"]),
    ("winograd-4x4", &["Square4"]),
    ("winograd-5", &["Line5"]),
];

/// Each set holds names.
#[derive(Default)]
pub struct Needs {
    pub features: BTreeSet<&'static str>,
    pub kernels: BTreeSet<&'static str>,
    pub families: BTreeSet<&'static str>,
}

impl Needs {
    /// Starts with the element types of `graph`, since a tile codelet's JSON does not show those among its settings.
    pub fn of_graph(graph: &Graph) -> Result<Self> {
        let mut needs = Self::default();
        // A graph that cannot be stored has a codelet for which `add` gives the better message.
        needs.add_features(&serde_json::to_string(&graph.portable()?.0).unwrap_or_default());
        Ok(needs)
    }

    /// It fails if a kernel is a user's own.
    pub fn add(&mut self, executable: &Executable) -> Result {
        let vertices = executable.phases.iter().flat_map(|phase| &phase.tiles).flat_map(|work| &work.vertices);
        vertices.into_iter().try_for_each(|vertex| self.add_kernel(&*vertex.kernel))
    }

    fn add_kernel(&mut self, kernel: &dyn Kernel) -> Result {
        let any = kernel as &dyn Any;
        let tile_codelet = any.downcast_ref::<TileVertex>().map(TileVertex::codelet);
        let family = tile_codelet.and_then(Family::of);
        let own = tile_codelet.filter(|_| family.is_none()).map(|codelet| codelet.name());
        if let Some(name) = own.or(any.downcast_ref::<SliceVertex>().map(|vertex| vertex.codelet.name)) {
            fail!(Graph, "`{name}` is a slice or tile codelet, and only element codelets can be printed into a crate");
        }
        let (Some((name, _)), Ok(json)) = (registry::for_reader(kernel), serde_json::to_string(&KernelWriter(kernel)))
        else {
            fail!(Internal, "{kernel:?} cannot be stored");
        };
        self.families.extend(family.map(|family| family.name));
        self.kernels.insert(name);
        self.add_features(&json);
        if let Some(gemm) = any.downcast_ref::<Gemm>().filter(|gemm| gemm.axis == VectorAxis::Terms) {
            let panels = gemm.jobs.iter().flat_map(|job| job.panels());
            self.features.extend(panels.map(|panel| if panel.width == 1 { "one-column" } else { "few-columns" }));
        }
        Ok(())
    }

    fn add_features(&mut self, json: &str) {
        for text in json.split('"') {
            self.features
                .extend(FEATURES.iter().filter(|(_, variants)| variants.contains(&text)).map(|(name, _)| name));
        }
    }

    pub fn multiplies_bytes(&self) -> bool {
        self.kernels.contains(readers::IntegerProduct.name)
    }

    pub fn has_bf16(&self) -> bool {
        self.features.contains("bf16")
    }

    /// Whether tensors are rounded so coarsely that a difference in the last bit of an `f32` can show.
    pub fn rounds_coarsely(&self) -> bool {
        self.multiplies_bytes() || ["bf16", "f16", "fp8"].iter().any(|name| self.features.contains(name))
    }
}
