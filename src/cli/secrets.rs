//! Keeping the passwords and signatures of URLs out of messages and out of the process list.

use std::ffi::OsString;

use crate::storage;

/// Each URL on the command line that has a password or a query, and the same without them.
pub(super) struct Secrets(Vec<(String, String)>);

impl Secrets {
    pub fn of(words: &[OsString]) -> Self {
        let urls = words.iter().filter_map(|word| word.to_str()).map(|word| {
            let value = word.strip_prefix("--").and_then(|option| option.split_once('='));
            value.map_or(word, |(_, value)| value).trim()
        });
        let public = |url: &str| storage::without_secrets(url.as_ref()).to_string_lossy().into();
        let pairs = urls.map(|url| (url.to_owned(), public(url)));
        Self(
            pairs.filter(|(url, public): &(String, String)| url.len() > public.len() + 1).collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes the secrets from a message. An error can repeat a URL given in the wrong place.
    pub fn removed_from(&self, message: String) -> String {
        self.0.iter().fold(message, |message, (url, public)| message.replace(url, public))
    }

    /// Overwrites the secrets in this process's argument memory, which `ps` reads and any forked
    /// daemon inherits.
    #[cfg(target_os = "linux")]
    pub fn hide_from_process_list(&self) {
        let Some(range) = (!self.is_empty()).then(argument_addresses).flatten() else { return };
        let start = std::ptr::with_exposed_provenance_mut(range.start);
        // SAFETY: the kernel put the arguments there, in writable memory that lasts as long as the
        // process. They have been copied already, and no other thread has been started.
        let arguments: &mut [u8] = unsafe { std::slice::from_raw_parts_mut(start, range.len()) };
        for word in arguments.split_mut(|&byte| byte == 0) {
            let text = String::from_utf8_lossy(word).into_owned();
            let public = self.removed_from(text.clone());
            if public != text && public.len() <= word.len() {
                word.fill(b' ');
                word[..public.len()].copy_from_slice(public.as_bytes());
            }
        }
    }
}

/// The fields `arg_start` and `arg_end` of `proc_pid_stat(5)`.
#[cfg(target_os = "linux")]
fn argument_addresses() -> Option<std::ops::Range<usize>> {
    const ARG_START: usize = 48;
    let status = std::fs::read("/proc/self/stat").ok()?;
    // The second field is the program's name, in parentheses, and may hold anything.
    let after_name = str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?;
    let mut fields = after_name.split_whitespace().skip(ARG_START - 3);
    let range = fields.next()?.parse().ok()?..fields.next()?.parse().ok()?;
    (range.start != 0).then_some(range)
}
