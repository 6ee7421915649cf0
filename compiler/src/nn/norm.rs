//! Batch, group and instance norm, and the moments that they need. Channels are axis 1.
//!
//! They compute in `f32`, or in `f64` for an input of that type. Layer norm and RMS norm have a kernel instead: see
//! [`Graph::norm`].

use tilewright_codelets::expr::{Binary, Builder, Id, Op, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};

use crate::ops::replica::Averaged;
use crate::{Graph, Type, Value};

/// The statistics that a norm uses.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    /// The mean.
    pub mean: Value,
    /// The mean of the squared deviations from the mean, with no correction for the sample's size.
    pub variance: Value,
}

/// The parameters of `(x - mean) / sqrt(variance + epsilon) · weight + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    /// The scale.
    pub weight: Value,
    /// The shift.
    pub bias: Value,
    /// What is added to the variance.
    pub epsilon: f32,
}

/// Whose data the moments cover in a data-parallel program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    /// Each replica has the moments of its own data.
    Own,
    /// They cover the data of all replicas.
    All,
}

impl Graph {
    /// The moments of `x` over `axes`, which the results do not have.
    pub fn moments(&mut self, x: Value, axes: &[usize], replicas: Replicas) -> Result<Moments> {
        let dtype = working_type(self.dtype(x));
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        let mean = self.average(x, &axes, replicas)?;

        // For any constant `c`, the variance is `mean((x - c)²) - (mean - c)²`. With the mean's own value as `c`, the
        // backward pass sums nothing for it. The last term and its slope are then zero, but its second derivative is not.
        let centre = self.detach(mean)?;
        let count: usize = axes.iter().map(|&axis| self.shape(x)[axis]).product();
        let mean_square = if self.has_channels(x) && axes.len() + 1 == self.shape(x).len() && !axes.contains(&1) {
            let [_, sum] = self.channel_sums([x; 2], [centre; 2])?;
            let own = self.divided(sum, count, dtype)?;
            self.over_replicas(own, replicas)?
        } else {
            let aligned = self.unsqueeze(centre, &axes)?;
            let squares =
                self.map_one(&[x, aligned], dtype, |builder, x| squared_difference(builder, dtype, x[0], x[1]))?;
            self.average(squares, &axes, replicas)?
        };
        let variance = self.map_one(&[mean_square, mean, centre], dtype, |builder, x| {
            let excess = squared_difference(builder, dtype, x[1], x[2]);
            builder.binary_of(dtype, Binary::Sub, x[0], excess)
        })?;
        Ok(Moments { mean, variance })
    }

    /// The moments of each channel over all other axes, as batch norm takes them in training.
    pub fn batch_moments(&mut self, x: Value, replicas: Replicas) -> Result<Moments> {
        let axes: Vec<usize> = (0..self.shape(x).len()).filter(|&axis| axis != 1).collect();
        self.moments(x, &axes, replicas)
    }

    /// Normalises `x` with moments and parameters that broadcast to it.
    pub fn normalise(&mut self, x: Value, moments: Moments, parameters: Parameters) -> Result<Value> {
        let gain = self.gain(x, moments.variance, parameters)?;
        self.scale_and_shift(x, moments.mean, gain, parameters.bias)
    }

    /// Normalises `x` with moments and parameters whose first axis is that of the channels.
    pub fn batch_norm(&mut self, x: Value, moments: Moments, parameters: Parameters) -> Result<Value> {
        let gain = self.gain(x, moments.variance, parameters)?;
        let vectors = [moments.mean, gain, parameters.bias];
        let build = |graph: &mut Self| {
            let [mean, gain, bias] = vectors.map(|vector| graph.align_with_channels(vector, x));
            graph.scale_and_shift(x, mean?, gain?, bias?)
        };
        let is_plain = |&vector: &Value| *self.ty(vector) == Type::new(DType::F32, &self.shape(x)[1..2]);
        if self.has_channels(x) && vectors.iter().all(is_plain) {
            return self.as_channel_affine([x, moments.mean, gain, parameters.bias], build);
        }
        build(self)
    }

    /// Normalises each sample over each group of channels and all later axes. The parameters are `[channels]`.
    pub fn group_norm(&mut self, x: Value, groups: usize, parameters: Parameters) -> Result<Value> {
        self.check_per_channel(parameters.bias, x)?;
        self.check_per_channel(parameters.weight, x)?;
        let batch = self.shape(x)[0];
        let channels = self.shape(x)[1];
        if groups == 0 || !channels.is_multiple_of(groups) {
            fail!(Graph, "{channels} channels do not make {groups} equal groups");
        }
        let dtype = working_type(self.dtype(x));
        let spatial_axes: Vec<usize> = (2..self.shape(x).len()).collect();
        let grouped = [batch, groups, channels / groups];
        let bias = self.align_with_channels(parameters.bias, x)?;

        // Each channel's moments come first, since those need no copy of `x` in any layout. A group's variance is then
        // the variance between its channels' means, plus the mean of their variances.
        let of_channels = self.moments(x, &spatial_axes, Replicas::Own)?;
        let channel_means = self.reshape(of_channels.mean, &grouped)?;
        let channel_variances = self.reshape(of_channels.variance, &grouped)?;
        let between = self.moments(channel_means, &[2], Replicas::Own)?;
        let within = self.average(channel_variances, &[2], Replicas::Own)?;
        let variance = self.map_one(&[between.variance, within], dtype, |builder, x| {
            builder.binary_of(dtype, Binary::Add, x[0], x[1])
        })?;

        let mut for_each_channel = |of_groups: Value| {
            let column = self.unsqueeze(of_groups, &[2])?;
            let repeated = self.broadcast(column, &grouped)?;
            self.reshape(repeated, &[batch, channels])
        };
        let mean = for_each_channel(between.mean)?;
        let variance = for_each_channel(variance)?;
        let gain = self.gain(x, variance, parameters)?;
        let mean = self.unsqueeze(mean, &spatial_axes)?;
        let gain = self.unsqueeze(gain, &spatial_axes)?;
        self.scale_and_shift(x, mean, gain, bias)
    }

