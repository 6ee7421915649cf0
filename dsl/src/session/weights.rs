//! Weights as safetensors files.

use std::{io::Write, path::Path};

use atomic_write_file::AtomicWriteFile;
use safetensors::{Dtype, tensor::TensorView};
use tilewright_compiler::Value;
use tilewright_runtime::{DType, Error, ErrorKind, Result, fail};

use super::Session;

fn stored_type(dtype: DType) -> Result<Dtype> {
    Ok(match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        DType::E4M3 => Dtype::F8_E4M3,
        DType::E5M2 => Dtype::F8_E5M2,
        DType::F143 => Dtype::F8_E4M3FNUZ,
        DType::F152 => Dtype::F8_E5M2FNUZ,
        other => fail!(Io, "safetensors has no type for {other}"),
    })
}

impl Session {
    /// Writes the modules' and the graph's own variables as safetensors, with PyTorch's names and layouts.
    ///
    /// The file is replaced in one step, so a failure leaves the old one whole.
    pub fn save_weights(&mut self, path: impl AsRef<Path>) -> Result {
        let path = path.as_ref();
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
        };
        (0..self.weights.len()).for_each(|index| self.load(self.weights[index]));
        let view = |value: &Value| {
            let info = &self.graph.values()[value.0];
            let view =
                TensorView::new(stored_type(info.ty.dtype)?, info.ty.shape.clone(), self.downloaded[value.0].bytes());
            Ok((info.name.as_deref().unwrap_or_default(), view.map_err(|error| failed(&error))?))
        };
        let views = self.weights.iter().map(view).collect::<Result<Vec<_>>>()?;
        let bytes = safetensors::serialize(views, None).map_err(|error| failed(&error))?;
        let written =
            AtomicWriteFile::open(path).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.commit()));
        written.map_err(|error| failed(&error))
    }
}
