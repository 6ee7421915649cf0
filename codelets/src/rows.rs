//! Lists of rows to compute, each with the offset of its source data.

use serde::{Deserialize, Serialize};

/// Equally spaced rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Where the first row's data are.
    pub source: isize,
    /// From one row's data to the next's.
    pub source_step: isize,
    /// The first row.
    pub row: usize,
    /// From one row to the next.
    pub row_step: usize,
    /// How many there are: at least one.
    pub count: usize,
}

impl Run {
    /// The source offset and the index of each row.
    #[inline(always)]
    pub fn rows(self) -> impl Iterator<Item = (isize, usize)> {
        (0..self.count)
            .map(move |index| (self.source + index as isize * self.source_step, self.row + index * self.row_step))
    }
}

/// Appends a row, whose index must exceed all earlier ones. It extends the last run if the spacing fits.
pub fn push_row(runs: &mut Vec<Run>, source: isize, row: usize) {
    match runs.last_mut() {
        Some(run) if run.count == 1 => {
            *run = Run { source_step: source - run.source, row_step: row - run.row, count: 2, ..*run };
        }
        Some(run)
            if (source, row)
                == (run.source + run.count as isize * run.source_step, run.row + run.count * run.row_step) =>
        {
            run.count += 1;
        }
        _ => runs.push(Run { source, source_step: 0, row, row_step: 1, count: 1 }),
    }
}

/// One position of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tap {
    /// Its row-major index in the kernel.
    pub index: usize,
    /// The offset of its pixel from the row's source.
    pub offset: isize,
}

/// The pixels of a result whose windows meet the data at the same taps. Padding and inserted zeros have no tap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Class {
    /// In rising order of index.
    pub taps: Vec<Tap>,
    /// The pixels.
    pub runs: Vec<Run>,
}

/// Some pixels of a result with their windows, class by class.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Windows(pub Vec<Class>);
