//! Starting, serving and ending a mount.

#[cfg(target_os = "linux")]
mod daemon;
#[cfg(target_os = "linux")]
mod descriptors;
#[cfg(target_os = "linux")]
mod intents;
mod logging;
pub(crate) mod options;
pub(crate) mod point;
#[cfg(target_os = "linux")]
mod pulse;
#[cfg(target_os = "linux")]
mod server;
#[cfg(target_os = "linux")]
mod signals;
mod state;
#[cfg(target_os = "linux")]
mod supervisor;
#[cfg(target_os = "linux")]
mod survey;

#[cfg(target_os = "linux")]
pub(crate) use daemon::start;
pub(crate) use state::{last_outcome, left_log};

#[cfg(not(target_os = "linux"))]
pub(crate) fn start(
    _: crate::Checkpoint,
    _: &options::Options,
    _: &dyn Fn(&str),
) -> crate::Result<()> {
    Err(crate::Error::invalid("mounting needs Linux")
        .with_hint("`safetfs ls` and `safetfs cat` give the same tree with no mount"))
}
