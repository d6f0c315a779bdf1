mod folding;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::path::PathBuf;

use serde::de::IgnoredAny;
use serde::{Serialize, Serializer};
use serde_json::Value;

use self::folding::{folded, pattern};
use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::{Exit, SUCCESS, output};
use crate::edit::Edits;
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::format::metadata::Metadata;
use crate::quantized::Survey;
use crate::tensor::Tensor;
use crate::text::{Printable, counted, in_units, shortened};

type Named<'a> = (&'a str, &'a Tensor);

const MOST_KEYS: usize = 60;
/// A list with more items than this, such as a vocabulary, is shown by its first few.
const LONG_LIST: usize = 40;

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
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

#[derive(Default, Serialize)]
struct Totals {
    tensors: u64,
    parameters: u64,
    nbytes: u64,
    bits_per_weight: Option<f64>,
}

#[derive(Serialize)]
struct Report<'a> {
    files: Vec<Cow<'a, str>>,
    parameters: u64,
    nbytes: u64,
    bits_per_weight: Option<f64>,
    quantization: &'a [&'a str],
    dtypes: BTreeMap<Dtype, Totals>,
    metadata: &'a Metadata,
    /// The type of each metadata value, for a format that has typed values.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata_types: BTreeMap<&'a str, String>,
    #[serde(serialize_with = "describe")]
    tensors: &'a [Named<'a>],
}

#[derive(Serialize)]
struct Described<'a> {
    #[serde(flatten)]
    spec: &'a Spec,
    nbytes: u64,
}

fn describe<S: Serializer>(tensors: &[Named<'_>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(
        tensors.iter().map(|(name, tensor)| {
            (name, Described { spec: &tensor.spec, nbytes: tensor.nbytes() })
        }),
    )
}

impl Totals {
    fn add(&mut self, tensor: &Tensor) {
        self.tensors += 1;
        self.nbytes += tensor.nbytes();
        self.set_parameters(self.parameters + tensor.elements());
    }

    fn set_parameters(&mut self, parameters: u64) {
        self.parameters = parameters;
        let bits = 8.0 * self.nbytes as f64 / self.parameters as f64;
        self.bits_per_weight = (self.parameters > 0).then_some(bits);
    }

