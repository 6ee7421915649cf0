//! Element codelets: one body that runs on vectors, on symbols and on plain numbers.

mod call;
mod control;
mod dual;
mod mixed;
mod number;
mod real;
mod traced;
mod whole;

pub use call::{Argument, Arguments, Codelet, Join, Operand, Value, parameters, run_native, trace};
pub use control::{Lift, Select};
pub use dual::forward_gradient;
pub use mixed::{Carrier, Carriers, Gives, Kind, Merge, Mixed, Pass, Passed, Takes, Untyped, trace_mixed};
pub use number::{Mask, Number};
pub use real::Real;
pub use traced::Traced;
pub use whole::{Divisor, Remainder, Whole, WholeType};
