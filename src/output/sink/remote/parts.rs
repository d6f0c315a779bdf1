//! Cutting a file into parts, and reading those for the threads that send them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::reader::{Reader, STRETCH};
use super::senders::{Senders, Sent, Size, Stop};
use crate::error::Result;
use crate::output::byproducts::Byproducts;
use crate::storage::remote::Payload;
use crate::tensor::content::{self, ContentRef, Progress};

/// A larger part is not held in memory. It is read twice: for its checksum, and as it is sent.
pub(super) const LARGEST_HELD: u64 = 24 << 20;
/// The most bytes of byproducts that are kept until their parts are sent.
const BYPRODUCTS: u64 = 32 << 20;

/// A part's number, counted from 0, and its range in its file.
pub(super) type Part = (usize, Range<u64>);
/// Sends the part of this number.
pub(super) type SendPart = Arc<dyn Fn(usize, &Payload<'_>) -> Result<String> + Send + Sync>;

/// Parts of one size but for the last, which some stores insist on.
pub(super) fn cut(length: u64, part_size: u64) -> impl Iterator<Item = Part> {
    let ranges =
        (0..length).step_by(part_size as usize).map(move |at| at..length.min(at + part_size));
    ranges.enumerate()
}

/// The memory for parts on their way. A remote source needs about half for its own read-ahead.
pub(super) fn budget<'a>(mut contents: impl Iterator<Item = &'a ContentRef>) -> u64 {
    if contents.any(|it| it.is_fetched()) { 70 << 20 } else { 192 << 20 }
}

/// Sends all of `bytes` as the part `number`.
pub(super) fn send_one(
    send: &SendPart,
    number: usize,
    bytes: &ContentRef,
    stop: &Stop,
) -> Result<Sent> {
    let payload = Payload::new(bytes.len(), |offset, buffer| {
        stop.check()?;
        if buffer.is_empty() { Ok(()) } else { bytes.read_at(offset, buffer) }
    })?;
    Ok(Sent { tag: send(number, &payload)?, crc32: payload.crc32.clone() })
}

/// Starts to send `parts` of `content`. Gives the number of each part, with that of its job.
pub(super) fn start(
    content: &ContentRef,
    parts: Vec<Part>,
    send: &SendPart,
    senders: &mut Senders,
    progress: Progress<'_>,
) -> Result<Vec<(usize, usize)>> {
    // A weight's scales lie before its codes, and cost nothing once those have been computed.
    let byproducts = Byproducts::of(content, BYPRODUCTS);
    let (later, first): (Vec<_>, Vec<_>) =
        parts.into_iter().partition(|(_, it)| byproducts.overlap(it));
    let mut jobs = start_in_order(content, &first, send, senders, progress)?;
    jobs.extend(start_in_order(&byproducts.filled(content), &later, send, senders, progress)?);
    Ok(jobs)
}

fn start_in_order(
    content: &ContentRef,
    parts: &[Part],
    send: &SendPart,
    senders: &mut Senders,
    progress: Progress<'_>,
) -> Result<Vec<(usize, usize)>> {
    let of_part = |(_, range): &Part| content::range(content, range.start, range.end - range.start);
    let largest = parts.iter().map(|(_, range)| range.end - range.start).max().unwrap_or(1);
    // Only the calling thread may run a user's function.
    let are_held = largest <= LARGEST_HELD || content.calls_a_function();
    let mut reader = are_held.then(|| Reader::new(content::concat(parts.iter().map(of_part))));
    let mut jobs = Vec::new();
    for group in parts.chunks((STRETCH / largest).max(1) as usize) {
        let mut bodies: Vec<_> = group.iter().map(of_part).collect();
        let mut pulse = |_, _| senders.pulse(Duration::ZERO, progress);
        if let Some(reader) = &mut reader {
            bodies = reader.take(bodies.iter().map(|it| it.len()), &mut pulse)?;
        } else {
            bodies.iter().try_for_each(|body| body.prepare(0, body.len(), &mut pulse))?;
        }
        for (&(number, _), body) in group.iter().zip(bodies) {
            let size = Size { length: body.len(), memory: if are_held { body.len() } else { 0 } };
            let send = send.clone();
            let job = move |stop: &Stop| send_one(&send, number, &body, stop);
            jobs.push((number, senders.start(size, job, progress)?));
        }
    }
    Ok(jobs)
}

/// What a store would make of the parts of `content`.
#[cfg(test)]
pub(crate) fn sent_in_parts(content: &ContentRef, part_size: u64) -> Vec<u8> {
    let send: SendPart = Arc::new(|_, payload| Ok(hex::encode(payload.to_vec())));
    let mut senders = Senders::new(content.len(), 2 * part_size);
    let parts = cut(content.len(), part_size).collect();
    let mut jobs = start(content, parts, &send, &mut senders, &mut |_, _| Ok(())).unwrap();
    jobs.sort_unstable();
    let sent = senders.finish(&mut |_, _| Ok(())).unwrap();
    jobs.into_iter().flat_map(|(_, job)| hex::decode(&sent[job].tag).unwrap()).collect()
}
