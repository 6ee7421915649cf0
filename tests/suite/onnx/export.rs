//! Exported programs, imported again. With `EXPORT_FOLDER` set, they are kept there for ONNX Runtime to run.

use std::path::Path;

use safetensors::{Dtype, tensor::TensorView};
use tilewright::onnx::{self, Model};
use tilewright::prelude::*;

use super::builder::{finish, write};
use super::training::recorded;
use crate::harness::{Any, assert_close, assert_mentions, widen};
use crate::reference::Random;

#[track_caller]
pub fn check(name: &str, shape: &[usize], build: impl FnOnce(&Graph, Any<f32>) -> Any<f32>) {
    let graph = Graph::new();
    let data = Random(7).floats(shape.iter().product());
    let x = graph.input_with_shape("x", shape);
    let (y, step) = graph.fwd(|| build(&graph, x).named("y"));
    let program = graph.program(name, sequence![upload(x), step, download(y)]);
    let mut session = graph.compile().unwrap();
    session.write(x, &data).unwrap();
    session.run(&program, ()).unwrap();
    let expected = widen(session.read(y).unwrap());
    let exported = onnx::export(&mut session, &program).unwrap();

    let mut again = Model::from_bytes(exported.to_bytes().unwrap())
        .unwrap()
        .inference()
        .build(&Options::new())
        .unwrap()
        .start()
        .unwrap();
    write(&mut again, "x", &data);
    assert_close(name, &widen(&finish::<f32>(&mut again).unwrap()), &expected, 2e-5);
    keep(name, &exported, shape, &data);
}

/// Saves a model with its input `x`, if there is a folder for that.
pub fn keep(name: &str, exported: &Model, shape: &[usize], data: &[f32]) {
    if let Some(folder) = std::env::var_os("EXPORT_FOLDER") {
        let path = Path::new(&folder).join(name);
        let bytes = Vec::from_iter(data.iter().flat_map(|value| value.to_le_bytes()));
        exported.save(path.with_extension("onnx")).unwrap();
        let inputs = [("x", TensorView::new(Dtype::F32, shape.into(), &bytes).unwrap())];
        std::fs::write(path.with_extension("inputs.safetensors"), safetensors::serialize(inputs, None).unwrap())
            .unwrap();
    }
}

#[codelet]
fn mixed(x: f32) -> f32 {
    let soft = if x > 20.0 || x.is_nan() { x } else { x * x.exp().ln_1p().tanh() };
    soft + (x.abs() + 1.0).log2().powf(1.5)
        + x.sin().max(x.cos()).min(0.9)
        + (x * 1e-3).ln_1p() * 1e3
        + x.atan().mul_add(x.erf(), x.floor())
}

#[test]
fn positions_from_tensors() {
    let at = |position: u32| Tensor::<u32, ()>::constant([position]);
    check("live_slices", &[3, 7], |_, x| x.with_slice_at::<1>(at(4), x.slice_at::<1, Const<2>>(at(1)) * 2.0));
    check("live_attention", &[2, 4, 6, 10], |_, x| {
        let x: Tensor![f32; 2, 4, 6, 10] = x.fit();
        let turned =
            tilewright::layers::Rotary::new(x.at::<1>(0).at::<2>(0).positions::<1>(), &[1.0, 0.1, 0.01]).apply(x);
        let attention = Attention::new().causal().window(3).starting_at(Tensor::<u32, Shape![2]>::constant([3, 0]));
        attention
            .key_lengths(at(5))
            .apply_grouped(turned.slice::<2, 3>(0), turned.slice::<1, 2>(0), x.slice::<1, 2>(2))
            .fit()
    });
}

#[test]
fn codelets_and_element_operations() {
    check("codelet", &[3, 37], |_, x| mixed(x) + x.gelu() + x.full_like(2.0));
    check("narrow", &[50], |_, x| {
        x.cast::<bf16>().cast::<f32>() + x.cast::<f16>().cast::<f32>() + (x * 300.0).cast::<u8>().cast::<f32>()
    });
    check("reductions", &[4, 6], |_, x| {
        let x: Tensor![f32; 4, 6] = x.fit();
        let labels = x.argmax::<1>();
        (x.softmax::<0>().sum::<1>()
            + x.max::<1>()
            + x.transpose().gather::<0, _>(labels).mean::<0>()
            + x.log_softmax::<1>().cross_entropy(labels))
        .fit()
    });
}

