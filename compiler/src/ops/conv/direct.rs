//! The forward pass and the input's gradient: each pixel is a row, and each tap adds a segment to its sum.

use tilewright_codelets::gemm::{Job, Product, Segment};
use tilewright_codelets::pack::Piece;
use tilewright_codelets::rows::{Class, Run};
use tilewright_runtime::{DType, Result, SetKind};

use super::{Conv, Geometry, Pass, channels_last};
use crate::graph::Node;
use crate::lower::{Arithmetic, Columns, Lowering, Sink, Strided, Workload, read, stage_flat, write};
use crate::machine::blocks;
use crate::ops::Operator;

pub(super) fn lower(
    conv: &Conv,
    node: &Node,
    [mut source, weights]: [Strided; 2],
    lowering: &mut Lowering<'_>,
) -> Result {
    let (shape, machine, rank) = (&*conv.shape, lowering.machine, source.shape.len());
    let (geometry, summed, produced) = match conv.pass {
        Pass::Forward => (Geometry::forward(&shape.axes), shape.input_channels, shape.output_channels),
        _ => (Geometry::backward(&shape.axes), shape.output_channels, shape.input_channels),
    };
    let arithmetic = Arithmetic::new(machine.target, conv.round, summed);
    let terms = arithmetic.terms_per_word();
    if arithmetic.pairs && (source.dtype != conv.round || !source.offset.is_multiple_of(terms)) {
        source = lowering.copy(&source, &channels_last(rank), conv.round);
    }
    let (columns, product) = match shape.is_depthwise() {
        true => (Columns::new(machine.target, 1, shape.groups), Product::Lanewise),
        false => (Columns::new(machine.target, shape.groups, produced), arithmetic.product()),
    };
    let (tap_words, pixel_words) = (summed / terms, shape.groups * summed / terms);
    let result = shape.result(conv.pass);
    let source_pixels = shape.pixels(conv.pass.operands()[0]);
    let workload = Workload {
        rows: [&result[..1], &result[2..]].concat(),
        columns,
        depth: shape.pixels(Pass::Weights) * tap_words,
        terms: (geometry.mean_taps() * tap_words as f64) as usize,
        row_words: (pixel_words * source_pixels).div_ceil(shape.pixels(conv.pass)),
        product,
    };
    let tiling = workload.plan(&machine);
    let packed = pack_weights(conv, &weights, arithmetic, &workload, lowering);
    let panel_pitch = workload.depth * columns.width;

    let sink = Sink::new(lowering, node, &channels_last(rank));
    let (sums, staged, mut task) =
        (lowering.scratch(), lowering.scratch(), lowering.task(conv.name(), SetKind::Compute));
    for part in tiling.parts(&workload, &machine) {
        for rows in blocks(part.rows, tiling.vertex_rows) {
            let (classes, pixels) = geometry.classes(&rows);
            let elements = pixels.start * pixel_words * terms..pixels.end * pixel_words * terms;
            let a = match arithmetic.reads_in_place(source.dtype) {
                true => source.rows(&elements, 1),
                false => stage_flat(&mut task, part.tile, &source, &elements, conv.round, staged),
            };
            for panels in blocks(part.panels.clone(), tiling.vertex_panels) {
                let list = columns.list(&panels, |panel| {
                    let a = if shape.is_depthwise() { panel * columns.width } else { columns.group(panel) * tap_words };
                    [a, (panel - panels.start) * panel_pitch]
                });
                let job = |class: &Class| {
                    let segments = segments(class, [tap_words, pixel_words], columns.width);
                    Job::new(in_words(&class.runs, pixel_words), &segments, list.clone(), tiling.block_depth)
                };
                let kernel = tiling.kernel(classes.iter().map(job).collect(), product, columns, sink.finish.clone());
                let operands = sink.operands(&rows, &columns.of(&panels));
                task.multiply(part.tile, kernel, sums, [a, packed.rows(&panels, panel_pitch)], operands);
            }
        }
    }
    sink.close(lowering, task)
}

fn in_words(runs: &[Run], pixel_words: usize) -> Vec<Run> {
    let words = pixel_words as isize;
    runs.iter().map(|run| Run { source: run.source * words, source_step: run.source_step * words, ..*run }).collect()
}

/// A segment for each tap, or for each row of taps that follow one another, which matters with few channels.
fn segments(class: &Class, [tap_words, pixel_words]: [usize; 2], width: usize) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for tap in &class.taps {
        let (a, b) = (tap.offset * pixel_words as isize, tap.index * tap_words * width);
        match segments.last_mut().filter(|last| last.b + last.length * width == b) {
            Some(last) if last.length == 1 => (last.a_step, last.length) = (a - last.a, 2),
            Some(last) if last.a + last.length as isize * last.a_step == a => last.length += tap_words,
            _ => segments.push(Segment { a, a_step: 1, b, b_step: width, length: tap_words }),
        }
    }
    segments
}

/// Packs weights that are dense as `[taps, input channels, output channels]` into panels of `[taps, terms, width]`.
fn pack_weights(
    conv: &Conv,
    weights: &Strided,
    arithmetic: Arithmetic,
    workload: &Workload,
    lowering: &mut Lowering<'_>,
) -> Strided {
    let (shape, &Workload { columns, depth, .. }) = (&*conv.shape, workload);
    let (row, pitch) = (shape.groups * shape.output_channels, depth * columns.width);
    let packed = lowering.temporary("packed weights", DType::F32, &[columns.panels(), pitch]);
    let is_transposed = conv.pass == Pass::Input && !shape.is_depthwise();
    let (matrices, steps) = if is_transposed { (shape.pixels(Pass::Weights), [1, row]) } else { (1, [row, 1]) };
    let mut task = lowering.task("pack".into(), SetKind::Exchange);
    for (tile, share) in lowering.machine.deal(&[columns.panels()], packed.elements() / 2) {
        let mut pieces = Vec::new();
        for panels in columns.by_group(&share) {
            let (group, own) = (columns.group(panels.start), columns.of(&panels));
            let first = group * shape.output_channels + (own.start - group * columns.per_group) * steps[1];
            pieces.extend((0..matrices).map(|tap| Piece {
                source: first + tap * shape.input_channels * row,
                target: (panels.start - share.start) * pitch + tap * pitch / matrices,
                rows: depth / matrices,
                columns: own.len(),
            }));
        }
        let kernel = arithmetic.pack(weights.dtype, steps, [columns.width, pitch], pieces);
        task.add(tile, kernel, vec![read(weights.whole()), write(packed.rows(&share, pitch))]);
    }
    lowering.push(task);
    packed
}
