//! The stale-input check: a gradient is wrong if a tensor that it reads has changed since the forward step read it.
//!
//! The two steps may be in different programs, and the host may write in between, so only the session can tell. For
//! each such tensor, the compiler gives each program a table from the tensor's state before a run to that after it.

use tilewright_compiler::{InputState, ProgramInfo, Value};

struct Tracked {
    value: Value,
    state: InputState,
}

pub(super) struct StaleInputCheck(Vec<Tracked>);

impl StaleInputCheck {
    pub fn new(programs: &[ProgramInfo]) -> Self {
        // Every program lists the same tensors, in the same order.
        let tables = programs.first().map_or(&[][..], |program| &program.stale_input_checks);
        Self(tables.iter().map(|&(value, _)| Tracked { value, state: InputState::Unread }).collect())
    }

    /// Advances the states over a run. If the run could read a stale tensor, it returns that and changes nothing.
    pub fn note_run(&mut self, program: &ProgramInfo) -> Result<(), Value> {
        for (tracked, (_, next_state)) in self.0.iter().zip(&program.stale_input_checks) {
            if next_state[tracked.state as usize] == InputState::Misused {
                return Err(tracked.value);
            }
        }
        for (tracked, (_, next_state)) in self.0.iter_mut().zip(&program.stale_input_checks) {
            tracked.state = next_state[tracked.state as usize];
        }
        Ok(())
    }

    /// Notes that the host has written a variable.
    pub fn note_write(&mut self, variable: Value) {
        for tracked in self.0.iter_mut().filter(|tracked| tracked.value == variable) {
            tracked.state = tracked.state.changed();
        }
    }
}
