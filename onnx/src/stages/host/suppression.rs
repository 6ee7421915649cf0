//! `NonMaxSuppression`.

use tilewright_runtime::{Result, fail};

use crate::stages::array::{Array, View};

/// The operator's attribute and its optional inputs.
pub struct Settings {
    /// Whether a box is its centre and its sides, and not two opposite corners.
    pub is_centred: bool,
    pub most_per_class: i64,
    /// A box goes if its intersection over union with a better one is greater.
    pub overlap: f32,
    /// A box goes unless its score is greater.
    pub score: Option<f32>,
}

#[derive(Clone, Copy)]
struct Rectangle {
    low: [f32; 2],
    high: [f32; 2],
    area: f32,
}

impl Rectangle {
    fn new([a, b, c, d]: [f32; 4], is_centred: bool) -> Self {
        if is_centred {
            Self { low: [a - c / 2.0, b - d / 2.0], high: [a + c / 2.0, b + d / 2.0], area: c * d }
        } else {
            Self { low: [a.min(c), b.min(d)], high: [a.max(c), b.max(d)], area: (c - a).abs() * (d - b).abs() }
        }
    }
}

/// The boxes that are compared at once.
const BLOCK: usize = 8;

/// Rectangles with each field in an array of its own, so that comparing them is vector code. An empty place has no sides.
#[derive(Clone, Copy, Default)]
struct Block {
    low: [[f32; BLOCK]; 2],
    high: [[f32; BLOCK]; 2],
    area: [f32; BLOCK],
}

impl Block {
    fn set(&mut self, place: usize, rectangle: &Rectangle) {
        for axis in 0..2 {
            self.low[axis][place] = rectangle.low[axis];
            self.high[axis][place] = rectangle.high[axis];
        }
        self.area[place] = rectangle.area;
    }

    fn overlaps(&self, other: &Rectangle, threshold: f32) -> bool {
        (0..BLOCK).fold(false, |found, place| {
            let side =
                |axis: usize| self.high[axis][place].min(other.high[axis]) - self.low[axis][place].max(other.low[axis]);
            let intersection = side(0) * side(1);
            let share = intersection / (self.area[place] + other.area - intersection);
            found | (side(0) > 0.0) & (side(1) > 0.0) & (share > threshold)
        })
    }
}

fn floats(x: View<'_>) -> Vec<f32> {
    let mut floats = Vec::with_capacity(x.elements());
    x.for_each(|number| floats.push(number.to_f32()));
    floats
}

/// Gives a row of sample, class and box for each box that stays. Of equal scores, the earlier box comes first.
pub fn suppress(boxes: View<'_>, scores: View<'_>, settings: &Settings, selected: &mut Array) -> Result {
    let (classes, count) = match (boxes.shape, scores.shape) {
        (&[samples, count, 4], &[scored_samples, classes, scored])
            if (samples, count) == (scored_samples, scored) && boxes.dtype.is_float() && scores.dtype.is_float() =>
        {
            (classes, count)
        }
        _ => fail!(
            Graph,
            "it needs floats as boxes [samples, boxes, 4] and scores [samples, classes, boxes], not {} and {}",
            boxes.ty(),
            scores.ty()
        ),
    };
    if !(0.0..=1.0).contains(&settings.overlap) {
        fail!(Input, "`iou_threshold` is {}, but must be from 0 to 1", settings.overlap);
    }
    let most = usize::try_from(settings.most_per_class).unwrap_or(0);
    let corners = floats(boxes);
    let rectangles = Vec::from_iter(corners.as_chunks().0.iter().map(|&own| Rectangle::new(own, settings.is_centred)));

    let mut rows = Vec::new();
    let mut candidates = Vec::new();
    let mut blocks = Vec::<Block>::new();
    for (row, scores) in floats(scores).chunks(count.max(1)).enumerate() {
        let sample = row / classes;
        candidates.clear();
        candidates.extend((0..count).filter(|&index| settings.score.is_none_or(|least| scores[index] > least)));
        // Adding zero makes the two zeros equal.
        candidates.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        blocks.clear();
        let mut kept = 0;
        for &index in &candidates {
            if kept == most {
                break;
            }
            let rectangle = rectangles[sample * count + index];
            if !blocks.iter().any(|better| better.overlaps(&rectangle, settings.overlap)) {
                blocks.resize(kept / BLOCK + 1, Block::default());
                blocks[kept / BLOCK].set(kept % BLOCK, &rectangle);
                kept += 1;
                rows.extend([sample, row % classes, index]);
            }
        }
    }
    selected.assign_positions(&[rows.len() / 3, 3], rows)
}