#[test]
fn resizing_padding_and_sums() {
    use tilewright::Interpolation::{Area, Linear, LinearAligned, Nearest};
    use tilewright::layers::PaddingMode::{Circular, Reflect, Replicate};
    check("resizing", &[2, 3, 5, 7], |_, x| {
        [Nearest, Linear, LinearAligned, Area]
            .map(|interpolation| x.resize_to(&[8, 3], interpolation))
            .into_iter()
            .fold(x.adaptive_max_pool_to(&[8, 3]), |sum, y| sum + y)
    });
    check("padding_modes", &[2, 3, 5, 7], |graph, x| {
        let conv = |mode| graph.add(&format!("{mode:?}"), Conv2d::<3, 3, 3>::new().padding_mode(mode));
        [Reflect, Replicate, Circular].into_iter().fold(x, |x, mode| conv(mode).forward_any(x))
    });
    check("sums", &[4, 3, 40], |graph, x| {
        let power = tilewright::signal::Stft::new(6, 4).power(x.at::<0>(0).fit::<Shape![3, 40]>());
        let norm = graph.module::<BatchNorm<3>>("norm");
        let y = norm.forward_any(x.cumsum::<2>().tril(9), Mode::Infer);
        // The gradient of the norm's gain is a sum for each channel.
        y + power.logsumexp_all() + y.backward_with(x, &norm).of(norm.weight()).mean_all()
    });
}

#[test]
fn convolutions_and_norms() {
    check("layers", &[2, 3, 8, 8], |graph, x| {
        let (conv, norm, up): (Conv2d<3, 4, 3, Stride<2>>, BatchNorm<4>, ConvTranspose2d<4, 6, 3, Stride<2>>) =
            graph.module("net");
        let y = up.forward(norm.forward(conv.forward(x.fit::<Shape![2, 3, 8, 8]>()), Mode::Infer).relu());
        graph.module::<GroupNorm<2, 6>>("groups").forward(y.max_pool_with::<3, 2, 1>()).fit()
    });
    check("windows", &[1, 2, 9, 7], |graph, x| {
        let windows = [
            Window::new().input_dilation(2).flip_kernel(true).stride(3),
            Window::new().flip_input(true).kernel_dilation(2).output_padding(1, 2),
        ];
        Convolution::new(windows).forward(x, graph.variable_with_shape::<f32>("w", &[3, 2, 2, 3], Init::uniform(1.0)))
    });
}

#[test]
fn attention_and_recurrences() {
    check("attention", &[2, 5, 12], |graph, x| {
        let (first, attention, second): (LayerNorm<12>, MultiHeadAttention<12, 3>, RmsNorm<12>) = graph.module("net");
        second.forward(attention.forward(first.forward(x.fit::<Shape![2, 5, 12]>()), &Attention::new().causal())).fit()
    });
    check("scan", &[6, 3, 4], |graph, x| {
        let x = x.fit::<Shape![6, 3, 4]>();
        let lengths = graph.constant::<u32, Shape![3]>([6, 1, 4]);
        let weights: Tensor![f32; 4, 4] = graph.variable("w", Init::uniform(1.0));
        let (_, all) = Scan::new().reversed().lengths(lengths).run(<Tensor![f32; 3, 4]>::zeros(), x, |state, step| {
            let next = (state.matmul(weights) + step).tanh();
            (next, next)
        });
        all.fit()
    });
}

#[test]
fn imported_networks() {
    for name in ["vision", "text", "elements", "recurrent"] {
        let (model, tensor) = recorded(name);
        check(name, &tensor("input").unwrap().0, |graph, x| graph.add("", model.network().unwrap()).forward(x));
    }
}

#[codelet]
fn reverse(row: &[f32], result: &mut [f32]) {
    result.iter_mut().zip(row.iter().rev()).for_each(|(target, value)| *target = *value);
}

#[program]
fn reversed(x: Tensor![f32; 2, 3]) -> Tensor![f32; 2, 3] {
    reverse::rows(x)
}

#[program]
fn counted(count: &Tensor![f32]) -> Tensor![f32] {
    count.assign(*count + 1.0);
    *count * 2.0
}

#[test]
fn what_onnx_cannot_say_is_refused_by_name() {
    let graph = Graph::new();
    let reversed = reversed(&graph);
    let counted = counted(&graph, &graph.variable("count", [0.0]));
    let mut session = graph.compile().unwrap();
    assert_mentions(&onnx::export(&mut session, &reversed).unwrap_err().to_string(), &["reverse at", "export.rs"]);
    assert_mentions(&onnx::export(&mut session, &counted).unwrap_err().to_string(), &["`count`", "assigns"]);
}
