//! Supervising a running daemon. The main thread runs every commit and so can get stuck; other
//! threads detect the mount's end, and keep the changes if the main thread does not respond.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use signal_hook::iterator::Signals;

use super::monitor::Watch;
use super::server::{CommandServer, Daemon};
use super::{descriptors, point, signals, state};
use crate::control::{Ending, TIMEOUT};
use crate::error::{Context, Error, Failure, Result, catching_panics};
use crate::fs::fuse::{Disconnection, Lanes, Session};
use crate::output::outcome::{Effect, Outcome, RESUME};
use crate::output::spool::Report;
use crate::staging::Staging;
use crate::storage::mount_table::{self, Mount};
use crate::tensor::content::Progress;
use crate::text::shown;

/// How long a closed file may wait before it is made durable.
const SYNC_INTERVAL: Duration = Duration::from_secs(2);
/// How long the main thread gets to abandon a commit and clean up.
const STOPPING: Duration = Duration::from_millis(500);

enum Event {
    /// The mount has ended, with the result of unmounting it.
    End(Ending, Result<()>),
    Commit(Sender<Result<Outcome>>),
}

/// The daemon's phase, which only advances in this order. Whichever of a signal and a disconnection
/// ends `Serving` decides how the mount ends.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Serving,
    /// The mount is gone, and a last commit may run.
    Disconnected,
    /// The changes are to be kept, and any commit given up.
    Stopping,
}

pub(super) struct Supervisor {
    point: PathBuf,
    device: Option<String>,
    server: Option<Arc<CommandServer>>,
    lanes: Arc<Lanes>,
    events: Sender<Event>,
    phase: Mutex<Phase>,
    /// The result of ending the staging, set by the one thread that does it.
    conclusion: OnceLock<Result<()>>,
}

impl Daemon for Supervisor {
    fn commit(&self) -> io::Result<Result<Outcome>> {
        let (sender, outcome) = mpsc::channel();
        let _ = self.events.send(Event::Commit(sender));
        outcome.recv().map_err(io::Error::other)
    }

    fn is_mounted(&self) -> bool {
        self.own_mount().is_some()
    }
}

impl Supervisor {
    pub fn run(
        point: PathBuf,
        device: Option<String>,
        server: Option<Arc<CommandServer>>,
        session: Session,
        signals: Signals,
    ) -> Result<()> {
        let (events, queue) = mpsc::channel();
        let lanes = session.lanes.clone();
        let (phase, conclusion) = Default::default();
        let this = Self { point, device, server, lanes, events, phase, conclusion };
        let this = Arc::new(this);
        let on_signal = this.clone();
        let on_disconnection = this.clone();
        signals::handle(signals, move |signal| on_signal.signalled(signal));
        if let Some(server) = &this.server {
            server.clone().serve(this.clone());
        }
        spawn(move || on_disconnection.disconnected(session.run()));

        let staging = this.server.as_ref().map(|server| &*server.staging);
        let result = loop {
            match (queue.recv_timeout(SYNC_INTERVAL), staging) {
                (Ok(Event::End(ending, left)), _) => break this.conclude(ending).and(left),
                (Ok(Event::Commit(reply)), Some(staging)) => {
                    // A commit begins with a sync, which keeping the changes has to wait for.
                    let _watch = this.watch_this_thread();
                    let _ = reply.send(this.commit_and_stay(staging));
                }
                (_, Some(staging)) => {
                    let _watch = this.watch_this_thread();
                    sync(staging);
                }
                (_, None) => {}
            }
        };
        if this.is_stopping() { exit(&result) } else { result }
    }

