//! Data goes to stdout, and everything else to stderr. Neither panics on a closed pipe.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

use serde::Serialize;

use crate::checkpoint::{Checkpoint, Tensor};
use crate::error::{Context, Kind, Result, printable};

/// Writes to stdout through a buffer.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).context("write to", Path::new("standard output"))
}

/// For a command whose exit code is its answer, whether or not anyone read all of its output.
pub(super) fn despite_closed_pipe(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if error.kind == Kind::Os(libc::EPIPE) { Ok(()) } else { Err(error) })
}

/// The tensors, with `layers.2` before `layers.10`.
pub(super) fn naturally(checkpoint: &Checkpoint) -> Vec<(&str, &Tensor)> {
    let mut tensors: Vec<_> = checkpoint.tensors().collect();
    tensors.sort_by_cached_key(|&(name, _)| {
        // Each run of digits gets its length before it, so that plain order is numeric.
        let mut key = Vec::with_capacity(name.len() + 8);
        for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
            if run[0].is_ascii_digit() {
                key.extend([b'0', run.len().min(255) as u8]);
            }
            key.extend(run);
        }
        key
    });
    tensors
}

pub(super) fn print_json(report: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(report).unwrap_or_default();
    print(|out| {
        // JSON may leave DEL and the C1 controls raw, and terminals obey some of them.
        for part in text.split_inclusive(|each| ('\x7F'..='\u{9F}').contains(&each)) {
            match part.char_indices().last().filter(|(_, last)| last.is_control()) {
                Some((at, last)) => write!(out, "{}\\u{:04x}", &part[..at], u32::from(last))?,
                None => out.write_all(part.as_bytes())?,
            }
        }
        writeln!(out)
    })
}

pub(super) fn warn(message: &str) {
    tell("warning", message);
}

pub(super) fn tell(label: &str, message: &str) {
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let (on, off) = if colour { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    note(&format!("{on}{label}:{off} {}", lines_printable(message)));
}

pub(super) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn lines_printable(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// "548.1 MB": decimal units, as model hubs give sizes.
pub(super) fn size(bytes: u64) -> String {
    let (mut value, mut unit) = (bytes as f64, "B");
    for larger in ["kB", "MB", "GB", "TB", "PB"] {
        if value >= 999.95 {
            (value, unit) = (value / 1000.0, larger);
        }
    }
    format!("{value:.*} {unit}", usize::from(unit != "B"))
}

/// "1,234,567"
pub(super) fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

/// Aligned columns, of which the last `numeric` are set right.
pub(super) fn table<const N: usize>(
    out: &mut dyn Write,
    rows: &[[String; N]],
    numeric: usize,
) -> io::Result<()> {
    // One very long name is not worth padding every other line for.
    let width = |column: usize| rows.iter().map(move |row| row[column].chars().count());
    let widths: [usize; N] =
        std::array::from_fn(|c| width(c).filter(|&w| w <= 100).max().unwrap_or(0));
    for row in rows {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column + numeric >= N { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
