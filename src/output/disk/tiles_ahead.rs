//! Reading the next tile of a transpose while the last one is written.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{Builder, Scope};

use crate::error::{Error, Result};
use crate::tensor::content::Transpose;
use crate::tensor::tiles::Tile;

type Buffer = Vec<u8>;

/// Gives the bytes of the tiles of some transposes, in order.
pub(super) struct TilesAhead {
    /// Filled buffers from the reading thread, and the way to give them back. `None` if there is
    /// no such thread.
    channels: Option<(Receiver<Result<Buffer>>, Sender<Buffer>)>,
    buffer: Buffer,
}

impl TilesAhead {
    /// With no `transposes`, each tile is read when it is asked for.
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        transposes: &'scope [(u64, Transpose)],
    ) -> Self {
        let (filled, to_write) = mpsc::channel();
        let (written, to_fill) = mpsc::channel();
        // With the one that `next` gives back first, two buffers go round.
        let _ = written.send(Vec::new());
        let read_all = move || {
            let tiles = transposes.iter().flat_map(|(_, transpose)| transpose.tiles());
            for (tile, mut buffer) in tiles.zip(to_fill) {
                if filled.send(tile.read(&mut buffer).map(|()| buffer)).is_err() {
                    break;
                }
            }
        };
        let is_started =
            !transposes.is_empty() && Builder::new().spawn_scoped(scope, read_all).is_ok();
        Self { channels: is_started.then_some((to_write, written)), buffer: Vec::new() }
    }

    /// The bytes of `tile`, which has to be the next one.
    pub fn next(&mut self, tile: &Tile<'_>) -> Result<&[u8]> {
        match &self.channels {
            Some((to_write, written)) => {
                let _ = written.send(std::mem::take(&mut self.buffer));
                self.buffer = to_write.recv().map_err(|_| Error::interrupted())??;
            }
            None => tile.read(&mut self.buffer)?,
        }
        Ok(&self.buffer)
    }
}
