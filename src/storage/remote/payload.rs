//! The body of a request, with its checksums.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use md5::{Digest, Md5};

use crate::error::{Error, Result};

/// How many bytes are read at a time. A long payload may be computed or fetched as it is read.
fn chunk_for(length: u64) -> usize {
    if length > 24 << 20 { 1 << 20 } else { length.min(64 << 10) as usize }
}

type ReadAt<'a> = Box<dyn Fn(u64, &mut [u8]) -> Result<()> + 'a>;

/// Bytes that are read once for their checksums, and again for each attempt to send them.
pub(crate) struct Payload<'a> {
    pub length: u64,
    pub crc32: crc32fast::Hasher,
    pub(super) md5: [u8; 16],
    read_at: ReadAt<'a>,
    attempts: Cell<u32>,
}

impl<'a> Payload<'a> {
    /// An error from `read_at` ends the request for good. It is also called before each attempt, with
    /// an empty buffer.
    pub fn new(length: u64, read_at: impl Fn(u64, &mut [u8]) -> Result<()> + 'a) -> Result<Self> {
        let (mut md5, mut crc32) = (Md5::new(), crc32fast::Hasher::new());
        let mut buffer = vec![0; chunk_for(length)];
        for offset in (0..length).step_by(buffer.len().max(1)) {
            let chunk = &mut buffer[..chunk_for(length).min((length - offset) as usize)];
            read_at(offset, chunk)?;
            md5.update(&*chunk);
            crc32.update(chunk);
        }
        let md5 = md5.finalize().into();
        Ok(Self { length, crc32, md5, read_at: Box::new(read_at), attempts: Cell::new(0) })
    }

    pub(super) fn of(bytes: &'a [u8]) -> Result<Self> {
        Self::new(bytes.len() as u64, |offset, buffer| {
            buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
            Ok(())
        })
    }

    #[cfg(test)]
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.reader().unwrap().read_to_end(&mut bytes).unwrap();
        bytes
    }

    /// Starts an attempt to send it.
    pub(super) fn reader(&self) -> Result<BufReader<Reader<'_>>> {
        (self.read_at)(0, &mut [])?;
        let is_retry = self.attempts.replace(self.attempts.get() + 1) > 0;
        let reader = Reader { payload: self, offset: 0, is_retry, failure: None };
        Ok(BufReader::with_capacity(chunk_for(self.length), reader))
    }
}

pub(super) struct Reader<'a> {
    payload: &'a Payload<'a>,
    offset: u64,
    pub is_retry: bool,
    /// Why reading failed. The HTTP client would report that as a fault of the connection.
    pub failure: Option<Error>,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min((self.payload.length - self.offset) as usize);
        if let Err(error) = (self.payload.read_at)(self.offset, &mut buffer[..count]) {
            self.failure = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        self.offset += count as u64;
        Ok(count)
    }
}
