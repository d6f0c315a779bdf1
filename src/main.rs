//! The `safetfs` command.

fn main() -> std::process::ExitCode {
    safetfs::run_command_line(std::env::args_os().collect()).into()
}
