//! Spreading reads over threads. The threads last for one call, so a forked child has no pool to
//! lose.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::tensor::ahead::ReadAhead;
use crate::tensor::content::{self, ContentRef, Progress, STEP_COST};

/// The most that one thread reads at a time.
pub(crate) const CHUNK: u64 = 8 << 20;
/// The most consecutive batches that one thread claims. Claiming one at a time would defeat the
/// kernel's read-ahead for every thread.
pub(super) const RUN: usize = 8;

/// The number of reader threads. It exceeds the cores, since some will be waiting for the disk.
pub(crate) fn workers() -> usize {
    (2 * cores()).min(16)
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A part of one of several contents.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub content: usize,
    pub offset: u64,
    pub length: u64,
}

/// Work for [`each`].
pub(crate) struct Batches {
    /// The contents that `Piece::content` indexes.
    pub contents: Vec<ContentRef>,
    pub all: Vec<Vec<Piece>>,
    /// The read-ahead state, if any of the contents is remote.
    pub remote: Option<Remote>,
    /// Whether the calling thread has to read them all, in order.
    pub is_serial: bool,
}

/// Read-ahead for remote batches, which lie end to end in `content` from `start` on.
#[derive(Clone)]
pub(crate) struct Remote {
    content: ContentRef,
    ahead: Arc<ReadAhead>,
    start: u64,
}

impl Remote {
    pub fn of(content: &ContentRef) -> Option<Self> {
        Some(Self { ahead: ReadAhead::of(&**content)?.into(), content: content.clone(), start: 0 })
    }

    /// A copy for batches that begin at `start`. It shares what was read ahead for earlier batches.
    pub fn from(&self, start: u64) -> Self {
        Self { start, ..self.clone() }
    }
}

/// Cuts contents into batches of at most `size` bytes, in file order: small contents share a batch,
/// and large ones span several. Content that is expensive to read gets smaller batches.
pub(crate) fn batches(contents: &[&ContentRef], size: u64) -> Batches {
    let mut order: Vec<_> = (0..contents.len()).collect();
    order.sort_by_cached_key(|&n| {
        contents[n].inputs().first().map(|run| (run.blob.location().path.clone(), run.offset))
    });
    let mut batches = Vec::<Vec<Piece>>::new();
    let mut bytes = 0;
    let mut effort = 0;
    let is_fetched = contents.iter().any(|content| content.is_fetched());
    let in_order = is_fetched.then(|| content::concat(order.iter().map(|&n| contents[n].clone())));
    for content in order {
        let mut offset = 0;
        while offset < contents[content].len() {
            let length = contents[content].step(offset, size);
            let cost = contents[content].cost(offset, length).min(STEP_COST);
            let piece = Piece { content, offset, length };
            match batches.last_mut() {
                Some(batch) if bytes + length <= size && effort + cost <= STEP_COST => {
                    batch.push(piece);
                }
                _ => {
                    batches.push(vec![piece]);
                    (bytes, effort) = (0, 0);
                }
            }
            (offset, bytes, effort) = (offset + length, bytes + length, effort + cost);
        }
    }
    let is_serial = contents.iter().any(|content| content.calls_a_function());
    let contents = contents.iter().copied().cloned().collect();
    Batches { contents, all: batches, remote: in_order.as_ref().and_then(Remote::of), is_serial }
}

/// Runs `work` on every batch, with one thread for each of `workers`. The first worker runs on the
/// calling thread, which alone calls `progress`. The first error stops them all.
pub(crate) fn each<W: Send>(
    batches: &Batches,
    workers: &mut [W],
    work: impl Fn(&mut W, &[Piece]) -> Result<()> + Sync,
    progress: Progress<'_>,
) -> Result<()> {
    // Workers that wait for a network have to stay close together, within what is read ahead.
    let longest = if batches.remote.is_some() { 1 } else { RUN };
    let shares = 2 * workers.len();
    each_in_runs(batches, workers, |left| (left / shares).clamp(1, longest), work, progress)
}

