//! Showing how the start of a mount goes.

use std::cell::RefCell;
use std::path::Path;

use super::output;
use crate::error::Result;
use crate::mount::Caller;

pub(super) struct Terminal {
    json: bool,
    warnings: RefCell<Vec<String>>,
}

impl Terminal {
    pub fn new(json: bool) -> Self {
        Self { json, warnings: RefCell::default() }
    }
}

impl Caller for Terminal {
    fn warn(&self, message: &str) {
        output::warn(message);
        self.warnings.borrow_mut().push(message.to_owned());
    }

    fn announce(&self, point: &Path, pid: u32) -> Result<()> {
        let mount = point.to_string_lossy();
        let warnings = self.warnings.take();
        if !self.json {
            return Ok(());
        }
        let report = serde_json::json!({ "mount": mount, "pid": pid, "warnings": warnings });
        output::despite_closed_pipe(output::print_json(&report))
    }
}
