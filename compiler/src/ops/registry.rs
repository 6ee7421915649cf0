//! Every operator that a saved graph can hold, under a name that never changes.

use std::{any::Any, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error as _};

use super::*;

tilewright_codelets::stored_as_one_of! {
    Writer, Reader, StoredOperator, Operator:
    ArgExtreme reduce::ArgExtreme,
    Attention attention::Attention,
    Branch control::Branch,
    Collective super::replica::Collective,
    ComputeSet compute_set::ComputeSet,
    Concat concat::Concat,
    Conv conv::Conv,
    CrossEntropy softmax::CrossEntropy,
    Gather index::Gather,
    HostCall call::HostCall,
    LiveSteps scan::LiveSteps,
    Map map::Map,
    Matmul matmul::Matmul,
    MaxPool pool::MaxPool,
    Norm norm::Norm,
    Rank super::rank::Rank,
    Reduce reduce::Reduce,
    Remote remote::Remote,
    ReplicaCount super::replica::Count,
    Returned call::Returned,
    RoiAlign roi_align::RoiAlign,
    Rows rows::Rows,
    Scan scan::Scan,
    ScanGradient scan::ScanGradient,
    Scatter index::Scatter,
    ScatterSum index::ScatterSum,
    Softmax softmax::Softmax,
    Tiles tiles::Tiles,
    Uniform random::Uniform,
    View view::View,
    While control::While,
    WideConv conv::WideConv,
    WideMatmul matmul::WideMatmul,
}

pub fn serialize<S: Serializer>(op: &Arc<dyn Operator>, serializer: S) -> Result<S::Ok, S::Error> {
    Writer(&**op).serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<dyn Operator>, D::Error> {
    Reader::deserialize(deserializer).map(|reader| reader.0)
}
