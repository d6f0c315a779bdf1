use clap::CommandFactory;
use clap_mangen::Man;

use super::{Exit, SUCCESS, output};
use crate::error::Result;

/// Print the manual page; read it with `safetfs man | man -l -`
#[derive(clap::Args)]
pub(super) struct Arguments {}

impl Arguments {
    #[expect(clippy::unused_self, reason = "as every command")]
    pub fn run(self) -> Result<Exit> {
        let mut command = super::Arguments::command().disable_help_subcommand(true);
        command.build();
        output::print(|out| {
            let page = Man::new(command.clone());
            page.render_title(out)?;
            page.render_name_section(out)?;
            page.render_synopsis_section(out)?;
            page.render_description_section(out)?;
            // One page, on which each command's sections become one section under its name.
            for subcommand in command.get_subcommands() {
                let page = Man::new(subcommand.clone());
                let mut text = Vec::new();
                page.render_synopsis_section(&mut text)?;
                page.render_description_section(&mut text)?;
                page.render_options_section(&mut text)?;
                writeln!(out, ".SH {}", subcommand.get_name().to_uppercase())?;
                for line in String::from_utf8_lossy(&text).lines() {
                    writeln!(out, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
                }
            }
            Ok(())
        })?;
        Ok(SUCCESS)
    }
}
