//! Attention on the micro-kernel for pairs of bf16, against the same graph on the one for `f32`.
//!
//! The planner takes that kernel only where `dpbf16` runs at full rate. These tests say that it does, so that they run
//! on every CPU that has the instruction.

use half::bf16;
use tilewright_compiler::ops::attention::Masking;
use tilewright_compiler::ops::replica::Replication;
use tilewright_compiler::{Contents, Graph, Initial, Machine, Origin, Settings, Step, Type, run_once};
use tilewright_runtime::{Cpu, DType, Host, Result, Target};

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    queries: usize,
    keys: usize,
    key_width: usize,
    value_width: usize,
    is_causal: bool,
    /// The values from this position on are NaN.
    first_nan: usize,
}

const CASE: Case = Case {
    dtype: DType::F32,
    queries: 17,
    keys: 20,
    key_width: 16,
    value_width: 5,
    is_causal: false,
    first_nan: usize::MAX,
};

struct Downloads(Vec<Vec<f32>>);

impl Host for Downloads {
    fn upload(&mut self, _: usize, _: &mut [u8]) -> Result {
        unreachable!("all operands are constants")
    }

    fn download(&mut self, _: usize, bytes: &[u8]) -> Result {
        self.0.push(bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect());
        Ok(())
    }

    fn call(&mut self, _: usize) -> Result {
        unreachable!("the graph has no host call")
    }
}

/// This CPU, if it has `dpbf16`.
fn target(full_rate_bf16: bool) -> Option<Target> {
    Cpu::all().map(Cpu::target).find(|target| target.bf16_pairs).map(|target| Target { full_rate_bf16, ..target })
}

/// The result, and the gradients of the queries, the keys and the values.
fn run(case: Case, round: Option<DType>, target: Target) -> Result<Vec<Vec<f32>>> {
    const HEADS: usize = 2;
    let mut graph = Graph::default();
    let block = graph.open_block()?;
    let mut state = 1u32;
    let mut leaves = Vec::new();
    let mut random = |rows: usize, width: usize, first_nan: usize| {
        let element = |at: usize| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let value = if at / width % rows < first_nan { state as i32 as f32 / i32::MAX as f32 } else { f32::NAN };
            bf16::from_f32(value).to_f32().to_ne_bytes()
        };
        let bytes: Vec<u8> = (0..HEADS * rows * width).flat_map(element).collect();
        let origin = Origin::Constant(Initial::Bytes(Contents::from(bytes)));
        let leaf = graph.leaf(None, Type::new(DType::F32, &[1, HEADS, rows, width]), origin)?;
        leaves.push(leaf);
        graph.cast(leaf, case.dtype)
    };
    let q = random(case.queries, case.key_width, usize::MAX)?;
    let k = random(case.keys, case.key_width, usize::MAX)?;
    let v = random(case.keys, case.value_width, case.first_nan)?;
    let seed = random(case.queries, case.value_width, usize::MAX)?;
    let result =
        graph.attention([q, k, v], Masking { is_causal: case.is_causal, round, ..Masking::default() }, None)?;
    let gradients = graph.gradients(result, seed, &leaves[..3])?;
    let mut steps = vec![Step::Block(block)];
    for value in [result].into_iter().chain(gradients.into_iter().flatten()) {
        let value = graph.cast(value, DType::F32)?;
        let value = graph.named(value, "")?;
        steps.push(Step::Download(value, value));
    }
    graph.close_block();
    graph.add_program("attend", Step::Sequence(steps))?;

    let machine = Machine::new(target, 2, 1, false);
    let settings = Settings {
        machine,
        bytes_per_tile: None,
        skipped: Vec::new(),
        replication: Replication::ALONE,
        is_terse: false,
        finds_nan: false,
    };
    let mut downloads = Downloads(Vec::new());
    run_once(&graph, &settings, &mut downloads)?;
    Ok(downloads.0)
}

#[test]
fn values_and_gradients_agree_with_those_in_f32() -> Result {
    let Some(target) = target(true) else { return Ok(()) };
    for [queries, keys, key_width, value_width] in
        [[16, 1, 16, 1], [101, 19, 18, 33], [49, 67, 64, 70], [97, 128, 34, 64]]
    {
        for dtype in [DType::F32, DType::Bf16] {
            for is_causal in [false, true] {
                let case = Case { dtype, queries, keys, key_width, value_width, is_causal, ..CASE };
                let narrow = run(case, Some(DType::Bf16), target)?;
                let wide = run(case, None, target)?;
                assert_eq!(narrow.len(), 4);
                for (got, expected) in narrow.iter().zip(&wide) {
                    let typical = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
                    for (got, expected) in got.iter().zip(expected) {
                        let allowed = 1e-2 * (expected.abs() + typical) + 1e-6;
                        assert!((got - expected).abs() <= allowed, "{got} is not {expected} for {case:?}");
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn operands_are_rounded_only_where_that_is_faster() -> Result {
    let (Some(fast), Some(slow)) = (target(true), target(false)) else { return Ok(()) };
    let rounds = |case, target| Ok(run(case, Some(DType::Bf16), target)? != run(case, None, target)?);
    let answers: Result<Vec<bool>> =
        [(CASE, fast), (CASE, slow), (Case { queries: 1, ..CASE }, fast), (Case { key_width: 17, ..CASE }, fast)]
            .into_iter()
            .map(|(case, target)| rounds(case, target))
            .collect();
    assert_eq!(answers?, [true, false, false, false]);
    Ok(())
}

#[test]
fn a_value_that_no_query_sees_does_not_reach_the_result() -> Result {
    let Some(target) = target(true) else { return Ok(()) };
    let case = Case { is_causal: true, first_nan: CASE.queries, ..CASE };
    assert!(run(case, Some(DType::Bf16), target)?[0].iter().all(|element| element.is_finite()));
    Ok(())
}
