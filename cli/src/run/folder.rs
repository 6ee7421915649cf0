//! Answers every tensor file of a folder from one loaded model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::{fs, io, thread};

use indicatif::{ProgressBar, ProgressStyle};
use tilewright::Outputs;

use super::Flags;
use super::served::{self, Request, Served};
use crate::bench;
use crate::failure::{Failure, Outcome};
use crate::inputs::{Inputs, print_note};

const EXTENSIONS: [&str; 3] = ["safetensors", "npz", "npy"];
/// More workers than this would only take memory.
const MAX_WORKERS: usize = 1024;

pub fn run(flags: &Flags, folder: &Path) -> Outcome {
    let files = tensor_files(folder)?;
    flags.outputs.iter().try_for_each(|outputs| prepare_outputs(folder, outputs))?;
    let served = Served::open(flags)?;
    let requests = answer_all(flags, &served, &files)?;
    let pass = || {
        in_parallel(flags.workers.get(), &requests, |request| served.answer(request).map(drop))?.into_iter().collect()
    };
    let time = flags.runtime.bench.then(|| bench::median(pass)).transpose()?;
    flags.runtime.report_profiles(&served.profiles())?;
    time.into_iter().for_each(bench::report_time);
    Ok(())
}

/// Answers every file. The requests are kept only if they are to be timed.
fn answer_all(flags: &Flags, served: &Served<'_>, files: &[PathBuf]) -> Outcome<Vec<Request>> {
    let progress = &Progress::new(files.len());
    let answer = |file: &Path| {
        let request = served.request(Inputs::read(Some(file))?, &|note| progress.note(note))?;
        let outputs = served.answer(&request)?;
        let kept = flags.runtime.bench.then_some(request);
        deliver(flags, file, &outputs, progress).map(|()| kept)
    };
    // While the workers compute, one more thread reads, plans or writes.
    let threads = flags.workers.get().saturating_add(1);
    let outcomes = in_parallel(threads, files, |file| {
        let outcome = answer(file);
        if let Err(failure) = &outcome {
            progress.bar.suspend(|| eprintln!("error: {}: {failure}", file.display()));
        }
        progress.bar.inc(1);
        outcome
    })?;
    progress.bar.finish_and_clear();
    let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
    let requests: Outcome<_> = outcomes.into_iter().filter_map(Result::transpose).collect();
    requests.map_err(|first| first.with_message(format!("{failed} of {} files failed", files.len())))
}

/// Writes the outputs for a file, or prints their first elements.
fn deliver(flags: &Flags, file: &Path, outputs: &Outputs, progress: &Progress) -> Outcome {
    if let (Some(folder), Some(name)) = (&flags.outputs, file.file_name()) {
        served::write(&folder.join(name), outputs)?;
    }
    if flags.prints_outputs() {
        let summary = served::summary(outputs)?;
        progress.bar.suspend(|| say!("{}\n{summary}", file.display()));
    }
    Ok(())
}

/// The results of `work`, in the order of `items`. The calling thread is one of the `threads`.
fn in_parallel<T: Sync, R: Send>(threads: usize, items: &[T], work: impl Fn(&T) -> R + Sync) -> Outcome<Vec<R>> {
    let next = AtomicUsize::new(0);
    let take = || {
        let index = next.fetch_add(1, Relaxed);
        items.get(index).map(|item| (index, work(item)))
    };
    let worker = || Vec::from_iter(std::iter::from_fn(take));
    let mut results = thread::scope(|scope| {
        let others = 1..threads.min(items.len()).min(MAX_WORKERS);
        let others: io::Result<Vec<_>> = others.map(|_| thread::Builder::new().spawn_scoped(scope, worker)).collect();
        let others = others.map_err(|error| Failure::failed(format!("cannot start a thread: {error}")))?;
        let mut results = worker();
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        Outcome::Ok(results)
    })?;
    results.sort_by_key(|&(index, _)| index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// In the order of their names. Hidden files are left out, since macOS puts one beside each file that it copies.
fn tensor_files(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let paths: io::Result<Vec<PathBuf>> =
        fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let paths =
        paths.map_err(|error| Failure::bad_flags(format!("--inputs: cannot read {}: {error}", folder.display())))?;
    let is_visible = |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
    let holds_tensors = |path: &PathBuf| {
        !path.is_dir()
            && path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known)))
    };
    let (mut files, others): (Vec<_>, Vec<_>) = paths.into_iter().filter(is_visible).partition(holds_tensors);
    if files.is_empty() {
        return Err(Failure::bad_flags(format!(
            "--inputs: {} has no .safetensors, .npz or .npy file",
            folder.display()
        )));
    }
    if let Some(other) = others.iter().min() {
        let more = if others.len() > 1 { format!(" and {} more", others.len() - 1) } else { String::new() };
        print_note(format!("only .safetensors, .npz and .npy files are read, and not {}{more}", other.display()));
    }
    files.sort();
    Ok(files)
}

fn prepare_outputs(inputs: &Path, outputs: &Path) -> Outcome {
    let is_same =
        fs::create_dir_all(outputs).and_then(|()| Ok(fs::canonicalize(inputs)? == fs::canonicalize(outputs)?));
    let cause = match is_same {
        Ok(false) => return Ok(()),
        Ok(true) => "the outputs would replace the inputs".into(),
        Err(error) => error.to_string(),
    };
    Err(Failure::bad_flags(format!("--outputs: cannot use the folder {}: {cause}", outputs.display())))
}

/// The bar, which shows only on a terminal, and the notes that have been printed above it.
struct Progress {
    bar: ProgressBar,
    notes: Mutex<BTreeSet<String>>,
}

impl Progress {
    fn new(files: usize) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len} files, {eta} left").expect("the template is valid");
        Self { bar: ProgressBar::new(files as u64).with_style(style), notes: Mutex::default() }
    }

    /// Most files have the same notes, so each is printed once.
    fn note(&self, note: String) {
        if self.notes.lock().unwrap_or_else(PoisonError::into_inner).insert(note.clone()) {
            self.bar.suspend(|| print_note(note));
        }
    }
}
