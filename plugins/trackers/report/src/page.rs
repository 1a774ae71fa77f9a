//! The page: a fixed script and style around the run's data. The script puts that data into the
//! document as text alone, so no name or text of a run can become markup.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use roundpen_sdk::prelude::*;
use roundpen_support::{Output, values};

use crate::{Content, Dashboard};

/// What all images, histograms, tables and texts together may add to the page.
const PANEL_BYTES: usize = 16 << 20;
const TABLE_CELLS: usize = 10_000;
const TEXT_BYTES: usize = 50_000;
pub const IMAGES: &str = ".images/";

const HEAD: &str = concat!(
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; ",
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n",
    "<title>Roundpen</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>\n",
    include_str!("page/style.css"),
    "</style>\n<body>\n<script type=\"application/json\" id=\"data\">",
);
const TAIL: &str = concat!(
    "</script>\n<script>\n\"use strict\";\n",
    include_str!("page/charts.js"),
    include_str!("page/page.js"),
    "</script>\n</body>\n</html>\n",
);

/// Where the copy of an image is kept, since its attachment can be read during one `write` alone.
pub fn image_path(at: At) -> String {
    format!("{IMAGES}{}.png", at.seq)
}

/// Cuts a text or table that is too long to be read on a page.
pub fn shortened(mut record: Record) -> Record {
    const MORE: &str = "… (the journal has the rest)";
    match &mut record.body {
        Body::Text(Text { text, .. }) if text.len() > TEXT_BYTES => {
            *text = format!("{}{MORE}", &text[..text.floor_char_boundary(TEXT_BYTES)]);
        }
        Body::Table(Table { columns, rows, .. }) if columns.len() * rows.len() > TABLE_CELLS => {
            *rows = rows[..TABLE_CELLS / columns.len()].to_vec();
            rows.push(vec![MORE.into()]);
        }
        _ => {}
    }
    record
}

pub fn write(dashboard: &Dashboard) -> Result {
    let content = &dashboard.content;
    let config: BTreeMap<_, _> = values::flatten(&content.config)
        .into_iter()
        .map(|(key, value)| (key, values::text(value)))
        .collect();
    let run = json!({
        "name": dashboard.name,
        "id": dashboard.id,
        "status": values::status_word(content.status),
        "began": content.first.map(|at| at.time),
        "last": content.last,
        "config": config,
        "artifacts": content.artifacts,
    });
    let curves: Vec<String> = content
        .curves
        .iter()
        .zip(content.names.names())
        .filter_map(|(curve, name)| curve.to_json(name))
        .collect();
    let data =
        format!(r#"{{"run":{run},"curves":[{}],"panels":{}}}"#, curves.join(","), panels(content));
    // Without a `<`, nothing in the data can end its element.
    let data = data.replace('<', "\\u003c");
    let mut output = Output::anew("report.html")?;
    output.pending.extend_from_slice(HEAD.as_bytes());
    for piece in data.as_bytes().chunks(1 << 20) {
        output.pending.extend_from_slice(piece);
        output.spill()?;
    }
    output.flush(TAIL.as_bytes())
}

/// Every panel's latest version, then the one before, for as long as there is room.
fn panels(content: &Content) -> Value {
    let mut versions = vec![Vec::new(); content.panels.len()];
    let mut room = PANEL_BYTES;
    let deepest = content.panels.values().map(|panel| panel.items().len()).max().unwrap_or(0);
    for age in 0..deepest {
        for (panel, versions) in content.panels.values().zip(&mut versions) {
            let Some(record) = panel.items().iter().nth_back(age) else { continue };
            let Some(value) = version(record, room) else { continue };
            if let Some(left) = room.checked_sub(value.to_string().len()) {
                versions.insert(0, json!({"step": record.at.step, "value": value}));
                room = left;
            }
        }
    }
    let panel =
        |((kind, name), versions)| json!({"kind": kind, "name": name, "versions": versions});
    content.panels.keys().cloned().zip(versions).map(panel).collect()
}

fn version(Record { at, body }: &Record, room: usize) -> Option<Value> {
    Some(match body {
        Body::Image(image) if image.png.size < room as u64 => {
            STANDARD.encode(files::read(&image_path(*at)).ok()?).into()
        }
        Body::Histogram(Histogram { edges, counts, .. }) => {
            json!({"edges": edges, "counts": counts})
        }
        Body::Table(Table { columns, rows, .. }) => json!({"columns": columns, "rows": rows}),
        Body::Text(text) => text.text.as_str().into(),
        _ => return None,
    })
}
