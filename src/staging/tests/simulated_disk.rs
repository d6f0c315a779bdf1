//! A disk that loses or reorders whatever was not synced.
//!
//! Each call is made on a real folder, which stands for the kernel's cache, and is also noted here.
//! Before every call the disk works out one thing that a power cut could leave.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::RenameFlags;

use crate::output::disk::{Disk, RealDisk};
use crate::storage::{self, folder_of};
use crate::tensor::content::Extent;

/// The unit of atomic writes. It is smaller than a real sector, so that records are often torn.
const SECTOR: usize = 128;

/// What a power cut has left: each path, with its bytes and time unless it is a folder.
pub(super) struct CrashImage(Vec<(PathBuf, Option<StoredBytes>)>);

type StoredBytes = (Vec<u8>, SystemTime);

impl CrashImage {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(path, _)| path == Path::new(name))
    }

    pub fn restore(&self, folder: &Path) {
        for (path, file) in &self.0 {
            let Some((bytes, time)) = file else {
                std::fs::create_dir(folder.join(path)).unwrap();
                continue;
            };
            let file = File::create_new(folder.join(path)).unwrap();
            file.write_all_at(bytes, 0).and_then(|()| file.set_modified(*time)).unwrap();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    /// One call fails. A sync that fails drops what it should have stored, as Linux does.
    Error,
    /// No call has any effect from then on, as if the process had been killed.
    Kill,
}

/// A file or a folder. Holding it open keeps its inode number from being used again.
struct Node {
    handle: File,
    durable: Vec<u8>,
    /// Every value that each sector has held since the last sync.
    sectors: BTreeMap<usize, Vec<[u8; SECTOR]>>,
    /// Each length that it has had since then, from the durable one on.
    lengths: Vec<usize>,
}

impl Node {
    fn note_change(&mut self, start: usize, end: usize) {
        for sector in start / SECTOR..end.div_ceil(SECTOR) {
            let mut bytes = [0; SECTOR];
            self.handle.read_at(&mut bytes, (sector * SECTOR) as u64).unwrap();
            self.sectors.entry(sector).or_default().push(bytes);
        }
        self.lengths.push(self.handle.metadata().unwrap().len() as usize);
    }

    /// The file's bytes after a power cut. `choose` is given a number of changes, and says how many
    /// of them reached the disk.
    fn stored(&self, mut choose: impl FnMut(usize) -> usize) -> Vec<u8> {
        let mut bytes = self.durable.clone();
        for (sector, versions) in &self.sectors {
            if let Some(version) = versions[..choose(versions.len())].last() {
                bytes.resize(bytes.len().max((sector + 1) * SECTOR), 0);
                bytes[sector * SECTOR..][..SECTOR].copy_from_slice(version);
            }
        }
        bytes.resize(self.lengths[choose(self.lengths.len() - 1)], 0);
        bytes
    }
}

/// An atomic change to directory entries: each name is bound to a node, or removed.
struct NameChange {
    /// The affected names. Syncing the folder of the first makes the change durable.
    names: Vec<(u64, OsString, Option<u64>)>,
    is_durable: bool,
}

pub(super) struct State {
    root: u64,
    nodes: HashMap<u64, Node>,
    name_changes: Vec<NameChange>,
    random: Rng,
    pub makes_cuts: bool,
    pub has_links: bool,
    /// The crash images that the test has not yet taken, one for each call.
    pub cuts: Vec<CrashImage>,
    /// A fault, and how many calls succeed before it.
    pub fault: Option<(Fault, usize)>,
    pub has_failed_sync: bool,
}

pub(super) struct SimulatedDisk {
    page_cache_id: String,
    state: Mutex<State>,
}

fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|status| status.ino())
}

impl State {
    /// What a power cut could leave now.
    pub fn cut(&mut self) -> CrashImage {
        let mut random = self.random.fork();
        let share = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
        let mut names = BTreeMap::new();
        for change in &self.name_changes {
            if change.is_durable || random.f64() < share {
                names.extend(change.names.iter().map(|(at, name, node)| ((*at, name), *node)));
            }
        }
        let mut remains = Vec::new();
        let mut folders = vec![(self.root, PathBuf::new())];
        while let Some((folder, path)) = folders.pop() {
            for ((_, name), number) in names.iter().filter(|((at, _), _)| *at == folder) {
                let Some((number, node)) = number.map(|n| (n, &self.nodes[&n])) else { continue };
                let status = node.handle.metadata().unwrap();
                // One file can reach the disk whole while nothing of another does.
                let share = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
                let choose = |all: usize| {
                    if random.f64() < share { all } else { random.usize(..all.max(1)) }
                };
                let file =
                    status.is_file().then(|| (node.stored(choose), status.modified().unwrap()));
                remains.push((path.join(name), file));
                folders.extend(status.is_dir().then(|| (number, path.join(name))));
            }
        }
        CrashImage(remains)
    }

