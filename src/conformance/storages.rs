//! An empty folder in each storage.

use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;

use crate::storage::memory::MemoryStore;
use crate::storage::{Location, local};

/// A folder of some store, and a way to write a file in it.
pub(super) struct Scratch {
    pub folder: Location,
    pub put: Put,
}

type Put = Box<dyn Fn(&Path, &[u8])>;

fn local_files() -> Scratch {
    let scratch = TempDir::new().unwrap();
    let folder = local::at(scratch.path().canonicalize().unwrap());
    let put = move |relative: &Path, bytes: &[u8]| {
        std::fs::write(scratch.path().join(relative), bytes).unwrap();
    };
    Scratch { folder, put: Box::new(put) }
}

fn memory() -> Scratch {
    in_memory(Arc::default())
}

pub(super) fn in_memory(store: Arc<MemoryStore>) -> Scratch {
    let folder = Location { store: store.clone(), path: "/model".into() };
    Scratch {
        folder,
        put: Box::new(move |relative, bytes| store.put(&Path::new("/model").join(relative), bytes)),
    }
}

#[cfg(feature = "remote")]
fn remote<const IS_CACHED: bool>() -> Scratch {
    let server = crate::storage::remote::testing::Server::new();
    let cache = TempDir::new().unwrap();
    let folder = server.root(IS_CACHED.then(|| cache.path())).join("model");
    let put = move |relative: &Path, bytes: &[u8]| {
        let _kept = &cache;
        server.put(&format!("model/{}", relative.display()), bytes);
    };
    Scratch { folder, put: Box::new(put) }
}

pub(super) const STORAGES: &[fn() -> Scratch] = &[
    local_files,
    memory,
    #[cfg(feature = "remote")]
    remote::<true>,
    #[cfg(feature = "remote")]
    remote::<false>,
];
