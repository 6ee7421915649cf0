//! The profile's tables, which the text and the HTML page share.

use std::time::Duration;

use tilewright_runtime::SetInfo;

use super::totals::{Cost, Group, group_by, total};
use super::{Label, Profile, milliseconds};

/// Under a kind of operation, only the shapes that take at least this share of the total time get a row.
const LEAST_SHARE_OF_SHAPES: f64 = 0.03;
const MAX_SHAPES_OF_KIND: usize = 5;

pub(super) struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

pub(super) struct Column {
    pub heading: &'static str,
    pub is_number: bool,
}

pub(super) struct Row {
    pub cells: Vec<String>,
    /// Whether it breaks down the latest row that does not.
    pub is_detail: bool,
}

impl Table {
    /// An empty table, with the headings of its columns of numbers and then of text.
    pub fn new(numbers: &[&'static str], texts: &[&'static str]) -> Self {
        let numbers = numbers.iter().map(|&heading| Column { heading, is_number: true });
        let texts = texts.iter().map(|&heading| Column { heading, is_number: false });
        Self { columns: numbers.chain(texts).collect(), rows: Vec::new() }
    }

    /// A table whose rows start with a [`Cost`].
    fn of_costs(texts: &[&'static str]) -> Self {
        Self::new(&["ms", "share", "waiting", "GFLOP/s", "count"], texts)
    }

    pub fn push(&mut self, mut cells: Vec<String>) {
        cells.resize(self.columns.len(), String::new());
        self.rows.push(Row { cells, is_detail: false });
    }
}

pub(super) fn time_text(time: Duration) -> String {
    format!("{:.3}", milliseconds(time))
}

fn category_text(info: &SetInfo) -> String {
    if info.is_hoisted { format!("{} (hoisted)", info.category) } else { info.category.clone() }
}

fn operation_text(info: &SetInfo) -> String {
    format!("{} {}{}", info.name, info.shapes, bytes_text(info))
}

/// What an exchange moves each time that it runs.
fn bytes_text(info: &SetInfo) -> String {
    if info.bytes == 0 { String::new() } else { format!(" ({} bytes)", info.bytes) }
}

impl Profile {
    fn share(&self, time: Duration) -> f64 {
        time.div_duration_f64(self.total().max(Duration::from_nanos(1)))
    }

    /// The cells of `cost`, and then `texts`.
    fn cells(&self, cost: Cost, texts: Vec<String>) -> Vec<String> {
        let seconds = cost.time.as_secs_f64().max(1e-9);
        let rate = if cost.flops > 0.0 { format!("{:.1}", cost.flops / seconds / 1e9) } else { String::new() };
        let numbers = vec![
            time_text(cost.time),
            format!("{:.1}%", 100.0 * self.share(cost.time)),
            format!("{:.0}%", 100.0 * cost.waiting.as_secs_f64() / seconds),
            rate,
            cost.sets.to_string(),
        ];
        [numbers, texts].concat()
    }

