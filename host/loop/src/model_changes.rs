//! How a model differs from the one that a checkpoint was saved with.

use anyhow::Result;
use roundpen_core::config::{Flat, differences};
use roundpen_core::engine::Engine;

/// A key that an engine's identity has if checkpoints omit the frozen tensors of the model file.
const FILE_HASH: &str = "model file's SHA-256";

/// Parameters may be frozen and unfrozen on resume. Nothing else in the engine's identity may change.
#[derive(Default)]
pub(crate) struct ModelChanges {
    frozen: Vec<String>,
    unfrozen: Vec<String>,
    /// The first key that must not differ and does, with the old and the new value.
    pub incompatibility: Option<(String, String, String)>,
}

impl ModelChanges {
    pub fn since(saved: &Flat, engine: &dyn Engine) -> Result<Self> {
        // The file counts if the checkpoint relies on it, whatever is frozen now.
        let mut current = engine.identity();
        current.remove(FILE_HASH);
        if saved.contains_key(FILE_HASH) {
            current.extend(engine.model_file_hash()?.map(|hash| (FILE_HASH.into(), hash)));
        }
        let (mut changes, mut others) = (Self::default(), Vec::new());
        for (key, old, new) in differences(saved, &current) {
            // A weight's value is its role, and then its type and shape.
            match (key.strip_prefix("weight "), old.split_once(' '), new.split_once(' ')) {
                (Some(name), Some(("frozen", old)), Some(("trained", new))) if old == new => {
                    changes.unfrozen.push(name.into());
                }
                (Some(name), Some(("trained", old)), Some(("frozen", new))) if old == new => {
                    changes.frozen.push(name.into());
                }
                _ => others.push((key.to_owned(), old.to_owned(), new.to_owned())),
            }
        }
        let roles_differ = !(changes.frozen.is_empty() && changes.unfrozen.is_empty());
        let counts_parameters =
            |key: &str| key.starts_with("optimizer.") && key.ends_with(".params");
        changes.incompatibility =
            others.into_iter().find(|(key, ..)| !(roles_differ && counts_parameters(key)));
        Ok(changes)
    }

    pub fn log(&self) {
        const SHOWN: usize = 6;
        for (names, change) in [
            (&self.unfrozen, "were frozen and now train, with a new optimizer state"),
            (&self.frozen, "trained and are now frozen"),
        ] {
            if !names.is_empty() {
                let (count, some) = (names.len(), names[..names.len().min(SHOWN)].join(", "));
                let more = if count > SHOWN { ", …" } else { "" };
                tracing::info!(
                    "changed since the checkpoint: {count} parameters {change}: {some}{more}"
                );
            }
        }
    }
}
