//! The pickle stack machine, for protocols 1 to 5.

use super::object::{Call, Id, Object, Pickle};
use crate::error::{Defect, Unusable};
use crate::format::cursor::Cursor;
use crate::text::is_digits;

const MAX_OBJECTS: usize = 8_000_000;
/// The most stack pushes. It is higher since references take far less memory than objects.
const MAX_PUSHES: usize = 4 * MAX_OBJECTS;
/// The ids of the preallocated singletons, which follow `None`. The integers 0 to 255 start at
/// `ZERO`.
const FALSE: Id = 1;
const TRUE: Id = 2;
const EMPTY_TUPLE: Id = 3;
const ZERO: Id = 4;
const UNSET: Id = Id::MAX;

type OpcodeResult<T = ()> = Result<T, Unusable>;

/// Reads one pickle, and leaves `cursor` after it.
pub(crate) fn parse(cursor: &mut Cursor<'_>) -> OpcodeResult<Pickle> {
    let shared = [Object::None, Object::Bool(false), Object::Bool(true), Object::Sequence(vec![])];
    let objects = shared.into_iter().chain((0..256).map(Object::Integer)).collect();
    let (stack, marks, memo) = Default::default();
    let mut machine = Machine { cursor, objects, stack, marks, memo, pushes: 0 };
    loop {
        match machine.cursor.array()? {
            [b'.'] => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
            [opcode] => machine.step(opcode)?,
        }
    }
}

struct Machine<'a, 'b> {
    cursor: &'a mut Cursor<'b>,
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The heights of the stack at which marks were set.
    marks: Vec<u32>,
    memo: Vec<Id>,
    pushes: usize,
}

fn too_many() -> Unusable {
    Defect::new("has a pickle of more than 8,000,000 objects or 32,000,000 references")
        .with_hint("that is the limit: save it again with less besides its tensors")
        .into()
}

impl Machine<'_, '_> {
    fn step(&mut self, opcode: u8) -> OpcodeResult {
        let object = match opcode {
            b'J' => Object::Integer(i32::from_le_bytes(self.cursor.array()?).into()),
            b'M' => Object::Integer(self.cursor.number(2)? as i64),
            0x8A => integer(self.cursor.counted(1)?),
            0x8B => integer(self.cursor.counted(4)?),
            b'I' | b'L' => self.decimal()?,
            b'G' => Object::Float(f64::from_be_bytes(self.cursor.array()?)),
            0x8C => text(self.cursor.counted(1)?),
            b'X' => text(self.cursor.counted(4)?),
            0x8D => text(self.cursor.counted(8)?),
            b'U' => old_string(self.cursor.counted(1)?),
            b'T' => old_string(self.cursor.counted(4)?),
            b'C' => Object::Bytes(self.cursor.counted(1)?.into()),
            b'B' => Object::Bytes(self.cursor.counted(4)?.into()),
            0x8E | 0x96 => Object::Bytes(self.cursor.counted(8)?.into()),
            b']' | 0x8F => Object::Sequence(Vec::new()),
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop_many(usize::from(opcode - 0x84))?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => {
                let flat = self.pop_to_mark()?;
                Object::Dict(self.paired(flat)?)
            }
            b'c' => self.global_in_lines()?,
            0x93 => self.global_on_stack()?,
            0x82..=0x84 => {
                let code = self.cursor.number(1 << (opcode - 0x82))?;
                Object::Global(format!("extension.{code}").into())
            }
            b'Q' => Object::Persistent(self.pop()?),
            b'R' | 0x81 | 0x92 | b'o' | b'i' => self.call(opcode)?,
            _ => return self.rearrange(opcode),
        };
        let id = self.add(object)?;
        self.push(id)
    }

