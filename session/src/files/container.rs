//! The frame of a saved program or a cache entry: a header, and sections of bytes. `docs/files.md` has the layout.

use std::io::{Read, Write};

use tilewright_runtime::{Result, fail};

use crate::FileKind;

const MAGIC: &[u8; 8] = b"TILEWRT\n";
const VERSION: u32 = 1;
/// The magic, the version, the body's length and the body's hash.
const HEADER_BYTES: usize = 52;

pub(super) fn write(writer: &mut dyn Write, sections: &[&[u8]]) -> Result {
    let lengths: Vec<[u8; 8]> = sections.iter().map(|section| (section.len() as u64).to_le_bytes()).collect();
    let parts = || lengths.iter().zip(sections).flat_map(|(length, section)| [&length[..], section]);
    let mut hasher = blake3::Hasher::new();
    parts().for_each(|part| _ = hasher.update(part));
    let header =
        [&MAGIC[..], &VERSION.to_le_bytes(), &hasher.count().to_le_bytes(), hasher.finalize().as_bytes()].concat();
    [&header[..]].into_iter().chain(parts()).try_for_each(|part| writer.write_all(part))?;
    Ok(writer.flush()?)
}

/// Reads the body that follows the header, and verifies its checksum. It reads nothing beyond the body.
pub(super) fn read(mut reader: impl Read) -> Result<Vec<u8>> {
    let mut take = |count: u64| {
        let mut bytes = Vec::new();
        reader.by_ref().take(count).read_to_end(&mut bytes).map(|_| bytes)
    };
    let header = take(HEADER_BYTES as u64)?;
    if header.is_empty() || !MAGIC.starts_with(&header[..header.len().min(MAGIC.len())]) {
        let start = [header, take(FileKind::PREFIX_BYTES as u64)?].concat();
        match FileKind::of(&start) {
            Some(kind) => fail!(File, "it is not a saved Tilewright program, but {kind}"),
            None => fail!(File, "it is not a saved Tilewright program"),
        }
    }
    if header.len() < HEADER_BYTES {
        fail!(File, "it is truncated: it has {} bytes, and its header alone needs {HEADER_BYTES}", header.len());
    }
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    let version = number(&header[8..12]);
    let length = number(&header[12..20]);
    if version != u64::from(VERSION) {
        fail!(
            File,
            "its format version is {version}, but this release reads version {VERSION}: it needs a newer Tilewright"
        );
    }
    let body = take(length)?;
    if (body.len() as u64) < length {
        fail!(File, "it is truncated: {} of {length} bytes follow its header", body.len());
    }
    if blake3::hash(&body) != header[20..] {
        fail!(File, "it is damaged: its checksum does not match");
    }
    Ok(body)
}

/// Splits a body into its sections, each of which follows its length.
pub(super) fn sections(mut body: &[u8]) -> Result<Vec<&[u8]>> {
    let mut sections = Vec::new();
    while !body.is_empty() {
        let split = body
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?));
        let Some((section, rest)) = split else { fail!(File, "it is damaged: a section runs past its end") };
        sections.push(section);
        body = rest;
    }
    Ok(sections)
}
