//! A JSON array as a cell, in bounded memory.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::cell::Cell;
use super::limits::MAX_LIST_ITEMS;

/// Parses the array in `text`. Strings and objects in it are not kept, since no source reads them.
pub fn parse(text: &str) -> serde_json::Result<Cell<'static>> {
    Item { count: &mut 0 }.deserialize(&mut serde_json::Deserializer::from_str(text))
}

struct Item<'a> {
    /// The items of the cell so far.
    count: &'a mut usize,
}

impl<'de> DeserializeSeed<'de> for Item<'_> {
    type Value = Cell<'static>;

    fn deserialize<D: de::Deserializer<'de>>(
        self,
        deserializer: D,
    ) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Item<'_> {
    type Value = Cell<'static>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Cell::Empty)
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Self::Value, E> {
        Ok(Cell::Text(if truth { "true" } else { "false" }.into()))
    }

    fn visit_i64<E>(self, whole: i64) -> Result<Self::Value, E> {
        Ok(Cell::Integer(whole))
    }

    fn visit_u64<E>(self, whole: u64) -> Result<Self::Value, E> {
        Ok(whole.try_into().map_or(Cell::Float(whole as f64), Cell::Integer))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self::Value, E> {
        Ok(Cell::Float(number))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self::Value, E> {
        Ok(Cell::Other("text"))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_map(entries).map(|_| Cell::Other("an object"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(Item { count: self.count })? {
            *self.count += 1;
            if *self.count > MAX_LIST_ITEMS {
                let problem =
                    format!("its lists have more than {MAX_LIST_ITEMS} items, which is the limit");
                return Err(de::Error::custom(problem));
            }
            list.push(item);
        }
        list.shrink_to_fit();
        Ok(Cell::List(list))
    }
}
