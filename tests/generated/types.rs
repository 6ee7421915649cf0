//! Uses the crate that `tests/suite/generated_crates.rs` writes as `types`.

use types::{ErrorKind, Model, Result, shaped};

#[test]
fn a_written_weight_is_packed_again_in_its_own_instance() -> Result {
    let [mut first, mut second] = [Model::new()?, Model::new()?];
    assert_eq!(first.scaled(&[[1.0, 2.0]])?, &[[90.0, 120.0, 150.0]]);
    first.write("factor", &[1.0f32])?;
    assert_eq!(first.scaled(&[[1.0, 2.0]])?, &[[9.0, 12.0, 15.0]]);
    first.write("weights", &[0.0f32, 1.0, 2.0, 30.0, 40.0, 50.0])?;
    assert_eq!(first.scaled(shaped(&[1.0, 2.0])?)?, &[[60.0, 81.0, 102.0]]);
    assert_eq!(second.scaled(&[[1.0, 2.0]])?, &[[90.0, 120.0, 150.0]]);
    assert_eq!(second.read::<f32>("weights")?, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    Ok(())
}

#[test]
fn mistakes_are_errors_and_leave_the_model_usable() -> Result {
    let mut model = Model::new()?;
    let messages = [
        (model.write("weight", &[1.0f32]), "no variable `weight`"),
        (model.write("weights", &[1.0f32]), "has 6 elements, but 1 were given"),
        (model.write("weights", &[1; 6]), "holds f32, and not i32"),
        (model.divide(&[1, 2, 3], 0).map(drop), "has the divisor 0"),
        (model.read_1().map(drop), "`read` needs"),
    ];
    for (outcome, part) in messages {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(part), "{error}");
    }
    assert_eq!(model.divide(&[7, -7, 1], 2)?, &[3, -3, 0]);
    model.keep(&[1.0, 2.0])?;
    assert_eq!(model.read_1()?, &[2.0, 4.0]);
    Ok(())
}
