//! Data goes to stdout, and everything else to stderr. Neither panics on a closed pipe.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::{Serialize, Serializer};

use crate::error::{Context, Kind, Result};
use crate::text::{Printable, printable, shortened};

/// Writes to stdout through a buffer.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).context("write to", Path::new("standard output"))
}

/// Ignores `EPIPE`, for a command whose exit code is its answer even if its output is not all read.
pub(super) fn despite_closed_pipe(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if error.kind == Kind::Os(libc::EPIPE) { Ok(()) } else { Err(error) })
}

pub(super) fn print_json(report: &impl Serialize) -> Result<()> {
    print(|out| {
        serde_json::to_writer_pretty(EscapingControls(out), report)?;
        writeln!(out)
    })
}

/// A writer that escapes DEL and the C1 controls, which JSON may leave raw and some terminals obey.
/// The serializer writes whole characters, so none is split between two writes.
struct EscapingControls<'a>(&'a mut dyn Write);

impl Write for EscapingControls<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (control, length) = match *bytes {
            [0x7F, ..] => (0x7F, 1),
            [0xC2, control @ 0x80..=0x9F, ..] => (control, 2),
            _ => {
                let plain = bytes.iter().skip(1).position(|byte| matches!(byte, 0x7F | 0xC2));
                let plain = plain.map_or(bytes.len(), |length| length + 1);
                return self.0.write_all(&bytes[..plain]).map(|()| plain);
            }
        };
        write!(self.0, "\\u{control:04x}").map(|()| length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// A JSON array whose items are made as it is printed.
pub(super) struct Array<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Array<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

pub(super) fn warn(message: &str) {
    tell("warning", message);
}

pub(super) fn tell(label: &str, message: &str) {
    let colour = anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
    let (on, off) = if colour { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    note(&format!("{on}{label}:{off} {}", lines_printable(message)));
}

pub(super) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn lines_printable(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// Formats a number with thousands separators: "1,234,567".
pub(super) fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

/// Prints a table whose last `numeric` columns are right-aligned. It iterates over the rows twice
/// to avoid storing them; `tabwriter` stores them all, and aligns every column the same way.
pub(super) fn table<const N: usize>(
    out: &mut dyn Write,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]> + Clone,
    numeric: usize,
) -> io::Result<()> {
    // One very long name is not worth padding every other line for.
    const WIDEST: usize = 100;
    let width_of = |cell: &str| printable(&shortened(cell, WIDEST)).chars().count();
    let rows = std::iter::once(heading.map(str::to_owned)).chain(rows);
    let mut widths = [0; N];
    for row in rows.clone() {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = Some(width_of(&cell)).filter(|&own| own <= WIDEST).unwrap_or(0).max(*width);
        }
    }
    for row in rows {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            let padding = width.saturating_sub(width_of(cell));
            let (left, right) = if column + numeric >= N { (padding, 0) } else { (0, padding) };
            let end = if column + 1 == N { "\n" } else { "  " };
            write!(out, "{:left$}{}{:right$}{end}", "", Printable(cell), "")?;
        }
    }
    Ok(())
}