    /// Adds one row for the groups beyond `limit`, so that the shares still add up.
    fn push_rest(&self, table: &mut Table, groups: &[Group<'_>], limit: usize) {
        if let Some(rest @ [_, ..]) = groups.get(limit..) {
            let cost = Cost { flops: 0.0, ..total(rest.iter().map(|group| &group.cost)) };
            table.push(self.cells(cost, vec![format!("({} more)", rest.len())]));
        }
    }

    pub(super) fn labels_table(&self) -> Table {
        let mut table = Table::new(&["ms", "runs", "ms a run"], &["program or label"]);
        for Label { name, runs, time } in &self.labels {
            table.push(vec![time_text(*time), runs.to_string(), time_text(time.div_f64(*runs as f64)), name.clone()]);
        }
        table
    }

    /// The totals of the `limit` costliest kinds of operation, each followed by its costliest shapes.
    pub(super) fn kinds_table(&self, limit: usize) -> Table {
        let mut table = Table::of_costs(&["by kind of operation"]);
        let kinds = group_by(&self.operations, |info| (&info.category, info.is_hoisted));
        for kind in kinds.iter().take(limit) {
            let info = kind.costliest();
            let by_shapes = group_by(kind.members.iter().copied(), |info| (&info.name, &info.shapes));
            if by_shapes.len() == 1 {
                // A name such as `conv with relu` repeats its kind.
                let rest =
                    info.name.strip_prefix(&info.category).map_or_else(|| format!(": {}", info.name), str::to_string);
                table.push(self.cells(kind.cost, vec![format!("{}{rest} {}", category_text(info), info.shapes)]));
                continue;
            }
            table.push(self.cells(kind.cost, vec![category_text(info)]));
            let large = by_shapes.iter().filter(|group| self.share(group.cost.time) >= LEAST_SHARE_OF_SHAPES);
            for group in large.take(MAX_SHAPES_OF_KIND) {
                let cells = self.cells(group.cost, vec![operation_text(group.costliest())]);
                table.rows.push(Row { cells, is_detail: true });
            }
        }
        self.push_rest(&mut table, &kinds, limit);
        table
    }

    /// The totals of the `limit` costliest source lines. Hoisted work has one row, since it is not paid in each run.
    pub(super) fn sources_table(&self, limit: usize) -> Table {
        let mut table = Table::of_costs(&["by source", "its costliest operation"]);
        let sources = group_by(&self.operations, |info| (!info.is_hoisted).then_some(&info.location));
        for source in sources.iter().take(limit) {
            let info = source.costliest();
            let location = if info.is_hoisted { "(hoisted out of the runs)" } else { &info.location };
            table.push(self.cells(source.cost, vec![location.into(), operation_text(info)]));
        }
        self.push_rest(&mut table, &sources, limit);
        table
    }

    /// The totals of the `limit` costliest reasons for moving data.
    pub(super) fn copies_table(&self, limit: usize) -> Table {
        let mut table = Table::of_costs(&["why data are copied", "the costliest of them"]);
        let copies = self.operations.iter().filter(|operation| operation.info.copy_reason.is_some());
        let reasons = group_by(copies, |info| (&info.name, &info.copy_reason, info.is_hoisted));
        for reason in reasons.iter().take(limit) {
            let info = reason.costliest();
            let hoisted = if info.is_hoisted { " (hoisted)" } else { "" };
            let why = format!("{}{hoisted}: {}", info.name, info.copy_reason.as_deref().unwrap_or_default());
            table.push(
                self.cells(reason.cost, vec![why, format!("{}{} at {}", info.shapes, bytes_text(info), info.location)]),
            );
        }
        self.push_rest(&mut table, &reasons, limit);
        table
    }

    /// The `limit` costliest operations. Those that differ in nothing but their data share a row.
    pub(super) fn operations_table(&self, limit: usize) -> Table {
        let mut table = Table::of_costs(&["step", "operation"]);
        let operations = group_by(&self.operations, |info| {
            (&info.step, &info.location, &info.name, &info.shapes, &info.copy_reason, info.bytes)
        });
        for operation in operations.iter().take(limit) {
            let info = operation.costliest();
            let reason = info.copy_reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let text = format!("{} at {}{reason}", operation_text(info), info.location);
            table.push(self.cells(operation.cost, vec![info.step.clone(), text]));
        }
        self.push_rest(&mut table, &operations, limit);
        table
    }

    pub(super) fn steps_table(&self) -> Table {
        let mut table = Table::new(&["compute ms", "exchange ms", "waiting ms"], &[]);
        table.columns.insert(0, Column { heading: "step", is_number: false });
        for step in &self.steps {
            table.push(vec![
                step.name.clone(),
                time_text(step.compute),
                time_text(step.exchange),
                time_text(step.waiting),
            ]);
        }
        table
    }
}
