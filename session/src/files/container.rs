//! The frame of a saved program or a cache entry: a header, and sections of bytes. `docs/files.md` has the layout.

use std::io::{self, Read, Take, Write};

use tilewright_compiler::Contents;
use tilewright_runtime::{Blob, Result, fail};

use crate::FileKind;

const MAGIC: &[u8; 8] = b"TILEWRT\n";
const VERSION: u32 = 1;
/// The magic, the version, the body's length and the body's hash.
const HEADER_BYTES: usize = 52;

/// The checksum comes first, so each section is visited twice. Only one is unpacked at a time.
pub(super) fn write(writer: &mut dyn Write, sections: &[Contents]) -> Result {
    let write_body = |writer: &mut dyn Write| -> Result {
        for section in sections {
            writer.write_all(&(section.len() as u64).to_le_bytes())?;
            writer.write_all(&section.bytes()?)?;
        }
        Ok(())
    };
    let mut hasher = blake3::Hasher::new();
    write_body(&mut hasher)?;
    let header =
        [&MAGIC[..], &VERSION.to_le_bytes(), &hasher.count().to_le_bytes(), hasher.finalize().as_bytes()].concat();
    writer.write_all(&header)?;
    write_body(writer)?;
    Ok(writer.flush()?)
}

/// Reads each section into memory of its own, and verifies the checksum. It reads nothing beyond the body.
pub(super) fn read(mut reader: &mut dyn Read) -> Result<Vec<Blob>> {
    let mut take = |count: u64| {
        let mut bytes = Vec::new();
        (&mut reader).take(count).read_to_end(&mut bytes).map(|_| bytes)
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
    let mut body = Body { reader: reader.take(length), hasher: blake3::Hasher::new(), has_failed: false };
    let sections = body.sections();
    if body.has_failed {
        return sections;
    }
    // Damage can make a section's length absurd, so the checksum is the first to judge.
    io::copy(&mut body, &mut io::sink())?;
    if body.hasher.count() < length {
        fail!(File, "it is truncated: {} of {length} bytes follow its header", body.hasher.count());
    }
    if body.hasher.finalize() != header[20..] {
        fail!(File, "it is damaged: its checksum does not match");
    }
    sections
}

/// Hashes what is read from it.
struct Body<'a> {
    reader: Take<&'a mut dyn Read>,
    hasher: blake3::Hasher,
    /// Whether the reader has given an error, which then is the one to report.
    has_failed: bool,
}

impl Read for Body<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(target);
        self.has_failed = count.is_err();
        count.inspect(|&count| _ = self.hasher.update(&target[..count]))
    }
}

impl Body<'_> {
    /// Each section follows its length.
    fn sections(&mut self) -> Result<Vec<Blob>> {
        let mut sections = Vec::new();
        while self.reader.limit() > 0 {
            let length = self.next(size_of::<u64>() as u64)?;
            sections.push(self.next(bytemuck::pod_read_unaligned::<u64>(&length).to_le())?);
        }
        Ok(sections)
    }

    fn next(&mut self, count: u64) -> Result<Blob> {
        let Some(count) = usize::try_from(count).ok().filter(|_| count <= self.reader.limit()) else {
            fail!(File, "it is damaged: a section runs past its end");
        };
        let mut bytes = Blob::zeroed(count)?;
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