    /// Runs an opcode that makes no new object.
    fn rearrange(&mut self, opcode: u8) -> OpcodeResult {
        match opcode {
            0x80 => match self.cursor.number(1)? {
                ..=5 => Ok(()),
                newer => Err(self.cursor.damage(format_args!("its protocol is {newer}"))),
            },
            // A frame only says how much to read at once.
            0x95 => self.cursor.bytes(8).map(drop),
            0x98 => Ok(()),
            b'N' => self.push(Pickle::NONE),
            0x88 => self.push(TRUE),
            0x89 => self.push(FALSE),
            b')' => self.push(EMPTY_TUPLE),
            b'K' => self.cursor.number(1).and_then(|number| self.push(ZERO + number as Id)),
            b'(' => {
                self.marks.push(self.stack.len() as u32);
                self.count_push()
            }
            b'0' if self.floor() == self.stack.len() => self.pop_to_mark().map(drop),
            b'0' => self.pop().map(drop),
            b'1' => self.pop_to_mark().map(drop),
            b'2' => self.top().and_then(|top| self.push(top)),
            b'q' => self.cursor.number(1).and_then(|place| self.put(place as usize)),
            b'r' => self.cursor.number(4).and_then(|place| self.put(place as usize)),
            0x94 => self.put(self.memo.len()),
            b'h' => self.cursor.number(1).and_then(|place| self.recall(place as usize)),
            b'j' => self.cursor.number(4).and_then(|place| self.recall(place as usize)),
            b'a' => self.pop_many(1).and_then(|item| self.extend(item, false)),
            b'e' | 0x90 => self.pop_to_mark().and_then(|items| self.extend(items, false)),
            b's' => self.pop_many(2).and_then(|pair| self.extend(pair, true)),
            b'u' => self.pop_to_mark().and_then(|flat| self.extend(self.paired(flat)?, true)),
            b'b' => self.build(),
            _ => Err(self.cursor.damage(format_args!("{opcode:#04x} is not a known opcode"))),
        }
    }

    fn add(&mut self, object: Object) -> OpcodeResult<Id> {
        if self.objects.len() == MAX_OBJECTS {
            return Err(too_many());
        }
        self.objects.push(object);
        Ok(self.objects.len() as Id - 1)
    }

    fn count_push(&mut self) -> OpcodeResult {
        self.pushes += 1;
        if self.pushes > MAX_PUSHES { Err(too_many()) } else { Ok(()) }
    }

    fn push(&mut self, id: Id) -> OpcodeResult {
        self.stack.push(id);
        self.count_push()
    }

    /// The stack height at the last mark. Nothing below it can be popped.
    fn floor(&self) -> usize {
        self.marks.last().map_or(0, |&height| height as usize)
    }

    fn underflow(&self) -> Unusable {
        self.cursor.damage("it uses more objects than it has made")
    }

    fn top(&self) -> OpcodeResult<Id> {
        self.stack[self.floor()..].last().copied().ok_or_else(|| self.underflow())
    }

    fn pop(&mut self) -> OpcodeResult<Id> {
        self.top().inspect(|_| self.stack.truncate(self.stack.len() - 1))
    }

    fn pop_many(&mut self, count: usize) -> OpcodeResult<Vec<Id>> {
        let rest = self.stack.len().checked_sub(count).filter(|&rest| rest >= self.floor());
        let rest = rest.ok_or_else(|| self.underflow())?;
        Ok(self.stack.drain(rest..).collect())
    }

    fn pop_to_mark(&mut self) -> OpcodeResult<Vec<Id>> {
        let height = self.marks.pop().ok_or_else(|| self.underflow())?;
        Ok(self.stack.drain(height as usize..).collect())
    }

    fn paired(&self, flat: Vec<Id>) -> OpcodeResult<Vec<Id>> {
        let is_even = flat.len().is_multiple_of(2);
        if is_even { Ok(flat) } else { Err(self.cursor.damage("a key has no value")) }
    }

    fn put(&mut self, place: usize) -> OpcodeResult {
        if place >= 2 * MAX_OBJECTS {
            return Err(too_many());
        }
        self.memo.resize(self.memo.len().max(place + 1), UNSET);
        self.memo[place] = self.top()?;
        Ok(())
    }

    fn recall(&mut self, place: usize) -> OpcodeResult {
        let id = self.memo.get(place).copied().filter(|&id| id != UNSET);
        self.push(id.ok_or_else(|| self.cursor.damage("it refers to an object that it lacks"))?)
    }

    fn decimal(&mut self) -> OpcodeResult<Object> {
        let line = self.cursor.line()?;
        let digits = line.trim_end_matches('L');
        match (digits, digits.parse()) {
            ("00" | "01", _) => Ok(Object::Bool(digits == "01")),
            (_, Ok(number)) => Ok(Object::Integer(number)),
            _ if is_digits(digits.trim_start_matches('-')) => {
                Ok(Object::LongInteger(digits.into()))
            }
            _ => Err(self.cursor.damage("a number is not one")),
        }
    }

    fn global_in_lines(&mut self) -> OpcodeResult<Object> {
        let module = self.cursor.line()?;
        let name = self.cursor.line()?;
        Ok(Object::Global(format!("{module}.{name}").into()))
    }

