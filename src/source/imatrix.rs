//! Opening an importance matrix, in either of its forms.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, Unusable};
use crate::format::cursor::Cursor;
use crate::format::dtype::{Dtype, Spec};
use crate::format::gguf::MAGIC;
use crate::format::imatrix::{self, COUNTS, SUMS};
use crate::storage::{self, RemoteOptions};
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

const MOST_ENTRIES: u32 = 100_000;

impl Checkpoint {
    /// Each weight's sums and counts, under the names that the newer form has.
    pub(crate) fn open_imatrix(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        let at = storage::locate(source, remote)?;
        let whole = content::stored(&at.open()?);
        let start = whole.read_start(4)?;
        if start == MAGIC {
            return Self::open_at(&at);
        }
        let count = start.try_into().map(u32::from_le_bytes).ok().filter(|&it| it <= MOST_ENTRIES);
        count.and_then(|count| of_older_form(&whole, count).ok()).ok_or_else(|| {
            Error::invalid(format!("{at} is no importance matrix, or is cut short"))
                .with_hint("give a file that llama-imatrix wrote")
        })
    }
}

fn of_older_form(whole: &ContentRef, count: u32) -> Result<Checkpoint, Unusable> {
    let mut found = Checkpoint::empty();
    let mut start = 4;
    for _ in 0..count {
        let fetch = |offset, buffer: &mut [u8]| whole.read_at(start + offset, buffer);
        let entry = imatrix::entry(&mut Cursor::new(&fetch, whole.len() - start, "entry"))?;
        whole.check_range(start + entry.offset, 4 * entry.count as usize)?;
        let sums = content::range(whole, start + entry.offset, 4 * entry.count);
        start += entry.offset + sums.len();
        let calls = content::bytes((entry.calls.max(1) as f32).to_le_bytes());
        for (ending, content) in [(SUMS, sums), (COUNTS, calls)] {
            let spec = Spec::new(Dtype::F32, [content.len() / 4]);
            found.tensors.insert(format!("{}{ending}", entry.name), Tensor { spec, content });
        }
    }
    Ok(found)
}
