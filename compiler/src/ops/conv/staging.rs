//! Makes a block of pixels readable as words, for sums that run over pixels.
//!
//! A word with several terms holds the same pixel of consecutive images.

use std::ops::Range;

use tilewright_codelets::gemm::pack::Piece;
use tilewright_runtime::{BufferId, Region};

use crate::lower::{BufferView, Task, read, write};
use crate::plan::{Arithmetic, PanelLayout, WORD};

/// The width of the panels in which a wide input is staged: whole micro-tiles, and whole vectors.
pub(super) const STRIP_CHANNELS: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Staging {
    InPlace,
    /// Whole pixels are converted.
    Pixels,
    /// Ranges of channels are cut into panels of this width, each with a row for every pixel.
    Panels(usize),
}

/// One block's pixels of an operand.
pub(super) struct Words {
    pub words: Region,
    pub pixel_step: usize,
    /// The first channel of each panel, with its offset.
    panels: Vec<(usize, usize)>,
}

impl Words {
    /// Where a channel of the first pixel is.
    pub fn offset(&self, channel: usize) -> usize {
        let (first, offset) = self.panels[self.panels.partition_point(|(first, _)| *first <= channel) - 1];
        offset + channel - first
    }
}

impl Staging {
    /// The scratch words of one pixel that has `channels`, of which `ranges` are needed.
    pub fn words(self, channels: usize, ranges: &[Range<usize>]) -> usize {
        match self {
            Self::InPlace => 0,
            Self::Pixels => channels,
            Self::Panels(width) => ranges.iter().map(|range| range.len().next_multiple_of(width)).sum(),
        }
    }

    /// Adds to `task` the vertex, if one is needed, that puts `pixels` of a channels-last tensor into `scratch`.
    pub fn fetch(
        self,
        (task, tile, scratch): (&mut Task, usize, BufferId),
        arithmetic: Arithmetic,
        tensor: &BufferView,
        pixels: &Range<usize>,
        ranges: &[Range<usize>],
    ) -> Words {
        let channels = tensor.shape[1];
        let terms = arithmetic.terms_per_word();
        if self == Self::InPlace || pixels.is_empty() {
            return Words { words: tensor.rows(pixels, channels), pixel_step: channels, panels: vec![(0, 0)] };
        }
        let whole = 0..channels;
        let (width, ranges) =
            if let Self::Panels(width) = self { (width, ranges) } else { (channels, std::slice::from_ref(&whole)) };
        // With one term in a word, the images follow one another as if they were one.
        let image = if terms == 1 { tensor.elements() / channels } else { tensor.shape[2..].iter().product() };
        let source = |pixel: usize| (pixel / image * terms * image + pixel % image) * channels;
        let hull = source(pixels.start)..source(pixels.end - 1) + ((terms - 1) * image + 1) * channels;
        let pitch = pixels.len() * width;
        let mut pieces = Vec::new();
        let mut panels = Vec::new();
        for range in ranges {
            for index in pixels.start / image..pixels.end.div_ceil(image) {
                let own = pixels.start.max(index * image)..pixels.end.min((index + 1) * image);
                let source = source(own.start) - hull.start + range.start;
                let target = panels.len() * pitch + (own.start - pixels.start) * width;
                // Whole pixels are one long row, which fills the vectors however few the channels are.
                let (rows, columns) =
                    if self == Self::Pixels { (1, own.len() * channels) } else { (own.len(), range.len()) };
                pieces.push(Piece { source, target, rows, columns });
            }
            range.clone().step_by(width).for_each(|first| panels.push((first, panels.len() * pitch)));
        }
        let mut kernel = arithmetic.pack(
            tensor.dtype,
            [image * channels, 1],
            PanelLayout { width: if self == Self::Pixels { pitch } else { width }, pitch },
            pieces,
        );
        kernel.row_step = channels;
        let words = Region::contiguous(scratch, 0..panels.len() * pitch * WORD);
        task.add(tile, kernel, vec![read(tensor.rows(&hull, 1)), write(words)]);
        Words { words, pixel_step: width, panels }
    }
}
