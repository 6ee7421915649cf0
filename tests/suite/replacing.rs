//! Replacing a file in one step.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::{fs, io};

use tilewright::prelude::*;
use tilewright::{Error, ErrorKind, replace_file};

use crate::harness::{as_child, assert_mentions, child};

fn write(path: &Path, text: &str) -> Result {
    replace_file(path, |writer| Ok(writer.write_all(text.as_bytes())?))
}

fn count_files(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

/// A process that is in the middle of a save, and goes on when its standard input closes.
fn paused_save(path: &Path) -> Child {
    let mut command = child("replacing::a_save_removes_the_files_of_killed_saves_and_spares_running_ones", path);
    let mut saver = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(saver.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "paused"));
    saver
}

#[test]
fn a_save_removes_the_files_of_killed_saves_and_spares_running_ones() {
    if let Some(path) = as_child() {
        let saved = replace_file(path, |writer| {
            eprintln!("paused");
            io::read_to_string(io::stdin())?;
            Ok(writer.write_all(b"slow")?)
        });
        return saved.unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    fs::write(folder.path().join(".tilewright-notes.tmp"), "the user's").unwrap();
    let mut running = paused_save(&path);
    for mut killed in [paused_save(&path), paused_save(&folder.path().join("other"))] {
        killed.kill().and_then(|()| killed.wait()).unwrap();
    }
    assert_eq!(count_files(folder.path()), 4);

    Graph::new().compile().unwrap().save_weights(&path).unwrap();
    assert_eq!(count_files(folder.path()), 3);
    assert!(running.wait().unwrap().success());
    assert_eq!(fs::read_to_string(&path).unwrap(), "slow");
    assert_eq!(count_files(folder.path()), 2);
}

#[test]
fn saves_into_one_folder_do_not_disturb_each_other() {
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let path = folder.path().join((thread % 2).to_string());
            scope.spawn(move || (0..25).for_each(|_| write(&path, "whole").unwrap()));
        }
    });
    assert_eq!(count_files(folder.path()), 2);
}

#[test]
fn a_save_makes_its_folder_and_takes_the_longest_names() {
    let root = tempfile::tempdir().unwrap();
    let mut session = Graph::new().compile().unwrap();
    for name in ["a".repeat(250), "b".repeat(255), "é".repeat(125)] {
        let path = |folder: &str| root.path().join(folder).join("new").join(&name);
        session.save_weights(path("weights")).and_then(|()| session.load_weights(path("weights"))).unwrap();
        session.save_checkpoint(path("state")).and_then(|()| session.load_checkpoint(path("state"))).unwrap();
        session.save(path("program")).and_then(|()| Compiled::load(path("program"), &Options::new())).unwrap();
    }
}

#[test]
fn a_failed_save_leaves_only_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    write(&path, "old").unwrap();
    let failed = replace_file(&path, |writer| {
        writer.write_all(b"new")?;
        Err(Error::new(ErrorKind::Input, "no more"))
    });
    assert_mentions(&failed.unwrap_err().to_string(), &["cannot write", "no more"]);
    assert_mentions(&write(&path.join("inner"), "").unwrap_err().to_string(), &["cannot make the folder"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(count_files(folder.path()), 1);
}
