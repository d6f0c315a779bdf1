//! Writing an edited checkpoint to OUT in one go.

mod conversion;
mod editing;
mod local;
#[cfg(feature = "remote")]
mod remote;

use std::path::Path;
use std::sync::Arc;

pub use self::conversion::SaveOptions;
pub(crate) use self::conversion::{Conversion, Done, Opened, WrittenFile};
pub(crate) use self::local::LocalConversion;
#[cfg(all(feature = "python", feature = "remote"))]
pub(crate) use self::remote::do_task;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

pub(crate) fn conversion_to(out: &Path, options: &SaveOptions) -> Result<Box<dyn Conversion>> {
    #[cfg(feature = "remote")]
    if crate::storage::scheme_of(out).is_some() {
        return Ok(Box::new(remote::RemoteConversion::new(out, options)?));
    }
    Ok(Box::new(LocalConversion::new(out, options)?))
}

impl Checkpoint {
    /// Writes it as `safetfs convert` does, in constant memory, and gives any warnings. `out` is a
    /// `.safetensors` or `.gguf` file or a folder, local or remote, and can be the source.
    ///
    /// # Errors
    /// If it cannot be written there. `out` is then as it was, or the error says how to finish.
    pub fn save(&self, out: impl AsRef<Path>, options: &SaveOptions) -> Result<Vec<String>> {
        let whole = Arc::new(self.clone().with_companions(&[])?);
        let done = conversion_to(out.as_ref(), options)?.save(&whole, None, &mut |_, _| Ok(()))?;
        let mut warnings = done.outcome.warnings.clone();
        warnings.extend(done.conclude());
        Ok(warnings)
    }
}
