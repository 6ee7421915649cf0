//! Gradients of convolutions and poolings on long signals and on photographs.

use tilewright::prelude::*;

use crate::harness::Any;

/// The gradients of the sum of what `layer` makes of tensors of ones.
fn gradients(shapes: &[&[usize]], layer: impl Fn(&[Any<f32>]) -> Any<f32>) -> Vec<Vec<f32>> {
    let graph = Graph::new();
    let inputs: Vec<Any<f32>> = shapes.iter().map(|shape| graph.input_with_shape("x", shape)).collect();
    let (results, step) = graph.fwd(|| {
        let gradients = layer(&inputs).sum_all().backward(&inputs);
        Vec::from_iter(inputs.iter().map(|&input| gradients.of(input)))
    });
    let uploads = Step::sequence(inputs.iter().copied().map(upload));
    let downloads = Step::sequence(results.iter().copied().map(download));
    let program = graph.program("gradients", sequence![uploads, step, downloads]);
    let mut session = graph.compile().unwrap();
    for (&input, shape) in inputs.iter().zip(shapes) {
        session.write(input, vec![1.0; shape.iter().product()]).unwrap();
    }
    session.run(&program, ()).unwrap();
    results.iter().map(|&result| session.read(result).unwrap().to_vec()).collect()
}

#[test]
fn a_long_filter_on_a_long_signal() {
    const SAMPLES: usize = 400_000;
    const TAPS: usize = 1_025;
    let convolution = Convolution::new([Window::new()]);
    let gradients = gradients(&[&[1, 1, SAMPLES], &[2, 1, TAPS]], |x| convolution.forward(x[0], x[1]));
    for (sample, &gradient) in gradients[0].iter().enumerate() {
        let windows = TAPS.min(sample + 1).min(SAMPLES - sample);
        assert_eq!(gradient, 2.0 * windows as f32, "at sample {sample}");
    }
    assert_eq!(gradients[1], [(SAMPLES - TAPS + 1) as f32; 2 * TAPS]);
}

#[test]
fn a_strided_convolution_and_a_pooling_of_a_photograph() {
    let convolution = Convolution::new([Window::new().stride(2); 2]);
    let gradients = gradients(&[&[1, 1, 4000, 6000], &[1, 1, 2, 2]], |x| {
        convolution.forward::<f32>(x[0], x[1]).max_pool::<2>().fit()
    });
    // Of equal elements, the first wins.
    for row in [0, 1, 2, 2001, 3996, 3999] {
        let expected = (0..6000).map(|column| f32::from(row % 4 < 2 && column % 4 < 2));
        assert!(gradients[0][row * 6000..][..6000].iter().copied().eq(expected), "row {row}");
    }
    assert_eq!(gradients[1], [1_500_000.0; 4]);
}
