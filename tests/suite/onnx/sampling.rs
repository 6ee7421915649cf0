//! `RoiAlign`, `DeformConv`, `Det` and `MelWeightMatrix`, against the formulas of ONNX's specification.

use tilewright::onnx;
use tilewright::prelude::*;

use super::builder::*;
use super::formula::*;
use crate::harness::{Any, assert_close, assert_mentions, compile_error, every_isa, widen};

/// More than one block of vectors for every instruction set, and a rest.
const CHANNELS: usize = 147;
const FIELD: [usize; 2] = [4, 5];
const IMAGES: [usize; 4] = [2, CHANNELS, FIELD[0], FIELD[1]];
/// Inside, overhanging, far larger than the image, outside, empty, and with its corners swapped.
const BOXES: [[f32; 4]; 6] = [
    [1.5, 0.7, 8.2, 6.9],
    [-4.1, 3.3, 5.0, 14.2],
    [-30.3, -21.0, 33.0, 40.1],
    [30.0, 30.0, 35.0, 36.0],
    [3.0, 3.0, 3.0, 3.0],
    [7.0, 6.5, 2.0, 1.0],
];
const OWNERS: [i64; 6] = [1, 0, 1, 0, 0, 1];

#[derive(Clone, Copy, Debug)]
struct Pooling {
    is_half_pixel: bool,
    ratio: usize,
    mode: &'static str,
}

const MEAN: Pooling = Pooling { is_half_pixel: true, ratio: 0, mode: "avg" };

impl Pooling {
    fn node(self) -> Bytes {
        let attributes = [
            text("coordinate_transformation_mode", if self.is_half_pixel { "half_pixel" } else { "output_half_pixel" }),
            text("mode", self.mode),
            int("sampling_ratio", self.ratio as i64),
            int("output_height", 2),
            int("output_width", 3),
            float("spatial_scale", 0.5),
        ];
        node("RoiAlign", "x,boxes,owners", "y", &attributes)
    }

    /// With boxes that come at run time.
    fn session(self, count: usize, options: &Options) -> Session {
        let declared = [input("x", FLOAT, "2,147,4,5"), input("boxes", FLOAT, "n,4"), input("owners", INT64, "n")];
        let model = model(16, &[declared.concat(), self.node(), output("y")]);
        model.inference().dim("n", count).build(options).unwrap().start().unwrap()
    }

    /// Each sample of a bin along an axis, as its two pixels with their weights.
    fn samples(self, corners: [f32; 4], axis: usize, bin: usize) -> Vec<[(usize, f64); 2]> {
        let shift = if self.is_half_pixel { 0.5 } else { 0.0 };
        let [start, end] = [1, 3].map(|corner| f64::from(corners[corner - axis]) * 0.5 - shift);
        let size = if self.is_half_pixel { end - start } else { (end - start).max(1.0) } / [2.0, 3.0][axis];
        let count = if self.ratio > 0 { self.ratio } else { size.ceil() as usize };
        let last = FIELD[axis] - 1;
        let sample = |index: usize| {
            let position = start + size * (bin as f64 + (index as f64 + 0.5) / count as f64);
            let weight = f64::from((-1.0..=FIELD[axis] as f64).contains(&position));
            let position = position.clamp(0.0, last as f64);
            [
                (position as usize, weight * (1.0 - position.fract())),
                (last.min(position as usize + 1), weight * position.fract()),
            ]
        };
        (0..count).map(sample).collect()
    }

    fn reference(self, x: &[f64]) -> Vec<f64> {
        let mut y = vec![0.0; BOXES.len() * CHANNELS * 6];
        for (index, bin) in (0..BOXES.len()).flat_map(|index| (0..6).map(move |bin| (index, bin))) {
            let rows = self.samples(BOXES[index], 0, bin / 3).concat();
            let columns = self.samples(BOXES[index], 1, bin % 3).concat();
            for channel in 0..CHANNELS {
                let plane = &x[(OWNERS[index] as usize * CHANNELS + channel) * 20..];
                let terms =
                    rows.iter().flat_map(|(row, a)| columns.iter().map(move |(at, b)| a * b * plane[row * 5 + at]));
                y[(index * CHANNELS + channel) * 6 + bin] = match self.mode {
                    "max" => terms.reduce(f64::max).unwrap_or(0.0),
                    _ => terms.sum::<f64>() / (rows.len() * columns.len() / 4).max(1) as f64,
                };
            }
        }
        y
    }
}

