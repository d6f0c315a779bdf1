//! The test matrices, and what every container's files are made with.

use std::collections::BTreeMap;
use std::io::Write;

/// A matrix: its row count, its column count and its values.
pub(super) type Matrix = (usize, usize, Vec<f32>);
pub(super) type Matrices = BTreeMap<&'static str, Matrix>;
/// Bytes by relative path.
pub(super) type Files = Vec<(String, Vec<u8>)>;

pub(super) fn matrices() -> Matrices {
    let shapes = [("a/b", 3, 5), ("empty", 0, 4), ("wide", 7, 5000)];
    let values = |count| (0..count).map(|number| number as f32 / 7.0).collect();
    shapes.map(|(name, rows, columns)| (name, (rows, columns, values(rows * columns)))).into()
}

pub(super) fn zipped(entries: Files) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, bytes) in entries {
        let (mut entry, config) = archive.new_file(&*name).start().unwrap();
        let mut data = config.wrap(&mut entry);
        data.write_all(&bytes).unwrap();
        let (_, written) = data.finish().unwrap();
        entry.finish(written).unwrap();
    }
    archive.finish().unwrap()
}
