//! Recognising the calls with which a pickle would rebuild a tensor.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::pieces;
use crate::error::{Defect, Unusable};
use crate::format::dtype::{Dtype, Spec};
use crate::format::pickle::numpy::{self, Array};
use crate::format::pickle::{Id, Object, Pickle};
use crate::tensor::assembled::Pieces;
use crate::tensor::content::{self, ContentRef};
use crate::tensor::{Tensor, array};
use crate::text::{printable, shortened};

/// Each kind of storage, with its dtype and width.
const STORAGES: &[(&str, Option<Dtype>, u64)] = &[
    ("BFloat16", Some(Dtype::BF16), 2),
    ("Bool", Some(Dtype::Bool), 1),
    ("Byte", Some(Dtype::U8), 1),
    ("Char", Some(Dtype::I8), 1),
    ("ComplexDouble", None, 16),
    ("ComplexFloat", Some(Dtype::C64), 8),
    ("Double", Some(Dtype::F64), 8),
    ("Float", Some(Dtype::F32), 4),
    ("Half", Some(Dtype::F16), 2),
    ("Int", Some(Dtype::I32), 4),
    ("Long", Some(Dtype::I64), 8),
    ("QInt32", None, 4),
    ("QInt8", None, 1),
    ("QUInt2x4", None, 1),
    ("QUInt4x2", None, 1),
    ("QUInt8", None, 1),
    ("Short", Some(Dtype::I16), 2),
    ("Untyped", Some(Dtype::U8), 1),
];
/// torch's packed FP4 dtype, with two values in a byte. Its shapes count bytes, not values.
const F4_PAIRS: &str = "torch.float4_e2m1fn_x2";
/// The limit on nested parameter and subclass wrappers around a tensor.
const MAX_WRAPPERS: usize = 8;

/// A tensor, or the reason why it is unsupported.
pub(super) type TensorOrReason = Result<Tensor, String>;
/// Gives all the bytes of a storage.
pub(super) type Find<'a> = &'a dyn Fn(&Storage<'_>) -> Result<ContentRef, Unusable>;

pub(super) fn damaged(what: impl std::fmt::Display) -> Defect {
    Defect::new(format!("is a damaged PyTorch checkpoint: {what}"))
        .with_hint("download or copy it again")
}

/// Parses a dtype name such as `torch.bfloat16`. `Err` is the reason why it is unsupported.
pub(in crate::container) fn dtype_named(name: &str) -> Result<Dtype, String> {
    let alias = name.strip_prefix("torch.");
    let known = Dtype::ALL.iter().find(|dtype| dtype.bits() >= 8 && Some(dtype.alias()) == alias);
    known.copied().ok_or_else(|| format!("of the dtype {}", printable(&shortened(name, 60))))
}

pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub count: u64,
    pub width: u64,
    kind: &'static str,
    dtype: Option<Dtype>,
    /// For a view of part of the storage under `key`: its first element and element count.
    part: Option<(u64, u64)>,
}

impl<'a> Storage<'a> {
    /// Parses a storage's persistent id.
    pub fn of(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let &[tag, class, key, _, count, ref rest @ ..] = pickle.sequence(id)? else { return None };
        let class = pickle.global(class).filter(|_| pickle.text(tag) == Some("storage"))?;
        let name = class.rsplit('.').next()?.strip_suffix("Storage")?.trim_start_matches('_');
        let &(kind, dtype, width) = STORAGES.iter().find(|(kind, ..)| *kind == name)?;
        let part = match rest.first().and_then(|&view| pickle.sequence(view)) {
            Some(&[_, first, count]) => Some((pickle.count(first)?, pickle.count(count)?)),
            _ => None,
        };
        let key = pickle.text(key).filter(|key| key.len() <= 255)?;
        Some(Self { key, count: pickle.count(count)?, width, kind, dtype, part })
    }
}

/// A tensor, and the attributes that it was given.
#[derive(Clone)]
pub(super) struct Rebuilt {
    pub tensor_or_reason: TensorOrReason,
    pub state: Id,
}

pub(super) struct Tensors<'a> {
    pub pickle: &'a Pickle,
    find: Find<'a>,
    is_big_endian: bool,
    /// A cache of the bytes of NumPy arrays, so that each is copied only once.
    arrays: RefCell<HashMap<Id, ContentRef>>,
    copied: Cell<u64>,
}

impl<'a> Tensors<'a> {
    pub fn new(pickle: &'a Pickle, find: Find<'a>, is_big_endian: bool) -> Self {
        Self { pickle, find, is_big_endian, arrays: RefCell::default(), copied: Cell::new(0) }
    }

    /// Rebuilds the tensor that object `id` describes. `None` if it is not a tensor.
    pub fn rebuild(&self, id: Id) -> Result<Option<Rebuilt>, Unusable> {
        self.rebuild_within(id, 0)
    }

