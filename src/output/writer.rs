//! Writing a checkpoint one tensor at a time.
//!
//! A header comes first in its file and is known last, so the data waits in a nameless file beside
//! the output. Finishing moves it from there a stretch at a time. Each stretch is synced before its
//! room is given back, so that a failure loses nothing and finishing can be tried again.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;

use super::disk::modes::pass_on_permissions;
use super::disk::room;
use super::files::Output;
use super::sink::{LocalSink, Sink};
use super::target::Target;
use crate::checkpoint::{Checkpoint, Derived};
use crate::error::{Context, Error, Result};
use crate::format::dtype::Spec;
use crate::format::layout;
use crate::format::metadata::Metadata;
use crate::storage::local::{self, FILE_REQUEST};
use crate::storage::{Blob, BlobRef, Location, Version, folder_of};
use crate::tensor::Tensor;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{self, ContentRef, Extent, Progress};
use crate::text::{quoted, shown};

/// The bytes moved between syncs, and so the most data that is on the disk twice.
const STRETCH: u64 = 32 << 20;

pub(crate) struct Writer {
    sink: LocalSink,
    waiting: Arc<File>,
    length: u64,
    /// Each tensor's spec, and the offset and length of its data in `waiting`.
    tensors: IndexMap<String, (Spec, u64, u64)>,
    /// The id of the process that created the writer.
    owner: u32,
    /// The output files, or `None` until `finish` has begun.
    files: Option<Vec<NewFile>>,
}

struct NewFile {
    path: PathBuf,
    content: ContentRef,
    /// The bytes written and synced so far. This file has the only copy of them.
    done: u64,
}

impl Writer {
    /// A writer to the file `path`, or with a `max_shard_size` to a folder of shards.
    pub fn new(path: &Path, max_shard_size: Option<u64>) -> Result<Self> {
        let target = match max_shard_size {
            Some(_) => Target::of_tensors(path, max_shard_size, true)?,
            None => Target::file(path)?,
        };
        target.check_name()?;
        target.check(None)?;
        target.check_writable()?;
        let folder = folder_of(&target.path);
        let waiting = tempfile::tempfile_in(folder).context("write in", folder)?.into();
        Ok(Self {
            sink: LocalSink::beside(target),
            waiting,
            length: 0,
            tensors: IndexMap::new(),
            owner: std::process::id(),
            files: None,
        })
    }

    /// Appends a tensor. After a failure the writer is unchanged.
    pub fn add(&mut self, name: String, tensor: &Tensor, progress: Progress<'_>) -> Result<()> {
        if self.files.is_some() {
            return Err(Error::invalid("the Writer is partly closed, and takes no more tensors")
                .with_hint("call close() again"));
        }
        layout::check_storable(&name, &tensor.spec)?;
        if self.tensors.contains_key(&name) {
            return Err(Error::invalid(format!("the tensor {} was added twice", quoted(&name))));
        }
        let mut end = self.length;
        tensor.content.prepare(0, tensor.nbytes(), progress)?;
        tensor.content.stream(|chunk| {
            progress(end, end)?;
            crate::output::disk::headroom::write_at(&self.waiting, end, chunk)
                .context("write", &self.sink.target.path)?;
            end += chunk.len() as u64;
            Ok(())
        })?;
        verify([&tensor.content], Slices::Verified, progress)?;
        self.tensors.insert(name, (tensor.spec.clone(), self.length, tensor.nbytes()));
        self.length = end;
        Ok(())
    }

    /// Writes the output and renames it into place. It can be retried after a failure.
    pub fn finish(&mut self, metadata: Option<Metadata>, progress: Progress<'_>) -> Result<()> {
        if self.files.is_none() {
            self.files = Some(self.begin(metadata)?);
        }
        if !self.sink.is_renamed() {
            self.check_files()?;
            self.move_data(progress).map_err(|error| {
                let new = shown(self.sink.new_path());
                error.and_hint(&format!("keep {new}, which has some of the data, and close again"))
            })?;
            self.check_files()?;
            let Target { path: out, disk, .. } = &self.sink.target;
            let new = File::open(self.sink.new_path()).context("open", self.sink.new_path())?;
            pass_on_permissions(out, self.sink.new_path())?;
            disk.sync_all(&new).context("write", out)?;
        }
        self.sink.commit()
    }

