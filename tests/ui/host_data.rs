use tilewright::prelude::*;

fn feed(session: &mut Session, program: &Program<Tensor![u32; 2], ()>) -> Result {
    session.run(program, [1.0f32, 2.0])
}

fn main() {}
