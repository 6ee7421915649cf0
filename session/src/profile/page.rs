//! The profile as one HTML page, which has no script and loads nothing.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use tilewright_runtime::{Buffer, Event, Motion, SetInfo, SetKind, Space};

use super::tables::{Column, Row, Table, time_text};
use super::{Profile, milliseconds};

const SOURCES: usize = 15;
const LARGEST_TENSORS: usize = 10;
const MAX_OPERATIONS: usize = 2000;
/// Browsers are slow with more shapes than this, so a longer timeline is cut off.
const MAX_SHAPES: usize = 30_000;
const MAX_TILES: usize = 256;
const ROW_HEIGHT: usize = 16;

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn table_html(table: &Table) -> String {
    if table.rows.is_empty() {
        return String::new();
    }
    let cell = |tag: &str, text: &str, column: &Column| {
        format!("<{tag}{}>{}</{tag}>", if column.is_number { " class=number" } else { "" }, escaped(text))
    };
    let headings: String = table.columns.iter().map(|column| cell("th", column.heading, column)).collect();
    let row = |row: &Row| {
        let cells: String =
            row.cells.iter().zip(&table.columns).map(|(text, column)| cell("td", text, column)).collect();
        format!("<tr{}>{cells}</tr>\n", if row.is_detail { " class=detail" } else { "" })
    };
    format!("<table><tr>{headings}</tr>\n{}</table>", table.rows.iter().map(row).collect::<String>())
}

/// The lifetime of a buffer: the first and the last phase that use it.
struct Lifetime<'a> {
    buffer: &'a Buffer,
    first: usize,
    last: usize,
}

fn rectangle(class: &str, [x, y, width, height]: [f64; 4], title: &str) -> String {
    format!(
        "<rect class={class} x={x:.4} y={y:.4} width={width:.4} height={height:.4}><title>{}</title></rect>\n",
        escaped(title)
    )
}

impl Profile {
    /// One page with the totals, a timeline of each tile in the last run, the memory plan, and the operations.
    pub fn html(&self) -> String {
        [
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>".into(),
            "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">"
                .into(),
            format!(
                "<title>Tilewright profile</title><style>{}</style><h1>Tilewright profile</h1>",
                include_str!("page.css")
            ),
            format!("<p>{}</p>", self.headline()),
            table_html(&self.labels_table()),
            "<h2>Where the time goes</h2><p>An operation's time includes its share of the waiting at barriers. \
             Hoisted work is repeated only after a variable changes.</p>"
                .into(),
            table_html(&self.kinds_table(usize::MAX)),
            table_html(&self.sources_table(SOURCES)),
            table_html(&self.copies_table(usize::MAX)),
            table_html(&self.steps_table()),
            format!("<h2>Timeline</h2>{}", self.timeline().unwrap_or_else(|| "<p>Nothing has run.</p>".into())),
            format!("<h2>Memory plan</h2>{}", self.memory_plan()),
            format!("<h2>Operations</h2>{}</html>", table_html(&self.operations_table(MAX_OPERATIONS))),
        ]
        .join("\n")
    }

