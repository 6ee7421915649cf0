//! Convolutions and poolings on long signals and on photographs.

use tilewright::prelude::*;

use super::builder::*;
use crate::reference::Random;

const MINUTE: usize = 60 * 48_000;
const PHOTOGRAPH: [usize; 2] = [4000, 6000];

/// Small whole numbers, whose sums are exact. The period is a prime, so that no two rows are alike.
fn signal(count: usize) -> Vec<f32> {
    let mut random = Random(1);
    let period = Vec::from_iter((0..10_007).map(|_| random.below(17) as f32 - 8.0));
    let mut samples = period.repeat(count.div_ceil(period.len()));
    samples.truncate(count);
    samples
}

/// The output `y` of nodes that read one channel `x`.
fn apply<T: Element>(field: &[usize], x: &[f32], parts: &[Bytes]) -> Vec<T> {
    let sizes = Vec::from_iter(field.iter().map(usize::to_string)).join(",");
    let ports = [input("x", FLOAT, &format!("1,1,{sizes}")), output("y")];
    let mut session = model(19, &[&ports, parts].concat()).inference().build(&Options::new()).unwrap().start().unwrap();
    write(&mut session, "x", x);
    finish(&mut session).unwrap()
}

/// Both ends, and a sample of the middle.
fn probes(count: usize) -> impl Iterator<Item = usize> {
    (0..300).chain((0..count).step_by(count / 997)).chain(count - 300..count)
}

#[test]
fn filters_on_audio() {
    for (samples, taps) in [(80_000, 251), (MINUTE, 7)] {
        let x = signal(samples);
        let w = Random(2).signs(taps);
        let half = taps / 2;
        let conv = node("Conv", "x,w", "y", &[ints("pads", &[half as i64; 2])]);
        let y: Vec<f32> = apply(&[samples], &x, &[floats("w", &[1, 1, taps as i64], &w), conv]);
        assert_eq!(y.len(), samples);
        for at in probes(samples) {
            let terms = (0..taps).filter_map(|tap| Some(x.get((at + tap).checked_sub(half)?)? * w[tap]));
            assert_eq!(y[at], terms.sum::<f32>(), "sample {at} with {taps} taps");
        }
    }
}

#[test]
fn a_transposed_convolution_gives_a_minute_of_audio() {
    const STRIDE: usize = 8;
    let x = signal(MINUTE / STRIDE);
    let w = Random(2).signs(2 * STRIDE);
    let conv = node("ConvTranspose", "x,w", "y", &[ints("strides", &[STRIDE as i64])]);
    let y: Vec<f32> = apply(&[x.len()], &x, &[floats("w", &[1, 1, w.len() as i64], &w), conv]);
    assert_eq!(y.len(), MINUTE + STRIDE);
    for at in probes(y.len()) {
        let term = |back: usize| Some(x.get((at / STRIDE).checked_sub(back)?)? * w[at % STRIDE + back * STRIDE]);
        assert_eq!(y[at], (0..2).filter_map(term).sum::<f32>(), "sample {at}");
    }
}

#[test]
fn windows_on_a_photograph() {
    let [height, width] = PHOTOGRAPH;
    let x = signal(height * width);
    // The taps of a 3×3 window that meet the picture, with the positions of their pixels.
    let window = |at: usize| {
        (0..9).filter_map(move |tap| {
            let row = (at / width + tap / 3).checked_sub(1).filter(|&row| row < height)?;
            let column = (at % width + tap % 3).checked_sub(1).filter(|&column| column < width)?;
            Some((tap, row * width + column))
        })
    };
    let same = [ints("kernel_shape", &[3, 3]), ints("pads", &[1; 4])];
    let w = Random(2).signs(9);
    let sums: Vec<f32> = apply(&PHOTOGRAPH, &x, &[floats("w", &[1, 1, 3, 3], &w), node("Conv", "x,w", "y", &same)]);
    let means: Vec<f32> = apply(&PHOTOGRAPH, &x, &[node("AveragePool", "x", "y", &same)]);
    let maxima: Vec<f32> = apply(&PHOTOGRAPH, &x, &[node("MaxPool", "x", "y", &same)]);
    for at in probes(x.len()) {
        let pixels = || window(at).map(|(_, pixel)| x[pixel]);
        assert_eq!(sums[at], window(at).map(|(tap, pixel)| w[tap] * x[pixel]).sum::<f32>(), "pixel {at}");
        assert_eq!(means[at], pixels().sum::<f32>() / pixels().count() as f32, "pixel {at}");
        assert_eq!(maxima[at], pixels().fold(f32::MIN, f32::max), "pixel {at}");
    }

    let halving = [ints("kernel_shape", &[2, 2]), ints("strides", &[2, 2])];
    let winners: Vec<i64> = apply(&PHOTOGRAPH, &x, &[node("MaxPool", "x", "maxima,y", &halving)]);
    for at in probes(x.len() / 4) {
        let corner = at / (width / 2) * 2 * width + at % (width / 2) * 2;
        let pixels = [0, 1, width, width + 1].map(|offset| corner + offset);
        let first_largest = pixels.into_iter().reduce(|best, pixel| if x[pixel] > x[best] { pixel } else { best });
        assert_eq!(Some(winners[at] as usize), first_largest, "window {at}");
    }
}

#[test]
fn the_winners_of_padded_and_dilated_windows_in_both_orders() {
    // Each window has the rows -1 and 1, or 0 and 2, or 1 and 3; and two neighbouring columns.
    let x = [1.0, 9.0, 2.0, 8.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    for (order, expected) in [(0, [3, 5, 1, 1, 3, 5]), (1, [1, 7, 3, 3, 1, 7])] {
        let attributes = [
            ints("kernel_shape", &[2, 2]),
            ints("dilations", &[2, 1]),
            ints("pads", &[1, 0, 1, 0]),
            int("storage_order", order),
        ];
        assert_eq!(apply::<i64>(&[3, 3], &x, &[node("MaxPool", "x", "maxima,y", &attributes)]), expected);
    }
}

#[test]
fn too_many_taps_at_the_edges_are_refused() {
    let attributes = [ints("kernel_shape", &[100_000]), ints("pads", &[50_000; 2])];
    let parts = [input("x", FLOAT, "1,1,100000"), node("MaxPool", "x", "y", &attributes), output("y")];
    let error = model(19, &parts).inference().build(&Options::new()).unwrap_err();
    assert_eq!(error.kind(), tilewright::ErrorKind::OutOfMemory);
    crate::harness::assert_mentions(&error.to_string(), &["100000 taps", "268435456"]);
}
