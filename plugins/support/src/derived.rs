//! Files that hold each record exactly once, through any crash and any rewind.
//!
//! Records go to a ledger first, and from there to a view, which writes the files. After a rewind
//! or a crash the view begins again from the ledger, so no view needs a way to undo anything.

use std::collections::BTreeSet;

use roundpen_sdk::prelude::*;

use crate::ledger::Ledger;
use crate::{Entry, Item, copy_or_warn, notice_dropped};

/// Turns entries into a service's files. `names` are those of all scalars so far.
#[allow(unused_variables)]
pub trait View {
    /// Whether the service has this kind of record.
    fn wants(&self, body: &Body) -> bool;

    /// Where to copy the file of an image or artifact; nowhere by default.
    fn place(&self, record: &Record) -> Option<String> {
        None
    }

    /// Whether the files are as the saved state describes them.
    fn is_intact(&self) -> Result<bool>;

    /// Whether the files can take scalars of these names without being written anew.
    fn fits(&self, names: &[String]) -> bool {
        true
    }

    /// Forgets all entries: they are about to come again.
    fn begin(&mut self, names: &[String]) -> Result;

    /// Takes the next entry.
    fn take(&mut self, entry: Entry, names: &[String]) -> Result;

    /// Brings the files up to date.
    fn flush(&mut self, names: &[String]) -> Result;
}

/// A view with its ledger; a tracker's whole state.
#[derive(Default, Serialize, Deserialize)]
pub struct Derived<V> {
    ledger: Ledger,
    /// What writes the files.
    pub view: V,
}

impl<V: View> Derived<V> {
    /// Makes the files match the saved state.
    pub fn start(&mut self) -> Result {
        // The unsaved entries go last, since they are the sign that the files are ahead.
        if self.ledger.has_unsaved()? || !self.view.is_intact()? {
            self.rebuild()?;
        }
        self.ledger.drop_unsaved()
    }

    /// Takes a batch of records.
    pub fn write(&mut self, records: &[Record]) -> Result {
        let entries: Vec<Entry> = records.iter().filter_map(|record| self.entry(record)).collect();
        self.ledger.append(&entries)?;
        let rewound = entries.iter().any(|entry| matches!(entry.item, Item::Rewind));
        if rewound || !self.view.fits(&self.ledger.names) {
            return self.rebuild();
        }
        entries.into_iter().try_for_each(|entry| self.view.take(entry, &self.ledger.names))?;
        self.view.flush(&self.ledger.names)
    }

    /// The names of all scalars so far.
    pub fn names(&self) -> &[String] {
        &self.ledger.names
    }

    fn rebuild(&mut self) -> Result {
        let Self { ledger, view } = self;
        let (mut void_files, mut kept_files) = (BTreeSet::new(), BTreeSet::new());
        view.begin(&ledger.names)?;
        ledger.for_each(|entry| {
            if ledger.is_void(entry.at.seq) {
                void_files.extend(entry.item.path().cloned());
                return Ok(());
            }
            kept_files.extend(entry.item.path().cloned());
            view.take(entry, &ledger.names)
        })?;
        view.flush(&ledger.names)?;
        void_files.difference(&kept_files).try_for_each(|path| files::remove(path))
    }

    fn entry(&mut self, record: &Record) -> Option<Entry> {
        let copy = |file| self.view.place(record).filter(|path| copy_or_warn(file, path));
        let item = match &record.body {
            Body::Start => Item::Start,
            Body::Config(values) => Item::Config(values.clone()),
            Body::Scalars(values) => Item::Scalars(
                values
                    .iter()
                    .map(|(name, value)| (self.ledger.position_of(name), *value))
                    .collect(),
            ),
            Body::Rewind { kept_seq } => {
                self.ledger.void(*kept_seq, record.at.seq);
                Item::Rewind
            }
            Body::Finish(status) => Item::Finish(*status),
            body if !self.view.wants(body) => {
                notice_dropped(body);
                return None;
            }
            Body::Text(text) => Item::Text(text.clone()),
            Body::Histogram(histogram) => Item::Histogram(histogram.clone()),
            Body::Table(table) => Item::Table(table.clone()),
            &Body::Image(Image { ref name, width, height, png, .. }) => {
                Item::Image { name: name.clone(), width, height, size: png.size, path: copy(png) }
            }
            Body::Artifact(Artifact { name, file, .. }) => {
                Item::Artifact { name: name.clone(), size: file.size, path: copy(*file) }
            }
            _ => return None,
        };
        Some(Entry { at: record.at, item })
    }
}