    fn add_node(&mut self, path: &Path) {
        let handle = File::open(path).unwrap();
        let durable = std::fs::read(path).unwrap_or_default();
        let node = Node { handle, lengths: vec![durable.len()], durable, sectors: BTreeMap::new() };
        self.nodes.insert(inode(path).unwrap(), node);
    }

    fn note_names(&mut self, paths: &[&Path]) {
        let name = |path: &&Path| {
            (inode(folder_of(path)).unwrap(), path.file_name().unwrap().to_owned(), inode(path))
        };
        let names = paths.iter().map(name).collect();
        self.name_changes.push(NameChange { names, is_durable: false });
    }

    fn add_existing(&mut self, folder: &Path) {
        for path in storage::list(folder).unwrap() {
            self.add_node(&path);
            self.note_names(&[&path]);
            if path.is_dir() {
                self.add_existing(&path);
            }
        }
    }

    fn node(&mut self, file: &File) -> &mut Node {
        self.nodes.get_mut(&file.metadata().unwrap().ino()).unwrap()
    }

    /// Runs before every disk call, to record a crash image and inject any fault that is due.
    fn step(&mut self) -> io::Result<()> {
        if self.makes_cuts && self.fault != Some((Fault::Kill, 0)) {
            let cut = self.cut();
            self.cuts.push(cut);
        }
        match &mut self.fault {
            None => return Ok(()),
            Some((_, calls @ 1..)) => {
                *calls -= 1;
                return Ok(());
            }
            Some((Fault::Error, 0)) => self.fault = None,
            Some((Fault::Kill, 0)) => {}
        }
        Err(io::Error::from_raw_os_error(libc::EIO))
    }
}

impl SimulatedDisk {
    /// A disk on which everything now in `folder` counts as durable.
    pub fn new(folder: &Path, mut random: Rng) -> Self {
        let page_cache_id = random.u64(..).to_string();
        let (nodes, name_changes, cuts, fault, has_failed_sync) = Default::default();
        let root = inode(folder).unwrap();
        let mut state = State {
            root,
            nodes,
            name_changes,
            random,
            makes_cuts: true,
            has_links: true,
            cuts,
            fault,
            has_failed_sync,
        };
        state.add_node(folder);
        state.add_existing(folder);
        state.name_changes.iter_mut().for_each(|change| change.is_durable = true);
        Self { page_cache_id, state: Mutex::new(state) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn step(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.step().map(|()| state)
    }
}

impl Disk for SimulatedDisk {
    fn open(&self, path: &Path, options: &OpenOptions) -> io::Result<File> {
        let mut state = self.step()?;
        let is_new = !path.exists();
        let file = RealDisk.open(path, options)?;
        if is_new {
            state.add_node(path);
            state.note_names(&[path]);
        }
        Ok(file)
    }

    fn write(&self, file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.step()?;
        RealDisk.write(file, offset, bytes)?;
        state.node(file).note_change(offset as usize, offset as usize + bytes.len());
        Ok(())
    }

    fn set_length(&self, file: &File, length: u64) -> io::Result<()> {
        let mut state = self.step()?;
        let before = file.metadata()?.len();
        RealDisk.set_length(file, length)?;
        state.node(file).note_change(length.min(before) as usize, length.max(before) as usize);
        Ok(())
    }

    fn copy(&self, _: &Extent, _: &File, _: u64) -> io::Result<u64> {
        Err(io::Error::from_raw_os_error(libc::EIO))
    }

    fn sync_data(&self, file: &File) -> io::Result<()> {
        let mut state = self.state();
        let is_killed = state.fault == Some((Fault::Kill, 0));
        if let Err(cause) = state.step() {
            if !is_killed {
                state.node(file).sectors.clear();
                state.has_failed_sync = true;
            }
            return Err(cause);
        }
        let node = state.node(file);
        node.durable = node.stored(|all| all);
        (node.sectors, node.lengths) = (BTreeMap::new(), vec![node.durable.len()]);
        let folder = file.metadata()?.ino();
        for change in state.name_changes.iter_mut().filter(|change| change.names[0].0 == folder) {
            change.is_durable = true;
        }
        Ok(())
    }

    fn sync_all(&self, file: &File) -> io::Result<()> {
        self.sync_data(file)
    }

    fn create_folder(&self, path: &Path, mode: u32) -> io::Result<()> {
        let mut state = self.step()?;
        RealDisk.create_folder(path, mode)?;
        state.add_node(path);
        state.note_names(&[path]);
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.rename_with(from, to, RenameFlags::empty())
    }

    fn rename_with(&self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
        let mut state = self.step()?;
        RealDisk.rename_with(from, to, flags).map(|()| state.note_names(&[to, from]))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.step()?;
        if !state.has_links {
            return Err(io::Error::from_raw_os_error(libc::EPERM));
        }
        RealDisk.link(from, to).map(|()| state.note_names(&[to]))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        path.symlink_metadata()?;
        let mut state = self.step()?;
        RealDisk.remove(path).map(|()| state.note_names(&[path]))
    }

    fn page_cache_id(&self, _: &Path) -> String {
        self.page_cache_id.clone()
    }
}
