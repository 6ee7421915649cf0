//! The tile runtime: number types, vector instructions, executables and the engine that runs them.
//!
//! This crate knows no operator. It is internal: programs depend on `tilewright`.
#![allow(unsafe_code)]

mod blob;
mod cpu;
mod dtype;
mod engine;
pub mod environment;
mod error;
mod executable;
mod float_mode;
mod fp8;
pub mod machine;
mod memory;
mod motion;
pub mod process;
mod region;
mod remote_file;
pub mod simd;
mod stopwatch;
pub mod text;
mod verify;
mod vertex;
mod view;

pub use blob::{Blob, padded};
pub use cpu::{ByteProduct, Cpu, Isa, Target};
pub use dtype::{DType, Element, Float, Integer, Number};
pub use engine::{Binding, BusyCore, Clocks, Engine, Event, Host, Run, Stop, Timings};
pub use error::{Error, ErrorKind, Result};
pub use executable::{
    Bound, Buffer, Collective, Executable, Pattern, Phase, Program, SetInfo, SetKind, Space, Step, TileWork,
};
pub use float_mode::DefaultFloatMode;
pub use fp8::{E4M3, E5M2, F143, F152, Fp8, Overflow};
pub use memory::zeroed_vec;
pub use motion::{Motion, Trail};
pub use region::{BufferId, Region};
pub use remote_file::RemoteFile;
pub use stopwatch::Stopwatch;
pub use verify::{BoundUse, Verified};
pub use vertex::{Kernel, MAX_OPERANDS, Operand, Operands, Output, Vertex};
pub use view::{Transposed, View, ViewMut, positions};

/// The alignment of every buffer: one cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;