    /// Fails if a partly written file has lost data. A user who is freeing space after a failed
    /// attempt may take it for junk.
    fn check_files(&self) -> Result<()> {
        let length = |file: &NewFile| file.path.metadata().map_or(0, |status| status.len());
        let lost = self.files.iter().flatten().find(|file| length(file) < file.done);
        let Some(NewFile { path, .. }) = lost else { return Ok(()) };
        let path = shown(path);
        let out = shown(&self.sink.target.path);
        Err(Error::invalid(format!("{path} had some of the data, and is gone or cut short"))
            .with_hint(format!("{out} was not changed: put that file back, or use a new Writer")))
    }

    fn move_data(&mut self, progress: Progress<'_>) -> Result<()> {
        let out = &self.sink.target.path;
        let disk = &*self.sink.target.disk;
        for NewFile { path, content, done } in self.files.iter_mut().flatten() {
            let file = disk.open(path, File::options().write(true).create(*done == 0));
            let file = file.context("write", out)?;
            while *done < content.len() {
                let stretch = content::range(content, *done, STRETCH.min(content.len() - *done));
                let mut end = *done;
                stretch.stream(|chunk| {
                    progress(end, content.len())?;
                    disk.write(&file, end, chunk).context("write", out)?;
                    end += chunk.len() as u64;
                    Ok(())
                })?;
                disk.sync_data(&file).context("write", out)?;
                *done = end;
                stretch.visit_inputs(0, stretch.len(), &mut |run: Extent| {
                    punch_hole(&self.waiting, run.offset, run.length);
                });
            }
        }
        Ok(())
    }

    /// Lays out the output, and returns the files to write.
    fn begin(&self, metadata: Option<Metadata>) -> Result<Vec<NewFile>> {
        let target = &self.sink.target;
        let version = Version { size: self.length, mtime: (0, 0), sample: None };
        let blob: BlobRef =
            Arc::new(Waiting { file: self.waiting.clone(), at: local::at(&target.path), version });
        let all = content::stored(&blob);
        let tensors = self.tensors.iter().map(|(name, (spec, start, length))| {
            let content = content::range(&all, *start, *length);
            Derived {
                name: name.clone(),
                tensor: Tensor { spec: spec.clone(), content },
                input: None,
            }
        });
        let new = Arc::new(Checkpoint::empty()).derive(tensors);
        let checkpoint = Checkpoint { metadata: metadata.map(Arc::new), ..new };
        let output = Output::of(&checkpoint, &target.packaging)?;
        let files = output.files();
        target.check(None)?;
        if !punch_hole(&self.waiting, self.length, 1) {
            room::check(&files.iter().map(|(_, file)| *file).collect::<Vec<_>>(), &target.path)?;
        }
        if target.is_folder() {
            target
                .disk
                .create_folder(self.sink.new_path(), 0o777)
                .context("create", &target.path)?;
        }
        let new_file = |(relative, content): (&Path, &ContentRef)| NewFile {
            path: self.sink.new_path().iter().chain(relative).collect(),
            content: content.clone(),
            done: 0,
        };
        Ok(files.into_iter().map(new_file).collect())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // A child of a fork has a copy of the writer, but the files are its parent's.
        if self.files.is_some() && self.owner == std::process::id() {
            let _ = self.sink.abort();
        }
    }
}

/// The unnamed temporary file as a blob. Unlike a source, it changes while it is read.
#[derive(Debug)]
struct Waiting {
    file: Arc<File>,
    at: Location,
    version: Version,
}

impl Blob for Waiting {
    fn location(&self) -> &Location {
        &self.at
    }

    fn version(&self) -> &Version {
        &self.version
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).context("read back the data of", &self.at.path)
    }

    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }

    fn request_cost(&self) -> u64 {
        FILE_REQUEST
    }
}

/// Frees a range's disk space by punching a hole. False on a file system that cannot.
#[cfg(target_os = "linux")]
fn punch_hole(file: &File, offset: u64, length: u64) -> bool {
    use rustix::fs::{FallocateFlags, fallocate};
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn punch_hole(_: &File, _: u64, _: u64) -> bool {
    false
}
