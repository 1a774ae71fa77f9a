//! Headers.

use ureq::http::{HeaderName, HeaderValue};
use wasmtime::Result;
use wasmtime::component::Resource;

use super::types::{self, HeaderError};
use super::{Reservation, release};
use crate::host::Host;

pub type Entries = Vec<(String, Vec<u8>)>;

pub struct Fields {
    pub(super) entries: Entries,
    /// Those of a request or an answer can only be read.
    is_mutable: bool,
    pub(super) reservation: Reservation,
}

pub fn size_of_entries(entries: &Entries) -> usize {
    entries.iter().map(|entry| size_of_val(entry) + entry.0.len() + entry.1.len()).sum()
}

/// Which headers a plugin may send is checked when it sends them.
fn check_syntax(entries: &Entries) -> Result<(), HeaderError> {
    let is_valid = |(name, value): &(String, Vec<u8>)| {
        HeaderName::try_from(name).is_ok() && HeaderValue::from_bytes(value).is_ok()
    };
    if entries.iter().all(is_valid) { Ok(()) } else { Err(HeaderError::InvalidSyntax) }
}

impl Host {
    pub(super) fn add_fields(
        &mut self,
        entries: Entries,
        is_mutable: bool,
    ) -> Result<Resource<Fields>> {
        let reservation = Reservation::new(self, size_of_entries(&entries))?;
        Ok(self.table.push(Fields { entries, is_mutable, reservation })?)
    }

    fn edit_fields(
        &mut self,
        fields: &Resource<Fields>,
        removed: Option<&str>,
        added: Entries,
    ) -> Result<Result<(), HeaderError>> {
        let fields = self.table.get_mut(fields)?;
        let allowed =
            if fields.is_mutable { check_syntax(&added) } else { Err(HeaderError::Immutable) };
        if allowed.is_ok() {
            fields.reservation.grow(size_of_entries(&added))?;
            if let Some(removed) = removed {
                fields.entries.retain(|(name, _)| !name.eq_ignore_ascii_case(removed));
            }
            fields.entries.extend(added);
        }
        Ok(allowed)
    }
}

impl types::HostFields for Host {
    fn new(&mut self) -> Result<Resource<Fields>> {
        self.add_fields(Vec::new(), true)
    }

    fn from_list(&mut self, entries: Entries) -> Result<Result<Resource<Fields>, HeaderError>> {
        match check_syntax(&entries) {
            Ok(()) => self.add_fields(entries, true).map(Ok),
            Err(error) => Ok(Err(error)),
        }
    }

    fn get(&mut self, fields: Resource<Fields>, name: String) -> Result<Vec<Vec<u8>>> {
        let entries = self.table.get(&fields)?.entries.iter();
        let named = entries.filter(|(key, _)| key.eq_ignore_ascii_case(&name));
        Ok(named.map(|(_, value)| value.clone()).collect())
    }

    fn has(&mut self, fields: Resource<Fields>, name: String) -> Result<bool> {
        Ok(!self.get(fields, name)?.is_empty())
    }

    fn set(
        &mut self,
        fields: Resource<Fields>,
        name: String,
        values: Vec<Vec<u8>>,
    ) -> Result<Result<(), HeaderError>> {
        // Each value gets a copy of the name, so those are counted before they are made.
        Reservation::new(self, name.len().saturating_mul(values.len()))?;
        let added = values.into_iter().map(|value| (name.clone(), value)).collect();
        self.edit_fields(&fields, Some(&name), added)
    }

    fn delete(
        &mut self,
        fields: Resource<Fields>,
        name: String,
    ) -> Result<Result<(), HeaderError>> {
        self.edit_fields(&fields, Some(&name), Vec::new())
    }

    fn append(
        &mut self,
        fields: Resource<Fields>,
        name: String,
        value: Vec<u8>,
    ) -> Result<Result<(), HeaderError>> {
        self.edit_fields(&fields, None, vec![(name, value)])
    }

    fn entries(&mut self, fields: Resource<Fields>) -> Result<Entries> {
        Ok(self.table.get(&fields)?.entries.clone())
    }

    fn clone(&mut self, fields: Resource<Fields>) -> Result<Resource<Fields>> {
        let entries = self.entries(fields)?;
        self.add_fields(entries, true)
    }

    fn drop(&mut self, fields: Resource<Fields>) -> Result<()> {
        release(self, fields)
    }
}
