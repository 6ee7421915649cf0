//! Making constants, and reading the elements of a tensor before the program runs.

use tilewright_compiler::{Contents, Initial, Origin, Type, Value};
use tilewright_runtime::{DType, Element, Result, fail};

use super::{Importer, Tensor, listed};
use crate::{limits, tensor};

impl Importer {
    pub fn constant(&self, ty: Type, bytes: Vec<u8>) -> Result<Tensor<'_>> {
        self.build(|graph| graph.leaf(None, ty, Origin::Constant(Initial::Bytes(bytes.into()))))
    }

    /// A constant whose elements `element` gives, by their row-major positions.
    pub fn table<T: Element>(&self, shape: &[usize], element: impl FnMut(usize) -> T) -> Result<Tensor<'_>> {
        let elements: Vec<T> = (0..limits::table(shape)?).map(element).collect();
        self.constant(Type::new(T::DTYPE, shape), bytemuck::cast_slice(&elements).into())
    }

    /// As [`Self::table`], for floats that will be combined with `dtype`. They are `f64` if that is, and otherwise `f32`.
    pub fn float_table(
        &self,
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> f64,
    ) -> Result<Tensor<'_>> {
        if dtype == DType::F64 {
            self.table(shape, element)
        } else {
            self.table(shape, |position| element(position) as f32)
        }
    }

    /// 0, 1, 2… as `i64`, along an axis that is followed by `trailing` axes of size 1.
    pub fn iota(&self, size: usize, trailing: usize) -> Result<Tensor<'_>> {
        self.table(&[vec![size], vec![1; trailing]].concat(), |position| position as i64)
    }

    pub fn full(&self, dtype: DType, shape: &[usize], number: f64) -> Result<Tensor<'_>> {
        self.build(|graph| graph.map_one(&[], dtype, |builder, _| builder.constant_of(dtype, number)))?.broadcast(shape)
    }
}

impl Tensor<'_> {
    pub fn is_constant(self) -> bool {
        self.importer.folder.borrow_mut().is_constant(&self.importer.graph.borrow(), self.value)
    }

    /// Computes its elements at compile time. The inputs and weights that they depend on become constants.
    pub fn contents(self) -> Result<Contents> {
        self.fix_deciding_inputs()?;
        let is_constant = self.is_at_hand() || self.is_constant();
        let Importer { graph, folder, settings, .. } = self.importer;
        let graph = &mut *graph.borrow_mut();
        let mut folder = folder.borrow_mut();
        let unknowns = if is_constant { Default::default() } else { folder.unknowns(graph, self.value) };
        let lacking: Vec<Value> =
            unknowns.iter().copied().filter(|leaf| !settings.offered.contains_key(leaf)).collect();
        self.importer.lacks_elements.set(!lacking.is_empty());
        if lacking.iter().any(|leaf| !matches!(graph.values()[leaf.0].origin, Origin::Input)) {
            fail!(
                Graph,
                "a shape or a setting depends on data that change as the program runs, which needs a predictor"
            );
        }
        if !lacking.is_empty() {
            let names = listed(lacking.into_iter().map(|leaf| graph.name(leaf)));
            fail!(
                Input,
                "a shape or a setting depends on the elements of {names}, so those must be given at compile time, or to a predictor"
            );
        }
        unknowns.into_iter().try_for_each(|leaf| folder.fix(graph, leaf, settings.offered[&leaf].clone()))?;
        folder.fold(graph, self.value)
    }

    /// Its elements as a shape or a setting.
    pub fn integers(self) -> Result<Vec<i64>> {
        Ok(tensor::integers(&self.cast(DType::I64)?.contents()?))
    }

    /// As [`Self::integers`], for floats.
    pub fn numbers(self) -> Result<Vec<f64>> {
        if self.dtype() == DType::I64 {
            return Ok(self.integers()?.into_iter().map(|integer| integer as f64).collect());
        }
        if let Some(number) = self.literal() {
            return Ok(vec![number]);
        }
        Ok(tensor::integers(&self.cast(DType::F64)?.contents()?)
            .into_iter()
            .map(|bits| f64::from_bits(bits as u64))
            .collect())
    }

    pub fn one_integer(self) -> Result<i64> {
        Ok(self.scalar()?.integers()?[0])
    }

    /// Its one element, as a condition that decides a shape.
    pub fn truth(self) -> Result<bool> {
        Ok(self.boolean()?.scalar()?.contents()?[0] != 0)
    }

    /// Whether its elements are known without folding.
    pub fn is_at_hand(self) -> bool {
        self.importer.folder.borrow().peek(&self.importer.graph.borrow(), self.value).is_some()
    }

    /// Its one element, if it is a constant.
    pub fn known(self) -> Option<f64> {
        self.literal().or_else(|| (self.elements() == 1 && self.is_constant()).then(|| self.numbers().ok())??.pop())
    }

    /// As [`Self::known`], for an `f32` that needs no folding.
    pub fn literal(self) -> Option<f64> {
        let graph = self.importer.graph.borrow();
        let folder = self.importer.folder.borrow();
        let ty = graph.ty(self.value);
        let bytes = folder.peek(&graph, self.value).filter(|_| ty.dtype == DType::F32 && ty.elements() == 1)?;
        Some(f32::from_ne_bytes(bytes[..].try_into().ok()?).into())
    }
}
