//! Texts, images, tables and files, under the paths and tags that MLflow's pages look for.

use std::collections::BTreeMap;

use roundpen_sdk::prelude::*;
use roundpen_support::live::{Kind, Upload};
use roundpen_support::safe_path;
use roundpen_support::values::milliseconds;

use crate::remote::RemoteRun;

#[derive(Default, Serialize, Deserialize)]
pub struct Artifacts {
    has_images: bool,
    /// The path of each table's latest version.
    tables: BTreeMap<String, String>,
}

/// The files of a record; `None` for a kind that has none.
pub fn uploads(at: At, body: &Body) -> Option<Vec<Upload>> {
    let at_step =
        |folder, name, ending| format!("{folder}/{}/step-{:08}.{ending}", safe_path(name), at.step);
    Some(match body {
        Body::Text(Text { name, text, .. }) => {
            vec![Upload::of_bytes(at, Kind::Text, name, at_step("text", name, "txt"), &**text)]
        }
        Body::Image(Image { name, png, .. }) => {
            let key = safe_path(name).replace('/', "~").replace('+', "_");
            let stem =
                format!("images/{key}+step+{}+timestamp+{}+{}", at.step, milliseconds(at), at.seq);
            // The image grid shows the second file, and a browser knows a PNG under any name.
            let paths = [".png", "+compressed.webp"].map(|ending| format!("{stem}{ending}"));
            paths.map(|path| Upload::of_attachment(at, Kind::Image, name, path, *png)).into()
        }
        Body::Table(Table { name, columns, rows, .. }) => {
            let content = json!({"columns": columns, "data": rows}).to_string();
            vec![Upload::of_bytes(at, Kind::Table, name, at_step("tables", name, "json"), content)]
        }
        Body::Artifact(Artifact { name, file, .. }) => {
            vec![Upload::of_attachment(at, Kind::Artifact, name, safe_path(name), *file)]
        }
        _ => return None,
    })
}

impl Artifacts {
    /// Sets the tags by which MLflow's pages find a file that has been uploaded.
    pub fn register_upload(&mut self, run: &RemoteRun, upload: &Upload) -> Result {
        match upload.kind {
            Kind::Image if !self.has_images => {
                run.set_tag("mlflow.loggedImages", "True")?;
                self.has_images = true;
                Ok(())
            }
            Kind::Table => {
                // Uploads end in any order, and paths sort by their step.
                let latest = self.tables.entry(upload.name.clone()).or_default();
                *latest = upload.path.clone().max(std::mem::take(latest));
                // As many as fit in a tag.
                let paths = self.tables.values().take(32);
                let listed = paths.map(|path| json!({"path": path, "type": "table"}));
                run.set_tag("mlflow.loggedArtifacts", &listed.collect::<Value>().to_string())
            }
            _ => Ok(()),
        }
    }
}
