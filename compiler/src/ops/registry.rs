//! Every operator that a saved graph can hold, under a name that never changes.

use std::{any::Any, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error as _};

use super::*;

tilewright_codelets::stored_as_one_of! {
    Writer, Reader, StoredOperator, Operator:
    Append attention::Append,
    ArgExtreme reduce::ArgExtreme,
    AssignIf assign::AssignIf,
    AssignSlice assign::AssignSlice,
    AssignSliceAt live::AssignSliceAt,
    Attention attention::Attention,
    Branch control::Branch,
    ChannelAffine channel_sums::ChannelAffine,
    ChannelSums channel_sums::ChannelSums,
    Collective super::replica::Collective,
    ComputeSet compute_set::ComputeSet,
    Concat concat::Concat,
    Conv conv::Conv,
    CrossEntropy softmax::CrossEntropy,
    Ctc ctc::Ctc,
    CumulativeSum cumulative::CumulativeSum,
    FoldPadding conv::FoldPadding,
    Gather index::Gather,
    HostCall call::HostCall,
    IntegerProduct quantised::IntegerProduct,
    ListRows sparse::ListRows,
    LiveSteps scan::LiveSteps,
    LookUp quantised::LookUp,
    Map map::Map,
    MapRows sparse::MapRows,
    MarkedRows sparse::MarkedRows,
    Matmul matmul::Matmul,
    MaxPool pool::MaxPool,
    NibbleMatmul quantised::NibbleMatmul,
    Norm norm::Norm,
    Past attention::Past,
    Rank super::rank::Rank,
    Reduce reduce::Reduce,
    ReduceRows sparse::ReduceRows,
    Remote remote::Remote,
    Reorder attention::Reorder,
    ReplicaCount super::replica::Count,
    Resample resample::Resample,
    Returned call::Returned,
    RoiAlign roi_align::RoiAlign,
    Rotary rotary::Rotary,
    RoundChunks quantised::RoundChunks,
    RoundRotatedRows quantised::RoundRotatedRows,
    RoundRows quantised::RoundRows,
    RoundWeights quantised::RoundWeights,
    Rows rows::Rows,
    ScaledMatmul matmul::ScaledMatmul,
    Scan scan::Scan,
    ScanGradient scan::ScanGradient,
    Scatter index::Scatter,
    ScatterSum index::ScatterSum,
    SliceAt live::SliceAt,
    Softmax softmax::Softmax,
    SumRows sparse::SumRows,
    Tiles tiles::Tiles,
    Uniform random::Uniform,
    View view::View,
    While control::While,
    WideConv conv::WideConv,
    WideMatmul matmul::WideMatmul,
    Widen quantised::Widen,
    WidenInRun quantised::WidenInRun,
    WithSliceAt live::WithSliceAt,
}

pub fn serialize<S: Serializer>(op: &Arc<dyn Operator>, serializer: S) -> Result<S::Ok, S::Error> {
    Writer(&**op).serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<dyn Operator>, D::Error> {
    Reader::deserialize(deserializer).map(|reader| reader.0)
}
