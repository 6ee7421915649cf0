//! Pins what `cargo check` says of each mistake.

#[test]
fn mistakes_fail_at_the_users_line() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
