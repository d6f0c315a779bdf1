//! Tracking how commands want their unmount to end: by committing, keeping or discarding.

use parking_lot::Mutex;

use crate::control::Ending;

/// The number of a command's connection to the daemon.
pub(super) type Connection = usize;

#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    /// The command has not unmounted yet, so its intent is dropped if it disconnects.
    While(Connection),
    Confirmed,
}

/// The endings that commands have asked for, oldest first.
#[derive(Default)]
pub(super) struct EndRequests(Mutex<Vec<(Ending, Lifetime)>>);

impl EndRequests {
    pub fn declare(&self, connection: Connection, ending: Ending) {
        let mut end_requests = self.0.lock();
        end_requests.retain(|&(_, lifetime)| lifetime != Lifetime::While(connection));
        end_requests.push((ending, Lifetime::While(connection)));
    }

    pub fn confirm(&self, connection: Connection) {
        for (_, lifetime) in self.0.lock().iter_mut() {
            if *lifetime == Lifetime::While(connection) {
                *lifetime = Lifetime::Confirmed;
            }
        }
    }

    pub fn withdraw(&self, connection: Connection) {
        self.0.lock().retain(|&(_, lifetime)| lifetime != Lifetime::While(connection));
    }

    /// Whether `connection` has asked for an ending that leaves something in the spool.
    pub fn is_to_keep(&self, connection: Connection) -> bool {
        let end_requests = self.0.lock();
        let endings = [Ending::Keep, Ending::CommitAndRecord];
        endings.iter().any(|&ending| end_requests.contains(&(ending, Lifetime::While(connection))))
    }

    /// The ending for an unmount that happens now. If commands race, we cannot tell which one
    /// unmounted, so keeping wins: it can be undone, and a commit or a discard cannot.
    pub fn ending(&self) -> Ending {
        let end_requests = self.0.lock();
        let keep = end_requests.iter().find(|(ending, _)| *ending == Ending::Keep);
        keep.or(end_requests.last()).map_or(Ending::Commit, |&(ending, _)| ending)
    }
}