fn pool(session: &mut Session, x: &[f32], boxes: &[[f32; 4]], owners: &[i64]) -> Result<Vec<f32>> {
    write(session, "x", x);
    write(session, "boxes", boxes.as_flattened());
    write(session, "owners", owners);
    finish(session)
}

fn constant_boxes() -> Bytes {
    [floats("boxes", &[6, 4], BOXES.as_flattened()), integers("owners", &[6], &OWNERS)].concat()
}

#[test]
fn boxes_that_come_at_run_time_are_pooled() {
    // Mostly negative, so that the zeros outside the image decide some maxima.
    let x = Vec::from_iter(noise(IMAGES.iter().product(), 0).into_iter().map(|x| x - 0.8));
    for case in 0..8 {
        let pooling = Pooling { is_half_pixel: case & 1 == 0, ratio: case & 2, mode: ["avg", "max"][case / 4] };
        let expected = pooling.reference(&widen(&x));
        for options in every_isa() {
            let got = pool(&mut pooling.session(6, &options), &x, &BOXES, &OWNERS).unwrap();
            assert_close(&format!("{pooling:?}"), &widen(&got), &expected, 2e-5);
        }
    }
}

#[test]
fn no_boxes_huge_boxes_and_bad_boxes_get_an_answer() {
    let x = vec![1.0; IMAGES.iter().product()];
    assert_eq!(pool(&mut MEAN.session(0, &Options::new()), &x, &[], &[]).unwrap(), [0f32; 0]);
    let mut session = MEAN.session(2, &Options::new());
    let huge = pool(&mut session, &x, &[[-1e30, -1e30, 1e30, 1e30], [0.0, 0.0, 1e9, f32::MAX]], &[0, 1]).unwrap();
    assert!(huge.iter().all(|mean| (0.0..1e-9).contains(mean)));
    let error = pool(&mut session, &x, &BOXES[..2], &[0, 2]).unwrap_err();
    assert_mentions(&error.to_string(), &["`owners`", "holds 2 at position 1", "2 images"]);
    let error = pool(&mut session, &x, &[BOXES[0], [0.0, f32::NAN, 1.0, 1.0]], &[0, 1]).unwrap_err();
    assert_mentions(&error.to_string(), &["box 1", "NaN", "finite"]);
    let shapes: [(&str, &[usize]); 2] = [("x", &IMAGES), ("boxes", &[6, 5])];
    assert_mentions(&refusal_of(&[integers("owners", &[6], &OWNERS), MEAN.node()], &shapes), &["[n, 4]", "[6, 5]"]);
}

#[test]
fn a_mean_of_boxes_has_a_gradient_for_the_images_only() {
    check_against(&[constant_boxes(), MEAN.node()], &[("x", &IMAGES)], |data| MEAN.reference(&data[0]));
    for (mode, by_boxes, cause) in [("avg", true, "by its boxes"), ("max", false, "where it takes maxima")] {
        let parts = [constant_boxes(), Pooling { mode, ..MEAN }.node()];
        let model = with_inputs(&parts, &[("x", &IMAGES, &[])]);
        let message = compile_error(|graph| {
            let net = graph.add("net", model.network().unwrap());
            let x: Any<f32> = graph.variable_with_shape("x", &IMAGES, noise(IMAGES.iter().product(), 0));
            let (_gradients, _step) = graph.fwd(|| {
                let y: Any<f32> = net.call().with("x", x).get("y");
                y.backward_with(y, vec![if by_boxes { net.weight("boxes") } else { x }])
            });
        });
        assert_mentions(&message, &["roi_align", "no derivative", cause]);
    }
}

#[test]
fn pooled_boxes_are_exported() {
    let pooling = Pooling { is_half_pixel: false, ratio: 2, mode: "max" };
    let model = with_inputs(&[constant_boxes(), pooling.node()], &[("x", &IMAGES, &[])]);
    let compiled = model.inference().build(&Options::new()).unwrap();
    let main = compiled.program::<(), ()>("main").unwrap();
    let exported = onnx::export(&mut compiled.start().unwrap(), &main).unwrap();
    let x = noise(IMAGES.iter().product(), 0);
    let mut session = exported.inference().build(&Options::new()).unwrap().start().unwrap();
    write(&mut session, "x", &x);
    assert_close("y", &widen(&finish::<f32>(&mut session).unwrap()), &pooling.reference(&widen(&x)), 2e-5);
}

