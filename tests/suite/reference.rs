//! Naive `f64` arrays, which share no code with the library.

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<usize>,
    pub data: Vec<f64>,
}

/// Every index of `shape`, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut position: usize| {
        let mut index = vec![0; shape.len()];
        for (entry, size) in index.iter_mut().zip(shape).rev() {
            *entry = position % size;
            position /= size;
        }
        index
    })
}

pub fn with(items: &[usize], position: usize, item: usize) -> Vec<usize> {
    [&items[..position], &[item], &items[position + 1..]].concat()
}

impl Array {
    pub fn from_fn(shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Self {
        Self { shape: shape.to_vec(), data: indices(shape).map(|index| element(&index)).collect() }
    }

    /// Where the element at the trailing entries of `index` is. An axis of size 1 repeats.
    fn position(&self, index: &[usize]) -> usize {
        let entries = index[index.len() - self.shape.len()..].iter().zip(&self.shape);
        entries.fold(0, |position, (entry, &size)| position * size + if size == 1 { 0 } else { *entry })
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        self.data[self.position(index)]
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), data: self.data.iter().copied().map(function).collect() }
    }

    /// `other` is broadcast to this array's shape.
    pub fn zip(&self, other: &Self, function: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(&self.shape, |index| function(self.at(index), other.at(index)))
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), data: self.data.clone() }
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        Self::from_fn(&order.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>(), |index| {
            let mut source = vec![0; order.len()];
            order.iter().zip(index).for_each(|(&axis, &entry)| source[axis] = entry);
            self.at(&source)
        })
    }

    /// Combines the elements along `axes`, which keep a size of 1.
    pub fn fold(&self, axes: &[usize], combine: impl Fn(&[f64]) -> f64) -> Self {
        let sizes = |folded: bool| -> Vec<usize> {
            (0..self.shape.len())
                .map(|axis| if axes.contains(&axis) == folded { self.shape[axis] } else { 1 })
                .collect()
        };
        Self::from_fn(&sizes(false), |index| {
            let element = |inner: Vec<usize>| self.at(&index.iter().zip(inner).map(|(a, b)| a + b).collect::<Vec<_>>());
            combine(&indices(&sizes(true)).map(element).collect::<Vec<_>>())
        })
    }

    /// As `fold`, without those axes.
    pub fn reduce(&self, axes: &[usize], combine: impl Fn(&[f64]) -> f64) -> Self {
        let kept = (0..self.shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| self.shape[axis]);
        self.fold(axes, combine).reshaped(&kept.collect::<Vec<_>>())
    }

    /// The batch axes are this array's.
    pub fn matmul(&self, right: &Self) -> Self {
        let rank = self.shape.len();
        let width = right.shape[right.shape.len() - 1];
        Self::from_fn(&with(&self.shape, rank - 1, width), |index| {
            let row = self.position(&with(index, rank - 1, 0));
            let column = right.position(&with(index, rank - 2, 0));
            (0..self.shape[rank - 1]).map(|k| self.data[row + k] * right.data[column + k * width]).sum()
        })
    }

    pub fn log_softmax(&self, axis: usize) -> Self {
        self.zip(&self.fold(&[axis], |row| row.iter().map(|x| x.exp()).sum::<f64>().ln()), |x, total| x - total)
    }

    /// The elements of each window along the axes from 2 on. Padding is left out.
    pub fn pool(&self, [kernel, stride, padding]: [usize; 3], combine: impl Fn(&[f64]) -> f64) -> Self {
        let field = self.shape[2..].iter().map(|size| (size + 2 * padding - kernel) / stride + 1);
        Self::from_fn(&self.shape[..2].iter().copied().chain(field).collect::<Vec<_>>(), |index| {
            let element = |tap: Vec<usize>| {
                let position = |axis: usize| {
                    (index[axis] * stride + tap[axis - 2]).checked_sub(padding).filter(|&at| at < self.shape[axis])
                };
                let field: Vec<usize> = (2..index.len()).map(position).collect::<Option<_>>()?;
                Some(self.at(&[&index[..2], &field].concat()))
            };
            combine(&indices(&vec![kernel; index.len() - 2]).filter_map(element).collect::<Vec<_>>())
        })
    }
}

pub fn sum(values: &[f64]) -> f64 {
    values.iter().sum()
}

pub fn mean(values: &[f64]) -> f64 {
    sum(values) / values.len() as f64
}

pub fn max(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

pub fn min(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

/// By its Maclaurin series, which is enough below 4.
pub fn erf(x: f64) -> f64 {
    let terms = (0..80)
        .scan(x, |power, n| Some(std::mem::replace(power, *power * -x * x / f64::from(n + 1)) / f64::from(2 * n + 1)));
    terms.sum::<f64>() * std::f64::consts::FRAC_2_SQRT_PI
}

/// A generator with a fixed seed.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    /// Numbers between -2 and 2.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| (self.below(1 << 22) as f32 + 0.5) / (1 << 20) as f32 - 2.0).collect()
    }

    pub fn signs(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| if self.below(2) == 0 { 1.0 } else { -1.0 }).collect()
    }
}
