//! Parsing a binary header whose length is not known until it ends.

use crate::error::{Defect, Result, Unusable};

/// Fills a buffer from an offset of the file.
pub(crate) type Fetch<'a> = &'a dyn Fn(u64, &mut [u8]) -> Result<()>;

/// The most bytes that one cursor goes through.
const LIMIT: u64 = 100_000_000;
/// The bounds on how much is fetched at a time. It grows with what has been read.
const FETCHES: (u64, u64) = (16 << 10, 2 << 20);

pub(crate) const FINISH_THE_COPY: &str =
    "a download or copy stopped early, or is still running: finish or repeat it";

pub(crate) struct Cursor<'a> {
    fetch: Fetch<'a>,
    length: u64,
    /// What messages call the bytes that are being read, such as "GGUF header".
    part: &'static str,
    position: u64,
    /// The fetched bytes, from file offset `start` on.
    buffer: Vec<u8>,
    start: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(fetch: Fetch<'a>, length: u64, part: &'static str) -> Self {
        Self { fetch, length, part, position: 0, buffer: Vec::new(), start: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// An error that reports `what` as damage just before the current position.
    pub fn damage(&self, what: impl std::fmt::Display) -> Unusable {
        let part = self.part;
        let position = self.position;
        Defect::new(format!("has a damaged {part}: {what}, before byte {position}"))
            .with_hint("download or copy it again")
            .into()
    }

    /// Fails unless `count` more bytes can be read.
    pub fn check_room(&self, count: u64) -> Result<(), Unusable> {
        let end = self.position.saturating_add(count);
        let part = self.part;
        if end > self.length {
            let message = format!("is truncated or damaged: it ends within its {part}");
            return Err(Defect::new(message).with_hint(FINISH_THE_COPY).into());
        }
        if end > LIMIT {
            return Err(Defect::new(format!("has a {part} of more than 100,000,000 bytes"))
                .with_hint("that is the limit: save it again with less besides its tensors")
                .into());
        }
        Ok(())
    }

    pub fn bytes(&mut self, count: u64) -> Result<&[u8], Unusable> {
        let fetched = self.start + self.buffer.len() as u64;
        if self.position.saturating_add(count) > fetched {
            self.check_room(count)?;
            self.buffer.drain(..(self.position - self.start) as usize);
            self.start = self.position;
            let kept = self.buffer.len();
            let ahead = (fetched / 2).clamp(FETCHES.0, FETCHES.1);
            let end = (self.position + count).max(fetched + ahead).min(self.length).min(LIMIT);
            self.buffer.resize((end - self.start) as usize, 0);
            (self.fetch)(fetched, &mut self.buffer[kept..])?;
        }
        self.position += count;
        let end = (self.position - self.start) as usize;
        Ok(&self.buffer[end - count as usize..end])
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Unusable> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N as u64)?);
        Ok(array)
    }

    /// Reads an unsigned little-endian integer of `width` bytes, at most eight.
    pub fn number(&mut self, width: u64) -> Result<u64, Unusable> {
        Ok(self.bytes(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Reads length-prefixed bytes. The prefix is `width` bytes long.
    pub fn counted(&mut self, width: u64) -> Result<&[u8], Unusable> {
        let count = self.number(width)?;
        self.bytes(count)
    }

    /// Reads a line, and returns it without its newline.
    pub fn line(&mut self) -> Result<String, Unusable> {
        let mut line = Vec::new();
        while let [byte] = self.array()?
            && byte != b'\n'
        {
            line.push(byte);
        }
        Ok(String::from_utf8_lossy(&line).into_owned())
    }
}
