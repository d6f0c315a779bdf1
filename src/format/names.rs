//! File names for tensor names.

use std::borrow::Cow;

use percent_encoding::{percent_decode_str, percent_encode_byte};
use sha2::{Digest, Sha256};

use crate::error::{Defect, Result};
use crate::text::quoted;

/// The longest escaped name. It leaves room for a suffix within the 255 bytes of a file name.
const MAX_BYTES: usize = 244;
/// The file name of the tensor whose name is empty.
const EMPTY_NAME: &str = "%";
const CUT_MARK: &str = "%~";
const DIGEST_DIGITS: usize = 32;
/// The suffixes that give a file's type. An escaped tensor name never ends with one.
const SUFFIXES: [&str; 3] = [".json", ".npy", ".safetensors"];

/// The file name of a tensor.
pub(crate) fn escape(name: &str) -> Cow<'_, str> {
    if name.is_empty() {
        return EMPTY_NAME.into();
    }
    let suffix_dot = SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).map(str::len);
    let is_special = |(at, character): (usize, char)| match character {
        '%' | '/' => true,
        '.' => at == 0 || Some(at) == suffix_dot,
        '~' => at + 1 == name.len(),
        _ => character.is_control(),
    };
    if name.len() <= MAX_BYTES && !name.char_indices().any(is_special) {
        return name.into();
    }
    let mut escaped = String::new();
    let mut cut = 0;
    for (at, character) in name.char_indices() {
        if is_special((at, character)) {
            escaped.extend(character.encode_utf8(&mut [0; 4]).bytes().map(percent_encode_byte));
        } else {
            escaped.push(character);
        }
        if escaped.len() <= MAX_BYTES - CUT_MARK.len() - DIGEST_DIGITS {
            cut = escaped.len();
        } else if escaped.len() > MAX_BYTES {
            return format!("{}{CUT_MARK}{}", &escaped[..cut], digest(name.as_bytes())).into();
        }
    }
    escaped.into()
}

/// The first 32 hexadecimal digits of a SHA-256.
pub(crate) fn digest(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..DIGEST_DIGITS / 2])
}

/// Whether a file name was cut, so that the tensor's name cannot be recovered from it.
pub(crate) fn is_truncated(file_name: &str) -> bool {
    file_name.rsplit_once(CUT_MARK).is_some_and(|(_, digits)| digits.len() == DIGEST_DIGITS)
}

/// The tensor name whose escape is exactly `file_name`.
pub(crate) fn unescape(file_name: &str) -> Option<Cow<'_, str>> {
    let name = match file_name {
        EMPTY_NAME => Cow::Borrowed(""),
        _ => percent_decode_str(file_name).decode_utf8().ok()?,
    };
    (escape(&name) == file_name).then_some(name)
}

/// As [`unescape`], but also resolves a truncated file name whose tensor name is in `known`.
pub(crate) fn decode<const N: usize>(
    file_name: &str,
    known: [Option<&str>; N],
) -> Result<String, Defect> {
    let known = known.into_iter().flatten().find(|name| escape(name) == file_name);
    known.map(str::to_owned).or_else(|| Some(unescape(file_name)?.into_owned())).ok_or_else(|| {
        Defect::new("is not how a tensor's name is escaped").with_hint(if is_truncated(file_name) {
            "give the tensor's whole name as \"name\" in its sidecar".to_owned()
        } else {
            format!(
                "for a tensor called {}, name it {}",
                quoted(file_name),
                quoted(&escape(file_name))
            )
        })
    })
}

/// Whether a file is a dotfile or an editor's backup. No escaped tensor name looks like either.
pub(crate) fn is_hidden(file_name: &str) -> bool {
    file_name.starts_with('.') || file_name.ends_with('~')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escapes_only_what_it_must() {
        for (name, file) in [
            ("h.0.attn.weight", "h.0.attn.weight"),
            ("poids é 重み", "poids é 重み"),
            ("a/b", "a%2Fb"),
            ("w.json", "w%2Ejson"),
            ("w.json.npy", "w.json%2Enpy"),
            (".safetensors", "%2Esafetensors"),
            ("..", "%2E."),
            ("", "%"),
            ("~a~", "~a%7E"),
            ("50%\n\0\u{85}", "50%25%0A%00%C2%85"),
        ] {
            assert_eq!(escape(name), file);
        }
    }

    #[test]
    fn each_name_has_one_spelling() {
        for file in ["a%2fb", "%41", "50%", "%+F", "a%FF", "w.json", ".a", "", "%%"] {
            assert_eq!(unescape(file), None, "{file}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn names_round_trip(name in "([a.%/~\\n\\x00é重]|\\.json|\\.npy|%~|x{100}|\\PC){0,12}") {
            let file = escape(&name);
            prop_assert!((1..=MAX_BYTES).contains(&file.len()));
            prop_assert!(!file.contains(['/', '\0']) && !file.starts_with('.'));
            prop_assert!(!file.ends_with('~') && !SUFFIXES.iter().any(|s| file.ends_with(s)));
            if is_truncated(&file) {
                let longer = format!("{name}x");
                prop_assert_ne!(&file, &escape(&longer));
                prop_assert_eq!(unescape(&file), None);
            } else {
                prop_assert_eq!(unescape(&file), Some(name.as_str().into()));
            }
        }
    }
}
