//! A weight's codes and scales, which are computed together as either is read, a strip at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::encoder::{Plain, check_finite};
use crate::checkpoint::Loss;
use crate::error::{Error, Result};
use crate::format::dtype::Spec;
use crate::tensor::Tensor;
use crate::tensor::byproduct::byproduct;
use crate::tensor::channel::Channel;
use crate::tensor::content::{Content, ContentRef, PendingPass, Visitor};
use crate::tensor::lru::LruCache;
use crate::tensor::pass::Pass;
use crate::tensor::reduce::dot;
use crate::tensor::summary::summary;
use crate::text::quoted;

/// The fewest values in a strip: few enough to stay in a core's cache.
const STRIP: u64 = 1 << 15;

/// The codes and the scales of some values.
type Encoded = [Vec<u8>; 2];
type Encode = Box<dyn Fn(&mut Strip<'_>) -> Result<Encoded> + Send + Sync>;

/// How a scheme lays out a weight.
pub(super) struct Layout {
    pub codes: Spec,
    pub scales: Spec,
    /// The fewest values in a row that can be encoded by themselves.
    pub unit: u64,
    /// The bytes of their codes, and of their scales.
    pub unit_bytes: [u64; 2],
    /// A pass that encoding needs first, as an input.
    pub pass: Option<ContentRef>,
}

impl Plain {
    /// Its codes and its scales. `encode` is given whole units of finite values with the index of the
    /// first, and has to replace each by its error.
    pub(super) fn encoded(
        &self,
        layout: Layout,
        encode: impl Fn(u64, &mut [f32]) -> Result<Encoded> + Send + Sync + 'static,
    ) -> [Tensor; 2] {
        self.encoded_in_parts(layout, move |strip| {
            let first = strip.first;
            strip.encode(0, strip.count, |values| encode(first, values))?
        })
    }

    /// The same, for a scheme whose units are too large to be held in F32.
    pub(super) fn encoded_in_parts(
        &self,
        layout: Layout,
        encode: impl Fn(&mut Strip<'_>) -> Result<Encoded> + Send + Sync + 'static,
    ) -> [Tensor; 2] {
        let units = STRIP.div_ceil(layout.unit);
        let strips = Arc::new(Strips {
            weight: self.tensor.clone(),
            values: units * layout.unit,
            bytes: layout.unit_bytes.map(|bytes| units * bytes),
            pass: layout.pass,
            encode: Box::new(encode),
            loss: self.loss.clone(),
            scales: Channel::new(),
            cache: LruCache::new(),
        });
        let output = |which, spec: Spec| {
            let length = spec.nbytes().unwrap_or_default();
            Tensor { spec, content: Arc::new(Output { strips: strips.clone(), which, length }) }
        };
        let Tensor { spec, content } = output(1, layout.scales);
        let scales = Tensor { spec, content: byproduct(content, strips.scales.clone()) };
        [output(0, layout.codes), scales]
    }
}

/// A small tensor that `make` gives from a pass. It is written after the codes, which need that pass
/// too, so that a weight's two readings are close enough for the second to be cached.
pub(super) fn from_pass<T: Send + Sync + 'static>(
    spec: Spec,
    pass: &Arc<Pass<T>>,
    make: impl Fn(&T) -> Vec<u8> + Send + Sync + 'static,
) -> Tensor {
    let own = pass.clone();
    let length = spec.nbytes().unwrap_or_default() as usize;
    let content = summary(pass.as_input(), length, move |progress| {
        own.run(progress)?;
        own.get().map(&make)
    });
    Tensor { spec, content: byproduct(content, Channel::new()) }
}

struct Strips {
    weight: Tensor,
    /// The values in a whole strip, and the bytes of its codes and its scales.
    values: u64,
    bytes: [u64; 2],
    pass: Option<ContentRef>,
    encode: Encode,
    loss: Arc<Loss>,
    scales: Arc<Channel>,
    /// The strips of which a read wanted only a part.
    cache: LruCache,
}

impl Strips {
    fn compute(&self, number: u64) -> Result<Encoded> {
        let first = number * self.values;
        let count = self.values.min(self.weight.elements() - first);
        let mut strip =
            Strip { strips: self, first, count: count as usize, held: None, sums: [0.0; 2] };
        let encoded = (self.encode)(&mut strip)?;
        let [squared_errors, squared_values] = strip.sums;
        self.loss.add(number, squared_errors, squared_values);
        self.scales.offer(number * self.bytes[1], &encoded[1]);
        Ok(encoded)
    }
}

/// Whole units of a weight, while they are being encoded.
pub(super) struct Strip<'a> {
    strips: &'a Strips,
    first: u64,
    pub count: usize,
    held: Option<Tensor>,
    /// Those of the squares of the errors, and of the values.
    sums: [f64; 2],
}

