//! Telling what a file is, so that a reader that refuses it can say what to do.

use std::fmt;

/// A kind of file that people give in place of another. It prints as what the file is, and what to do with it.
///
/// ```
/// use tilewright::FileKind;
///
/// let kind = FileKind::of(b"version https://git-lfs.github.com/spec/v1\n");
/// assert_eq!(kind, Some(FileKind::GitLfsPointer));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileKind {
    /// The text that Git LFS leaves in place of a file that it has not fetched.
    GitLfsPointer,
    /// What `torch.save` writes, or another of Python's pickles.
    PyTorch,
    /// `.npy` or `.npz`.
    NumPy,
    /// Tensors as safetensors.
    Safetensors,
    /// A saved Tilewright program.
    SavedProgram,
    /// An HTML page, as a download from the wrong address gives.
    WebPage,
}

impl FileKind {
    /// [`of`](Self::of) looks at no more than this many bytes.
    pub const PREFIX_BYTES: usize = 512;

    /// Guesses the kind from a file's first bytes. It is meant for explaining a file that could not be read.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let bytes = &bytes[..bytes.len().min(Self::PREFIX_BYTES)];
        match bytes {
            // The header's length in 8 bytes, and then its JSON.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Self::Safetensors),
            // A pickle starts with its protocol.
            [0x80, 2..=5, ..] => Some(Self::PyTorch),
            [b'P', b'K', 3, 4, ..] => Self::of_zip_archive(bytes),
            _ if bytes.starts_with(b"\x93NUMPY") => Some(Self::NumPy),
            _ if bytes.starts_with(b"TILEWRT\n") => Some(Self::SavedProgram),
            _ => Self::of_text(&String::from_utf8_lossy(bytes)),
        }
    }

    /// The name of the first member decides. Its length is at byte 26, and it starts at byte 30.
    fn of_zip_archive(bytes: &[u8]) -> Option<Self> {
        let length = u16::from_le_bytes(*bytes.get(26..)?.first_chunk()?);
        let name = String::from_utf8_lossy(bytes.get(30..)?.get(..length.into())?);
        if name.ends_with(".npy") {
            Some(Self::NumPy)
        } else if name.ends_with("/data.pkl") || name.contains("/data/") {
            Some(Self::PyTorch)
        } else {
            None
        }
    }

    fn of_text(text: &str) -> Option<Self> {
        let text = text.trim_start_matches('\u{FEFF}').trim_start().to_ascii_lowercase();
        if text.starts_with("version https://git-lfs") {
            Some(Self::GitLfsPointer)
        } else if text.starts_with("<!doctype html") || text.starts_with("<html") {
            Some(Self::WebPage)
        } else {
            None
        }
    }
}

impl fmt::Display for FileKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GitLfsPointer => "a Git LFS pointer, not the file itself: fetch that with `git lfs pull`",
            Self::PyTorch => {
                "a PyTorch file (a pickle), which only Python can read: write its tensors with \
                 `safetensors.torch.save_file`, or export the model with `torch.onnx.export`"
            }
            Self::NumPy => "a NumPy file, which can hold inputs: write weights with `safetensors.numpy.save_file`",
            Self::Safetensors => "safetensors, which hold weights or inputs but no graph",
            Self::SavedProgram => "a saved Tilewright program, which `Compiled::load` reads",
            Self::WebPage => "a web page, not the file itself: download that from its raw address",
        })
    }
}
