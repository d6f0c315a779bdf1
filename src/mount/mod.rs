//! Starting, serving and ending a mount.

#[cfg(target_os = "linux")]
mod background;
#[cfg(target_os = "linux")]
mod caller;
#[cfg(target_os = "linux")]
mod daemon;
#[cfg(target_os = "linux")]
mod descriptors;
#[cfg(target_os = "linux")]
mod intents;
#[cfg(target_os = "linux")]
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

pub(crate) use state::{last_outcome, left_log};
#[cfg(target_os = "linux")]
pub(crate) use {
    background::start as start_in_background, caller::Caller, daemon::run as run_in_foreground,
};
