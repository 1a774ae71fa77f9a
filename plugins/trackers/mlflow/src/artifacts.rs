//! Texts, images, tables and files, under the paths and tags that MLflow's pages look for.

use std::collections::BTreeMap;

use roundpen_sdk::prelude::*;
use roundpen_support::safe_path;
use roundpen_support::values::milliseconds;

use crate::remote::RemoteRun;

#[derive(Default, Serialize, Deserialize)]
pub struct Artifacts {
    has_images: bool,
    /// The path of each table's latest version.
    tables: BTreeMap<String, String>,
}

impl Artifacts {
    pub fn text(&self, run: &RemoteRun, at: At, text: &Text) -> Result {
        let path = format!("text/{}/step-{:08}.txt", safe_path(&text.name), at.step);
        run.upload(&path, |request| request.body(&text.text)).map(drop)
    }

    pub fn image(&mut self, run: &RemoteRun, at: At, image: &Image) -> Result {
        let key = safe_path(&image.name).replace('/', "~").replace('+', "_");
        let stem =
            format!("images/{key}+step+{}+timestamp+{}+{}", at.step, milliseconds(at), at.seq);
        // The image grid shows the second file, and a browser knows a PNG under any name.
        for ending in [".png", "+compressed.webp"] {
            if !run.upload(&format!("{stem}{ending}"), |request| request.attachment(image.png))? {
                return Ok(());
            }
        }
        if !self.has_images {
            run.set_tag("mlflow.loggedImages", "True")?;
            self.has_images = true;
        }
        Ok(())
    }

    pub fn table(&mut self, run: &RemoteRun, at: At, table: &Table) -> Result {
        let path = format!("tables/{}/step-{:08}.json", safe_path(&table.name), at.step);
        let content = json!({"columns": table.columns, "data": table.rows}).to_string();
        if !run.upload(&path, |request| request.body(content))? {
            return Ok(());
        }
        self.tables.insert(table.name.clone(), path);
        // As many as fit in a tag.
        let listed =
            self.tables.values().take(32).map(|path| json!({"path": path, "type": "table"}));
        run.set_tag("mlflow.loggedArtifacts", &listed.collect::<Value>().to_string())
    }

    pub fn file(&self, run: &RemoteRun, artifact: &Artifact) -> Result {
        run.upload(&safe_path(&artifact.name), |request| request.attachment(artifact.file))
            .map(drop)
    }
}