    fn bits(&self) -> String {
        self.bits_per_weight.map_or_else(String::new, |bits| format!("{bits:.2}"))
    }
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let edits = self.edits.parse()?;
        let source = self.opening.open(&self.sources)?;
        let checkpoint = Edits::open(&edits, &self.opening.parse()).apply(source, &output::warn)?;
        let mut all = Totals::default();
        let mut dtypes = BTreeMap::<Dtype, Totals>::new();
        for tensor in checkpoint.tensors.values() {
            all.add(tensor);
            dtypes.entry(tensor.dtype()).or_default().add(tensor);
        }
        let survey = Survey::of(&checkpoint);
        all.set_parameters(survey.parameters(&checkpoint));
        let files = checkpoint.origin.files();
        let schemes = survey.schemes();
        if let Some(mistake) = survey.mistakes.first().filter(|_| !schemes.is_empty()) {
            output::warn(&format!("some packed values are counted as they are stored: {mistake}"));
        }
        let tensors = checkpoint.in_natural_order();
        if self.json {
            output::print_json(&Report {
                files: files.iter().map(|file| file.location().path.to_string_lossy()).collect(),
                parameters: all.parameters,
                nbytes: all.nbytes,
                bits_per_weight: all.bits_per_weight,
                quantization: &schemes,
                dtypes,
                metadata: checkpoint.metadata.as_deref().unwrap_or(&Metadata::default()),
                metadata_types: checkpoint
                    .metadata()
                    .filter_map(|(key, _)| Some((key, checkpoint.value_type(key)?.to_string())))
                    .collect(),
                tensors: &tensors,
            })?;
            return Ok(SUCCESS);
        }
        let has_blocks = dtypes.keys().any(|dtype| dtype.is_block());
        let is_foreign = checkpoint.origin.layout.is_foreign;
        output::print(|out| {
            let parameters = output::grouped(all.parameters);
            let size = in_units(all.nbytes);
            let files = if files.is_empty() {
                String::new()
            } else {
                format!(" in {}", counted(files.len(), "file"))
            };
            let bits = if has_blocks || !schemes.is_empty() {
                format!(", {} bits per weight", all.bits())
            } else {
                String::new()
            };
            let count = counted(all.tensors, "tensor");
            writeln!(out, "{count}, {parameters} parameters, {size}{files}{bits}")?;
            if !schemes.is_empty() {
                writeln!(out, "quantized: {}", Printable(&schemes.join("; ")))?;
            }
            // A pickle gives a key for every number in it, so show only the first key of each
            // pattern.
            let mut patterns = HashSet::new();
            let mut more = 0;
            for (key, value) in checkpoint.metadata() {
                if !is_foreign
                    || self.all
                    || (patterns.len() < MOST_KEYS && patterns.insert(pattern(key)))
                {
                    self.write_metadata(out, (key, value), is_foreign)?;
                } else {
                    more += 1;
                }
            }
            if more > 0 {
                writeln!(out, "… and {} (--all shows them)", counted(more, "more key"))?;
            }
            writeln!(out)?;
            write_dtypes(out, &dtypes, has_blocks)?;
            writeln!(out)?;
            self.write_tensors(out, &tensors)
        })?;
        Ok(SUCCESS)
    }

    fn write_metadata(
        &self,
        out: &mut dyn Write,
        (key, value): (&str, &str),
        is_foreign: bool,
    ) -> io::Result<()> {
        let (most_lines, widest) = if self.all { (usize::MAX, usize::MAX) } else { (40, 300) };
        if let Some(list) = shortened_list(value).filter(|_| !self.all) {
            return writeln!(out, "{}: {}", Printable(key), Printable(&list));
        }
        // A pickle's or a GGUF file's short lists, such as `[0.9,0.999]`, read best as they are.
        let indented = indented(value).filter(|_| !is_foreign || value.len() > 100);
        let mut lines: Box<dyn Iterator<Item = &str>> = match &indented {
            Some(text) => Box::new(text.lines()),
            None => Box::new(std::iter::once(value)),
        };
        write!(out, "{}: ", Printable(key))?;
        let mut is_truncated = false;
        for (number, line) in lines.by_ref().take(most_lines).enumerate() {
            let end = line.char_indices().nth(widest).map_or(line.len(), |(at, _)| at);
            is_truncated |= end < line.len();
            write!(out, "{}{}", if number == 0 { "" } else { "\n" }, Printable(&line[..end]))?;
        }
        let is_truncated = is_truncated || lines.next().is_some();
        writeln!(out, "{}", if is_truncated { " … (--all shows the rest)" } else { "" })
    }

    /// One row for each set of tensors that differ only in the numbers in their names.
    fn write_tensors(&self, out: &mut dyn Write, tensors: &[Named<'_>]) -> io::Result<()> {
        let kind = |&place: &usize| {
            let (name, tensor) = tensors[place];
            (pattern(name), tensor.dtype(), tensor.shape())
        };
        let mut places: Vec<_> = (0..tensors.len()).collect();
        if !self.all {
            places.sort_by_cached_key(kind);
        }
        let mut sets: Vec<_> = places.chunk_by(|a, b| !self.all && kind(a) == kind(b)).collect();
        sets.sort_unstable_by_key(|set| set[0]);
        let rows = sets.iter().map(|set| {
            let tensor = tensors[set[0]].1;
            let count = set.len() as u64;
            [
                folded(set.iter().map(|&place| tensors[place].0).collect()),
                tensor.dtype().to_string(),
                format!("{:?}", tensor.shape()),
                output::grouped(count),
                in_units(count * tensor.nbytes()),
            ]
        });
        output::table(out, ["name", "dtype", "shape", "count", "size"], rows, 2)
    }
}

fn write_dtypes(
    out: &mut dyn Write,
    all: &BTreeMap<Dtype, Totals>,
    has_blocks: bool,
) -> io::Result<()> {
    let rows = all.iter().rev().map(|(dtype, totals)| {
        let [tensors, parameters] = [totals.tensors, totals.parameters].map(output::grouped);
        [dtype.to_string(), tensors, parameters, in_units(totals.nbytes), totals.bits()]
    });
    if has_blocks {
        return output::table(out, ["dtype", "tensors", "parameters", "size", "bits"], rows, 4);
    }
    let rows = rows.map(|[dtype, tensors, parameters, size, _]| [dtype, tensors, parameters, size]);
    output::table(out, ["dtype", "tensors", "parameters", "size"], rows, 3)
}

/// `[1,2,3… (50,000 items)`, if the value is a long JSON array.
fn shortened_list(value: &str) -> Option<String> {
    // Items that are ignored take no memory.
    let count = serde_json::from_str::<Vec<IgnoredAny>>(value).ok()?.len();
    let start = shortened(value, 60);
    (count > LONG_LIST)
        .then(|| format!("{start} ({} items; --all shows them)", output::grouped(count as u64)))
}

/// A value that is a JSON object or array, with one member to a line.
fn indented(value: &str) -> Option<String> {
    // Parsed and indented, each member can take several hundred bytes.
    let members = || value.bytes().filter(|byte| b"[{,".contains(byte)).count();
    if value.len() > 4 << 20 || !(1..=250_000).contains(&members()) {
        return None;
    }
    let json = serde_json::from_str::<Value>(value).ok()?;
    (json.is_object() || json.is_array()).then(|| format!("{json:#}"))
}
