//! Winograd's method, which computes a *patch* of results with fewer multiplications than their direct sums have.
//!
//! With a patch of input `d` and a filter `g`, the results are `Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A`. Each element of a transformed
//! patch goes to a *plane* of its own, so that the sum over channels is one matrix product in each plane.
//!
//! ```text
//! pixels  ── InputTransform ──► planes ─┐
//!                                       ├─ PlaneProducts ──► planes ── OutputTransform ──► epilogue
//! weights ── FilterTransform ─► planes ─┘
//! ```
//!
//! For the weights' gradient, both sides come from an [`InputTransform`], and a [`FilterGradientTransform`] ends it.

/// Runs `$body` with a form's points along the lines and the columns as constants.
macro_rules! with_form {
    ($form:expr, |$lines:ident, $columns:ident| $body:expr) => {
        with_form!($form, $lines, $columns, $body, Square2 Square4 Line3 Line5)
    };
    ($form:expr, $lines:ident, $columns:ident, $body:expr, $($name:ident)*) => {
        match $form {
            $(Form::$name => if const { !Form::$name.has_kernels() } {
                panic!("this build has no kernels for Winograd's form {}", stringify!($name))
            } else {
                const $lines: usize = Form::$name.points()[0];
                const $columns: usize = Form::$name.points()[1];
                $body
            })*
        }
    };
}

/// Applies the one-axis transform `$along` down the columns of a patch, and then along its lines.
///
/// `$from` and `$to` map an axis's points to its count of inputs and of outputs. `$element` loads the input at `$line`
/// and `$column`, and `$use` takes the `$result` at `$row` and `$position`.
macro_rules! both_axes {
    (
        $simd:ident.$along:ident::<$lines:ident, $columns:ident>($($terms:ident)?), $from:ident => $to:ident,
        |$line:ident, $column:ident| $element:expr, |$row:ident, $position:ident, $result:ident| $use:expr
    ) => {
        let mut half = [[$simd.splat(0.0); $columns]; $lines];
        for $column in 0..$from($columns) {
            let mut elements = [$simd.splat(0.0); $lines];
            for $line in 0..$from($lines) {
                elements[$line] = $element;
            }
            let results = Line::<$lines>::$along($simd, elements $(, $terms($lines))?);
            for line in 0..$to($lines) {
                half[line][$column] = results[line];
            }
        }
        for $row in 0..$to($lines) {
            let results = Line::<$columns>::$along($simd, half[$row] $(, $terms($columns))?);
            for $position in 0..$to($columns) {
                let $result = results[$position];
                $use;
            }
        }
    };
}

mod fallback;
mod filter;
mod input;
mod line;
mod multiply;
mod output;

pub use fallback::Fallback;
pub use filter::{FilterGradientTransform, FilterTransform};
pub use input::InputTransform;
pub use multiply::{PlaneProducts, Planes, RightSide};
pub use output::OutputTransform;
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;

/// The most points along an axis.
pub const MAX_POINTS: usize = 8;

/// The shape of a patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// F(2×2, 3×3): 16 products in place of 36. Its constants are powers of two, so it is exact on small integers.
    Square2,
    /// F(4×4, 3×3): 36 in place of 144.
    Square4,
    /// F(4, 3) on one column: 6 in place of 12.
    Line3,
    /// F(4, 5) on one column: 8 in place of 20.
    Line5,
}

impl Form {
    /// The sources of a patch, along the lines and along the columns.
    pub const fn points(self) -> [usize; 2] {
        match self {
            Self::Square2 => [4, 4],
            Self::Square4 => [6, 6],
            Self::Line3 => [6, 1],
            Self::Line5 => [8, 1],
        }
    }

    /// The results of a patch, likewise.
    pub fn results(self) -> [usize; 2] {
        self.points().map(results)
    }

    /// The kernel's size, likewise.
    pub fn taps(self) -> [usize; 2] {
        self.points().map(taps)
    }

    /// Whether this build has its transforms. A generated crate has only those of its model.
    const fn has_kernels(self) -> bool {
        match self {
            Self::Square2 => cfg!(feature = "winograd-2x2"),
            Self::Square4 => cfg!(feature = "winograd-4x4"),
            Self::Line3 => cfg!(feature = "winograd-3"),
            Self::Line5 => cfg!(feature = "winograd-5"),
        }
    }

    /// The elements of a transformed patch.
    pub fn planes(self) -> usize {
        self.points().iter().product()
    }
}

const fn all(points: usize) -> usize {
    points
}

const fn results(points: usize) -> usize {
    if points > 4 { 4 } else { points.div_ceil(2) }
}

const fn taps(points: usize) -> usize {
    points + 1 - results(points)
}

/// The pixels of a patch. A pixel's index is its line's start plus its column, unless one of those is missing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Square {
    /// Where its lines start.
    pub lines: [u32; MAX_POINTS],
    /// Its columns.
    pub columns: [u32; MAX_POINTS],
}

impl Square {
    /// Stands for a line or a column that does not exist.
    pub const MISSING: u32 = u32::MAX;

    /// A missing pixel is at [`Self::MISSING`] or beyond.
    #[inline(always)]
    fn pixel(&self, line: usize, column: usize) -> usize {
        (self.lines[line] as usize).saturating_add(self.columns[column] as usize)
    }
}

/// Returns `pitch`, after checking that each of `count` planes has a vector at its start.
#[inline(always)]
fn checked_pitch<S: Simd>(pitch: usize, count: usize, planes: &[f32]) -> usize {
    assert!(pitch.saturating_mul(count - 1).saturating_add(S::LANES) <= planes.len());
    pitch
}
