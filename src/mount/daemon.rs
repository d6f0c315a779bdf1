//! The life of a mount, from the caller's terminal to its last request.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::options::Options;
use super::point::{self, Point};
use super::{logging, table};
use crate::checkpoint::{Checkpoint, storage};
use crate::control::{self, Card};
use crate::error::{Context, Result, shown};
use crate::fs::fuse::Session;
use crate::fs::{Tree, Volume};

/// Mounts, and serves from this process or a background one. All that can go wrong at start-up
/// happens before the fork, and so is reported to the caller. The process must have no threads.
pub(crate) fn start(checkpoint: Checkpoint, options: &Options, warn: &dyn Fn(&str)) -> Result<()> {
    let point = Point::prepare(&options.mount_point, warn)?;
    let log = match &options.log {
        Some(path) => Some(storage::absolute(path)?),
        None if options.foreground => None,
        None => Some(logging::default_path(&point.path)?),
    };
    logging::start(log.as_deref())?;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let sources: Vec<_> = options.sources.iter().flat_map(|path| storage::absolute(path)).collect();
    let card = Card {
        version: control::VERSION,
        pid: 0,
        sources: sources.iter().map(|path| text(path)).collect(),
        tensors: checkpoint.tensors.len(),
        nbytes: checkpoint.nbytes(),
        log: log.as_deref().map(text),
    };
    let volume = Arc::new(Volume::new(Tree::new(Arc::new(checkpoint)), options.direct_io));

    // From before the mount exists, so that no signal can leave it dead. A signal that the
    // caller ignores, as under nohup, stays ignored.
    let handled = [SIGINT, SIGTERM, SIGHUP].into_iter();
    let signals = Signals::new(handled.filter(|&signal| signal != SIGHUP || !is_ignored(signal)))
        .context("handle signals for", &point.path)?;
    let flags = [&options.kernel_flags[..], &["ro"]].concat();
    let session = Session::mount(volume.clone(), &point.path, &card.sources[0], &flags)
        .map_err(|cause| point::explain(&options.mount_point, &cause))?;
    let point = point.keep();
    let device = table::at(&point).map(|mount| mount.device);

    if !options.foreground && !fork_daemon(&point)? {
        // Dropping the session would unmount it. With its descriptor closed here, a daemon
        // that died makes the next call fail instead of hang.
        session.leave();
        return rustix::fs::statvfs(&point).map(drop).context("reach the daemon of", &point);
    }
    log::info!("mounted {} on {}", shown(Path::new(&card.sources.join(" "))), shown(&point));
    if log.is_some() {
        volume.tree.checkpoint().warnings.iter().for_each(|warning| log::warn!("{warning}"));
    }
    volume.tree.set_card(serde_json::json!(Card { pid: std::process::id(), ..card }).to_string());
    let result = serve(session, signals, &Place { point, device });
    if let (Err(error), Some(_)) = (&result, log) {
        log::error!("{}", error.report());
    }
    result
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns true in the daemon, which has let go of the terminal and the working directory.
fn fork_daemon(point: &Path) -> Result<bool> {
    let detach = || {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        // SAFETY: the process has a single thread, so the child may carry on as it likes.
        match unsafe { libc::fork() } {
            -1 => return Err(std::io::Error::last_os_error()),
            0 => {}
            _ => return Ok(false),
        }
        rustix::process::setsid()?;
        std::env::set_current_dir("/")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        Ok(true)
    };
    detach().context("start the daemon of", point)
}

/// Our entry in the table of mounts.
struct Place {
    point: PathBuf,
    device: Option<String>,
}

impl Place {
    /// Unmounts even if files are open, but never a later mount on the same folder.
    fn detach(&self) -> Result<()> {
        match table::at(&self.point) {
            Some(mount) if Some(&mount.device) == self.device.as_ref() => {
                point::unmount(&self.point, true)
            }
            _ => Ok(()),
        }
    }
}

enum End {
    Unmounted(std::io::Result<()>),
    Signal(i32),
}

fn serve(session: Session, mut signals: Signals, place: &Place) -> Result<()> {
    let (sender, ends) = mpsc::channel();
    let on_signal = sender.clone();
    std::thread::spawn(move || signals.forever().try_for_each(|s| on_signal.send(End::Signal(s))));
    std::thread::spawn(move || sender.send(End::Unmounted(session.run())));
    match ends.recv() {
        Ok(End::Unmounted(result)) => {
            log::info!("unmounted");
            // An aborted connection leaves its mount behind. After an unmount, though, a new
            // mount may already have both our folder and our device number.
            if table::at(&place.point).is_some_and(|mount| mount.is_dead()) {
                place.detach()?;
            }
            result.context("serve", &place.point)
        }
        Ok(End::Signal(signal)) => {
            log::info!("unmounting on signal {signal}");
            place.detach()
        }
        Err(_) => place.detach(),
    }
}