    /// Counts this thread's CPU time as progress, which keeps `unmount --keep` waiting.
    fn watch_this_thread(&self) -> Option<Watch<'_>> {
        self.server.as_ref()?.monitor.watch_this_thread()
    }

    fn is_stopping(&self) -> bool {
        *self.phase.lock() == Phase::Stopping
    }

    /// Finds our mount by its device number, since a folder above it may have been renamed.
    fn own_mount(&self) -> Option<Mount> {
        mount_table::all()
            .into_iter()
            .find(|mount| mount.is_ours() && Some(&mount.device) == self.device.as_ref())
    }

    fn is_unused(&self) -> bool {
        let entry = mount_table::settings_of(self.device.as_deref().unwrap_or("none"));
        (0..20).any(|_| {
            sleep(Duration::from_millis(10));
            !entry.exists()
        })
    }

    fn signalled(&self, signal: i32) {
        let before = std::mem::replace(&mut *self.phase.lock(), Phase::Stopping);
        let mut left = Ok(());
        if before == Phase::Serving {
            let unmount =
                |own: Mount| point::unmount_by(Instant::now() + TIMEOUT, &own.point, true);
            left = self.own_mount().map_or(Ok(()), unmount);
            log::info!("unmounting on signal {signal}");
            let _ = self.events.send(Event::End(Ending::Keep, left.clone()));
        }
        self.keep_if_stuck(left);
    }

    fn disconnected(&self, how: io::Result<Disconnection>) {
        match &mut *self.phase.lock() {
            phase @ Phase::Serving => *phase = Phase::Disconnected,
            Phase::Disconnected | Phase::Stopping => return,
        }
        // A broken connection leaves its mount behind. After an unmount, though, a new and live
        // mount may already have our device number.
        let dead = self.own_mount().filter(Mount::is_dead);
        let is_unmounted = matches!(how, Ok(Disconnection::Unmounted)) && dead.is_none();
        let ending = match &self.server {
            _ if !is_unmounted => Ending::Keep,
            Some(server) => server.end_requests.ending(),
            None => Ending::Commit,
        };
        if ending == Ending::Keep {
            *self.phase.lock() = Phase::Stopping;
        }
        if is_unmounted {
            log::info!("unmounted");
            self.lanes.await_writes();
            self.server.iter().for_each(|server| server.staging.close_flushed(|| self.is_unused()));
        } else {
            log::warn!("the connection to the kernel was aborted");
        }
        let cleared = dead.map_or(Ok(()), |dead| point::unmount(&dead.point, true));
        let left = how.context("serve", &self.point).and(cleared);
        let _ = self.events.send(Event::End(ending, left.clone()));
        if ending == Ending::Keep {
            self.keep_if_stuck(left);
        }
    }

    /// Ends the daemon from this thread, unless the main one does so first.
    fn keep_if_stuck(&self, left: Result<()>) -> ! {
        sleep(STOPPING);
        exit(&self.conclude(Ending::Keep).and(left))
    }

    fn commit_and_stay(&self, staging: &Staging) -> Result<Outcome> {
        // A file that is being closed may need one last change.
        staging.await_releases();
        let commit = || self.reporting(staging, |progress| staging.commit(progress));
        let outcome = self.lanes.without_changes(commit);
        let _ = self.report(staging, &Report::Mounted);
        outcome.inspect_err(|error| log::error!("{}", error.report()))
    }

    /// Publishes progress in the spool. Fails once the daemon is stopping, since another thread may
    /// have made the final report.
    fn report(&self, staging: &Staging, report: &Report) -> Result<()> {
        self.check_not_stopping().map(|()| staging.spool.report(report))
    }

    fn check_not_stopping(&self) -> Result<()> {
        if self.is_stopping() { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Runs a commit, telling waiters how far it is, until it is stopped.
    fn reporting(
        &self,
        staging: &Staging,
        commit: impl FnOnce(Progress<'_>) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let mut last = Instant::now();
        self.report(staging, &Report::Committing { done: 0, total: 1 })?;
        let mut progress = |done, total| {
            if last.elapsed() > Duration::from_millis(100) {
                self.report(staging, &Report::Committing { done, total })?;
                last = Instant::now();
            }
            self.check_not_stopping()
        };
        let outcome = catching_panics(|| commit(&mut progress))?;
        outcome.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        if outcome.effect == Effect::Written {
            log::info!("committed {}", shown(&staging.target.path));
        }
        Ok(outcome)
    }

    fn conclude(&self, ending: Ending) -> Result<()> {
        let Some(server) = &self.server else { return Ok(()) };
        let staging = &*server.staging;
        let _watch = self.watch_this_thread();
        // Commit before claiming `conclusion`, so that a signal can still end the daemon meanwhile.
        let finished = match ending {
            Ending::Commit => Some(self.reporting(staging, |it| staging.finish(it))),
            Ending::CommitAndRecord => {
                Some(self.reporting(staging, |it| staging.finish_with_record(it)))
            }
            Ending::Keep | Ending::Discard => None,
        };
        let conclusion = self.conclusion.get_or_init(|| {
            let outcome = finished.unwrap_or_else(|| match ending {
                Ending::Discard => Ok(Outcome {
                    effect: Effect::Discarded,
                    ..Outcome::nothing_written(&staging.target.path)
                }),
                _ => staging.keep(),
            });
            let outcome = leave_spool(staging, ending, outcome);
            server.tell_followers(&outcome);
            outcome?.unless_kept().map(drop)
        });
        conclusion.clone()
    }
}

/// Removes the spool unless it holds changes, and makes the last report.
fn leave_spool(staging: &Staging, ending: Ending, outcome: Result<Outcome>) -> Result<Outcome> {
    let outcome = outcome.map(|mut outcome| {
        if outcome.effect != Effect::Kept {
            state::set_outcome(&staging.target.path, Some(&outcome));
            let is_record = ending == Ending::CommitAndRecord && staging.has_changed_source();
            if !is_record && let Err(error) = staging.remove_spool() {
                outcome.warnings.push(format!("the spool is left behind: {error}"));
            }
        }
        outcome
    });
    let outcome = outcome.map_err(|error| {
        sync(staging);
        let spool = shown(&staging.spool.path);
        error.and_hint(&format!("the staged changes are kept in {spool}: {RESUME}"))
    });
    staging.spool.report(&Report::Ended(outcome.clone().map_err(Failure::from)));
    outcome
}

fn sync(staging: &Staging) {
    catching_panics(|| staging.sync()).unwrap_or_else(|error| log::error!("{error}"));
}

/// Ends the process while other threads may be stuck, and files of the mount still open.
fn exit(result: &Result<()>) -> ! {
    if let Err(error) = result {
        log::error!("{}", error.report());
    }
    descriptors::hang_up();
    std::process::exit(result.is_err().into())
}
