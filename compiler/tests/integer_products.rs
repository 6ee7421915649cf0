//! Products of narrow integers on each of this CPU's micro-kernels, against plain loops.
//!
//! Options cannot turn VNNI off, so these tests name their targets themselves.

use tilewright_compiler::ops::conv::{ConvShape, Transform, Window};
use tilewright_compiler::ops::quantised::{Bits, Codes, StoredWeights, WeightsFormat};
use tilewright_compiler::ops::replica::Replication;
use tilewright_compiler::{Contents, Graph, Initial, Machine, Origin, Settings, Step, Type, Value, run_once};
use tilewright_runtime::{ByteProduct, Cpu, DType, Host, Result, Target};

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.below(256) as u8).collect()
    }

    /// Small weights with a few large ones, so that some steps could saturate and others cannot.
    fn weights(&mut self, count: usize, dtype: DType) -> Vec<u8> {
        let mut weight = || if self.below(12) == 0 { self.below(256) } else { self.below(64) + 224 } as u8;
        (0..count).map(|_| if dtype == DType::U8 { weight() ^ 128 } else { weight() }).collect()
    }
}

/// Gives the one input, and takes the one result.
struct Transfer<'a> {
    input: &'a [u8],
    result: Vec<u32>,
}

impl Host for Transfer<'_> {
    fn upload(&mut self, _: usize, bytes: &mut [u8]) -> Result {
        bytes.copy_from_slice(self.input);
        Ok(())
    }

    fn download(&mut self, _: usize, bytes: &[u8]) -> Result {
        self.result = bytemuck::pod_collect_to_vec(bytes);
        Ok(())
    }

    fn call(&mut self, _: usize) -> Result {
        unreachable!("the graph has no host call")
    }
}

/// Each instruction set, with each way of multiplying bytes that this CPU has.
fn targets() -> Vec<Target> {
    let variants = |own: Target| ByteProduct::of(own.isa).iter().map(move |&bytes| Target { bytes, ..own });
    Cpu::all().map(Cpu::target).flat_map(variants).filter(|target| target.runs_here()).collect()
}

