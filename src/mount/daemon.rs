//! A daemon's start-up, from opening its source to serving it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use signal_hook::iterator::Signals;

use super::caller::Caller;
use super::options::Options;
use super::point::{self, Point};
use super::server::CommandServer;
use super::supervisor::Supervisor;
use super::{logging, signals, state};
use crate::check;
use crate::checkpoint::Checkpoint;
use crate::control::{self, CachedFiles, DaemonInfo};
use crate::edit::Edits;
use crate::error::{Context, Error, Result};
use crate::format::PROBLEMS;
use crate::fs::fuse::{Audience, Session};
use crate::fs::{Tree, Volume};
use crate::output::spool::recovery;
use crate::output::target::Target;
use crate::staging::Staging;
use crate::storage::{self, mount_table};
use crate::text::shown;

/// A mount that has been announced, and is yet to be served.
struct Started {
    point: PathBuf,
    device: Option<String>,
    sources: Vec<String>,
    cached: Option<CachedFiles>,
    log: Option<PathBuf>,
    volume: Arc<Volume>,
    server: Option<Arc<CommandServer>>,
    session: Session,
    signals: Signals,
}

/// Mounts, and serves from this process until the mount ends. The process must have no threads.
pub(crate) fn run(options: &Options, caller: &dyn Caller) -> Result<()> {
    spare_address_space();
    let started = match start(options, caller) {
        // The last commit of an earlier mount has just replaced the source.
        Err(error) if error.raw_os_error() == Some(libc::ESTALE) => start(options, caller),
        started => started,
    };
    serve(started?)
}

/// The one place where a daemon opens its source.
fn open_source(options: &Options, warn: &dyn Fn(&str)) -> Result<Checkpoint> {
    if let Some(plan) = &options.plan {
        return Ok(Checkpoint::clone(plan.replay(None, Vec::new())?.0.checkpoint()?));
    }
    if options.sources.is_empty() {
        return Ok(Checkpoint::empty());
    }
    let checkpoint = Checkpoint::open_with(&options.sources, &options.opening)?;
    checkpoint.warnings.iter().for_each(|warning| warn(warning));
    Ok(checkpoint)
}

/// Opens the source, mounts, and announces the mount. On failure, nothing stays mounted and no
/// staged change is lost.
fn start(options: &Options, caller: &dyn Caller) -> Result<Started> {
    let warn = &|message: &str| caller.warn(message);
    // The source comes first, so that one that is refused leaves nothing behind. Opening it can
    // take long, and until then there is nothing to undo.
    caller.die_with_caller(true)?;
    // An output that is refused is reported once the source is open.
    if let Some(Ok(target)) = target_of(options) {
        recovery::finish_interrupted(&target, warn)?;
    }
    let checkpoint = open_source(options, warn)?;
    let edits = Edits::open(&options.edits, &options.opening);
    edits.check()?;
    caller.die_with_caller(false)?;

    options.check()?;
    let point = Point::prepare(&options.mount_point, warn)?;
    let log = match &options.log {
        Some(path) => Some(apart_from(&point.path, "log", storage::absolute(path)?)?),
        None if options.foreground => None,
        None => Some(state::log_path(&point.path)?),
    };
    logging::start(log.as_deref())?;
    let (tree, staging) = build_tree(checkpoint, edits, &point.path, options, warn)?;
    let volume = Arc::new(Volume::new(tree, options.direct_io));
    let sources: Vec<_> = options.sources.iter().flat_map(|it| storage::public_name(it)).collect();
    let cached = cached_files(volume.tree.checkpoint(), options);

    let mount = || {
        // Catch signals before mounting, so that none can leave a dead mount.
        let signals = signals::catch().context("handle signals for", &point.path)?;
        let server = staging.clone().map(CommandServer::listen).transpose()?;
        let name = sources.first().map_or("safetfs", String::as_str);
        // Dropping the session unmounts it.
        let session = Session::mount(volume.clone(), &point.path, name, options.session)
            .map_err(|cause| point::explain(&options.mount_point, &cause))?;
        let device = mount_table::at(&point.path).map(|mount| mount.device);
        widen_read_ahead(device.as_deref(), volume.tree.checkpoint());
        caller.announce(&point.path, std::process::id())?;
        Ok(Started {
            point: point.keep(),
            device,
            sources,
            cached,
            log,
            volume,
            server,
            session,
            signals,
        })
    };
    mount().inspect_err(|_| {
        if let Some(staging) = staging.filter(|staging| !staging.has_changes()) {
            let _ = staging.remove_spool();
        }
    })
}

