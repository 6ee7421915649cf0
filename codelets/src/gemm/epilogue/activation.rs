//! The activations that a fixed epilogue can end with.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use tilewright_runtime::DType;

use crate::element::Traced;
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
pub(super) use with_activation;

impl Activation {
    /// The one that `function` is. Its body decides, since a user's codelet may have the same name.
    pub fn of(function: &Function) -> Option<Self> {
        static ALL: LazyLock<Vec<(Activation, Arc<Function>)>> = LazyLock::new(|| {
            let all = [Activation::Gelu, Activation::GeluTanh, Activation::Silu, Activation::HardSwish];
            all.into_iter().filter_map(|own| Some((own, own.traced()?))).collect()
        });
        ALL.iter().find(|(_, own)| own.body.is_same_as(&function.body)).map(|&(activation, _)| activation)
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