fn constant(graph: &mut Graph, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Value> {
    graph.leaf(None, Type::new(dtype, shape), Origin::Constant(Initial::Bytes(Contents::from(bytes.to_vec()))))
}

/// The bits of what `build` makes of an input, for each target. They must not depend on tiles or threads.
fn run(
    ty: Type,
    input: &[u8],
    build: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Vec<(Target, Vec<u32>)>> {
    let mut graph = Graph::default();
    let x = graph.leaf(Some("x"), ty, Origin::Input)?;
    let block = graph.open_block()?;
    let y = build(&mut graph, x)?;
    let y = graph.named(y, "y")?;
    graph.close_block();
    graph.add_program("main", Step::Sequence(vec![Step::Upload(x), Step::Block(block), Step::Download(y, y)]))?;
    let result = |target, tiles, threads| {
        // Without the usual grain, even small products are divided.
        let machine = Machine { grain: 1, ..Machine::new(target, tiles, threads, false) };
        let replication = Replication::ALONE;
        let settings = Settings {
            machine,
            bytes_per_tile: None,
            skipped: Vec::new(),
            replication,
            is_terse: false,
            finds_nan: false,
        };
        let mut transfer = Transfer { input, result: Vec::new() };
        run_once(&graph, &settings, &mut transfer).map(|_| transfer.result)
    };
    let on_target = |target| {
        let whole = result(target, 1, 1)?;
        assert!(whole == result(target, 7, 2)?, "the bits depend on the tiles, for {target:?}");
        Ok((target, whole))
    };
    targets().into_iter().map(on_target).collect()
}

/// A convolution over two axes. With a field of one pixel it is also a matmul.
#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    groups: usize,
    /// In each group.
    channels: usize,
    outputs: usize,
    field: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    padding: [[usize; 2]; 2],
    weights: DType,
    has_weight_zeros: bool,
}

const MATMUL: Case = Case {
    batch: 1,
    groups: 1,
    channels: 1,
    outputs: 1,
    field: [1; 2],
    kernel: [1; 2],
    stride: [1; 2],
    dilation: [1; 2],
    padding: [[0; 2]; 2],
    weights: DType::I8,
    has_weight_zeros: false,
};

/// The codes of both sides, and the zero points of each sample and each output.
struct Data {
    x: Vec<u8>,
    weights: Vec<u8>,
    zeros: Vec<u8>,
    weight_zeros: Vec<u8>,
}

impl Case {
    fn shapes(&self) -> [[usize; 4]; 2] {
        let Self { batch, groups, channels, outputs, field, kernel, .. } = *self;
        [[batch, groups * channels, field[0], field[1]], [groups * outputs, channels, kernel[0], kernel[1]]]
    }

    fn result_size(&self, axis: usize) -> usize {
        let padded = self.field[axis] + self.padding[axis][0] + self.padding[axis][1];
        (padded - (self.kernel[axis] - 1) * self.dilation[axis] - 1) / self.stride[axis] + 1
    }

    fn data(&self, random: &mut Random) -> Data {
        let [x, weights] = self.shapes();
        Data {
            x: random.bytes(x.iter().product()),
            weights: random.weights(weights.iter().product(), self.weights),
            zeros: random.bytes(x[0]),
            weight_zeros: random.bytes(weights[0]),
        }
    }

    /// One result. Padding adds nothing to it.
    fn sum(&self, data: &Data, [sample, output, row, column]: [usize; 4]) -> i32 {
        let Self { groups, channels, field, kernel, .. } = *self;
        let number = |code: u8| if self.weights == DType::I8 { i32::from(code as i8) } else { i32::from(code) - 128 };
        let weight_zero = if self.has_weight_zeros { number(data.weight_zeros[output]) } else { 0 };
        let source = |axis: usize, position: usize, tap: usize| {
            let padded = position * self.stride[axis] + tap * self.dilation[axis];
            padded.checked_sub(self.padding[axis][0]).filter(|&source| source < field[axis])
        };
        let taps = kernel[0] * kernel[1];
        let term = |index: usize| {
            let plane = (sample * groups + output / self.outputs) * channels + index / taps;
            let pixel = source(0, row, index % taps / kernel[1])? * field[1] + source(1, column, index % kernel[1])?;
            let x = i32::from(data.x[plane * field[0] * field[1] + pixel]) - i32::from(data.zeros[sample]);
            Some(x * (number(data.weights[output * channels * taps + index]) - weight_zero))
        };
        (0..channels * taps).filter_map(term).sum()
    }

    fn check(&self, data: &Data) -> Result {
        let rank =
            if self.field == [1; 2] && self.kernel == [1; 2] && self.padding == MATMUL.padding && self.groups == 1 {
                2
            } else {
                4
            };
        let [x_shape, weights_shape] = self.shapes().map(|shape| shape[..rank].to_vec());
        let windows = [0, 1].map(|axis| Window {
            input: Transform { padding: self.padding[axis], ..Transform::default() },
            kernel: Transform { dilation: self.dilation[axis], ..Transform::default() },
            stride: self.stride[axis],
            ..Window::default()
        });
        let results = run(Type::new(DType::U8, &x_shape), &data.x, |graph, x| {
            let conv = (rank == 4).then(|| ConvShape::new(&x_shape, &weights_shape, self.groups, &windows));
            let zero = Some(constant(graph, DType::U8, &[self.batch, 1, 1, 1][..rank], &data.zeros)?);
            let weights = Codes {
                codes: constant(graph, self.weights, &weights_shape, &data.weights)?,
                zero: Some(constant(graph, self.weights, &weights_shape[..1], &data.weight_zeros)?)
                    .filter(|_| self.has_weight_zeros),
            };
            graph.integer_product(conv.transpose()?, Codes { codes: x, zero }, weights)
        })?;
        let shape = [self.batch, weights_shape[0], self.result_size(0), self.result_size(1)];
        let index =
            |at: usize| std::array::from_fn(|axis| at / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
        let expected = Vec::from_iter((0..shape.iter().product()).map(|at| self.sum(data, index(at)) as u32));
        results.iter().for_each(|(target, got)| assert!(*got == expected, "{self:?} on {target:?}"));
        Ok(())
    }
}

#[test]
fn matmuls_are_exact() -> Result {
    let mut random = Random(1);
    for _ in 0..40 {
        let case = Case {
            batch: random.pick(&[1, 2, 3, 5, 6, 7, 13, 67]),
            channels: random.pick(&[1, 3, 4, 31, 64, 133]),
            outputs: random.pick(&[1, 7, 16, 17, 33, 48, 64, 101]),
            weights: random.pick(&[DType::I8, DType::U8]),
            has_weight_zeros: random.below(2) == 0,
            ..MATMUL
        };
        case.check(&case.data(&mut random))?;
    }
    Ok(())
}

#[test]
fn convolutions_are_exact() -> Result {
    let mut random = Random(2);
    let sizes =
        [[1, 3, 17], [1, 8, 33], [1, 5, 4], [3, 4, 5], [2, 1, 3], [7, 1, 1], [16, 1, 1], [35, 1, 1], [70, 1, 1]];
    for [groups, channels, outputs] in sizes.repeat(7) {
        let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
        let case = Case {
            groups,
            channels,
            outputs,
            field: pair(&[9, 10, 13]),
            kernel: pair(&[1, 2, 3, 3, 5]),
            stride: pair(&[1, 1, 2, 3]),
            dilation: pair(&[1, 1, 2]),
            padding: [pair(&[0, 0, 1, 4]), pair(&[0, 1, 2])],
            batch: random.pick(&[1, 3]),
            weights: random.pick(&[DType::I8, DType::U8]),
            has_weight_zeros: random.below(3) == 0,
        };
        case.check(&case.data(&mut random))?;
    }
    Ok(())
}

#[test]
fn sums_are_exact_with_every_term_at_its_extreme() -> Result {
    let long = Case { batch: 15, channels: 1030, outputs: 19, ..MATMUL };
    let conv = Case { channels: 9, outputs: 17, field: [4, 5], kernel: [3; 2], padding: [[1; 2]; 2], ..MATMUL };
    for case in [long, Case { batch: 1, ..long }, conv, Case { groups: 19, channels: 1, outputs: 1, ..conv }] {
        // Without VNNI, 64 and 64 are the largest pair that the fast instruction takes, and 64 and 65 the least that it
        // does not.
        for pair in [[127, 127], [-128, -128], [-128, 127], [64, 64], [-64, -64], [64, 65], [-65, -64], [-128, -1]] {
            let mut data = case.data(&mut Random(3));
            data.x.fill(u8::MAX);
            data.zeros.fill(0);
            data.weights.iter_mut().zip(pair.iter().cycle()).for_each(|(code, &weight): (_, &i8)| *code = weight as u8);
            case.check(&data)?;
        }
    }
    Ok(())
}

/// Each chunk of the input is whole numbers that reach ±127, and the scales are powers of two. So nothing is rounded.
#[test]
fn products_with_nibbles_are_exact() -> Result {
    let mut random = Random(4);
    for round in 0..30 {
        let [rows, terms, outputs] =
            [&[1usize, 2, 3, 4, 11][..], &[32, 45, 200], &[1, 9, 32, 50, 67]].map(|sizes| random.pick(sizes));
        let group = random.pick(&[32, 64]);
        let groups = terms.div_ceil(group);
        let is_extreme = round % 3 == 0;
        let mut draw = |at: usize| if is_extreme || (at % terms).is_multiple_of(32) { 127 } else { random.below(255) };
        let x =
            Vec::from_iter((0..rows * terms).map(|at| draw(at) as f32).map(|x| if x > 127.0 { 127.0 - x } else { x }));
        let codes = Vec::from_iter(
            random.bytes(outputs * groups * group / 2).into_iter().map(|code| if is_extreme { 255 } else { code }),
        );
        let scales = Vec::from_iter((0..outputs * groups).map(|_| random.pick(&[0.5f32, -1.0, 2.0])));
        let has_zeros = random.below(2) == 0;
        let zeros =
            Vec::from_iter((0..outputs * groups).map(|_| if has_zeros { random.below(16) as f32 } else { 8.0 }));
        let weight = |output: usize, term: usize| {
            let own = output * groups + term / group;
            let code = codes[(output * groups * group + term) / 2] >> (term % 2 * 4) & 15;
            (f32::from(code) - zeros[own]) * scales[own]
        };
        let sum = |at: usize| (0..terms).map(|term| x[at / outputs * terms + term] * weight(at % outputs, term)).sum();
        let expected: Vec<f32> = (0..rows * outputs).map(sum).collect();

        for rounds_inputs in [true, false] {
            let results = run(Type::new(DType::F32, &[rows, terms]), bytemuck::cast_slice(&x), |graph, x| {
                let mut floats =
                    |floats: &[f32]| constant(graph, DType::F32, &[outputs, groups], bytemuck::cast_slice(floats));
                let stored = StoredWeights {
                    format: WeightsFormat { bits: Bits::Four, group, rounds_inputs },
                    scales: floats(&scales)?,
                    zeros: Some(floats(&zeros)?).filter(|_| has_zeros),
                    codes: constant(graph, DType::U8, &[outputs, groups * group / 2], &codes)?,
                };
                let weights = graph.widen(stored, &[outputs, terms])?;
                let transposed = graph.permute(weights, &[1, 0])?;
                graph.matmul(x, transposed, DType::F32, DType::F32)
            })?;
            for (target, got) in results {
                let what = format!("{rows} × {terms} × {outputs} in groups of {group} on {target:?}");
                assert_eq!(bytemuck::cast_slice::<_, f32>(&got), expected, "{what}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_table_gives_each_code_its_entry() -> Result {
    let mut random = Random(5);
    let table = random.bytes(256);
    let codes = [Vec::from_iter(0..=u8::MAX), random.bytes(908)].concat();
    let expected = Vec::from_iter(codes.iter().map(|&code| u32::from(table[usize::from(code)])));
    let results = run(Type::new(DType::U8, &[codes.len()]), &codes, |graph, codes| {
        let table = constant(graph, DType::U8, &[256], &table)?;
        graph.look_up(table, codes).and_then(|entries| graph.cast(entries, DType::U32))
    })?;
    results.iter().for_each(|(target, got)| assert_eq!(*got, expected, "{target:?}"));
    Ok(())
}
