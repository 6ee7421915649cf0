//! Results do not depend on the floating-point mode of the caller, and the caller keeps its mode.
#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::hint::black_box;

use tilewright::prelude::*;

use crate::harness::every_isa;
use crate::onnx::builder::{self as onnx, INT64, floats, int, node, output};

/// Runs `work` as an audio host might: with subnormal numbers flushed to zero, and here also rounding towards zero.
fn in_foreign_mode<R>(work: impl FnOnce() -> R) -> R {
    set_foreign_mode(true);
    let result = work();
    let is_kept = flushes();
    set_foreign_mode(false);
    assert!(is_kept, "the caller has lost its mode");
    result
}

#[allow(unsafe_code)]
fn set_foreign_mode(is_foreign: bool) {
    // SAFETY: both are valid values of the register, and the tests expect the arithmetic that follows from them.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("ldmxcsr [{}]", in(reg) &(if is_foreign { 0xffc0u32 } else { 0x1f80 }));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("msr fpcr, {}", in(reg) if is_foreign { 0x1c0_0000u64 } else { 0 });
    }
}

#[inline(never)]
fn flushes() -> bool {
    black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits() == 0
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

const COUNT: usize = 1 << 16;

#[program]
fn amplify(x: Tensor![f32; { COUNT }]) -> Tensor![f32; { COUNT }] {
    x.exp() * 1e30
}

#[test]
fn every_thread_computes_in_the_default_mode() {
    let graph = Graph::new();
    let amplify = amplify(&graph);
    let x = vec![-90.0; COUNT];
    let run = |session: &mut Session| bits(session.run(&amplify, &x).unwrap());
    for options in every_isa().flat_map(|options| [options.clone().threads(1), options.threads(3)]) {
        let mut session = graph.compile_with(&options).unwrap();
        let expected = run(&mut session);
        let relative = f64::from(f32::from_bits(expected[0])) / ((-90f64).exp() * 1e30);
        assert!((relative - 1.0).abs() < 1e-5, "the value is {relative} times the right one");

        let mut started_there = in_foreign_mode(|| graph.compile_with(&options).unwrap());
        for _ in 0..10 {
            assert!(in_foreign_mode(|| run(&mut session)) == expected, "the caller, with {options:?}");
            assert!(run(&mut started_there) == expected, "the workers, with {options:?}");
        }
    }
}

#[test]
fn callbacks_and_failed_runs_keep_the_callers_mode() {
    let graph = Graph::new();
    let index = graph.input::<u32, Shape![1]>("index");
    let (picked, pick) = graph.fwd(|| Tensor::<f32, Shape![2]>::constant([1.0, 2.0]).gather::<0, _>(index));
    let program = graph.program("pick", repeat(2, sequence![upload(index), pick, download(picked)]));
    let mut session = graph.compile().unwrap();
    let mut seen = Vec::new();
    let mut streams = Streams::new().input(index, &[1, 7]).output_with(picked, |_| {
        seen.push(flushes());
        Ok(())
    });
    in_foreign_mode(|| session.run_with(&program, (), &mut streams).unwrap_err());
    drop(streams);
    assert_eq!(seen, [true]);
}

#[test]
fn first_weights_and_constants_do_not_depend_on_the_mode() {
    let results = || {
        let graph = Graph::new();
        let weight = graph.variable::<f32, Shape![100]>("weight", Init::normal(1.0));
        let layer: Linear<7, 5> = graph.module("layer");
        let constant = graph.constant::<f32, Shape![1]>([-90.0]).exp() * 1e30;
        let output = layer.forward(graph.constant::<f32, Shape![1, 7]>([1.0; 7]));
        let program = graph.program("constants", sequence![download(constant), download(output)]);
        let mut session = graph.compile().unwrap();
        session.run(&program, ()).unwrap();
        [
            bits(session.read(weight).unwrap()),
            bits(session.read(constant).unwrap()),
            bits(session.read(output).unwrap()),
        ]
    };
    assert_eq!(in_foreign_mode(results), results());
}

#[test]
fn a_shape_that_is_folded_does_not_depend_on_the_mode() {
    let parts = [
        floats("power", &[1], &[-90.0]),
        node("Exp", "power", "subnormal", &[]),
        node("Sign", "subnormal", "one", &[]),
        node("Cast", "one", "shape", &[int("to", INT64)]),
        node("ConstantOfShape", "shape", "y", &[]),
        output("y"),
    ];
    let compiled = in_foreign_mode(|| onnx::model(13, &parts).inference().build(&Options::new()).unwrap());
    assert_eq!(compiled.programs()[0].outputs()[0].shape(), [1]);
}

#[test]
fn weights_are_converted_in_the_default_mode() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weights.safetensors");
    let values = [0.1, 1e-40];
    let wide = Graph::new();
    let _ = wide.variable::<f64, Shape![2]>("weight", values);
    wide.compile().unwrap().save_weights(&file).unwrap();

    let graph = Graph::new();
    let weight = graph.variable::<f32, Shape![2]>("weight", Init::zeros());
    let mut session = graph.compile().unwrap();
    in_foreign_mode(|| session.load_weights(&file).unwrap());
    assert_eq!(bits(session.read(weight).unwrap()), bits(&[0.1, 1e-40]));
}