#[test]
fn a_deformable_convolution_has_all_its_gradients() {
    let attributes = [
        int("group", 2),
        int("offset_group", 3),
        ints("strides", &[2, 1]),
        ints("dilations", &[1, 2]),
        ints("pads", &[1, 0, 0, 1]),
    ];
    let parts = [node("DeformConv", "x,w,offsets,b,mask", "y", &attributes)];
    let mut inputs: [(&str, &[usize]); 5] = [
        ("x", &[2, 6, 4, 5]),
        ("w", &[4, 3, 3, 2]),
        ("offsets", &[2, 36, 2, 4]),
        ("b", &[4]),
        ("mask", &[2, 18, 2, 4]),
    ];
    let data = inputs.map(|(name, shape)| {
        // The slope has a kink wherever an offset is whole.
        let off_kinks = |x: f32| if name == "offsets" { (x * 16.0).round() / 8.0 + 0.06 } else { x };
        Vec::from_iter(noise(shape.iter().product(), name.len()).into_iter().map(off_kinks))
    });
    let given = Vec::from_iter(inputs.iter().zip(&data).map(|(&(name, shape), data)| (name, shape, &data[..])));
    check_at(&parts, &given, |data| {
        tabulate([2, 4, 2, 4], |[n, filter, row, column]| {
            let term = |index: usize| {
                let channel = filter / 2 * 3 + index / 6;
                let tap = index % 6;
                let slot = (n * 3 + channel / 2) * 6 + tap;
                let offset = |axis: usize| data[2][(slot * 2 + axis) * 8 + row * 4 + column];
                let y = (2 * row + tap / 2) as f64 - 1.0 + offset(0);
                let x = (column + 2 * (tap % 2)) as f64 + offset(1);
                let tent = |distance: f64| (1.0 - distance.abs()).max(0.0);
                let pixel = |at: usize| data[0][(n * 6 + channel) * 20 + at];
                let sample = sum(20, |at| pixel(at) * tent(y - (at / 5) as f64) * tent(x - (at % 5) as f64));
                sample * data[4][slot * 8 + row * 4 + column] * data[1][filter * 18 + index]
            };
            data[3][filter] + sum(18, term)
        })
    });
    inputs[2].1 = &[2, 12, 2, 4];
    assert_mentions(&refusal_of(&parts, &inputs), &["[2, 36, 2, 4]", "[2, 12, 2, 4]"]);
}

/// By expansion along the first row.
fn determinant(matrix: &[f64], size: usize) -> f64 {
    let term = |column: usize| {
        let minor = Vec::from_iter((size..size * size).filter(|at| at % size != column).map(|at| matrix[at]));
        [1.0, -1.0][column % 2] * matrix[column] * determinant(&minor, size - 1)
    };
    if size == 0 { 1.0 } else { sum(size, term) }
}

#[test]
fn determinants_have_gradients_even_where_they_are_zero() {
    let parts = [nodes(&["y = Det x"])];
    check_against(&parts, &[("x", &[3, 5, 5])], |data| data[0].chunks(25).map(|own| determinant(own, 5)).collect());
    let singular =
        [[0.0, 1.0, 2.0, 0.0, 4.0, 1.0, 0.0, 2.0, 8.0], [1.0; 9], [0.0, 1.0, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0, 4.0]];
    check_at(&parts, &[("x", &[3, 3, 3], singular.as_flattened())], |data| {
        data[0].chunks(9).map(|own| determinant(own, 3)).collect()
    });
    assert_mentions(&refusal_of(&parts, &[("x", &[2, 3])]), &["square", "[2, 3]"]);
}

#[test]
fn mel_bands_are_triangles_below_half_the_rate() {
    let bands = |high: f32| {
        let sizes = [("bands", 2), ("length", 16), ("rate", 8000)].map(|(name, size)| integers(name, &[], &[size]));
        let node = nodes(&["y = MelWeightMatrix bands,length,rate,low,high"]);
        model(17, &[sizes.concat(), scalar("low", 0.0), scalar("high", high), node, output("y")]).inference()
    };
    // The corners are at 0, 427, 1114 and 2220 Hz, which are the frequencies 0, 0, 2 and 4.
    let expected = [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0], [0.0, 0.5], [0.0; 2], [0.0; 2], [0.0; 2], [0.0; 2], [0.0; 2]];
    assert_eq!(run::<f32>(bands(4000.0), &[]), expected.as_flattened());
    assert_mentions(&refusal(bands(5000.0)), &["5000 Hz", "8000"]);
}
