//! A tensor as a heat map.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::load::scan::scan;
use crate::tensor::Tensor;
use crate::tensor::content::{ContentRef, Progress};
use crate::tensor::summary::summary;

const MAX_SIDE: u64 = 512;
/// The least width or height in pixels, so that a vector is a visible strip.
const MIN_SIDE: u64 = 16;
/// The palette has this many shades each way from zero, then infinity and NaN.
const SHADES: f64 = 126.0;
const INFINITE: u8 = 253;
const NOT_A_NUMBER: u8 = 254;

/// How one axis of the matrix maps to the picture's.
#[derive(Clone, Copy)]
struct Side {
    elements: u64,
    cells: u64,
    /// Pixels for each cell.
    zoom: u64,
}

impl Side {
    fn cell_of(self, element: u64) -> u64 {
        (u128::from(element) * u128::from(self.cells) / u128::from(self.elements)) as u64
    }

    fn start_of(self, cell: u64) -> u64 {
        (u128::from(cell) * u128::from(self.elements)).div_ceil(self.cells.into()) as u64
    }

    fn pixels(self) -> u64 {
        self.cells * self.zoom
    }
}

/// The picture's vertical and horizontal axes. Rows are the first axis longer than 1, if another
/// follows it, and columns are all the rest.
fn sides(tensor: &Tensor) -> [Side; 2] {
    let count = tensor.elements().max(1);
    let rows = tensor
        .shape()
        .iter()
        .copied()
        .find(|&size| size > 1)
        .filter(|&rows| rows < count)
        .unwrap_or(1);
    let zoom = (MAX_SIDE / rows.max(count / rows)).max(1);
    [rows, count / rows].map(|elements| {
        let cells = elements.min(MAX_SIDE);
        Side { elements, cells, zoom: zoom.max(MIN_SIDE.div_ceil(cells)) }
    })
}

/// For each cell, the value furthest from zero: an average would hide outliers and cancel the rest.
/// With the sign rotated to the lowest bit, that value has the largest bits, and NaN wins.
fn extremes(
    tensor: &Tensor,
    [down, across]: [Side; 2],
    progress: Progress<'_>,
) -> Result<Vec<f64>> {
    let cells: Vec<_> = (0..down.cells * across.cells).map(|_| AtomicU64::new(0)).collect();
    let visit = |_, mut element: u64, count| {
        let values = tensor.read_f64(element, count)?;
        let mut values = &values[..];
        while !values.is_empty() {
            let row = element / across.elements;
            let column = element % across.elements;
            let cell = across.cell_of(column);
            let length = (across.start_of(cell + 1) - column).min(values.len() as u64);
            let run;
            (run, values) = values.split_at(length as usize);
            let largest = run.iter().map(|value| value.to_bits().rotate_left(1)).max().unwrap_or(0);
            let cell = &cells[(down.cell_of(row) * across.cells + cell) as usize];
            if largest > cell.load(Relaxed) {
                cell.fetch_max(largest, Relaxed);
            }
            element += length;
        }
        Ok(())
    };
    scan(&[tensor], visit, |(), ()| (), progress)?;
    Ok(cells.into_iter().map(|cell| f64::from_bits(cell.into_inner().rotate_right(1))).collect())
}

/// Maps values to palette indices. Colour saturates at the 99th percentile of magnitude, so that
/// one outlier does not wash out everything else.
fn shades(values: &[f64]) -> Vec<u8> {
    let mut sizes: Vec<_> = values
        .iter()
        .map(|value| value.abs())
        .filter(|size| size.is_finite() && *size > 0.0)
        .collect();
    sizes.sort_unstable_by(f64::total_cmp);
    let full = sizes.get(sizes.len() * 99 / 100).copied().unwrap_or(1.0);
    let shade = |&value: &f64| match value {
        _ if value.is_nan() => NOT_A_NUMBER,
        _ if value.is_infinite() => INFINITE,
        _ => (SHADES + SHADES * (value / full).clamp(-1.0, 1.0)).round() as u8,
    };
    values.iter().map(shade).collect()
}

/// The palette: blue through white to red, then green for infinity and black for NaN.
fn palette() -> Vec<u8> {
    let shades = (0..INFINITE).flat_map(|shade| {
        let strength = f64::from(shade) / SHADES - 1.0;
        let end = if strength < 0.0 { [20.0, 80.0, 170.0] } else { [180.0, 20.0, 40.0] };
        end.map(|channel: f64| (255.0 + (channel - 255.0) * strength.abs()).round() as u8)
    });
    shades.chain([0, 220, 0, 0, 0, 0]).collect()
}

/// Encodes a PNG without compression, so that its length does not depend on `pixels`.
fn encode([down, across]: [Side; 2], pixels: &[u8]) -> Result<Vec<u8>> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, across.pixels() as u32, down.pixels() as u32);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette());
    encoder.set_compression(png::Compression::NoCompression);
    let written = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(pixels)?;
        writer.finish()
    });
    written.map_err(|cause| Error::invalid(format!("cannot encode the picture: {cause}")))?;
    Ok(file)
}

pub(super) fn content(tensor: Tensor) -> Result<ContentRef> {
    let sides @ [down, across] = sides(&tensor);
    let blank = encode(sides, &vec![0; (down.pixels() * across.pixels()) as usize])?;
    Ok(summary(tensor.content.clone(), blank.len(), move |progress| {
        let shades = &shades(&extremes(&tensor, sides, progress)?);
        let line = |y| {
            (0..across.pixels())
                .map(move |x| shades[(y / down.zoom * across.cells + x / across.zoom) as usize])
        };
        encode(sides, &(0..down.pixels()).flat_map(line).collect::<Vec<_>>())
    }))
}
