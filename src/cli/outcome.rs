//! Following a daemon's commit, and saying how any commit went.

use std::path::Path;
use std::time::{Duration, Instant};

use super::{Exit, SUCCESS, output};
use crate::error::{Error, Failure, Result};
use crate::output::outcome::{Effect, Outcome, RESUME};
use crate::output::spool::{Report, Watcher};
use crate::progress::Bar;
use crate::text::{counted, in_units, printable, quoted, shown};

/// Shows the daemon's progress until `is_done`.
pub(super) fn follow(watcher: &Watcher, mut is_done: impl FnMut() -> bool) {
    let mut bar = Bar::new("committing");
    let started = Instant::now();
    while !is_done() {
        if let Some(Report::Committing { done, total }) = watcher.report() {
            let _ = bar.update(done, total);
        }
        std::thread::sleep(
            (started.elapsed() / 50).clamp(Duration::from_micros(500), Duration::from_millis(20)),
        );
    }
}

/// Waits for the daemon that stages `out` to end, and gives its result.
pub(super) fn of_daemon(watcher: &Watcher, out: &Path) -> Result<Outcome> {
    let mut since = Some(Instant::now());
    follow(watcher, || {
        if since.take_if(|since| since.elapsed().as_secs() >= 2).is_some()
            && matches!(watcher.report(), Some(Report::Mounted))
        {
            output::note(
                "waiting: it is still mounted somewhere, such as in a bind mount or a container",
            );
        }
        watcher.has_ended()
    });
    match watcher.report() {
        Some(Report::Ended(outcome)) => outcome.map_err(Failure::into_error),
        _ => Err(Error::invalid(format!(
            "the daemon that staged {} stopped before it was done",
            shown(out)
        ))
        .with_hint(format!("the staged changes are kept: {RESUME}"))),
    }
}

#[derive(clap::Args)]
pub(super) struct Format {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn show(&self, outcome: &Outcome) -> Result<Exit> {
        outcome.warnings.iter().for_each(|warning| output::warn(warning));
        if self.json {
            return match output::print_json(outcome) {
                Err(error) if outcome.effect == Effect::Written => {
                    Err(error.and_hint("the output was written all the same"))
                }
                printed => printed.map(|()| SUCCESS),
            };
        }
        let Some(out) = outcome.output.as_deref().map(printable) else { return Ok(SUCCESS) };
        match outcome.effect {
            Effect::Written => {
                let tensors = counted(outcome.tensors, "tensor");
                let size = in_units(outcome.nbytes);
                output::note(&format!("wrote {out}: {tensors}, {size}"));
                if let Some(loss) = &outcome.quantized {
                    output::note(&format!(
                        "quantized {}: the error is {:.2}% of their norm, and at worst {:.2}%, in {}",
                        counted(loss.weights, "weight"),
                        100.0 * loss.error,
                        100.0 * loss.worst_error,
                        quoted(&loss.worst_tensor)
                    ));
                }
                if let Some(kept) = outcome.kept_beside_imports {
                    output::note(&format!(
                        "it keeps {} of the source beside those imported",
                        counted(kept, "tensor")
                    ));
                }
            }
            Effect::Kept => {
                output::note(&format!("kept the changes staged for {out}: {RESUME}"));
            }
            Effect::Discarded => {
                output::note(&format!("discarded the changes staged for {out}"));
            }
            Effect::Nothing => output::note(&format!("nothing to commit to {out}")),
        }
        Ok(SUCCESS)
    }
}
