//! The profile as text: the totals first, and then the details.

use std::fmt;

use super::balance::Balance;
use super::tables::{Table, time_text};
use super::{Profile, plain};

/// The rows of each table. With these, the totals fit on one screen.
const KINDS: usize = 8;
const SOURCES: usize = 6;
const COPY_REASONS: usize = 5;
const OPERATIONS: usize = 20;

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_complete = f.alternate();
        let limit = |rows: usize| if is_complete { usize::MAX } else { rows };
        writeln!(f, "{}", self.headline())?;
        write!(f, "{}", self.labels_table())?;
        write!(f, "{}", self.kinds_table(KINDS))?;
        write!(f, "{}", self.sources_table(SOURCES))?;
        write!(f, "{}", self.copies_table(limit(COPY_REASONS)))?;

        write!(f, "{}", self.steps_table())?;
        let tiles: Vec<String> = self.tile_times().into_iter().map(time_text).collect();
        writeln!(f, "\nms on each tile: {}", tiles.join(" "))?;
        write!(f, "{}", Balance::new(&self.code.executable, &self.timings, self.planned_threads))?;
        let operations = self.operations_table(limit(OPERATIONS));
        write!(f, "{operations}")?;
        if !is_complete && operations.rows.len() > OPERATIONS {
            writeln!(f, "The saved profile lists every operation, and so does the format {{:#}}.")?;
        }
        Ok(())
    }
}

/// An empty line and then the table in aligned columns, or nothing if it has no rows.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut lines: Vec<Vec<String>> = vec![self.columns.iter().map(|column| column.heading.into()).collect()];
        for row in &self.rows {
            let indent = |is_number: bool| if row.is_detail && !is_number { "  " } else { "" };
            let cells = row.cells.iter().zip(&self.columns);
            lines.push(cells.map(|(cell, column)| format!("{}{}", indent(column.is_number), plain(cell))).collect());
        }
        let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..self.columns.len()).map(width).collect();
        writeln!(f)?;
        for cells in &lines {
            let mut line = String::new();
            for ((cell, column), &width) in cells.iter().zip(&self.columns).zip(&widths) {
                // A format's own width is limited to 16 bits, and a name may be longer.
                let padding = " ".repeat(width - cell.chars().count());
                line += &if column.is_number { format!("{padding}{cell}  ") } else { format!("{cell}{padding}  ") };
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
