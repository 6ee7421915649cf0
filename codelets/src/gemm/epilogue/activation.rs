//! The activations that a fixed epilogue can end with.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{MAX_LANES, Simd, Twice};
use tilewright_runtime::{Cpu, DType, with_simd};

use crate::element::{Number, Traced};
use crate::expr::{Expr, Function, Node, Op};

/// A codelet of the [library](crate::library) that is compiled into the products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Activation {
    Gelu,
    GeluTanh,
    Silu,
    HardSwish,
}

/// Four of the widest vectors.
const CHUNK: usize = 4 * MAX_LANES;

/// Expands `$body` for each activation, with `$function` as its codelet.
macro_rules! with_activation {
    ($activation:expr, |$function:ident| $body:expr) => {
        with_activation!($activation, $function, $body, Gelu gelu GeluTanh gelu_tanh Silu silu HardSwish hard_swish)
    };
    ($activation:expr, $function:ident, $body:expr, $($variant:ident $codelet:ident)*) => {
        match $activation {
            $($crate::gemm::Activation::$variant => {
                use $crate::library::$codelet as $function;
                $body
            })*
        }
    };
}

impl Activation {
    /// The one that `function` is. Its body decides, since a user's codelet may have the same name.
    pub fn of(function: &Function) -> Option<Self> {
        static ALL: LazyLock<Vec<(Activation, Arc<Function>)>> = LazyLock::new(|| {
            let all = [Activation::Gelu, Activation::GeluTanh, Activation::Silu, Activation::HardSwish];
            all.into_iter().filter_map(|own| Some((own, own.traced()?))).collect()
        });
        ALL.iter().find(|(_, own)| own.body.is_same_as(&function.body)).map(|&(activation, _)| activation)
    }

    /// Replaces each of `values` by its activation.
    pub(super) fn apply(self, cpu: Cpu, values: &mut [f32]) {
        let (whole, rest) = values.as_chunks_mut();
        self.apply_to_chunks(cpu, whole);
        if !rest.is_empty() {
            let mut chunk = [[0.0; CHUNK]];
            chunk[0][..rest.len()].copy_from_slice(rest);
            self.apply_to_chunks(cpu, &mut chunk);
            rest.copy_from_slice(&chunk[0][..rest.len()]);
        }
    }

    /// An activation is a long chain of dependent instructions, so it takes four vectors side by side.
    #[inline(never)]
    fn apply_to_chunks(self, cpu: Cpu, chunks: &mut [[f32; CHUNK]]) {
        if const { !cfg!(feature = "activations") } {
            panic!("this build has no kernels for activations");
        }
        with_activation!(self, |function| with_simd!(cpu, |simd| {
            let simd = Twice(Twice(simd));
            for part in chunks.as_flattened_mut().chunks_exact_mut(tilewright_runtime::simd::lanes(simd)) {
                simd.store(function(Number::of_vector(simd, simd.load(part))).vector(), part);
            }
        }));
    }

    /// Without optimisation, a codelet may leave its operations and no call.
    fn traced(self) -> Option<Arc<Function>> {
        let call = Expr::new(&[DType::F32], |builder, x| {
            with_activation!(self, |function| Traced::run(builder, [x[0]], |[x]| [function(x)]))
        });
        let callee = |node: Node| if let Op::Call(callee) = node.op { Some(callee.0) } else { None };
        call.nodes.into_iter().find_map(callee)
    }
}
