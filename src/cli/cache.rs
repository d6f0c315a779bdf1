use super::opening::CacheOptions;
use super::{Exit, SUCCESS, output};
use crate::error::Result;
use crate::storage::cache::Folder;
use crate::text::{in_units, shown};

/// Show the cache of remote sources, or empty it
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Empty it. That is safe while it is in use
    #[arg(long)]
    clear: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheOptions,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let options = self.cache.remote();
        let path = options.cache_folder()?;
        let limit = options.cache_limit()?;
        let folder = Folder::under(&path);
        let freed = self.clear.then(|| folder.clear()).transpose()?;
        let used = folder.usage(|_| true)?;
        if self.json {
            let folder = path.to_string_lossy();
            let report = serde_json::json!({ "folder": folder, "used": used, "limit": limit, "freed": freed });
            return output::print_json(&report).map(|()| SUCCESS);
        }
        output::print(|out| {
            writeln!(out, "{}", shown(&path))?;
            freed.iter().try_for_each(|&freed| writeln!(out, "  freed    {}", in_units(freed)))?;
            writeln!(out, "  used     {} of {}", in_units(used), in_units(limit))
        })?;
        Ok(SUCCESS)
    }
}