impl Strip<'_> {
    /// Keeps it in memory as it is stored, so that it can be read twice.
    pub fn hold(&mut self) -> Result<()> {
        let weight = &self.strips.weight;
        let [count, width] = [self.count as u64, weight.dtype().width()];
        let bytes = weight.content.read_vec(self.first * width, count * width)?;
        self.held = Some(Tensor::literal(weight.dtype(), &[count], bytes));
        Ok(())
    }

    pub fn read(&self, start: usize, count: usize) -> Result<Vec<f32>> {
        match &self.held {
            Some(held) => held.read_f32(start as u64, count),
            None => self.strips.weight.read_f32(self.first + start as u64, count),
        }
    }

    /// Gives `encode` some of the values, which are finite. It has to replace each by its error.
    pub fn encode<T>(
        &mut self,
        start: usize,
        count: usize,
        encode: impl FnOnce(&mut [f32]) -> T,
    ) -> Result<T> {
        let name = &self.strips.loss.name;
        let mut values = self.read(start, count)?;
        self.sums[1] += dot(&values, &values);
        check_finite(name, self.sums[1])?;
        let encoded = encode(&mut values);
        self.sums[0] += dot(&values, &values);
        if !self.sums[0].is_finite() {
            let message =
                format!("{} has values so large that they would become infinite", quoted(name));
            return Err(Error::invalid(message).with_hint("leave it out with --except"));
        }
        Ok(encoded)
    }
}

/// The codes, or else the scales.
struct Output {
    strips: Arc<Strips>,
    which: usize,
    length: u64,
}

impl Output {
    /// The offset and the length of the weight's bytes that a read needs.
    fn input(&self, offset: u64, length: u64) -> (u64, u64) {
        let Strips { weight, values, bytes, .. } = &*self.strips;
        let strips = [offset / bytes[self.which], (offset + length).div_ceil(bytes[self.which])];
        let [start, end] =
            strips.map(|number| weight.nbytes().min(number * values * weight.dtype().width()));
        (start, end - start)
    }
}

impl Content for Output {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let Strips { bytes, cache, .. } = &*self.strips;
        let whole = bytes[self.which];
        while !buffer.is_empty() {
            let number = offset / whole;
            let skip = offset % whole;
            let length = (whole - skip).min(buffer.len() as u64);
            let all = whole.min(self.length - number * whole);
            let compute = || Ok((self.strips.compute(number)?, AtomicU64::new(0)));
            let strip = if length == all {
                Arc::new(compute()?)
            } else {
                cache.get(number, bytes[0] + bytes[1], compute)?
            };
            let (strip, served) = &*strip;
            // Once it has been read through, it is seldom needed again.
            if length < all && served.fetch_add(length, Relaxed) + length == all {
                cache.forget(number);
            }
            let part;
            (part, buffer) = buffer.split_at_mut(length as usize);
            part.copy_from_slice(&strip[self.which][skip as usize..][..part.len()]);
            offset += length;
        }
        Ok(())
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let (start, length) = self.input(offset, length);
        self.strips.weight.content.cost(start, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        // A pass reads ahead for itself.
        if let Some(pass) = self.strips.pass.as_ref().filter(|_| !visitor.wants_each_read()) {
            pass.visit_inputs(0, pass.len(), visitor);
        }
        let (start, length) = self.input(offset, length);
        self.strips.weight.content.visit_inputs(start, length, visitor);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::format::dtype::Dtype;
    use crate::output::disk::{RealDisk, copy::copy};
    use crate::output::format::safetensors::serialize::canonical;
    use crate::quantized::{ENCODERS, Encoder};
    use crate::storage::Location;
    use crate::storage::memory::MemoryStore;
    use crate::tensor::content;

    const SHAPE: [u64; 2] = [1152, 2176];

    /// A fresh quantized layer as a file, and the store that its weight is read from.
    fn file(encoder: &Encoder, weight: &[u8]) -> (ContentRef, Arc<MemoryStore>) {
        let store = Arc::new(MemoryStore::default());
        store.put(Path::new("weight"), weight);
        let at = Location { store: store.clone(), path: "weight".into() };
        let content = content::stored(&at.open().unwrap());
        let tensor = Tensor { spec: Spec::new(Dtype::BF16, SHAPE), content };
        let layer = (encoder.encode)(&Plain::fused(vec![("weight", tensor)])[0]);
        store.take_reads();
        (canonical(None, layer.iter().map(|(name, it)| (*name, it))).unwrap(), store)
    }

    fn bytes_read(store: &MemoryStore) -> usize {
        store.take_reads().iter().map(|(_, range)| (range.end - range.start) as usize).sum()
    }

    #[test]
    fn a_writer_reads_a_weight_once_beyond_its_pass_and_any_range_agrees() {
        let mut random = fastrand::Rng::with_seed(1);
        let values = (0..SHAPE[0] * SHAPE[1]).map(|_| half::bf16::from_f32(random.f32() - 0.5));
        let weight: Vec<_> = values.flat_map(half::bf16::to_le_bytes).collect();
        for encoder in ENCODERS {
            let passes = usize::from(["nvfp4a16", "nf4", "fp8-comfy"].contains(&encoder.name));
            let (content, store) = file(encoder, &weight);
            let out = tempfile::NamedTempFile::new().unwrap();
            copy(&RealDisk, &content, out.as_file(), out.path(), &mut |_, _| Ok(())).unwrap();
            assert_eq!(bytes_read(&store), (1 + passes) * weight.len(), "{}", encoder.name);
            let written = std::fs::read(out.path()).unwrap();

            let (content, store) = file(encoder, &weight);
            content.read_vec(content.len() / 2, 100).unwrap();
            assert!(bytes_read(&store) <= passes * weight.len() + weight.len() / 4);
            for _ in 0..20 {
                let start = random.usize(..written.len());
                let length = random.usize(..100_000).min(written.len() - start);
                assert!(
                    content.read_vec(start as u64, length as u64).unwrap()
                        == written[start..][..length]
                );
            }
            assert!(content.read_vec(0, content.len()).unwrap() == written);
        }
    }
}
