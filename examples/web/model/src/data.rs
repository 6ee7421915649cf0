//! The handwritten digits, and distortions of them.

const SIDE: usize = 8;
pub const PIXELS: usize = SIDE * SIDE;

/// Pixels from 0 to 1, and the label.
pub type Example = ([f32; PIXELS], u32);

/// The rows for training, and every fifth for testing.
pub fn split() -> (Vec<Example>, Vec<Example>) {
    let mut training_rows = Vec::new();
    let mut test_rows = Vec::new();
    for (index, line) in include_str!("../../../digits/digits.csv").lines().enumerate() {
        let numbers: Vec<u8> =
            line.split(',').map(|text| text.parse().expect("the file holds small numbers")).collect();
        let example = (std::array::from_fn(|pixel| f32::from(numbers[pixel]) / 16.0), numbers[PIXELS].into());
        if index % 5 == 0 { &mut test_rows } else { &mut training_rows }.push(example);
    }
    (training_rows, test_rows)
}

/// The same digit, slanted, stretched and moved a little. The data are from pens on paper, and a mouse writes differently.
pub fn distorted(pixels: &[f32; PIXELS], random: &mut fastrand::Rng) -> [f32; PIXELS] {
    const CENTRE: f32 = (SIDE - 1) as f32 / 2.0;
    let mut within = |limit: f32| (2.0 * random.f32() - 1.0) * limit;
    let [stretch, slant, right] = [1.0 + within(0.2), within(0.25), within(0.4)];
    let [tilt, down] = [within(0.15), within(0.3)];
    std::array::from_fn(|pixel| {
        let x = (pixel % SIDE) as f32 - CENTRE;
        let y = (pixel / SIDE) as f32 - CENTRE;
        interpolated(pixels, CENTRE + stretch * x + slant * y + right, CENTRE + y + tilt * x + down)
    })
}

/// The bilinear mean of the four pixels around a point. Beyond the picture they are 0.
fn interpolated(pixels: &[f32; PIXELS], x: f32, y: f32) -> f32 {
    let around = |at: f32| {
        let inside = [at.floor(), at.floor() + 1.0].into_iter().filter(|near| (0.0..SIDE as f32).contains(near));
        inside.map(move |near| (near as usize, 1.0 - (near - at).abs()))
    };
    let in_row = |row: usize| around(x).map(|(column, weight)| weight * pixels[row * SIDE + column]).sum::<f32>();
    around(y).map(|(row, weight)| weight * in_row(row)).sum()
}