    /// This rank's pieces of the tensor that object `id` describes. `None` if that is not sharded.
    pub fn pieces(&self, id: Id) -> Result<Option<Result<Pieces, String>>, Unusable> {
        let pickle = self.pickle;
        let unwrapped = match pickle.call(id) {
            Some((name, &[data, ..])) if name.contains("._rebuild_parameter") => data,
            _ => id,
        };
        let described = || {
            let (function, &[_, class, arguments, state]) = pickle.call(unwrapped)? else {
                return None;
            };
            let class = pickle.global(class).filter(|it| pieces::is_distributed(it))?;
            let &[_, dtype, shape, ..] = pickle.sequence(arguments)? else { return None };
            function.contains("._rebuild_from_type").then_some(())?;
            Some((class, pickle.global(dtype)?, pickle.sizes(shape)?, state))
        };
        let Some((class, dtype, shape, state)) = described() else { return Ok(None) };
        let placed = dtype_named(dtype).and_then(|dtype| {
            Ok((Spec::new(dtype, &*shape), pieces::placed(pickle, class, &shape, state)?))
        });
        let (whole, placed) = match placed {
            Ok(found) => found,
            Err(reason) => return Ok(Some(Err(reason))),
        };
        let mut fragments = Vec::new();
        for each in placed {
            let local = self.rebuild(each.local)?.ok_or_else(|| damaged("a piece is no tensor"))?;
            match local.tensor_or_reason.and_then(|tensor| each.holding(tensor, &whole)) {
                Ok(fragment) => fragments.push(fragment),
                Err(reason) => return Ok(Some(Err(reason))),
            }
        }
        Ok(Some(Ok(Pieces { whole, fragments })))
    }

    fn rebuild_within(&self, id: Id, depth: usize) -> Result<Option<Rebuilt>, Unusable> {
        let bare = |tensor_or_reason| Rebuilt { tensor_or_reason, state: Pickle::NONE };
        if let Some((name, arguments)) = self.pickle.call(id)
            && name.starts_with("torch._")
            && name.contains("._rebuild_")
        {
            return self.call(name, arguments, depth).map(Some);
        }
        match self.pickle.get(id) {
            Object::Persistent(_) if self.pickle.global(id).is_none() => {
                let (storage, bytes) = self.storage(id)?;
                let whole = |dtype| Spec::new(dtype, [bytes.len() / storage.width]);
                let dense = |spec| array::dense(&bytes, spec, 0, false, self.is_big_endian);
                Ok(Some(bare(dtype_of(&storage).map(whole).map(dense))))
            }
            _ => Ok(self.numpy_array(id)?.map(bare)),
        }
    }

    fn call(&self, name: &str, arguments: &[Id], depth: usize) -> Result<Rebuilt, Unusable> {
        let pickle = self.pickle;
        let function = name.rsplit("._rebuild_").next().unwrap_or(name);
        let malformed = || damaged("a tensor is not described as torch describes one");
        let deeper =
            Some(depth + 1).filter(|&deeper| deeper < MAX_WRAPPERS).ok_or_else(malformed)?;
        let inner = |id| self.rebuild_within(id, deeper)?.ok_or(Unusable::from(malformed()));
        let tensor_or_reason = match (function, arguments) {
            ("tensor" | "tensor_v2", &[storage, offset, shape, strides, ref rest @ ..]) => {
                let view = self.view(storage, None, [offset, shape, strides])?;
                view.and_then(|view| self.with_flags(view, rest.get(2)))
            }
            ("tensor_v3", &[storage, offset, shape, strides, _, _, dtype, ref rest @ ..]) => {
                let dtype = pickle.global(dtype).ok_or_else(malformed)?;
                let view = self.view(storage, Some(dtype), [offset, shape, strides])?;
                view.and_then(|view| self.with_flags(view, rest.first()))
            }
            ("parameter", &[data, ..]) => return inner(data),
            ("parameter_with_state", &[data, _, _, state]) => {
                return Ok(Rebuilt { state, ..inner(data)? });
            }
            ("from_type" | "from_type_v2", &[function, _, arguments, state]) => {
                let call = pickle.global(function).zip(pickle.sequence(arguments));
                let (name, arguments) = call.ok_or_else(malformed)?;
                return Ok(Rebuilt { state, ..self.call(name, arguments, deeper)? });
            }
            // Some devices save a CPU copy, which may be of a wider dtype.
            (
                "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor",
                &[data, dtype, ..],
            ) => {
                let dtype = dtype_named(pickle.global(dtype).ok_or_else(malformed)?);
                inner(data)?.tensor_or_reason.and_then(|copy| {
                    let dtype = dtype?;
                    let own = if dtype.is_castable() { copy.cast(dtype, None) } else { copy };
                    (own.dtype() == dtype).then_some(own).ok_or("saved in another dtype".into())
                })
            }
            ("tensor" | "tensor_v2" | "tensor_v3" | "parameter", _) => {
                return Err(malformed().into());
            }
            ("sparse_tensor" | "sparse_csr_tensor", _) => Err("sparse".into()),
            ("qtensor", _) => Err("quantized by torch".into()),
            ("nested_tensor", _) => Err("nested".into()),
            ("meta_tensor_no_storage", _) => Err("on the device `meta`, with no values".into()),
            ("wrapper_subclass", _) => Err("of a subclass that computes its values".into()),
            _ => Err(format!("built by {}", printable(&shortened(name, 100)))),
        };
        Ok(Rebuilt { tensor_or_reason, state: Pickle::NONE })
    }

