//! `safetfs diff`.

mod text;

use std::path::PathBuf;

use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::{Exit, FAILURE, SUCCESS, output};
use crate::checkpoint::Checkpoint;
use crate::compare::report::{Order, Report};
use crate::compare::values::Tolerance;
use crate::edit::options::Flag;
use crate::edit::{Edit, Edits, NameFilter, float_dtype, is_quantized};
use crate::error::{Error, Result};
use crate::progress::Bar;
use crate::quantized::Survey;
use crate::tensor::checked::{Slices, verify};
use crate::text::NameList;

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

fn quantization_warning(sides: [(&str, &Checkpoint); 2]) -> Option<String> {
    sides.into_iter().find_map(|(side, checkpoint)| {
        let survey = Survey::of(checkpoint);
        let scheme = *survey.schemes().first().filter(|_| !survey.consumed.is_empty())?;
        Some(format!(
            "{side} is quantized ({scheme}), and its codes were compared as they are stored: give \
             --dequantize f32 to compare the weights that they stand for"
        ))
    })
}

impl Arguments {
    pub fn run(mut self) -> Result<Exit> {
        let filter = NameFilter::new(&self.edits.take(Flag::Select), &self.edits.take(Flag::Drop))?;
        let dtype =
            self.edits.take(Flag::Dequantize).last().map(|it| float_dtype(it)).transpose()?;
        let open = |path, own: Vec<Edit>| {
            let opened = self.opening.open(&[path])?.with_companions(&[])?;
            let edit = dtype.filter(|_| is_quantized(&opened)).map(Edit::Dequantize);
            let edits: Vec<_> = edit.into_iter().chain(own).collect();
            Edits::open(&edits, &self.opening.parse()).apply(opened, &output::warn)
        };
        let old = open(&self.old, self.edits.parse()?)?;
        let _permit = self.edits.allow()?.permit(&old);
        let new = open(&self.new, Vec::new())?;
        let unsupported = old.unsupported.keys().chain(new.unsupported.keys()).map(String::as_str);
        Error::all(filter.mistakes(&old.names().chain(new.names()).chain(unsupported.clone())))?;
        let unsupported: NameList = unsupported.filter(|name| filter.includes(name)).collect();
        if !unsupported.is_empty() {
            return Err(Error::invalid(format!(
                "some tensors cannot be read to compare: {unsupported}"
            ))
            .with_hint("leave them out with --drop"));
        }
        let tolerance = self.atol.or(self.rtol).map(|_| Tolerance {
            absolute: self.atol.unwrap_or(0.0),
            relative: self.rtol.unwrap_or(0.0),
        });

        let mut bar = Bar::new("comparing");
        let progress = &mut |done, all| bar.update(done, all);
        let mut report = Report::of(&old, &new, &filter, tolerance, progress)?;
        let pairs = old.tensors().filter(|(name, _)| filter.includes(name));
        let pairs = pairs.filter_map(|(name, tensor)| Some([tensor, new.tensors.get(name)?]));
        let compared = pairs.filter(|[old, new]| old.shape() == new.shape()).flatten();
        verify(compared.map(|tensor| &tensor.content), Slices::Verified, progress)?;
        drop(bar);
        if !report.same && dtype.is_none() {
            report.companions.warnings.extend(quantization_warning([("A", &old), ("B", &new)]));
        }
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
