//! NumPy's arrays and scalars in a pickle.

use half::f16;

use super::object::{Id, Pickle};
use crate::format::dtype::{Dtype, Spec};
use crate::format::{json, npy};

pub(crate) enum Array {
    Numbers {
        spec: Spec,
        is_big_endian: bool,
        is_fortran_order: bool,
        data: Id,
    },
    /// An array that a checkpoint cannot hold, with a description for messages.
    Unusable(String),
    /// An array of Python objects, with the id of the sequence that holds them.
    Objects(Id),
}

/// The name of a function or class of NumPy, without its module, which varies.
fn own_name(name: &str) -> Option<&str> {
    name.strip_prefix("numpy.")?.rsplit('.').next()
}

/// A NumPy dtype's type code, such as `f4`, and whether it is big-endian.
fn dtype_of(pickle: &Pickle, id: Id) -> Option<(&str, bool)> {
    let (name, &[code, ..]) = pickle.call(id)? else { return None };
    let order = pickle.sequence(pickle.state(id))?.get(1).and_then(|&order| pickle.text(order));
    let code = pickle.text(code).filter(|code| code.len() < 20 && own_name(name) == Some("dtype"));
    Some((code?, order == Some(">")))
}

/// Interprets an object as a NumPy array. `None` if it is not one.
pub(crate) fn array(pickle: &Pickle, id: Id) -> Option<Array> {
    let (name, arguments) = pickle.call(id)?;
    let (shape, dtype, is_fortran_order, data) =
        match (own_name(name)?, arguments, pickle.sequence(pickle.state(id))) {
            ("_reconstruct", _, Some(&[_, shape, dtype, order, data])) => {
                (shape, dtype, pickle.is_true(order), data)
            }
            ("_frombuffer", &[data, dtype, shape, order], _) => {
                (shape, dtype, pickle.text(order) == Some("F"), data)
            }
            ("_frombuffer", _, _) => return Some(Array::Unusable("with permuted axes".into())),
            ("_mareconstruct", _, _) => return Some(Array::Unusable("with masks".into())),
            _ => return None,
        };
    let Some((code, is_big_endian)) = dtype_of(pickle, dtype) else {
        return Some(Array::Unusable("of an unknown dtype".into()));
    };
    Some(match npy::dtype_of(code) {
        Some(dtype) => {
            let spec = Spec::new(dtype, pickle.sizes(shape)?);
            Array::Numbers { spec, is_big_endian, is_fortran_order, data }
        }
        None if code.starts_with('O') => Array::Objects(data),
        None => Array::Unusable(format!("of the dtype {}", crate::text::quoted(code))),
    })
}

/// The JSON of a scalar that is a real number.
pub(super) fn scalar(pickle: &Pickle, id: Id) -> Option<String> {
    let (name, &[dtype, data]) = pickle.call(id)? else { return None };
    let (code, is_big_endian) =
        dtype_of(pickle, dtype).filter(|_| own_name(name) == Some("scalar"))?;
    let dtype = npy::dtype_of(code)?;
    let mut bytes = pickle.short_bytes(data).filter(|it| it.len() as u64 == dtype.width())?;
    if !is_big_endian {
        bytes.reverse();
    }
    let bits = bytes.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let unused = 64 - dtype.bits();
    Some(match (dtype, code.as_bytes()) {
        (Dtype::Bool, _) => (bits != 0).to_string(),
        (Dtype::F16, _) => json::float(f16::from_bits(bits as u16).to_f32()),
        (Dtype::F32, _) => json::float(f32::from_bits(bits as u32)),
        (Dtype::F64, _) => json::float(f64::from_bits(bits)),
        (_, [b'u', ..]) => bits.to_string(),
        (_, [b'i', ..]) => ((bits << unused) as i64 >> unused).to_string(),
        _ => return None,
    })
}
