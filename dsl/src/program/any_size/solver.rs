//! Finds the sizes of a program's dimensions from the data of a run.
//!
//! It only proposes them. The session then checks every input against the program that has those sizes.

use tilewright_compiler::{Graph, Value};
use tilewright_session::{DataList, DimSizes, Extent};

use crate::shape::dim::Term;
use crate::tensor::nested::Declared;

/// How an axis of an input depends on the dimensions.
#[derive(Clone, Copy)]
enum Axis {
    Fixed(usize),
    /// `factor` times the dimension at this position.
    Scaled {
        dim: usize,
        factor: usize,
    },
    /// In a way that its type does not tell, or that cannot be inverted.
    Opaque,
}

struct Input {
    name: String,
    axes: Vec<Axis>,
}

#[derive(Default)]
pub struct Solver {
    inputs: Vec<Input>,
}

/// The sizes that have been found so far.
type Found = [Option<usize>; 6];

impl Solver {
    /// `inputs` are the program's, at its first sizes.
    pub fn new(dims: &[Term], declared: &[Declared], graph: &Graph, inputs: &[Value]) -> Self {
        let axis = |(term, &size): (&Term, &usize)| {
            let scaled = dims
                .iter()
                .enumerate()
                .find_map(|(dim, &named)| Some(Axis::Scaled { dim, factor: term.multiple_of(named)? }));
            scaled.unwrap_or(if term.is_comparable() { Axis::Fixed(size) } else { Axis::Opaque })
        };
        let input = |(declared, &value): (&Declared, &Value)| Input {
            name: graph.name(value).into(),
            axes: declared
                .terms()
                .map_or(vec![Axis::Opaque], |terms| terms.iter().zip(graph.shape(value)).map(axis).collect()),
        };
        Self { inputs: declared.iter().zip(inputs).map(input).collect() }
    }

    /// It allocates only for an error, which continues a sentence about the program.
    pub fn solve(&self, dims: &[Term], data: DataList<'_>) -> Result<DimSizes, String> {
        let mut found = Found::default();
        let mut outcome = Ok(());
        // One input may give the size that makes an earlier one solvable, so each pass finds at least one more.
        for _ in dims {
            let mut inputs = self.inputs.iter();
            data(&mut |data| {
                if let (Some(input), Ok(())) = (inputs.next(), &outcome) {
                    outcome = input.solve(data.extent(), &mut found);
                }
            });
        }
        outcome?;
        match dims.iter().zip(found).find(|(_, size)| size.is_none()) {
            Some((dim, _)) => Err(format!(
                "cannot tell the size of `{}` from its data: give the sizes with `at`, or pass arrays that have a shape",
                dim.name()
            )),
            None => Ok(found.map(|size| size.unwrap_or(0))),
        }
    }
}

impl Input {
    fn solve(&self, extent: Extent<'_>, found: &mut Found) -> Result<(), String> {
        match extent {
            Extent::Flat(count) => self.solve_flat(count, found),
            Extent::Shaped(shape) => {
                for (axis, size) in self.axes.iter().zip(shape) {
                    if let &Axis::Scaled { dim, factor } = axis {
                        found[dim] = found[dim].or(size.checked_div(factor));
                    }
                }
                Ok(())
            }
        }
    }

    /// Solves `count = known × size^power`, if one dimension is open.
    fn solve_flat(&self, count: usize, found: &mut Found) -> Result<(), String> {
        let mut known = 1usize;
        let mut open = None;
        let mut power = 0;
        for &axis in &self.axes {
            match axis {
                Axis::Fixed(size) => known = known.saturating_mul(size),
                Axis::Scaled { dim, factor } => {
                    known = known.saturating_mul(factor).saturating_mul(found[dim].unwrap_or(1));
                    if found[dim].is_none() {
                        if *open.get_or_insert(dim) != dim {
                            return Ok(());
                        }
                        power += 1;
                    }
                }
                Axis::Opaque => return Ok(()),
            }
        }
        let (Some(dim), Some(quotient)) = (open, count.checked_div(known)) else { return Ok(()) };
        let size =
            if power == 1 { quotient } else { (quotient as f64).powf(f64::from(power).recip()).round() as usize };
        if known.saturating_mul(size.saturating_pow(power)) != count {
            let kind =
                if power == 1 { "a whole number".into() } else { format!("a whole number to the power {power}") };
            return Err(format!("was given {count} elements for `{}`, which is not {known} times {kind}", self.name));
        }
        found[dim] = Some(size);
        Ok(())
    }
}
