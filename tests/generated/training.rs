//! Uses the crate that `tests/suite/generated_crates.rs` writes as `training`.

use training::{DType, Model, Options, Result, shaped};

const LABELS: [u32; 7] = [0, 1, 2, 3, 4, 1, 3];

#[test]
fn it_learns_and_its_variables_carry_that_to_another_instance() -> Result {
    let pixels = Vec::from_iter((0..7 * 3 * 64).map(|at| ((at * at) as f32).sin()));
    let mut model = Model::new()?;
    let before = *model.predict(shaped(&pixels)?)?;
    let losses = (0..30).map(|_| model.train(shaped(&pixels)?, &LABELS)).collect::<Result<Vec<_>>>()?;
    assert!(losses[29] < losses[0] / 20.0, "{losses:?}");
    let after = *model.predict(shaped(&pixels)?)?;
    assert!(after.iter().zip(LABELS).all(|(row, label)| row[label as usize] > 0.5), "{after:?}");

    let mut other = Model::with_options(&Options::new().threads(1))?;
    assert_eq!(*other.predict(shaped(&pixels)?)?, before);
    for variable in model.variables().iter().filter(|variable| variable.dtype() == DType::F32) {
        other.write(variable.name(), &model.read::<f32>(variable.name())?)?;
    }
    assert_eq!(*other.predict(shaped(&pixels)?)?, after);
    Ok(())
}