fn serve(started: Started) -> Result<()> {
    let Started { point, device, sources, cached, log, volume, server, session, signals } = started;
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
        log: log.as_ref().map(|path| path.to_string_lossy().into_owned()),
        staging: server.as_ref().map(|server| server.contact.clone()),
        fetched: None,
        cached,
    };
    volume.tree.set_daemon_info(info.into_content());
    let result = Supervisor::run(point, device, server, session, signals);
    if let (Err(error), Some(_)) = (&result, log) {
        log::error!("{}", error.report());
    }
    result
}

/// Where the remote files are cached, for `status`. `None` if no source or operand is remote.
fn cached_files(checkpoint: &Checkpoint, options: &Options) -> Option<CachedFiles> {
    let is_remote = options.sources.iter().any(|source| storage::scheme_of(source).is_some());
    (is_remote || checkpoint.history.operand_files.iter().any(|file| file.location().is_remote()))
        .then_some(())?;
    let source = checkpoint.opened();
    let companions = source.companions.entries.iter().filter_map(|each| each.content.clone()?.ok());
    let tensors = source.tensors.values().map(|tensor| tensor.content.clone());
    let inputs = tensors.chain(companions).flat_map(|content| content.inputs());
    let blobs = inputs.map(|run| run.blob).chain(checkpoint.history.operand_files.iter().cloned());
    let keys = blobs.filter_map(|blob| blob.cache_key().map(str::to_owned)).collect();
    Some(CachedFiles { folder: options.opening.remote.cache_folder().ok()?.into(), keys })
}

fn target_of(options: &Options) -> Option<Result<Target>> {
    options.output.as_ref().map(|out| {
        Ok(Target::of_tensors(out, options.max_shard_size, options.force)?.allowing(options.allow))
    })
}

fn build_tree(
    checkpoint: Checkpoint,
    edits: Edits<'_>,
    point: &Path,
    options: &Options,
    warn: &dyn Fn(&str),
) -> Result<(Tree, Option<Arc<Staging>>)> {
    let target = target_of(options).transpose()?;
    // A folder that is changed in place is never walked or replaced, so it may hold the mount point.
    let whole = target.as_ref().filter(|target| !target.is_folder_of(&checkpoint));
    let output = whole.map(|target| apart_from(point, "output", target.path.clone()));
    let output = output.transpose()?;
    let excluded = [point, output.as_deref().unwrap_or(point)];
    let checkpoint = &edits.apply(checkpoint.with_companions(&excluded)?, warn)?;
    drop(edits);
    checkpoint.companions.omissions().for_each(|warning| warn(&warning));
    let start =
        |target| Staging::start(checkpoint, &options.edits, target, options.left_changes, warn);
    let staging = target.map(start).transpose()?.map(Arc::new);
    if let Some(Err(error)) = staging.as_deref().map(Staging::register) {
        warn(&format!("other runs cannot see that this mount needs its source: {error}"));
    }
    check::pin_configs(checkpoint);
    let tree = Tree::new(checkpoint, staging.clone(), options.allow);
    if let Some(error) = tree.model_problem() {
        warn(&format!("model/ holds only {PROBLEMS}: {}", error.report()));
    }
    if options.session.audience == Audience::Everyone && !tree.is_public() {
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

/// Limits glibc to one malloc arena under `ulimit -v`. Each thread's arena reserves 64 MiB of
/// address space, which would leave none for the work.
fn spare_address_space() {
    #[cfg(target_env = "gnu")]
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        // SAFETY: it only changes a setting of the allocator, and there is no other thread yet.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}

/// Raises the kernel's read-ahead for the source files and for this mount. Only root may do the
/// second, and both are only advice.
fn widen_read_ahead(device: Option<&str>, source: &Checkpoint) {
    source.origin.files().iter().for_each(|file| file.expect_reads_in_order());
    if let Some(device) = device {
        let _ = std::fs::write(mount_table::settings_of(device).join("read_ahead_kb"), "512");
    }
}

/// Fails if `path` overlaps the mount point: a daemon writing into its own mount would deadlock.
fn apart_from(point: &Path, what: &str, path: PathBuf) -> Result<PathBuf> {
    if path.starts_with(point) || point.starts_with(&path) {
        let message =
            format!("the {what} {} overlaps the mount point {}", shown(&path), shown(point));
        return Err(Error::invalid(message).with_hint("put them side by side"));
    }
    Ok(path)
}
