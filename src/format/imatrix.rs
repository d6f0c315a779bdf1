//! The older form of llama.cpp's importance matrix, often called `imatrix.dat`. The newer is a GGUF.

use super::cursor::Cursor;
use crate::error::Unusable;

/// How the names of a weight's two tensors end in the newer form.
pub(crate) const SUMS: &str = ".in_sum2";
pub(crate) const COUNTS: &str = ".counts";

pub(crate) struct Entry {
    pub name: String,
    /// How many batches are in the sums.
    pub calls: u32,
    /// Where its sums are, and how many F32 values those are.
    pub offset: u64,
    pub count: u64,
}

/// Reads the entry that the cursor starts at, whose sums follow.
pub(crate) fn entry(cursor: &mut Cursor<'_>) -> Result<Entry, Unusable> {
    let name = String::from_utf8_lossy(cursor.counted(4)?).into_owned();
    let (calls, count) = (cursor.number(4)? as u32, cursor.number(4)?);
    Ok(Entry { name, calls, offset: cursor.position(), count })
}