    /// Normalises each channel of each sample over all later axes. The parameters are `[channels]`.
    pub fn instance_norm(&mut self, x: Value, parameters: Parameters) -> Result<Value> {
        let channels = self.check_axis(x, 1)?;
        self.group_norm(x, channels, parameters)
    }

    /// Fails unless `vector` has one value for each channel of `x`.
    pub fn check_per_channel(&self, vector: Value, x: Value) -> Result {
        let own = self.shape(vector);
        let shape = self.shape(x);
        if shape.get(1..2) != Some(own) {
            let name = self.describe(vector);
            fail!(Graph, "{name} is {own:?}, but there must be one value for each channel of {shape:?}");
        }
        Ok(())
    }

    /// The mean over `axes`, in the working type.
    fn average(&mut self, x: Value, axes: &[usize], replicas: Replicas) -> Result<Value> {
        let mean = if self.dtype(x) == DType::F64 {
            let sum = self.reduce(Reduction::Sum, x, axes)?;
            let count: usize = axes.iter().map(|&axis| self.shape(x)[axis]).product();
            self.map_one(&[sum], DType::F64, |builder, sum| {
                let count = builder.constant_of(DType::F64, count as f64);
                builder.binary_of(DType::F64, Binary::Div, sum[0], count)
            })?
        } else {
            self.mean(x, axes, DType::F32)?
        };
        self.over_replicas(mean, replicas)
    }

    fn over_replicas(&mut self, mean: Value, replicas: Replicas) -> Result<Value> {
        match replicas {
            Replicas::Own => Ok(mean),
            Replicas::All => self.averaged(mean, Averaged::Statistic),
        }
    }

    /// Appends axes of size 1 to `value`, so that its first axis broadcasts along the channels of `x`.
    pub(crate) fn align_with_channels(&mut self, value: Value, x: Value) -> Result<Value> {
        let new_axes: Vec<usize> = (self.shape(value).len()..self.shape(x).len().saturating_sub(1)).collect();
        self.unsqueeze(value, &new_axes)
    }

    /// `weight / sqrt(variance + epsilon)`, in the working type of `x`. It is a tensor of its own, so that the root and
    /// the division are not repeated for each element of `x`.
    fn gain(&mut self, x: Value, variance: Value, Parameters { weight, epsilon, .. }: Parameters) -> Result<Value> {
        let dtype = working_type(self.dtype(x));
        let weight_type = working_type(self.dtype(weight));
        let variance_type = working_type(self.dtype(variance));
        self.map_one(&[weight, variance], dtype, |builder, x| {
            let epsilon = builder.constant_of(variance_type, epsilon.into());
            let sum = builder.binary_of(variance_type, Binary::Add, x[1], epsilon);
            let deviation = builder.unary_of(variance_type, Unary::Sqrt, sum);
            let weight = builder.convert(x[0], weight_type, variance_type);
            let gain = builder.binary_of(variance_type, Binary::Div, weight, deviation);
            builder.convert(gain, variance_type, dtype)
        })
    }

    /// `(x - mean) · gain + bias`, in the type of `x`.
    fn scale_and_shift(&mut self, x: Value, mean: Value, gain: Value, bias: Value) -> Result<Value> {
        let dtype = working_type(self.dtype(x));
        let mean_type = working_type(self.dtype(mean));
        let bias_type = working_type(self.dtype(bias));
        self.map_one(&[x, mean, gain, bias], self.dtype(x), |builder, x| {
            let mean = builder.convert(x[1], mean_type, dtype);
            let bias = builder.convert(x[3], bias_type, dtype);
            let deviation = builder.binary_of(dtype, Binary::Sub, x[0], mean);
            if dtype == DType::F32 {
                return builder.push(Op::MulAdd, &[deviation, x[2], bias]);
            }
            let scaled = builder.binary_of(dtype, Binary::Mul, deviation, x[2]);
            builder.binary_of(dtype, Binary::Add, scaled, bias)
        })
    }
}

/// The type in which floats of `dtype` are computed.
fn working_type(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// `(a - b)²`.
fn squared_difference(builder: &mut Builder, dtype: DType, a: Id, b: Id) -> Id {
    let difference = builder.binary_of(dtype, Binary::Sub, a, b);
    builder.binary_of(dtype, Binary::Mul, difference, difference)
}
