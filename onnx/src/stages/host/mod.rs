//! The nodes that run on the host, between two stages.

mod control;
mod mask;
mod sequence;
mod suppression;
mod unique;

pub use control::{Control, Loop, Scan, ScanAxes};
pub use sequence::SequenceOperator;
use tilewright_runtime::{Result, fail};

use super::array::Array;
use super::outline::Step;
use super::values::{Held, Values};
use crate::import::stage::Context;
use crate::{limits, proto};

pub enum Host {
    /// It runs on the host unless its size follows from constants.
    Operator(Operator),
    /// It runs on the host if its sequence is there already. The plans then do not depend on the sequence's length.
    Sequence(SequenceOperator),
    /// It runs on the host if it cannot be compiled.
    Control(Control),
}

/// An operator whose output size depends on the data.
pub enum Operator {
    NonZero,
    Compress { axis: Option<i64> },
    Unique { axis: Option<i64>, is_sorted: bool },
    NonMaxSuppression { is_centred: bool },
}

impl Operator {
    pub fn run(&self, step: &Step<'_>, values: &mut Values<'_>) -> Result {
        let Some(&slot) = step.outputs.first() else { return Ok(()) };
        let mut result = values.recycle(slot);
        let input = |index| values.input(&step.inputs, index);
        let optional = |index| values.optional(&step.inputs, index);
        match *self {
            Self::NonZero => mask::non_zero(input(0)?, result.get())?,
            Self::Compress { axis } => mask::compress(input(0)?, input(1)?, axis, result.get())?,
            Self::NonMaxSuppression { is_centred } => {
                // Exporters also leave an input out by giving an empty tensor.
                let setting = |index| optional(index).map(|view| view.filter(|view| view.elements() > 0));
                let settings = suppression::Settings {
                    is_centred,
                    most_per_class: setting(2)?.map_or(Ok(0), |most| most.one_integer("the most boxes of a class"))?,
                    overlap: setting(3)?.map_or(Ok(0.0), |overlap| overlap.one_float("`iou_threshold`"))?,
                    score: setting(4)?.map(|score| score.one_float("`score_threshold`")).transpose()?,
                };
                suppression::suppress(input(0)?, input(1)?, &settings, result.get())?;
            }
            Self::Unique { axis, is_sorted } => {
                let mut positions: [Array; 3] = Default::default();
                unique::unique(input(0)?, axis, is_sorted, result.get(), &mut positions)?;
                for (&slot, array) in step.outputs[1..].iter().zip(positions) {
                    values.slots[slot] = Held::Data(array.into());
                }
            }
        }
        values.slots[slot] = result.into();
        Ok(())
    }
}

/// Reads the attributes of a node that the host may have to run.
pub struct Attributes<'a, 'c> {
    pub node: &'a proto::Node,
    pub context: &'c Context<'a>,
}

impl<'a> Attributes<'a, '_> {
    /// How the host runs an operator without graphs, if it can.
    pub fn host(&self) -> Result<Option<Host>> {
        Ok(Some(match &*self.node.op {
            "NonZero" => Host::Operator(Operator::NonZero),
            "Compress" => Host::Operator(Operator::Compress { axis: self.int("axis")? }),
            "Unique" => {
                Host::Operator(Operator::Unique { axis: self.int("axis")?, is_sorted: self.flag("sorted", true)? })
            }
            "NonMaxSuppression" => {
                Host::Operator(Operator::NonMaxSuppression { is_centred: self.flag("center_point_box", false)? })
            }
            "SequenceAt" => Host::Sequence(SequenceOperator::At),
            "SequenceErase" => Host::Sequence(SequenceOperator::Erase),
            "SequenceInsert" => Host::Sequence(SequenceOperator::Insert),
            "SequenceLength" => Host::Sequence(SequenceOperator::Length),
            _ => return Ok(None),
        }))
    }

    pub fn scan_axes(&self) -> Result<ScanAxes> {
        let Some(inputs) = self.int("num_scan_inputs")? else { fail!(Graph, "it lacks `num_scan_inputs`") };
        Ok(ScanAxes {
            inputs: limits::size(inputs)?,
            input_axes: self.ints("scan_input_axes")?,
            input_directions: self.ints("scan_input_directions")?,
            output_axes: self.ints("scan_output_axes")?,
            output_directions: self.ints("scan_output_directions")?,
        })
    }

    pub fn graph(&self, name: &str) -> Result<&'a proto::Graph> {
        let attribute = self.context.attribute(self.node, name, proto::kind::GRAPH, "a graph")?;
        let Some(graph) = attribute.and_then(|attribute| attribute.graph.as_deref()) else {
            fail!(Graph, "it lacks `{name}`");
        };
        Ok(graph)
    }

    fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.context.attribute(self.node, name, proto::kind::INT, "an integer")?.map(proto::Attribute::int))
    }

    fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        let attribute = self.context.attribute(self.node, name, proto::kind::INTS, "a list of integers")?;
        Ok(attribute.map(|attribute| attribute.ints.clone()))
    }

    fn flag(&self, name: &str, default: bool) -> Result<bool> {
        match self.int(name)?.unwrap_or(default.into()) {
            flag @ (0 | 1) => Ok(flag == 1),
            other => fail!(Graph, "`{name}` is {other}, but must be 0 or 1"),
        }
    }
}