/// As [`each`]. `run_length` says how many batches in a row a worker takes, of those that are left.
/// Runs should shorten towards the end, so that the workers finish together.
pub(super) fn each_in_runs<W: Send>(
    Batches { contents, all: batches, remote, is_serial }: &Batches,
    workers: &mut [W],
    run_length: impl Fn(usize) -> usize + Sync,
    work: impl Fn(&mut W, &[Piece]) -> Result<()> + Sync,
    progress: Progress<'_>,
) -> Result<()> {
    let size = |batch: &[Piece]| batch.iter().map(|piece| piece.length).sum::<u64>();
    let mut starts = vec![0];
    for batch in batches {
        starts.push(starts[starts.len() - 1] + size(batch));
    }
    let total = starts[batches.len()];
    let next = AtomicUsize::new(0);
    let done = AtomicU64::new(0);
    let has_failed = AtomicBool::new(false);
    let end_of_run = |start: usize| start + run_length(batches.len() - start);
    let claim = || {
        let advance = |start| (start < batches.len()).then(|| end_of_run(start));
        let start = next.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some(start..end_of_run(start))
    };
    let pulse = |progress: Progress<'_>| {
        if has_failed.load(Relaxed) {
            Err(Error::interrupted())
        } else {
            progress(done.load(Relaxed), total)
        }
    };
    let run = |worker: &mut W, number: usize, progress: Progress<'_>| {
        for Piece { content, offset, length } in &batches[number] {
            contents[*content].prepare(*offset, *length, &mut |_, _| pulse(progress))?;
        }
        let Some(Remote { content, ahead, start }) = remote else {
            return work(worker, &batches[number]);
        };
        let range = start + starts[number]..start + starts[number + 1];
        ahead.expect(&**content, &range, content.len());
        ahead.wait(&range, &mut || pulse(progress))?;
        work(worker, &batches[number]).map(|()| ahead.finish(&range))
    };
    // Only the first error counts. Any other may come from the stop that it caused.
    let fail = |error| if has_failed.swap(true, Relaxed) { Ok(()) } else { Err(error) };
    let drain = |worker: &mut W, progress: Progress<'_>| {
        let mut numbers =
            std::iter::from_fn(claim).flatten().take_while(|_| !has_failed.load(Relaxed));
        let step = |number| {
            run(worker, number, progress)?;
            done.fetch_add(size(&batches[number]), Relaxed);
            pulse(progress)
        };
        numbers.try_for_each(step).or_else(fail)
    };
    // The channel closes when the last worker ends. Polling it keeps the caller interruptible.
    let (at_work, all_done) = mpsc::channel::<()>();
    let await_others = |progress: Progress<'_>| {
        while all_done.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            pulse(progress)?;
        }
        Ok(())
    };
    let Some((own, others)) = workers.split_first_mut() else { return Ok(()) };
    std::thread::scope(|scope| {
        // A thread that cannot be started only leaves more for the rest.
        let spawn = |worker| {
            let at_work = at_work.clone();
            let drain = &drain;
            let job = move || {
                let _at_work = at_work;
                drain(worker, &mut |_, _| Ok(()))
            };
            std::thread::Builder::new().spawn_scoped(scope, job).ok()
        };
        let helpers = if *is_serial { 0 } else { batches.len().saturating_sub(1) };
        let threads: Vec<_> = others.iter_mut().take(helpers).filter_map(spawn).collect();
        drop(at_work);
        let result = drain(own, progress).and_then(|()| await_others(progress).or_else(fail));
        let joined =
            threads.into_iter().map(|t| t.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
        joined.fold(result, Result::and)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::dtype::{Dtype, Spec};
    use crate::tensor::Tensor;
    use crate::tensor::content::Content;

    /// Counts a page for each request, and the bytes, and fills in nothing.
    #[derive(Default)]
    struct Counting(AtomicU64);

    impl Content for Counting {
        fn len(&self) -> u64 {
            1 << 30
        }

        fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn content::Visitor) {}

        fn read_at(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
            self.0.fetch_add(4096 + buffer.len() as u64, Relaxed);
            Ok(())
        }
    }

    #[test]
    fn no_step_of_a_strided_read_touches_much_of_the_source() {
        let source = Arc::new(Counting::default());
        let whole = Tensor { spec: Spec::new(Dtype::F32, [1 << 14; 2]), content: source.clone() };
        let check = || assert!(source.0.swap(0, Relaxed) <= 2 * STEP_COST);
        for index in [":,::2047", ":,::4000", "::-1,::-300", ":,5", "::2,:3000"] {
            let slice = whole.slice(index).unwrap();
            let plain = slice.content.clone();
            let cast = slice.cast(Dtype::F16, None).content;
            let range = content::range(&plain, 1, plain.len() - 1);
            let joined = content::concat([content::bytes(*b"header"), cast.clone(), range.clone()]);
            let contents = [&plain, &cast, &range, &joined];
            let mut ends = [0; 4];
            for batch in batches(&contents, CHUNK).all {
                for piece in batch {
                    assert_eq!(piece.offset, ends[piece.content]);
                    assert!(piece.offset.is_multiple_of(4));
                    ends[piece.content] += piece.length;
                    contents[piece.content].read_vec(piece.offset, piece.length).unwrap();
                }
                check();
            }
            assert_eq!(ends, contents.map(|content| content.len()));
            joined
                .stream(|_| {
                    check();
                    Ok(())
                })
                .unwrap();
        }
    }
}
