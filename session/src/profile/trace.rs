//! The profile in the Trace Event format, which Perfetto opens.

use serde_json::json;
use tilewright_runtime::{Event, SetKind};

use super::Profile;

impl Profile {
    /// The latest runs as JSON for Perfetto, with a track for each tile, and for the programs, labels and phases.
    pub fn trace(&self) -> String {
        let executable = &self.code.executable;
        let name = |kind: &str, process: usize, track: usize, name: &str| {
            let arguments = json!({"name": name});
            json!({"ph": "M", "name": kind, "pid": process, "tid": track, "args": arguments})
        };
        let mut events = vec![name("process_name", 1, 0, "session"), name("process_name", 2, 0, "tiles")];
        events.extend(
            ["programs", "labels", "phases"]
                .into_iter()
                .enumerate()
                .map(|(track, title)| name("thread_name", 1, track + 1, title)),
        );
        events.extend((0..executable.tiles).map(|tile| name("thread_name", 2, tile + 1, &format!("tile {tile}"))));
        let span = |[process, track]: [usize; 2], event: &Event, name: &str| {
            let [start, length] = [event.times[0], event.times[1].saturating_sub(event.times[0])]
                .map(|time| time.as_nanos() as f64 / 1e3);
            json!({"ph": "X", "name": name, "pid": process, "tid": track, "ts": start, "dur": length})
        };
        let [programs, labels, phases] = &self.timings.spans;
        events.extend(programs.iter().map(|event| span([1, 1], event, &executable.programs[event.index].name)));
        events.extend(labels.iter().map(|event| span([1, 2], event, &executable.labels[event.index])));
        events.extend(phases.iter().map(|event| span([1, 3], event, &format!("phase {}", event.index))));
        for (thread, own) in self.timings.threads.iter().enumerate() {
            events.extend(own.iter().map(|event| {
                let set = &executable.sets[event.index];
                let mut span = span([2, event.tile + 1], event, &set.name);
                span["cat"] = json!(if set.kind == SetKind::Compute { "compute" } else { "exchange" });
                span["args"] =
                    json!({"step": set.step, "shapes": set.shapes, "source": set.location, "thread": thread});
                if let Some(reason) = &set.copy_reason {
                    span["args"]["reason"] = json!(reason);
                }
                span
            }));
        }
        json!({"traceEvents": events, "displayTimeUnit": "ns"}).to_string()
    }
}
