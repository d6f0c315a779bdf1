//! Identifying a file's type from its first bytes, to explain why it is not a checkpoint.

use encoding_rs::UTF_8;

use crate::error::Defect;
use crate::text::quoted;

/// How much of a file's start is needed to recognise it.
pub(crate) const LENGTH: u64 = 512;

/// Decodes `start` as lower-case text, without leading whitespace.
fn opening(start: &[u8]) -> String {
    let (text, ..) = UTF_8.decode(start);
    text.trim_start_matches([' ', '\t', '\r', '\n', '\x0C']).to_ascii_lowercase()
}

/// Whether a file is JSON text. The top three bytes of a header's length are zero; text's aren't.
pub(crate) fn is_json(start: &[u8]) -> bool {
    let has_length = start.get(5..8) == Some(&[0; 3]) || start.get(1..3) == Some(&[0; 2]);
    !has_length && opening(start).starts_with('{')
}

/// Whether a file begins with a header's length and a header, as safetensors writes one.
pub(crate) fn is_safetensors(start: &[u8]) -> bool {
    start.get(4..9) == Some(b"\0\0\0\0{")
}

/// The error, with a hint, for a file whose first bytes show that it is not safetensors.
pub(crate) fn foreign(start: &[u8]) -> Option<Defect> {
    const AGAIN: &str = "download or copy it again";
    // These formats get here only where safetensors alone is accepted.
    const ALONE: &str = "give it as a source of its own, or convert it with `safetfs convert`";
    const OTHER: &str = "look for a .safetensors version of the model";
    let text = opening(start);
    let (what, hint) = match start {
        [] => ("is empty", AGAIN),
        _ if text.starts_with("version https://git-lfs") => (
            "is a Git LFS pointer, not the checkpoint itself",
            "run `git lfs pull` in its repository",
        ),
        [b'P', b'K', 3 | 5, 4 | 6, ..] => {
            ("is a zip archive, such as a PyTorch checkpoint, not a safetensors file", ALONE)
        }
        [0x80, 2..=5, ..] => (
            "is a pickle, not a safetensors file",
            "of pickles, only those from `torch.save` open, each as a source of its own",
        ),
        [b'G', b'G', b'U', b'F', ..] => ("is a GGUF file, not a safetensors file", ALONE),
        [0x89, b'H', b'D', b'F', ..] => ("is an HDF5 file, not a safetensors file", OTHER),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            ("is a NumPy .npy array, not a safetensors file", ALONE)
        }
        _ if start.get(257..262) == Some(b"ustar") => {
            ("is a tar archive", "unpack it; if torch 0.1 wrote it, save it again with a later one")
        }
        [0x1F, 0x8B, ..] | [0x28, 0xB5, 0x2F, 0xFD, ..] | [0xFD, b'7', b'z', b'X', b'Z', ..] => {
            ("is compressed", "decompress it first")
        }
        _ if ["<!doctype", "<html", "<head", "<body", "<?xml", "<!--"]
            .iter()
            .any(|tag| text.starts_with(tag)) =>
        {
            (
                "is an HTML page, not a checkpoint",
                "the download gave a sign-in or error page: sign in, use the link to the raw \
                 file, and download it again",
            )
        }
        _ if is_json(start) => ("is JSON text, not a safetensors file", AGAIN),
        _ if start.iter().all(|&byte| byte == 0) => {
            ("begins with zeros, as a download does before its data arrives", AGAIN)
        }
        _ if start.len() >= 8 && !start.iter().any(|byte| matches!(byte, 0..=8 | 14..=31)) => {
            let line = String::from_utf8_lossy(start)
                .lines()
                .next()
                .unwrap_or_default()
                .chars()
                .take(60)
                .collect::<String>();
            return Some(
                Defect::new(format!(
                    "is text, not a safetensors file or an index: it begins {}",
                    quoted(&line)
                ))
                .with_hint(
                    "a failed download can hold an error message; an index must begin with {",
                ),
            );
        }
        _ => return None,
    };
    Some(Defect::new(what).with_hint(hint))
}
