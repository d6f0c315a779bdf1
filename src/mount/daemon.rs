//! Starting a mount, from the caller's terminal to the background.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::options::Options;
use super::point::{self, Point};
use super::server::CommandServer;
use super::supervisor::Supervisor;
use super::{descriptors, logging, signals, state};
use crate::checkpoint::Checkpoint;
use crate::control::{self, DaemonInfo};
use crate::error::{Context, Error, Result, shown};
use crate::fs::fuse::Session;
use crate::fs::{Tree, Volume};
use crate::staging::Staging;
use crate::storage::{self, mount_table};
use crate::write::target::Target;

/// Mounts, and serves from this process or a background one. All that can go wrong at start-up
/// happens before the fork, and so is reported to the caller. The process must have no threads.
pub(crate) fn start(checkpoint: Checkpoint, options: &Options, warn: &dyn Fn(&str)) -> Result<()> {
    options.check()?;
    spare_address_space();
    let point = Point::prepare(&options.mount_point, warn)?;
    let log = match &options.log {
        Some(path) => Some(apart_from(&point.path, "log", storage::absolute(path)?)?),
        None if options.foreground => None,
        None => Some(state::log_path(&point.path)?),
    };
    logging::start(log.as_deref())?;
    let (tree, staging) = open(checkpoint, &point.path, options, warn)?;
    let volume = Arc::new(Volume::new(tree, options.direct_io));

    let text = |path: &Path| path.to_string_lossy().into_owned();
    let sources = options.sources.iter().flat_map(|path| storage::absolute(path));
    let sources: Vec<_> = sources.map(|path| text(&path)).collect();
    let (signals, server, session) = (|| {
        // From before the mount exists, so that no signal can leave it dead.
        let signals = signals::catch().context("handle signals for", &point.path)?;
        let server = staging.clone().map(CommandServer::listen).transpose()?;
        let name = sources.first().map_or("safetfs", String::as_str);
        let session = Session::mount(volume.clone(), &point.path, name, &options.flags);
        Ok((
            signals,
            server,
            session.map_err(|cause| point::explain(&options.mount_point, &cause))?,
        ))
    })()
    .inspect_err(|_: &Error| {
        if let Some(staging) = staging.filter(|staging| !staging.has_changes()) {
            let _ = staging.remove_spool();
        }
    })?;
    let point = point.keep();
    let device = mount_table::at(&point).map(|mount| mount.device);
    widen_read_ahead(device.as_deref(), volume.tree.checkpoint());

    if !options.foreground && !fork_daemon(&point)? {
        // Dropping the session would unmount it. With its descriptor closed here, a daemon
        // that died makes the next call fail instead of hang.
        session.leave();
        return rustix::fs::statvfs(&point).map(drop).context("reach the daemon of", &point);
    }
    let checkpoint = volume.tree.checkpoint();
    log::info!("mounted {} on {}", shown(Path::new(&sources.join(" "))), shown(&point));
    if log.is_some() {
        checkpoint.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    }
    let info = DaemonInfo {
        version: control::VERSION,
        pid: std::process::id(),
        sources,
        tensors: checkpoint.tensors.len(),
        nbytes: checkpoint.nbytes(),
        log: log.as_deref().map(text),
        staging: server.as_ref().map(|server| server.contact.clone()),
    };
    volume.tree.set_daemon_info(serde_json::json!(info).to_string());
    let result = Supervisor::run(point, device, server, session, signals);
    if let (Err(error), Some(_)) = (&result, log) {
        log::error!("{}", error.report());
    }
    result
}

fn open(
    checkpoint: Checkpoint,
    point: &Path,
    options: &Options,
    warn: &dyn Fn(&str),
) -> Result<(Tree, Option<Arc<Staging>>)> {
    let target =
        options.output.as_ref().map(|out| Target::new(out, options.max_shard_size, options.force));
    let target = target.transpose()?;
    let output = target.as_ref().map(|target| apart_from(point, "output", target.path.clone()));
    let output = output.transpose()?;
    let excluded = [point, output.as_deref().unwrap_or(point)];
    let checkpoint = &Arc::new(checkpoint.with_companions(&excluded));
    checkpoint.companions.warnings.iter().for_each(|warning| warn(warning));
    let start = |target| Staging::start(checkpoint, target, options.discard, warn);
    let staging = target.map(start).transpose()?.map(Arc::new);
    let tree = Tree::new(checkpoint, staging.clone());
    if options.flags.contains(&"allow_other") && !tree.is_public() {
        warn("not everyone can read the source, so not everyone can read the mount");
    }
    // Parsing has freed far more memory than serving will ever ask for again.
    #[cfg(target_env = "gnu")]
    // SAFETY: it only returns unused pages to the system.
    unsafe {
        libc::malloc_trim(0);
    }
    Ok((tree, staging))
}

/// glibc reserves 64 MiB of address space for each thread's heap. Under `ulimit -v` that leaves
/// none for the work, so there the threads share one heap.
fn spare_address_space() {
    #[cfg(target_env = "gnu")]
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        // SAFETY: it only changes a setting of the allocator, and there is no other thread yet.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}

/// Has the kernel fetch more at a time, from the source and from this mount alone. Only root may
/// ask for the second, and both are only advice.
fn widen_read_ahead(device: Option<&str>, source: &Checkpoint) {
    source.origin.files().iter().for_each(|file| file.expect_reads_in_order());
    if let Some(device) = device {
        let _ = std::fs::write(mount_table::settings_of(device).join("read_ahead_kb"), "512");
    }
}

/// A daemon that wrote inside its own mount would wait for itself.
fn apart_from(point: &Path, what: &str, path: std::path::PathBuf) -> Result<std::path::PathBuf> {
    if path.starts_with(point) || point.starts_with(&path) {
        let message =
            format!("the {what} {} overlaps the mount point {}", shown(&path), shown(point));
        return Err(Error::invalid(message).with_hint("put them side by side"));
    }
    Ok(path)
}

/// Returns true in the daemon, which has let go of all that belongs to its caller.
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
        descriptors::close_inherited();
        Ok(true)
    };
    detach().context("start the daemon of", point)
}