    fn global_on_stack(&mut self) -> OpcodeResult<Object> {
        let name = self.pop()?;
        let module = self.pop()?;
        let [Object::Text(module), Object::Text(name)] =
            [module, name].map(|id| &self.objects[id as usize])
        else {
            return Err(self.cursor.damage("a class has no name"));
        };
        // Only this object copies other objects' text, so charge each byte against the push limit.
        self.pushes += module.len() + name.len();
        Ok(Object::Global(format!("{module}.{name}").into()))
    }

    fn call(&mut self, opcode: u8) -> OpcodeResult<Object> {
        let (callee, arguments) = match opcode {
            b'i' => {
                let class = self.global_in_lines()?;
                let arguments = self.pop_to_mark()?;
                (self.add(class)?, self.add(Object::Sequence(arguments))?)
            }
            b'o' => {
                let all = self.pop_to_mark()?;
                let (&class, arguments) = all.split_first().ok_or_else(|| self.underflow())?;
                (class, self.add(Object::Sequence(arguments.into()))?)
            }
            // `NEWOBJ_EX`: the keyword arguments are recorded as one more argument.
            0x92 => {
                let keywords = self.pop()?;
                let positional = self.pop()?;
                let class = self.pop()?;
                let has_only_keywords = positional == EMPTY_TUPLE;
                let all =
                    if has_only_keywords { vec![keywords] } else { vec![positional, keywords] };
                (class, self.add(Object::Sequence(all))?)
            }
            _ => {
                let arguments = self.pop()?;
                (self.pop()?, arguments)
            }
        };
        let [state, items, entries] = [Pickle::NONE; 3];
        Ok(Object::Call(Call { callee, arguments, state, items, entries }))
    }

    fn build(&mut self) -> OpcodeResult {
        let state = self.pop()?;
        let target = self.top()?;
        match &mut self.objects[target as usize] {
            Object::Call(call) if call.state == Pickle::NONE => call.state = state,
            _ => return Err(self.cursor.damage("it sets the state of something that has none")),
        }
        Ok(())
    }

    /// Adds items, or keys and values, to the object on the top of the stack.
    fn extend(&mut self, more: Vec<Id>, are_entries: bool) -> OpcodeResult {
        let mut target = self.top()?;
        if let Object::Call(mut call) = self.objects[target as usize] {
            let (own, empty) = if are_entries {
                (&mut call.entries, Object::Dict(Vec::new()))
            } else {
                (&mut call.items, Object::Sequence(Vec::new()))
            };
            if *own == Pickle::NONE {
                *own = self.add(empty)?;
            }
            let container = *own;
            self.objects[target as usize] = Object::Call(call);
            target = container;
        }
        match (&mut self.objects[target as usize], are_entries) {
            (Object::Dict(all), true) | (Object::Sequence(all), false) if target != EMPTY_TUPLE => {
                if all.is_empty() {
                    *all = more;
                } else {
                    all.extend(more);
                }
                Ok(())
            }
            _ => Err(self.cursor.damage("it adds to something that holds nothing")),
        }
    }
}

fn text(bytes: &[u8]) -> Object {
    Object::Text(String::from_utf8_lossy(bytes).into())
}

/// Decodes a Python 2 `str`, which served for both text and bytes: text if it is valid UTF-8.
fn old_string(bytes: &[u8]) -> Object {
    str::from_utf8(bytes).map_or_else(|_| Object::Bytes(bytes.into()), |it| Object::Text(it.into()))
}

/// Decodes a little-endian two's complement integer.
fn integer(bytes: &[u8]) -> Object {
    if bytes.len() > size_of::<i128>() {
        return Object::LongInteger(long_integer(bytes).into());
    }
    let sign = -i128::from(bytes.last().is_some_and(|&last| last >= 0x80));
    let number = bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i128::from(byte));
    number
        .try_into()
        .map_or_else(|_| Object::LongInteger(number.to_string().into()), Object::Integer)
}

/// The JSON of an integer of more than 16 bytes. An unsigned 128-bit value with a sign byte, as in
/// NumPy's random generator states, is decimal. Any other is a hexadecimal string.
fn long_integer(bytes: &[u8]) -> String {
    if let Some((low, [0])) = bytes.split_first_chunk() {
        return u128::from_le_bytes(*low).to_string();
    }
    let digits = hex::encode(bytes.iter().rev().copied().collect::<Vec<_>>());
    format!("\"0x{digits}\"")
}
