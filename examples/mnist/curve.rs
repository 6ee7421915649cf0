//! Draws the loss curve.

const WIDTH: f32 = 640.0;
const HEIGHT: f32 = 360.0;
const MARGIN: f32 = 56.0;
const MAX_POINTS: usize = 200;
/// The powers of ten that the vertical axis spans.
const DECADES: std::ops::RangeInclusive<i32> = -3..=1;

/// The losses on a logarithmic scale, each point being the mean of a few steps.
pub fn svg(losses: &[f32]) -> String {
    let low = *DECADES.start() as f32;
    let high = *DECADES.end() as f32;
    let y = |power: f32| HEIGHT - MARGIN - (power.max(low).min(high) - low) / (high - low) * (HEIGHT - 1.5 * MARGIN);
    let right = WIDTH - MARGIN / 2.0;
    let steps = losses.len();
    let group = losses.len().div_ceil(MAX_POINTS).max(1);
    let point = |(index, losses): (usize, &[f32])| {
        let x = MARGIN + (index * group + losses.len()) as f32 / steps as f32 * (right - MARGIN);
        format!("{x:.1},{:.1} ", y((losses.iter().sum::<f32>() / losses.len() as f32).log10()))
    };
    let grid_line = |power: i32| {
        let y = y(power as f32);
        let x = MARGIN - 8.0;
        let label = 10f32.powi(power);
        format!(
            "<path d='M{MARGIN} {y}H{right}' stroke='#ddd'/>\
             <text x='{x}' y='{y}' dy='4' text-anchor='end'>{label}</text>\n"
        )
    };
    let points: String = losses.chunks(group).enumerate().map(point).collect();
    let grid: String = DECADES.map(grid_line).collect();
    let below = HEIGHT - MARGIN + 20.0;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {HEIGHT}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{grid}\
         <text x='{MARGIN}' y='18'>training loss</text>\n<text x='{MARGIN}' y='{below}'>0</text>\n\
         <text x='{right}' y='{below}' text-anchor='end'>{steps} steps</text>\n\
         <polyline points='{points}' fill='none' stroke='#1668b3' stroke-width='1.5'/>\n</svg>\n"
    )
}
