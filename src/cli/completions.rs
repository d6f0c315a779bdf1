use clap::CommandFactory;

use super::{Exit, SUCCESS, output};
use crate::error::Result;

/// Print the script that makes a shell complete safetfs commands
#[derive(clap::Args)]
pub(super) struct Arguments {
    shell: clap_complete::Shell,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        // Into memory first: the generators panic on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut super::Arguments::command(),
            "safetfs",
            &mut script,
        );
        output::print(|out| out.write_all(&script))?;
        Ok(SUCCESS)
    }
}
