//! A checkpoint as the tree shows it: the source, a cast of it, or a preview.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use super::access::{Access, Paths, bits_of};
use super::subtree::Attributes;
use crate::check::Allow;
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Findings, NameFilter};
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::format::{metadata, names};
use crate::storage::Location;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};
use crate::tensor::overflow::Permit;

pub(super) struct View {
    /// For a cast, the source view and the target dtype. The cast is made on first use.
    made_from: Option<(Arc<View>, Dtype)>,
    checkpoint: OnceLock<Result<Arc<Checkpoint>>>,
    pub allow: Allow,
    /// Held if `allow` lets its tensors overflow.
    permit: OnceLock<Option<Permit>>,
    /// The indexes of the tensors whose file names were truncated, by file name.
    truncated_names: OnceLock<HashMap<Box<str>, usize>>,
    metadata: OnceLock<ContentRef>,
    /// The access to its folders, which keep out whoever cannot reach the source.
    pub access: Access,
    /// The access to its files.
    pub file_access: Access,
    /// The access to each companion, by relative path. It is computed when mounting, since a
    /// listing must not wait for a disk.
    pub companion_access: Arc<HashMap<PathBuf, Access>>,
    pub modified: SystemTime,
    /// How far its files' mtimes are set back from the source's.
    pub age: Duration,
    pub is_source: bool,
}

impl View {
    pub fn of_source(checkpoint: &Arc<Checkpoint>, allow: Allow) -> Self {
        let (files, mut paths): (Vec<_>, _) = (checkpoint.files_used().collect(), Paths::default());
        let mut judge = |at: &Location| {
            at.local_path().map_or_else(|| Access::of_remote(at), |path| paths.access(path))
        };
        let access = files.iter().map(|file| judge(file.location())).reduce(Access::and);
        let access = access.unwrap_or_else(Access::private);
        let companions = checkpoint.opened().companions.entries.iter().filter_map(|companion| {
            let at = companion.location.as_ref()?;
            Some((companion.relative.clone(), access.of_companion(judge(at), bits_of(at))))
        });
        let bits = files.iter().map(|file| bits_of(file.location())).reduce(|a, b| a & b);
        let modified = files.iter().map(|file| file.version().modified()).max();
        // Two edits can give files of one size, which only their times then tell apart.
        let modified = modified.filter(|_| !checkpoint.is_edited());
        Self {
            made_from: None,
            checkpoint: Ok(checkpoint.clone()).into(),
            allow,
            permit: allow.permit(checkpoint).into(),
            truncated_names: OnceLock::new(),
            metadata: OnceLock::new(),
            access,
            file_access: access.showing(bits.unwrap_or(0)),
            companion_access: Arc::new(companions.collect()),
            modified: modified.unwrap_or_else(SystemTime::now),
            age: Duration::ZERO,
            is_source: true,
        }
    }

    /// A view of this one cast to the dtype `to`, with mtimes set back by `older`.
    pub fn cast(self: &Arc<Self>, to: Dtype, older: Duration) -> Self {
        Self {
            made_from: Some((self.clone(), to)),
            checkpoint: OnceLock::new(),
            allow: self.allow,
            permit: OnceLock::new(),
            truncated_names: OnceLock::new(),
            metadata: OnceLock::new(),
            access: self.access,
            file_access: self.file_access,
            companion_access: self.companion_access.clone(),
            modified: self.modified - older,
            age: self.age + older,
            is_source: false,
        }
    }

    /// A view of a checkpoint staged over this one's. Its fresh mtime tells it from other previews.
    pub fn previewing(&self, staged: Checkpoint) -> Self {
        Self {
            made_from: None,
            // The staging has checked it, as the output that it will be.
            allow: Allow { mismatch: true, ..self.allow },
            permit: self.allow.permit(&staged).into(),
            checkpoint: Ok(staged.into()).into(),
            file_access: self.file_access,
            truncated_names: OnceLock::new(),
            metadata: OnceLock::new(),
            access: self.access,
            companion_access: self.companion_access.clone(),
            modified: SystemTime::now(),
            age: Duration::ZERO,
            is_source: false,
        }
    }

    pub fn checkpoint(&self) -> Result<&Arc<Checkpoint>> {
        let apply = || {
            let (base, to) = self.made_from.as_ref().ok_or_else(|| Error::errno(libc::ESTALE))?;
            let base = base.checkpoint()?;
            // A cast has its own table of tensors, which is spared where it would change nothing.
            let dtypes = || base.tensors.values().map(Tensor::dtype);
            let is_float = |it: Dtype| it.is_castable() || it.is_block() || it.is_small_float();
            let has_no_config = base.companions.entries.is_empty();
            if (has_no_config && dtypes().all(|it| it == *to)) || !dtypes().any(is_float) {
                return Ok(base.clone());
            }
            let mut findings = Findings::default();
            let cast = Edit::Cast { dtype: *to, filter: NameFilter::default() }.apply(
                base,
                &[],
                &mut findings,
            );
            self.permit.get_or_init(|| self.allow.permit(&cast));
            findings.into_result().map(|_| cast)
        };
        self.checkpoint.get_or_init(apply).as_ref().map_err(Error::clone)
    }

    /// The name and tensor at index `number` of the checkpoint.
    pub fn tensor(&self, number: usize) -> Result<(&str, &Tensor)> {
        let found = self.checkpoint()?.tensors.get_index(number);
        found.map(|(name, tensor)| (&**name, tensor)).ok_or_else(|| Error::errno(libc::ESTALE))
    }

    pub fn file_name(&self, number: usize) -> Result<Option<Cow<'_, str>>> {
        Ok(self.checkpoint()?.tensors.get_index(number).map(|(name, _)| names::escape(name)))
    }

    pub fn number_of(&self, file_name: &str) -> Result<Option<usize>> {
        let tensors = &self.checkpoint()?.tensors;
        if !names::is_truncated(file_name) {
            return Ok(names::unescape(file_name).and_then(|name| tensors.get_index_of(&*name)));
        }
        let truncated_names = self.truncated_names.get_or_init(|| {
            let all = tensors.keys().map(|name| names::escape(name)).zip(0..);
            all.filter(|(name, _)| names::is_truncated(name))
                .map(|(name, n)| ((*name).into(), n))
                .collect()
        });
        Ok(truncated_names.get(file_name).copied())
    }

    /// The text of `metadata.json`. It can be 100 MB, so an edit that keeps it shares it.
    pub fn metadata(&self) -> Result<ContentRef> {
        let own = &self.checkpoint()?.metadata;
        if let Some((base, _)) = &self.made_from
            && base.checkpoint()?.metadata.as_ref().map(Arc::as_ptr)
                == own.as_ref().map(Arc::as_ptr)
        {
            return base.metadata();
        }
        Ok(self.metadata.get_or_init(|| content::bytes(metadata::to_file(own.as_deref()))).clone())
    }

    pub fn file(&self, content: &ContentRef) -> Attributes {
        Attributes::file(content.len(), self.file_access, self.modified)
    }

    pub fn folder(&self) -> Attributes {
        Attributes::folder(self.access, self.modified)
    }
}