    fn timeline(&self) -> Option<String> {
        let executable = &self.code.executable;
        let [programs, _, phases] = &self.timings.spans;
        let Event { index: program, times: [start, end], .. } = *programs.last()?;
        let mut phases: Vec<&Event> = phases.iter().filter(|event| event.times[0] >= start).collect();
        let mut vertices: Vec<&Event> = self
            .timings
            .threads
            .iter()
            .flatten()
            .filter(|event| event.times[0] >= start && event.tile < MAX_TILES)
            .collect();
        vertices.sort_by_key(|event| event.times);
        let end = vertices.get(MAX_SHAPES / 2).map_or(end, |event| event.times[0]).max(start + Duration::from_nanos(1));
        [&mut phases, &mut vertices].into_iter().for_each(|events| events.retain(|event| event.times[0] < end));

        let bar = |class: &str, tile: usize, times: [Duration; 2], title: &str| {
            let [from, to] = times.map(|time| 1000.0 * (time - start).div_duration_f64(end - start));
            rectangle(class, [from, tile as f64 + 0.1, to - from, 0.8], title)
        };
        let mut shapes = String::new();
        for &Event { index, times, .. } in phases {
            let tiles = executable.phases[index].tiles.iter().filter(|work| work.tile < MAX_TILES);
            shapes.extend(tiles.map(|work| bar("waiting", work.tile, times, &format!("waiting in phase {index}"))));
        }
        for &Event { index, tile, times } in vertices {
            let set = &executable.sets[index];
            let SetInfo { step, name, shapes: operands, location, .. } = set;
            let reason = set.copy_reason.as_ref().map(|reason| format!("\n{reason}")).unwrap_or_default();
            let microseconds = 1e3 * milliseconds(times[1] - times[0]);
            let title = format!("{step}: {name} {operands}{reason}\n{location}\n{microseconds:.1} µs");
            shapes += &bar(if set.kind == SetKind::Compute { "compute" } else { "exchange" }, tile, times, &title);
        }
        let tiles = executable.tiles.min(MAX_TILES);
        let names: String = (0..tiles).map(|tile| format!("tile {tile}\n")).collect();
        let ticks: String =
            (0..=8).map(|tick| format!("<span>{} ms</span>", time_text((end - start) * tick / 8))).collect();
        let zoom = |factor: usize| {
            format!(
                "<input type=radio name=zoom id=zoom{factor}{}><label for=zoom{factor}>{factor}×</label>",
                if factor == 1 { " checked" } else { "" }
            )
        };
        Some(format!(
            "<p>The last run of <b>{}</b>. A tile waits for its thread, and then for the end of the phase.\
             <span class='key compute'></span>compute<span class='key exchange'></span>exchange<span class='key waiting'></span>waiting</p>\
             <div>Zoom {}<div class=chart><div class=names>{names}</div><div class=scroll><div class=wide>\
             <svg viewBox='0 0 1000 {tiles}' height={} preserveAspectRatio=none>{shapes}</svg><div class=axis>{ticks}</div></div></div></div></div>",
            escaped(&executable.programs[program].name),
            [1, 8, 64].map(zoom).concat(),
            tiles * ROW_HEIGHT,
        ))
    }

    fn memory_plan(&self) -> String {
        let executable = &self.code.executable;
        let mut by_buffer = BTreeMap::new();
        for (index, phase) in executable.phases.iter().enumerate() {
            for operand in phase.tiles.iter().flat_map(|work| &work.vertices).flat_map(|vertex| &vertex.operands) {
                let id = operand.region.buffer.0;
                let unseen = Lifetime { buffer: &executable.buffers[id], first: index, last: index };
                by_buffer.entry(id).or_insert(unseen).last = index;
            }
        }
        let is_drawn =
            |buffer: &Buffer| buffer.space == Space::Shared && buffer.motion == Motion::Still && buffer.bytes > 0;
        let mut lifetimes: Vec<Lifetime<'_>> = by_buffer.into_values().filter(|life| is_drawn(life.buffer)).collect();
        lifetimes.sort_by_key(|life| Reverse(life.buffer.bytes));

        let bytes = executable.shared_bytes;
        let phases = executable.phases.len();
        let shape = |&Lifetime { buffer, first, last }: &Lifetime<'_>| {
            let [top, height] =
                [bytes - buffer.offset - buffer.bytes, buffer.bytes].map(|size| 1000.0 * size as f64 / bytes as f64);
            let title = format!("{}\n{} bytes", buffer.name, buffer.bytes);
            rectangle("buffer", [first as f64, top, (last + 1 - first) as f64, height], &title)
        };
        let mut largest = Table::new(&["bytes"], &["phases", "largest tensors"]);
        for Lifetime { buffer, first, last } in lifetimes.iter().take(LARGEST_TENSORS) {
            largest.push(vec![buffer.bytes.to_string(), format!("{first} to {last}"), buffer.name.clone()]);
        }
        format!(
            "<p>{bytes} bytes of tensors, by address and by the phases that use them. Each thread also has {} bytes of scratch.</p>\
             <div class=chart><div class=ends><span>{bytes} bytes</span><span>0</span></div><div class=scroll>\
             <svg viewBox='0 0 {phases} 1000' height=320 preserveAspectRatio=none>{}</svg>\
             <div class=axis><span>phase 0</span><span>{phases} phases</span></div></div></div>{}",
            executable.local_bytes,
            lifetimes.iter().take(MAX_SHAPES).map(shape).collect::<String>(),
            table_html(&largest),
        )
    }
}
