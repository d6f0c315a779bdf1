//! Interrupting slow requests. The kernel holds a caller until its request is answered, even after
//! SIGKILL, so each reply is kept where an interrupt can answer it first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;

/// How long an interrupted request goes on when we cannot see whether its caller is dying, as from
/// another PID namespace. A rare `EINTR` is better than a process that cannot be killed.
const UNSEEN_GRACE: Duration = Duration::from_secs(1);

/// What ends a wait with `EINTR`.
#[derive(Clone, Copy)]
pub(super) enum Until {
    /// Only a fatal signal, as on NFS: few programs expect `EINTR` from a file, and in a page fault
    /// it becomes a SIGBUS.
    Killed,
    Signalled,
}

#[derive(Default)]
pub(super) struct Callers(Mutex<HashMap<RequestId, Caller>>);

struct Caller {
    thread: u32,
    until: Until,
    interrupted: Option<Instant>,
    dismiss: Box<dyn FnOnce() + Send>,
}

/// A reply, for whoever takes it first: the request's work, or an interrupt.
pub(super) struct Slot<R> {
    reply: Arc<Mutex<Option<R>>>,
    request: RequestId,
    callers: Arc<Callers>,
}

impl Callers {
    pub fn hold<R: Send + 'static>(
        self: &Arc<Self>,
        request: &Request,
        until: Until,
        reply: R,
        fail: fn(R, Errno),
    ) -> Slot<R> {
        let reply = Arc::new(Mutex::new(Some(reply)));
        let shared = reply.clone();
        let dismiss = Box::new(move || {
            if let Some(reply) = shared.lock().take() {
                fail(reply, Errno::EINTR);
            }
        });
        let caller = Caller { thread: request.pid(), until, interrupted: None, dismiss };
        self.0.lock().insert(request.request_id(), caller);
        Slot { reply, request: request.request_id(), callers: self.clone() }
    }

    /// Handles an interrupt by answering `EINTR`. Returns false if the request is not held, or its
    /// caller should keep waiting for now.
    pub fn interrupt(&self, request: RequestId) -> bool {
        let found = self.0.lock().get_mut(&request).map(|caller| {
            (caller.thread, caller.until, *caller.interrupted.get_or_insert_with(Instant::now))
        });
        let is_over = found.is_some_and(|(thread, until, since)| match until {
            Until::Signalled => true,
            Until::Killed => is_dying(thread).unwrap_or(since.elapsed() >= UNSEEN_GRACE),
        });
        let caller = is_over.then(|| self.0.lock().remove(&request)).flatten();
        caller.map(|caller| (caller.dismiss)()).is_some()
    }
}

impl<R> Slot<R> {
    pub fn is_awaited(&self) -> bool {
        self.reply.lock().is_some()
    }

    /// Claims the reply, after which the request cannot be interrupted. `None` if it already was.
    pub fn take(self) -> Option<R> {
        self.reply.lock().take()
    }
}

impl<R> Drop for Slot<R> {
    fn drop(&mut self) {
        self.callers.0.lock().remove(&self.request);
    }
}

/// Whether a thread has a signal waiting that will end it, if that can be seen.
fn is_dying(thread: u32) -> Option<bool> {
    use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let set = |name| {
        let digits = status.lines().find_map(|line| line.strip_prefix(name))?;
        u128::from_str_radix(digits.trim(), 16).ok()
    };
    let harmless = [SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH];
    let harmless: u128 = harmless.iter().map(|signal| 1 << (signal - 1)).sum();
    let survived = harmless | set("SigBlk:")? | set("SigIgn:")? | set("SigCgt:")?;
    Some((set("SigPnd:")? | set("ShdPnd:")?) & !survived != 0)
}
