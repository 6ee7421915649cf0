//! Runs a verified executable on the calling thread and its workers.

mod barrier;
mod clocks;
mod schedule;
mod team;

use std::{
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

pub use clocks::{Event, Timings};
use team::{RemoteArena, Team};

use crate::memory::{Memory, copy_sparsely};
use crate::remote_file::RemoteFile;
use crate::{BufferId, Error, Executable, Result, Space, Step, verify};

/// The other end of a program's uploads and downloads.
pub trait Host {
    /// Fills `bytes` with the next data of `stream`.
    fn upload(&mut self, stream: usize, bytes: &mut [u8]) -> Result;
    /// Takes the next data of `stream`.
    fn download(&mut self, stream: usize, bytes: &[u8]) -> Result;
    /// Calls a function, whose arguments have been downloaded and whose results will be uploaded.
    fn call(&mut self, function: usize) -> Result;

    /// Starts a collective on a copy of `bytes`.
    fn start(&mut self, collective: usize, _bytes: &[u8]) -> Result {
        crate::fail!(Internal, "collective {collective} has no replicas");
    }

    /// Waits for a collective, and fills `bytes` with its result.
    fn finish(&mut self, collective: usize, _bytes: &mut [u8]) -> Result {
        self.start(collective, &[])
    }
}

/// An executable with its memory and threads.
pub struct Engine {
    team: Arc<Team>,
    workers: Vec<JoinHandle<()>>,
}

impl Engine {
    /// Verifies `executable`, maps its memory and starts the workers. The caller counts as one of `threads`.
    ///
    /// `file` gives the file that holds a remote arena, by its name. Any other is in host memory.
    pub fn new<'a>(
        executable: Arc<Executable>,
        threads: usize,
        timed: bool,
        file: impl Fn(&str) -> Option<&'a Path>,
    ) -> Result<Self> {
        let cpu = verify(&executable)?;
        let widest_phase = executable.phases.iter().map(|phase| phase.tiles.len()).max().unwrap_or(0);
        let threads = threads.min(widest_phase).max(1);
        let mut team = Team::new(executable.clone(), cpu, threads, timed)?;
        for (name, bytes) in &executable.remote {
            team.remote.push(match file(name) {
                Some(path) => RemoteArena::File(RemoteFile::open(path, *bytes).map_err(|error| {
                    Error::from(error).about(format_args!("cannot open {} for `{name}`", path.display()))
                })?),
                None => RemoteArena::Memory(Memory::zeroed(*bytes)?),
            });
        }
        let mut engine = Self { team: Arc::new(team), workers: Vec::new() };
        for index in 1..threads {
            let team = Arc::clone(&engine.team);
            engine
                .workers
                .push(thread::Builder::new().name(format!("tilewright-{index}")).spawn(move || team.serve(index))?);
        }
        engine.team.wait_for_workers();
        Ok(engine)
    }

    /// What it runs.
    pub fn executable(&self) -> &Executable {
        &self.team.executable
    }

    /// The threads in use, which are never more than a phase has tiles.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Whether a buffer is in a file. Only [`read`](Self::read) and [`write`](Self::write) reach such a buffer.
    pub fn is_in_file(&self, buffer: BufferId) -> bool {
        self.team.file(self.executable().buffers[buffer.0].space).is_some()
    }

    /// Whether a buffer is in a file that had contents before.
    pub fn is_kept(&self, buffer: BufferId) -> bool {
        self.team.file(self.executable().buffers[buffer.0].space).is_some_and(|file| file.is_kept)
    }

    /// Asks for huge pages for a remote buffer in memory, which is worthwhile if it is written densely.
    pub fn prefer_huge_pages(&self, buffer: BufferId) {
        if let Space::Remote(index) = self.executable().buffers[buffer.0].space
            && let RemoteArena::Memory(memory) = &self.team.remote[index]
        {
            memory.prefer_huge_pages();
        }
    }

    /// The contents of a shared buffer, or of a remote one in memory, between runs.
    pub fn buffer(&mut self, buffer: BufferId) -> &mut [u8] {
        // SAFETY: `&mut self` shows that no run is under way, and that no other such slice is alive.
        unsafe { self.shared_bytes(buffer) }
    }

    /// Fills `target` with the bytes from `start` on of a shared or remote buffer.
    pub fn read(&mut self, buffer: BufferId, start: usize, target: &mut [u8]) -> Result {
        if let Some((file, offset)) = self.in_file(buffer, start, target.len()) {
            return file.read(offset, target);
        }
        target.copy_from_slice(&self.buffer(buffer)[start..][..target.len()]);
        Ok(())
    }

    /// Replaces the bytes from `start` on of a shared or remote buffer.
    pub fn write(&mut self, buffer: BufferId, start: usize, source: &[u8]) -> Result {
        if let Some((file, offset)) = self.in_file(buffer, start, source.len()) {
            return file.write(offset, source);
        }
        copy_sparsely(source, &mut self.buffer(buffer)[start..][..source.len()]);
        Ok(())
    }

    /// The file that holds a buffer, if one does, and where some bytes of the buffer start in it.
    fn in_file(&self, buffer: BufferId, start: usize, bytes: usize) -> Option<(&RemoteFile, usize)> {
        let buffer = &self.executable().buffers[buffer.0];
        assert!(start.saturating_add(bytes) <= buffer.bytes);
        Some((self.team.file(buffer.space)?, buffer.offset + start))
    }

    /// # Safety
    /// No phase may run, and no other slice of the arena may be in use, while the result is.
    #[allow(clippy::mut_from_ref)]
    unsafe fn shared_bytes(&self, buffer: BufferId) -> &mut [u8] {
        let buffer = &self.executable().buffers[buffer.0];
        assert_ne!(buffer.space, Space::Local);
        // SAFETY: the verifier found the buffer inside the arena, and the caller rules out other uses.
        unsafe { std::slice::from_raw_parts_mut(self.team.at(buffer.space, 0, buffer.offset), buffer.bytes) }
    }

    /// Runs the program of this index. After an error, later phases have not run.
    pub fn run(&mut self, program: usize, host: &mut dyn Host) -> Result {
        let start = self.team.clocks.as_ref().inspect(|clocks| clocks.make_room()).map(|clocks| (clocks, clocks.now()));
        let outcome = self.walk(&self.executable().programs[program].body, 0, host);
        if let Some((clocks, start)) = start {
            clocks.note(clocks::PROGRAMS, program, 0, start);
        }
        outcome
    }

    /// `iteration` is the counter of the innermost loop.
    fn walk(&self, step: &Step, iteration: usize, host: &mut dyn Host) -> Result {
        // SAFETY: `run` holds the engine exclusively, and no phase runs between steps.
        let is_true = |test: &BufferId| unsafe { self.shared_bytes(*test) }[0] != 0;
        let collectives = &self.executable().collectives;
        match step {
            Step::Sequence(steps) => steps.iter().try_for_each(|step| self.walk(step, iteration, host)),
            Step::Repeat(count, body) => (0..*count).try_for_each(|_| self.walk(body, iteration, host)),
            Step::If(test, steps) => self.walk(&steps[usize::from(!is_true(test))], iteration, host),
            Step::While(test, steps) => {
                while self.walk(&steps[0], iteration, host).map(|()| is_true(test))? {
                    self.walk(&steps[1], iteration, host)?;
                }
                Ok(())
            }
            Step::Labelled(label, body) => {
                let start = self.team.clocks.as_ref().map(|clocks| (clocks, clocks.now()));
                self.walk(body, iteration, host)?;
                if let Some((clocks, start)) = start {
                    clocks.end_label(*label, start);
                }
                Ok(())
            }
            Step::Call(function) => host.call(*function),
            Step::Loop(count, body) => match &**body {
                // SAFETY: `run` holds the engine exclusively, so this is the only caller and no slice is alive.
                Step::Phases(phases) => unsafe { self.team.run_phases(phases, 0..*count) },
                _ => (0..*count).try_for_each(|iteration| self.walk(body, iteration, host)),
            },
            // SAFETY: as above.
            Step::Phases(phases) => unsafe { self.team.run_phases(phases, iteration..iteration + 1) },
            // SAFETY: as above, and `run_phases` returns only when its phases have ended.
            Step::Upload(stream, buffer) => host.upload(*stream, unsafe { self.shared_bytes(*buffer) }),
            // SAFETY: as above.
            Step::Download(stream, buffer) => host.download(*stream, unsafe { self.shared_bytes(*buffer) }),
            // SAFETY: as above.
            Step::Start(index) => host.start(*index, unsafe { self.shared_bytes(collectives[*index].from) }),
            // SAFETY: as above.
            Step::Finish(index) => host.finish(*index, unsafe { self.shared_bytes(collectives[*index].to) }),
        }
    }

    /// The times since the last reset, if the engine was made to measure them.
    pub fn timings(&self) -> Option<Timings> {
        self.team.clocks.as_ref().map(clocks::Clocks::timings)
    }

    /// Forgets the times so far.
    pub fn reset_timings(&mut self) {
        self.team.clocks.iter().for_each(clocks::Clocks::reset);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.team.dismiss();
        for worker in self.workers.drain(..) {
            // Workers catch the panics of vertices, so there is nothing to report.
            let _ = worker.join();
        }
    }
}
