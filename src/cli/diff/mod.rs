//! `safetfs diff`.

mod text;

use std::path::PathBuf;

use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::{Exit, FAILURE, SUCCESS, output};
use crate::checkpoint::Checkpoint;
use crate::compare::report::Order;
use crate::compare::run::compare;
use crate::compare::values::Tolerance;
use crate::edit::gguf::comparable;
use crate::edit::options::Flag;
use crate::edit::{Edit, Edits, NameFilter, float_dtype, is_quantized};
use crate::error::{Error, Result};
use crate::progress::Bar;

/// Compare two checkpoints; exit 0 if they are the same, 1 if not, and 2 on trouble
#[derive(clap::Args)]
#[command(
    after_help = "--select, --drop and --dequantize apply to both sides, and the other edits to A."
)]
pub(super) struct Arguments {
    #[arg(value_name = "A")]
    old: PathBuf,
    #[arg(value_name = "B")]
    new: PathBuf,
    /// Order the tensors by this; any but `name` puts NaN and infinity first, then the worst
    #[arg(long, value_name = "KEY")]
    sort: Option<Order>,
    /// List only the first N tensors of each kind of change [default order: relative-l2]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Print only the summary by layer and by kind of module
    #[arg(long, conflicts_with_all = ["json", "top"])]
    summary: bool,
    /// Count a tensor as unchanged if every |B - A| is at most ATOL + RTOL * |A|
    #[arg(long, value_parser = parse_tolerance)]
    atol: Option<f64>,
    /// See --atol; either is 0 unless it is given
    #[arg(long, value_parser = parse_tolerance)]
    rtol: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

fn parse_tolerance(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or_else(|| Error::usage("give a number that is not negative, such as 1e-5"))
}

impl Arguments {
    pub fn run(mut self) -> Result<Exit> {
        let filter = NameFilter::new(&self.edits.take(Flag::Select), &self.edits.take(Flag::Drop))?;
        let dtype =
            self.edits.take(Flag::Dequantize).last().map(|it| float_dtype(it)).transpose()?;
        let apply = |checkpoint, edits: &[Edit]| {
            Edits::open(edits, &self.opening.parse()).apply(checkpoint, &output::warn)
        };
        let plain = |it: &Checkpoint| dtype.filter(|_| is_quantized(it)).map(Edit::Dequantize);
        let open = |path, own: Vec<Edit>| {
            let opened = self.opening.open(&[path])?.with_companions(&[])?;
            let edits: Vec<_> = plain(&opened).into_iter().chain(own).collect();
            let edited = apply(opened, &edits)?;
            // Its own edits may have quantized it.
            match plain(&edited)
                .filter(|_| edits.iter().any(|it| matches!(it, Edit::Quantize { .. })))
            {
                Some(edit) => apply(Checkpoint::clone(&edited), &[edit]),
                None => Ok(edited),
            }
        };
        let old = open(&self.old, self.edits.parse()?)?;
        let _permit = self.edits.allow()?.permit(&old);
        let new = open(&self.new, Vec::new())?;
        let mut warnings = Vec::new();
        let [old, new] = comparable([&old, &new], &mut warnings);
        for warning in &warnings {
            output::warn(warning);
        }
        let tolerance = self.atol.or(self.rtol).map(|_| Tolerance {
            absolute: self.atol.unwrap_or(0.0),
            relative: self.rtol.unwrap_or(0.0),
        });

        let mut bar = Bar::new("comparing");
        let mut report =
            compare([&old, &new], &filter, tolerance, &mut |done, all| bar.update(done, all))?;
        drop(bar);
        report.rank(self.sort.or(self.top.map(|_| Order::RelativeL2)), self.top);
        let printed = if self.json {
            output::print_json(&report)
        } else {
            output::print(|out| text::write(out, &report, [&old, &new], self.summary))
        };
        report.companions.warnings.iter().for_each(|warning| output::warn(warning));
        output::despite_closed_pipe(printed)?;
        Ok(if report.same { SUCCESS } else { FAILURE })
    }
}
