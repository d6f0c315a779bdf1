//! A parallel map that hides network latency when many remote files are opened.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::Result;

const THREADS: usize = 32;

/// Maps `work` over `items`, on several threads if they are remote. Returns the results in order,
/// or the first error.
pub(crate) fn map_overlapping<T: Sync, R: Send>(
    items: &[T],
    are_remote: bool,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if !are_remote {
        return items.iter().map(work).collect();
    }
    let next = AtomicUsize::new(0);
    let drain = || {
        let mut results = Vec::new();
        while let number = next.fetch_add(1, Relaxed)
            && let Some(item) = items.get(number)
        {
            let result = work(item).inspect_err(|_| next.store(items.len(), Relaxed));
            results.push((number, result));
        }
        results
    };
    let mut results = std::thread::scope(|scope| {
        // A thread that cannot be started only leaves more for the rest.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, drain).ok();
        let threads: Vec<_> = (1..THREADS.min(items.len())).filter_map(spawn).collect();
        let mut results = drain();
        for thread in threads {
            results.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}
