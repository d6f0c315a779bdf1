use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value;

use super::{Exit, SUCCESS, output};
use crate::checkpoint::{Checkpoint, Tensor};
use crate::error::{Result, counted, printable};
use crate::format::dtype::{Dtype, Spec};

/// Show totals, metadata and a table of the tensors
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// List every tensor and all the metadata, instead of folding repeated layers and long values
    #[arg(short, long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Totals {
    tensors: u64,
    parameters: u64,
    nbytes: u64,
}

#[derive(Serialize)]
struct Report<'a> {
    files: Vec<Cow<'a, str>>,
    parameters: u64,
    nbytes: u64,
    dtypes: BTreeMap<Dtype, Totals>,
    metadata: IndexMap<&'a str, &'a str>,
    tensors: IndexMap<&'a str, Described<'a>>,
}

#[derive(Serialize)]
struct Described<'a> {
    #[serde(flatten)]
    spec: &'a Spec,
    nbytes: u64,
}

impl Totals {
    fn add(&mut self, tensor: &Tensor) {
        self.tensors += 1;
        self.parameters += tensor.elements();
        self.nbytes += tensor.nbytes();
    }
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let checkpoint = super::open(&self.sources)?;
        let (mut all, mut dtypes) = (Totals::default(), BTreeMap::<Dtype, Totals>::new());
        for tensor in checkpoint.tensors.values() {
            all.add(tensor);
            dtypes.entry(tensor.dtype()).or_default().add(tensor);
        }
        let files = &checkpoint.origin.files;
        if self.json {
            let tensors = output::naturally(&checkpoint).into_iter().map(|(name, tensor)| {
                (name, Described { spec: &tensor.spec, nbytes: tensor.nbytes() })
            });
            output::print_json(&Report {
                files: files.iter().map(|file| file.path.to_string_lossy()).collect(),
                parameters: all.parameters,
                nbytes: all.nbytes,
                dtypes,
                metadata: checkpoint.metadata().collect(),
                tensors: tensors.collect(),
            })?;
            return Ok(SUCCESS);
        }
        let mut by_dtype = vec![["dtype", "tensors", "parameters", "size"].map(str::to_owned)];
        by_dtype.extend(dtypes.iter().rev().map(
            |(dtype, Totals { tensors, parameters, nbytes })| {
                [
                    dtype.to_string(),
                    output::grouped(*tensors),
                    output::grouped(*parameters),
                    output::size(*nbytes),
                ]
            },
        ));
        output::print(|out| {
            let (parameters, size) = (output::grouped(all.parameters), output::size(all.nbytes));
            let files = if files.is_empty() {
                String::new()
            } else {
                format!(" in {}", counted(files.len(), "file"))
            };
            writeln!(
                out,
                "{}, {parameters} parameters, {size}{files}",
                counted(all.tensors, "tensor")
            )?;
            checkpoint
                .metadata()
                .try_for_each(|(key, value)| self.write_metadata(out, key, value))?;
            writeln!(out)?;
            output::table(out, &by_dtype, 3)?;
            writeln!(out)?;
            output::table(out, &self.rows(&checkpoint), 2)
        })?;
        Ok(SUCCESS)
    }

    fn write_metadata(&self, out: &mut dyn Write, key: &str, value: &str) -> io::Result<()> {
        let (most_lines, widest) = if self.all { (usize::MAX, usize::MAX) } else { (40, 300) };
        // Parsed, JSON can take forty times its size.
        let nested = Some(value)
            .filter(|value| value.len() <= 4 << 20)
            .and_then(|value| serde_json::from_str::<Value>(value).ok())
            .filter(|json| json.is_object() || json.is_array());
        let text = nested.map_or_else(|| printable(value), |json| format!("{json:#}"));
        let lines = text
            .lines()
            .take(most_lines)
            .map(|line| printable(&line.chars().take(widest).collect::<String>()));
        let is_cut = text.lines().count() > most_lines
            || text.lines().any(|line| line.chars().count() > widest);
        let more = if is_cut { " … (--all shows the rest)" } else { "" };
        writeln!(out, "{}: {}{more}", printable(key), lines.collect::<Vec<_>>().join("\n"))
    }

    /// One for each set of tensors that differ only in the numbers in their names.
    fn rows(&self, checkpoint: &Checkpoint) -> Vec<[String; 5]> {
        let mut groups = IndexMap::<_, (&Tensor, Vec<Vec<&str>>)>::new();
        for (name, tensor) in output::naturally(checkpoint) {
            let parts = parts(name);
            let pattern: Vec<_> = parts
                .iter()
                .map(|&part| Some(part).filter(|p| self.all || number(p).is_none()))
                .collect();
            groups
                .entry((pattern, tensor.dtype(), tensor.shape()))
                .or_insert((tensor, Vec::new()))
                .1
                .push(parts);
        }
        let rows = groups.into_values().map(|(tensor, names)| {
            let part = |place: usize| match names
                .iter()
                .filter_map(|name| number(name[place]))
                .collect::<BTreeSet<_>>()
            {
                numbers if numbers.len() > 1 => ranges(numbers),
                _ => printable(names[0][place]),
            };
            let (count, shape) = (names.len() as u64, format!("{:?}", tensor.shape()));
            let name = (0..names[0].len()).map(part).collect();
            [
                name,
                tensor.dtype().to_string(),
                shape,
                output::grouped(count),
                output::size(count * tensor.nbytes()),
            ]
        });
        [["name", "dtype", "shape", "count", "size"].map(str::to_owned)]
            .into_iter()
            .chain(rows)
            .collect()
    }
}

/// A name cut before and after each separator.
fn parts(name: &str) -> Vec<&str> {
    const SEPARATORS: [char; 4] = ['.', '_', '/', '-'];
    let split = |part: &'_ str| part.len() - usize::from(part.ends_with(SEPARATORS));
    name.split_inclusive(SEPARATORS)
        .flat_map(|part| <[_; 2]>::from(part.split_at(split(part))))
        .collect()
}

/// Only a number that prints as it is written.
fn number(part: &str) -> Option<u64> {
    part.parse()
        .ok()
        .filter(|_| part == "0" || part.starts_with(|first| matches!(first, '1'..='9')))
}

/// `{0..3,7}`
fn ranges(numbers: BTreeSet<u64>) -> String {
    let numbers = Vec::from_iter(numbers);
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<_> = runs.collect();
    if runs.len() > 6 {
        runs.splice(3..runs.len() - 1, ["…".to_owned()]);
    }
    format!("{{{}}}", runs.join(","))
}
