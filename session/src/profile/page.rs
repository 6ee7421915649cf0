//! The profile as one HTML page, which has no script and loads nothing.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use tilewright_runtime::{Event, Motion, SetKind, Space, sorting};

use super::{Profile, milliseconds};

const COSTLIEST: usize = 30;
/// Browsers are slow beyond so many shapes, so the timeline ends there.
const MAX_SHAPES: usize = 30_000;
const MAX_TILES: usize = 256;
const ROW_HEIGHT: usize = 16;

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A heading that starts with `#` is that of a column of numbers.
fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let row = |tag: &str, cells: [String; N]| {
        let cell = |(text, heading): (&String, &str)| {
            format!("<{tag}{}>{}</{tag}>", if heading.starts_with('#') { " class=number" } else { "" }, escaped(text))
        };
        format!("<tr>{}</tr>\n", cells.iter().zip(headings).map(cell).collect::<String>())
    };
    format!(
        "<table>{}{}</table>",
        row("th", headings.map(|heading| heading.trim_start_matches('#').into())),
        rows.map(|cells| row("td", cells)).collect::<String>()
    )
}

fn rectangle(class: &str, [x, y, width, height]: [f64; 4], title: &str) -> String {
    format!(
        "<rect class={class} x={x:.4} y={y:.4} width={width:.4} height={height:.4}><title>{}</title></rect>\n",
        escaped(title)
    )
}

fn number(time: Duration) -> String {
    format!("{:.3}", milliseconds(time))
}

impl Profile {
    /// One page with a timeline of each tile in the last run, the memory plan, and the costliest operations.
    pub fn html(&self) -> String {
        let executable = &self.code.executable;
        let labels = self.labels.iter().map(|(name, count, time)| {
            [name.clone(), count.to_string(), number(*time), number(time.div_f64(*count as f64))]
        });
        let steps =
            self.steps.iter().map(|(name, times)| [name.clone(), number(times[0]), number(times[1]), number(times[2])]);
        let mut sets: Vec<_> = self.sets.iter().collect();
        sorting::sort_by_key(&mut sets, |(_, time)| Reverse(*time));
        let share = |time: Duration| format!("{:.1}%", 100.0 * time.div_duration_f64(self.total()));
        let costliest = sets
            .into_iter()
            .take(COSTLIEST)
            .map(|(set, time)| [number(*time), share(*time), set.step.clone(), set.name.clone(), set.place.clone()]);
        [
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>".into(),
            "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">"
                .into(),
            format!(
                "<title>Tilewright profile</title><style>{}</style><h1>Tilewright profile</h1>",
                include_str!("page.css")
            ),
            format!(
                "<p>{} tiles on {} threads, {}. Times of steps and operations are means over the threads.</p>",
                executable.tiles,
                self.timings.threads.len(),
                executable.target.isa
            ),
            table(["Program or label", "#Runs", "#Total, ms", "#Mean, ms"], labels),
            table(["Step", "#Compute, ms", "#Exchange, ms", "#Waiting, ms"], steps),
            format!("<h2>Timeline</h2>{}", self.timeline().unwrap_or_else(|| "<p>Nothing has run.</p>".into())),
            format!(
                "<h2>Costliest operations</h2>{}",
                table(["#ms", "#Share", "Step", "Operation", "Source"], costliest)
            ),
            format!("<h2>Memory plan</h2>{}</html>", self.memory_plan()),
        ]
        .join("\n")
    }

    fn timeline(&self) -> Option<String> {
        let (executable, [programs, _, phases]) = (&self.code.executable, &self.timings.spans);
        let Event { index: program, times: [start, end], .. } = *programs.last()?;
        let mut phases: Vec<&Event> = phases.iter().filter(|event| event.times[0] >= start).collect();
        let mut vertices: Vec<&Event> = self
            .timings
            .threads
            .iter()
            .flatten()
            .filter(|event| event.times[0] >= start && event.tile < MAX_TILES)
            .collect();
        sorting::sort_by_key(&mut vertices, |event| event.times);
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
            let title =
                format!("{}: {}\n{}\n{:.1} µs", set.step, set.name, set.place, 1e3 * milliseconds(times[1] - times[0]));
            shapes += &bar(if set.kind == SetKind::Compute { "compute" } else { "exchange" }, tile, times, &title);
        }
        let tiles = executable.tiles.min(MAX_TILES);
        let names: String = (0..tiles).map(|tile| format!("tile {tile}\n")).collect();
        let ticks: String =
            (0..=8).map(|tick| format!("<span>{} ms</span>", number((end - start) * tick / 8))).collect();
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
        let (executable, mut lives) = (&self.code.executable, HashMap::new());
        for (index, phase) in executable.phases.iter().enumerate() {
            let operands = phase.tiles.iter().flat_map(|work| &work.vertices).flat_map(|vertex| &vertex.operands);
            operands.for_each(|operand| lives.entry(operand.region.buffer).or_insert([index; 2])[1] = index);
        }
        let mut buffers: Vec<_> =
            sorting::sorted_entries(lives).into_iter().map(|(id, life)| (&executable.buffers[id.0], life)).collect();
        buffers
            .retain(|(buffer, _)| buffer.space == Space::Shared && buffer.motion == Motion::Still && buffer.bytes > 0);
        sorting::sort_by_key(&mut buffers, |(buffer, _)| Reverse(buffer.bytes));
        let (bytes, phases) = (executable.shared_bytes, executable.phases.len());
        let shape = |(buffer, [first, last]): &(&tilewright_runtime::Buffer, [usize; 2])| {
            let [top, height] =
                [bytes - buffer.offset - buffer.bytes, buffer.bytes].map(|size| 1000.0 * size as f64 / bytes as f64);
            rectangle(
                "buffer",
                [*first as f64, top, (last + 1 - first) as f64, height],
                &format!("{}\n{} bytes", buffer.name, buffer.bytes),
            )
        };
        let row = |(buffer, [first, last]): &(&tilewright_runtime::Buffer, [usize; 2])| {
            [buffer.bytes.to_string(), format!("{first} to {last}"), buffer.name.clone()]
        };
        format!(
            "<p>{bytes} bytes of tensors, by address and by the phases that use them. Each thread also has {} bytes of scratch.</p>\
             <div class=chart><div class=ends><span>{bytes} bytes</span><span>0</span></div><div class=scroll>\
             <svg viewBox='0 0 {phases} 1000' height=320 preserveAspectRatio=none>{}</svg>\
             <div class=axis><span>phase 0</span><span>{phases} phases</span></div></div></div>{}",
            executable.local_bytes,
            buffers.iter().take(MAX_SHAPES).map(shape).collect::<String>(),
            table(["#Bytes", "Phases", "Largest tensors"], buffers.iter().take(10).map(row)),
        )
    }
}
