//! A daemon's end of the socket on which commands reach its staging.

use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread::spawn;

use parking_lot::Mutex;

use super::end_requests::{Connection, EndRequests};
use super::monitor::{ProgressMonitor, TICK};
use super::pending_worker::PendingWorker;
use super::state;
use crate::control::{self, Contact, Request};
use crate::error::{Context, Result};
use crate::output::outcome::Outcome;
use crate::staging::Staging;

/// What a command's connection needs from the rest of the daemon.
pub(super) trait Daemon: Send + Sync + 'static {
    fn commit(&self) -> io::Result<Result<Outcome>>;
    fn is_mounted(&self) -> bool;
}

pub(super) struct CommandServer {
    pub staging: Arc<Staging>,
    listener: UnixListener,
    pub contact: Contact,
    pub end_requests: EndRequests,
    /// The connections that wait for the final outcome. Each is alive for as long as it is open.
    followers: Mutex<Vec<Weak<UnixStream>>>,
    /// Monitors the threads that are syncing or ending the staging.
    pub monitor: ProgressMonitor,
}

impl CommandServer {
    pub fn listen(staging: Arc<Staging>) -> Result<Arc<Self>> {
        let socket = format!("safetfs-{:016x}", crate::storage::per_process::random());
        let listener =
            control::address(&socket).and_then(|address| UnixListener::bind_addr(&address));
        state::set_outcome(&staging.target.path, None);
        let listener = listener.context("listen for commands about", &staging.target.path)?;
        let output = staging.target.path.clone().into();
        let owner = rustix::process::geteuid().as_raw();
        let contact = Contact { output, owner, socket };
        let (end_requests, followers, monitor) = Default::default();
        Ok(Arc::new(Self { staging, listener, contact, end_requests, followers, monitor }))
    }

    pub fn serve(self: Arc<Self>, daemon: Arc<impl Daemon>) {
        let pending_worker = Arc::new(PendingWorker::start(self.staging.clone()));
        spawn(move || {
            for (connection, stream) in self.listener.incoming().flatten().enumerate() {
                let peer = rustix::net::sockopt::socket_peercred(&stream);
                if peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid()) {
                    let server = self.clone();
                    let pending_worker = pending_worker.clone();
                    let daemon = daemon.clone();
                    spawn(move || {
                        let _ =
                            server.converse(connection, &stream.into(), &pending_worker, &*daemon);
                        // The command may have been killed between its unmount and confirming it.
                        if server.end_requests.is_to_keep(connection) && !daemon.is_mounted() {
                            server.end_requests.confirm(connection);
                        } else {
                            server.end_requests.withdraw(connection);
                        }
                    });
                }
            }
        });
    }

    fn converse(
        &self,
        connection: Connection,
        stream: &Arc<UnixStream>,
        pending_worker: &PendingWorker,
        daemon: &impl Daemon,
    ) -> io::Result<()> {
        let mut lines = BufReader::new(&**stream);
        loop {
            match control::receive(&mut lines)? {
                Request::Status => pending_worker.answer(stream)?,
                Request::Commit => control::answer(stream, daemon.commit()?)?,
                Request::Confirm => {
                    self.end_requests.confirm(connection);
                    control::answer(stream, Ok(()))?;
                }
                Request::Intend(ending) => {
                    self.end_requests.declare(connection, ending);
                    control::answer(stream, Ok(()))?;
                }
                Request::Follow => {
                    // Hold the lock while replying, so that the outcome cannot be sent before this
                    // reply.
                    let mut followers = self.followers.lock();
                    followers.push(Arc::downgrade(stream));
                    control::answer(stream, Ok(()))?;
                    drop(followers);
                    return self.send_heartbeats(stream);
                }
            }
        }
    }

    /// Sends a follower heartbeats, so that it waits for a slow disk but not for a stalled one.
    fn send_heartbeats(&self, stream: &UnixStream) -> io::Result<()> {
        let mut before = self.monitor.read();
        loop {
            std::thread::sleep(TICK);
            // Hold the lock, so that no heartbeat lands inside the outcome.
            let _followers = self.followers.lock();
            self.monitor.beat(stream, &mut before)?;
        }
    }

    pub fn tell_followers(&self, outcome: &Result<Outcome>) {
        for stream in self.followers.lock().iter().filter_map(Weak::upgrade) {
            let _ = control::answer(&stream, outcome.clone());
        }
    }
}
