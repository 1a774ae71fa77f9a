//! Images, histograms, tables and texts, each with a sample of its versions.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::thinned::Thinned;

const TABLE_CELLS: usize = 10_000;
const TEXT_BYTES: usize = 50_000;
const MORE: &str = "… (the journal has the rest)";

/// One version of an image, a histogram, a table or a text.
pub struct Panel {
    kind: &'static str,
    content: Content,
}

enum Content {
    Json(Value),
    Png { file: String, size: u64 },
}

impl Panel {
    /// A PNG file of `size` bytes, which is read only when the page is written.
    pub fn image(file: String, size: u64) -> Self {
        Self { kind: "image", content: Content::Png { file, size } }
    }

    /// Counts of values between edges.
    pub fn histogram(edges: &[f64], counts: &[u64]) -> Self {
        Self::json("histogram", json!({"edges": edges, "counts": counts}))
    }

    /// A table, cut if it is too long to be read on a page.
    pub fn table(columns: &[String], rows: &[Vec<Value>]) -> Self {
        let mut shown: Vec<_> =
            rows.iter().take(TABLE_CELLS / columns.len().max(1)).cloned().collect();
        if shown.len() < rows.len() {
            shown.push(vec![MORE.into()]);
        }
        Self::json("table", json!({"columns": columns, "rows": shown}))
    }

    /// A text, cut if it is too long to be read on a page.
    pub fn text(text: &str) -> Self {
        let shown = &text[..text.floor_char_boundary(TEXT_BYTES)];
        let more = if shown.len() < text.len() { MORE } else { "" };
        Self::json("text", format!("{shown}{more}").into())
    }

    fn json(kind: &'static str, value: Value) -> Self {
        Self { kind, content: Content::Json(value) }
    }
}

/// By kind and name; each version has its step.
#[derive(Default)]
pub struct Panels(BTreeMap<(&'static str, String), Thinned<(u64, Content)>>);

impl Panels {
    pub fn add(&mut self, step: u64, name: &str, panel: Panel) {
        self.0.entry((panel.kind, name.into())).or_default().push((step, panel.content));
    }

    /// Every panel's latest version, then the one before, for as long as they fit in `bytes_left`.
    pub fn to_json(&self, mut bytes_left: usize, read: impl Fn(&str) -> Option<Vec<u8>>) -> Value {
        let mut versions = vec![Vec::new(); self.0.len()];
        let deepest = self.0.values().map(|panel| panel.items().len()).max().unwrap_or(0);
        for age in 0..deepest {
            for (panel, versions) in self.0.values().zip(&mut versions) {
                let Some((step, content)) = panel.items().iter().nth_back(age) else { continue };
                let value = match content {
                    Content::Json(value) => Some(value.clone()),
                    Content::Png { size, .. } if *size >= bytes_left as u64 => None,
                    Content::Png { file, .. } => read(file).map(|png| STANDARD.encode(png).into()),
                };
                if let Some(value) = value
                    && let Some(left) = bytes_left.checked_sub(value.to_string().len())
                {
                    versions.insert(0, json!({"step": step, "value": value}));
                    bytes_left = left;
                }
            }
        }
        let panel =
            |((kind, name), versions)| json!({"kind": kind, "name": name, "versions": versions});
        self.0.keys().cloned().zip(versions).map(panel).collect()
    }
}
