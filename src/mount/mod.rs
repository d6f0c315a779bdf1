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
mod end_requests;
#[cfg(target_os = "linux")]
mod logging;
#[cfg(target_os = "linux")]
mod monitor;
pub(crate) mod options;
#[cfg(target_os = "linux")]
mod pending_worker;
pub(crate) mod point;
#[cfg(target_os = "linux")]
mod server;
#[cfg(target_os = "linux")]
mod signals;
mod state;
#[cfg(target_os = "linux")]
mod supervisor;

pub(crate) use state::{last_outcome, left_log};
#[cfg(target_os = "linux")]
pub(crate) use {
    background::start as start_in_background, caller::Caller, daemon::run as run_in_foreground,
};
