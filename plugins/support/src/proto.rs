//! Writes Protocol Buffers by field number, which is all that TensorBoard and W&B need.

/// A message being put together.
#[derive(Clone, Default)]
#[must_use]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.0
    }
}

impl Message {
    /// An empty message.
    pub fn new() -> Self {
        Self(Vec::with_capacity(64))
    }

    /// A message that goes on at the end of `bytes`, and so needs no memory of its own.
    pub fn after(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    /// Adds an integer, a boolean or an enum.
    pub fn integer(self, field: u32, value: u64) -> Self {
        self.key(field, 0).varint(value)
    }

    /// Adds a `fixed64`.
    pub fn fixed64(self, field: u32, value: u64) -> Self {
        self.key(field, 1).raw(&value.to_le_bytes())
    }

    /// Adds a `double`.
    pub fn double(self, field: u32, value: f64) -> Self {
        self.fixed64(field, value.to_bits())
    }

    /// Adds a `float`.
    pub fn float(self, field: u32, value: f32) -> Self {
        self.key(field, 5).raw(&value.to_le_bytes())
    }

    /// Adds a string, bytes or a message.
    pub fn bytes(self, field: u32, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        self.key(field, 2).varint(value.len() as u64).raw(value)
    }

    /// Adds the message that `fill` writes, in place.
    pub fn nested(self, field: u32, fill: impl FnOnce(Self) -> Self) -> Self {
        // One byte holds the length of most messages.
        let opened = self.key(field, 2).raw(&[0]);
        let start = opened.0.len();
        let mut filled = fill(opened);
        let length = filled.0.len() - start;
        if length < 0x80 {
            filled.0[start - 1] = length as u8;
        } else {
            filled.0.splice(start - 1..start, Self::default().varint(length as u64).0);
        }
        filled
    }

    /// Adds a repeated field of strings, bytes or messages.
    pub fn each(self, field: u32, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    /// Adds a packed repeated `double`.
    pub fn doubles(self, field: u32, values: impl IntoIterator<Item = f64>) -> Self {
        self.bytes(field, values.into_iter().flat_map(f64::to_le_bytes).collect::<Vec<u8>>())
    }

    fn key(self, field: u32, wire_type: u64) -> Self {
        self.varint(u64::from(field) << 3 | wire_type)
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_written_in_place_equals_one_that_is_copied_in() {
        for length in [0, 125, 126, 20_000] {
            let fill = |message: Message| message.bytes(1, vec![7; length]);
            let copied = Message::new().integer(1, 5).bytes(2, fill(Message::new()));
            assert_eq!(Message::new().integer(1, 5).nested(2, fill).0, copied.0);
        }
    }
}
