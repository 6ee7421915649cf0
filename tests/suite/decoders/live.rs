//! Slices and rotary embeddings at positions that come from tensors.

use tilewright::layers::{Rotary, rotary_frequencies};
use tilewright::prelude::*;
use tilewright::shape::AnyDim;

use crate::harness::{assert_mentions, check_floats, compile_error, ramp};
use crate::reference::{Array, with};

fn start(position: i16) -> Tensor![i16] {
    Tensor::constant([position])
}

#[test]
fn slices_have_their_values_and_gradients() {
    macro_rules! each {
        ($($axis:literal)*) => {$({
            let part = with(&[5, 7, 19], $axis, 3);
            check_floats!(&[&[5, 7, 19]], |x| x[0].slice_at::<$axis, Const<3>>(start(2)), |x| {
                Array::from_fn(&part, |at| x[0].at(&with(at, $axis, at[$axis] + 2)))
            });
            check_floats!(&[&[19, 7, 5], &part], |x| x[0].permute::<AnyShape>(&[2, 1, 0]).with_slice_at::<$axis>(start(1), x[1]), |x| {
                Array::from_fn(&[5, 7, 19], |at| match at[$axis] {
                    own @ 1..4 => x[1].at(&with(at, $axis, own - 1)),
                    _ => x[0].at(&[at[2], at[1], at[0]]),
                })
            });
        })*};
    }
    each!(0 1 2);
}

#[test]
fn a_variable_is_written_in_place_and_only_if_the_slice_fits() -> Result {
    #[program]
    fn write(
        log: &Tensor![f32; 2, 4],
        count: &Tensor![i64],
        at: Tensor![i64],
        part: Tensor![f32; 2, 2],
    ) -> Tensor![f32; 2, 1] {
        log.assign(log.with_slice_at::<1>(at, part));
        count.assign(*count + 1);
        log.slice_at::<1, _>(at)
    }
    let graph = Graph::new();
    let (log, count) = (graph.state("log", ramp(8)), graph.state("count", Init::zeros()));
    let write = write(&graph, &log, &count);
    let mut session = graph.compile()?;
    assert!(session.compiled().rewrites().any(|(rule, _)| rule == "slice in place"));
    assert_eq!(session.run(&write, (2, [-1.0, -2.0, -3.0, -4.0]))?, [-1.0, -3.0]);
    for at in [3, -1, i64::MAX] {
        let error = session.run(&write, (at, [0.0; 4])).unwrap_err().to_string();
        assert_mentions(&error, &[&format!("2 positions from {at} on"), "axis of 4", "live.rs"]);
    }
    assert_eq!(session.read(log)?, [1.0, 2.0, -1.0, -2.0, 5.0, 6.0, -3.0, -4.0]);
    assert_eq!(session.read(count)?, 1);

    let error = compile_error(|g| _ = g.input::<f32, Shape![2]>("x").slice_at::<0, Const<3>>(g.input::<u8, ()>("at")));
    assert_mentions(&error, &["3 positions", "[2]"]);
    Ok(())
}

#[test]
fn heads_turn_by_their_positions() {
    const POSITIONS: [u32; 6] = [0, 1, 2, 9, 40, 7];
    for (width, turned) in [(2, 2), (38, 38), (11, 6)] {
        let frequencies = rotary_frequencies(turned, 100.0);
        let rotary = || Rotary::new(Tensor::<u32, Shape![2, 3]>::constant(POSITIONS), &frequencies);
        check_floats!(&[&[2, 5, 3, width]], |x| rotary().apply::<_, AnyDim, AnyDim>(x[0].fit()), |x| {
            Array::from_fn(&x[0].shape, |at| {
                let (pair, half) = (at[3] % (turned / 2), turned / 2);
                let angle = f64::from(POSITIONS[3 * at[0] + at[2]]) * 100f64.powf(-(pair as f64) / half as f64);
                let [first, second] = [pair, pair + half].map(|column| x[0].at(&with(at, 3, column)));
                match at[3] / half {
                    0 => first * angle.cos() - second * angle.sin(),
                    1 => second * angle.cos() + first * angle.sin(),
                    _ => x[0].at(at),
                }
            })
        });
    }
    let error = compile_error(|g| {
        _ = Rotary::new(g.input::<u32, Shape![1, 1]>("at"), &[1.0, 0.5]).apply(g.input::<f32, Shape![1, 1, 1, 3]>("x"));
    });
    assert_mentions(&error, &["2 frequencies", "a head has 3"]);
}
