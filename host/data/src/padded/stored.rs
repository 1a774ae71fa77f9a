//! How the cache holds a cell: its lists as they nest, and its numbers in the least room.
//!
//! Each value starts with a [`Tag`]. A list of lists then has its length and its items. A list of
//! numbers has its length and the bare numbers, and a single number only itself. Since a cell
//! describes itself, one pass over the file suffices, although a column's type is known only after it.

use roundpen_core::array::DType;

use crate::records::Cell;

/// The most lists inside each other.
pub const MAX_DEPTH: usize = 8;

/// What follows.
struct Tag;

impl Tag {
    const LISTS: u8 = 0;
    /// Added to the tag of a number, for a list of them.
    const LIST: u8 = 0x10;
    const I8: u8 = 1;
    const I32: u8 = 2;
    const I64: u8 = 3;
    const F32: u8 = 4;

    fn size(number: u8) -> usize {
        match number {
            Self::I8 => 1,
            Self::I64 => 8,
            _ => 4,
        }
    }
}

/// The number in a cell that holds one.
#[derive(Clone, Copy)]
pub enum Number {
    Bool(bool),
    Integer(i64),
    Float(f64),
}

impl Number {
    pub fn of(cell: &Cell) -> Option<Self> {
        match cell {
            Cell::Integer(whole) => Some(Self::Integer(*whole)),
            Cell::Float(number) => Some(Self::Float(*number)),
            Cell::Text(text) => text.parse().ok().map(Self::Bool),
            _ => None,
        }
    }

    fn tag(self) -> u8 {
        match self {
            Self::Bool(_) => Tag::I8,
            Self::Integer(whole) if i8::try_from(whole).is_ok() => Tag::I8,
            Self::Integer(whole) if i32::try_from(whole).is_ok() => Tag::I32,
            Self::Integer(_) => Tag::I64,
            Self::Float(_) => Tag::F32,
        }
    }

    fn as_integer(self) -> i64 {
        match self {
            Self::Bool(truth) => truth.into(),
            Self::Integer(whole) => whole,
            Self::Float(number) => number as i64,
        }
    }

    fn as_float(self) -> f32 {
        if let Self::Float(number) = self { number as f32 } else { self.as_integer() as f32 }
    }

    fn store(self, tag: u8, out: &mut Vec<u8>) {
        match tag {
            Tag::F32 => out.extend(self.as_float().to_le_bytes()),
            _ => out.extend(&self.as_integer().to_le_bytes()[..Tag::size(tag)]),
        }
    }

    fn load(tag: u8, bytes: &[u8]) -> Self {
        match *bytes {
            [byte] => Self::Integer(byte.cast_signed().into()),
            [a, b, c, d] if tag == Tag::F32 => Self::Float(f32::from_le_bytes([a, b, c, d]).into()),
            [a, b, c, d] => Self::Integer(i32::from_le_bytes([a, b, c, d]).into()),
            _ => Self::Integer(i64::from_le_bytes(bytes.as_chunks().0[0])),
        }
    }

    /// Writes it as one element of a tensor: `bool`, `int64` or `float32`.
    pub fn put(self, dtype: DType, out: &mut [u8]) {
        match dtype {
            DType::Bool => out[0] = u8::from(self.as_integer() != 0),
            DType::I64 => out.copy_from_slice(&self.as_integer().to_le_bytes()),
            _ => out.copy_from_slice(&self.as_float().to_le_bytes()),
        }
    }
}

/// Appends a cell that is a number, a list of numbers or a list of such lists.
pub fn store(cell: &Cell, out: &mut Vec<u8>) {
    let Cell::List(items) = cell else {
        let number = Number::of(cell).unwrap_or(Number::Integer(0));
        out.push(number.tag());
        return number.store(number.tag(), out);
    };
    let numbers = items.iter().filter_map(Number::of);
    let tag = numbers.clone().map(Number::tag).max();
    out.push(tag.map_or(Tag::LISTS, |tag| Tag::LIST | tag));
    out.extend((items.len() as u32).to_le_bytes());
    match tag {
        Some(tag) => numbers.for_each(|number| number.store(tag, out)),
        None => items.iter().for_each(|item| store(item, out)),
    }
}

/// Reads stored cells in order.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

enum Value<'a> {
    /// That many values follow.
    Lists(usize),
    Numbers {
        tag: u8,
        bytes: &'a [u8],
    },
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(count);
        taken
    }

    fn next(&mut self) -> Value<'a> {
        let tag = self.take(1)[0];
        let is_list = tag == Tag::LISTS || tag & Tag::LIST != 0;
        let length =
            if is_list { u32::from_le_bytes(self.take(4).as_chunks().0[0]) as usize } else { 1 };
        match tag & !Tag::LIST {
            Tag::LISTS => Value::Lists(length),
            tag => Value::Numbers { tag, bytes: self.take(length * Tag::size(tag)) },
        }
    }

    /// Moves past a cell, and grows `shape` until the cell fits into it.
    pub fn measure(&mut self, shape: &mut [usize]) {
        let length = match self.next() {
            Value::Numbers { tag, bytes } => bytes.len() / Tag::size(tag),
            Value::Lists(length) => {
                (0..length).for_each(|_| self.measure(shape.get_mut(1..).unwrap_or_default()));
                length
            }
        };
        if let Some(size) = shape.first_mut() {
            *size = length.max(*size);
        }
    }

    /// Writes a cell into the start of each dimension of `out`, which has `shape` and `dtype`.
    pub fn fill(&mut self, shape: &[usize], dtype: DType, out: &mut [u8]) {
        match self.next() {
            Value::Numbers { tag, bytes } => {
                for (stored, out) in
                    bytes.chunks_exact(Tag::size(tag)).zip(out.chunks_exact_mut(dtype.size()))
                {
                    Number::load(tag, stored).put(dtype, out);
                }
            }
            Value::Lists(length) => {
                for at in 0..length {
                    let stride = out.len() / shape[0];
                    self.fill(&shape[1..], dtype, &mut out[at * stride..][..stride]);
                }
            }
        }
    }
}
