//! Items that wait to be sent, in requests of a limited size.

use roundpen_sdk::prelude::*;

/// Items as JSON. A request holds up to `ITEMS` of them, and up to `BYTES`.
#[derive(Default, Serialize, Deserialize)]
pub struct Outbox<const ITEMS: usize, const BYTES: usize> {
    items: Vec<String>,
    bytes: usize,
}

/// An item's estimated size in a request. A server may count non-ASCII characters as their JSON
/// escapes, and each item has some overhead.
fn size(item: &str) -> usize {
    item.len() * if item.is_ascii() { 1 } else { 3 } + 64
}

impl<const ITEMS: usize, const BYTES: usize> Outbox<ITEMS, BYTES> {
    /// Adds an item.
    pub fn push(&mut self, item: impl ToString) {
        let item = item.to_string();
        self.bytes += size(&item);
        self.items.push(item);
    }

    /// Whether it holds a whole request.
    pub fn is_full(&self) -> bool {
        self.items.len() >= ITEMS || self.bytes >= BYTES
    }

    /// Forgets all items.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Calls `send` with the items of each request. After a failure, it holds those not sent.
    pub fn send(&mut self, mut send: impl FnMut(&[String]) -> Result) -> Result {
        while !self.items.is_empty() {
            let mut bytes = 0;
            let fitting = self.items.iter().take(ITEMS).take_while(|item| {
                bytes += size(item);
                bytes <= BYTES
            });
            let count = fitting.count().max(1);
            send(&self.items[..count])?;
            self.bytes -= self.items.drain(..count).map(|item| size(&item)).sum::<usize>();
        }
        Ok(())
    }
}

impl<const ITEMS: usize, const BYTES: usize, T: ToString> FromIterator<T> for Outbox<ITEMS, BYTES> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut outbox = Self::default();
        items.into_iter().for_each(|item| outbox.push(item));
        outbox
    }
}
