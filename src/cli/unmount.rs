use std::path::PathBuf;

use super::{Exit, SUCCESS, output};
use crate::error::{Result, shown};
use crate::mount::{point, table};

/// Unmount, or clear a mount whose daemon has died
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "MNT")]
    mount_point: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let mount = table::ours_at(&self.mount_point)?;
        // Standing in the mount ourselves would make it busy.
        let _ = std::env::set_current_dir("/");
        let is_dead = mount.is_dead();
        point::unmount(&mount.point, is_dead)?;
        if is_dead {
            output::warn(&format!("cleared a dead mount at {}", shown(&mount.point)));
        }
        Ok(SUCCESS)
    }
}
