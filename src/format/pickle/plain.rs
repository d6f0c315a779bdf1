//! The plain values of a pickle, as JSON.

use super::numpy;
use super::object::{Id, Object, Pickle};
use crate::format::json;

/// The deepest nesting of lists that is converted.
const MAX_DEPTH: usize = 8;

/// The JSON of a scalar, or of a list of plain values. A class or a function gives its name.
///
/// Each value and each byte of output is charged to `allowance`, even if the result is `None`. Once
/// the allowance runs out, the result is `None`.
pub(crate) fn json_of(pickle: &Pickle, id: Id, allowance: &mut usize) -> Option<String> {
    let mut text = String::new();
    write(pickle, id, (&mut text, allowance), 0).map(|()| text)
}

fn write(pickle: &Pickle, id: Id, to: (&mut String, &mut usize), depth: usize) -> Option<()> {
    let (out, allowance) = to;
    let text = match pickle.get(id) {
        Object::None => "null".to_owned(),
        Object::Bool(value) => value.to_string(),
        Object::Integer(number) => number.to_string(),
        Object::LongInteger(text) => text.to_string(),
        Object::Float(number) => json::float(*number),
        Object::Text(text) | Object::Global(text) => json::string(text),
        Object::Call(_) => match pickle.call(id)? {
            ("torch.Size", &[sizes]) if depth < MAX_DEPTH => {
                return write(pickle, sizes, (out, allowance), depth + 1);
            }
            _ => numpy::scalar(pickle, id)?,
        },
        Object::Sequence(items) if depth < MAX_DEPTH => {
            out.push('[');
            for (number, &item) in items.iter().enumerate() {
                out.extend((number > 0).then_some(','));
                write(pickle, item, (out, allowance), depth + 1)?;
            }
            "]".to_owned()
        }
        _ => return None,
    };
    *allowance = allowance.saturating_sub(text.len() + 1);
    out.push_str(&text);
    (*allowance > 0).then_some(())
}