    /// Resolves a storage reference to its description and exactly the bytes that it covers.
    fn storage(&self, id: Id) -> Result<(Storage<'a>, ContentRef), Unusable> {
        let Object::Persistent(id) = *self.pickle.get(id) else {
            return Err(damaged("a tensor has no storage").into());
        };
        let storage =
            Storage::of(self.pickle, id).ok_or_else(|| damaged("a storage has no known type"))?;
        let stored = (self.find)(&storage)?;
        let (first, count) = storage.part.unwrap_or((0, storage.count));
        if first.saturating_add(count).saturating_mul(storage.width) > stored.len() {
            return Err(damaged("a storage is shorter than its pickle says").into());
        }
        let bytes = content::range(&stored, first * storage.width, count * storage.width);
        Ok((storage, bytes))
    }

    /// Builds a strided view of a storage. `dtype`, if given, overrides the storage's dtype.
    fn view(
        &self,
        storage: Id,
        dtype: Option<&str>,
        layout: [Id; 3],
    ) -> Result<TensorOrReason, Unusable> {
        let (storage, bytes) = self.storage(storage)?;
        let pickle = self.pickle;
        let named = |name| if name == F4_PAIRS { Ok(Dtype::U8) } else { dtype_named(name) };
        let own = match dtype.map_or_else(|| dtype_of(&storage), named) {
            Ok(own) => own,
            Err(reason) => return Ok(Err(reason)),
        };
        let described = || {
            let [offset, shape, strides] = layout;
            let shape = pickle.sizes(shape)?;
            let strides = pickle.sizes(strides)?;
            (shape.len() == strides.len()).then_some((pickle.count(offset)?, shape, strides))
        };
        let (offset, shape, strides) = described()
            .ok_or_else(|| damaged("a tensor has no valid shape, or over 64 dimensions"))?;
        let spec = Spec::new(own, shape);
        let mut view = array::view(&bytes, spec.clone(), offset, &strides, self.is_big_endian)
            .ok_or_else(|| {
                damaged(format_args!(
                    "the strides {strides:?} of a tensor {spec} leave its storage"
                ))
            })?;
        if dtype == Some(F4_PAIRS) {
            let Some(last) = view.spec.shape.last_mut() else {
                return Ok(Err("a single pair of F4".into()));
            };
            (*last, view.spec.dtype) = (2 * *last, Dtype::F4);
        }
        Ok(Ok(view))
    }

    /// Applies torch's lazy `conj` and `neg` flags: `x.conj()` only sets a flag on a view of `x`,
    /// and so can a negation.
    fn with_flags(&self, view: Tensor, flags: Option<&Id>) -> TensorOrReason {
        let is_set = |key| {
            let flag = flags.and_then(|&flags| self.pickle.entry(flags, key));
            flag.is_some_and(|flag| self.pickle.is_true(flag))
        };
        match (is_set("neg"), is_set("conj") && view.dtype() == Dtype::C64) {
            (false, false) => Ok(view),
            (neg, conj) => {
                view.with_signs_flipped([neg, neg != conj]).ok_or("lazily negated".into())
            }
        }
    }

    fn numpy_array(&self, id: Id) -> Result<Option<TensorOrReason>, Unusable> {
        match numpy::array(self.pickle, id) {
            Some(Array::Numbers { spec, is_big_endian, is_fortran_order, data }) => {
                let bytes = self.array_bytes(data)?.filter(|it| spec.nbytes() == Some(it.len()));
                let bytes = bytes.ok_or_else(|| damaged("a NumPy array lacks its values"))?;
                Ok(Some(Ok(array::dense(&bytes, spec, 0, is_fortran_order, is_big_endian))))
            }
            Some(Array::Unusable(kind)) => Ok(Some(Err(format!("NumPy arrays {kind}")))),
            Some(Array::Objects(_)) | None => Ok(None),
        }
    }

    fn array_bytes(&self, data: Id) -> Result<Option<ContentRef>, Defect> {
        if let Some(known) = self.arrays.borrow().get(&data) {
            return Ok(Some(known.clone()));
        }
        let Some(bytes) = self.pickle.bytes(data).map(content::bytes) else { return Ok(None) };
        // The arrays can exceed a pickle's size limit only if the pickle reuses one string many
        // times.
        self.copied.set(self.copied.get() + bytes.len());
        if self.copied.get() > crate::format::MAX_JSON_BYTES {
            return Err(damaged("its NumPy arrays are larger than its pickle"));
        }
        self.arrays.borrow_mut().insert(data, bytes.clone());
        Ok(Some(bytes))
    }
}

fn dtype_of(storage: &Storage<'_>) -> Result<Dtype, String> {
    storage.dtype.ok_or_else(|| format!("of the type {}", storage.kind))
}
