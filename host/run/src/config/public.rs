//! The settings as they may be stored, shown and compared: without secrets.

use std::path::PathBuf;

use anyhow::Result;
use roundpen_core::config::{Flat, flatten};
use serde_json::Value;

use super::RunConfig;

impl RunConfig {
    /// The settings, less each plugin's passwords and tokens.
    pub(super) fn without_secrets(&self) -> Result<toml::Table> {
        let mut public = self.clone();
        for plugin in public.scheduler.iter_mut().chain(&mut public.hook).chain(&mut public.tracker)
        {
            drop_secrets(&mut plugin.config);
        }
        Ok(toml::Table::try_from(public)?)
    }

    /// The settings that say what a run does, wherever it runs: files go by their last name.
    pub(super) fn comparable(&self) -> Result<Flat> {
        let mut portable = self.clone();
        portable
            .visit_files(|_, path| Ok(path.file_name().map(PathBuf::from).unwrap_or_default()))?;
        let mut table = portable.without_secrets()?;
        table.remove("out");
        Ok(flatten(&table))
    }
}

fn drop_secrets(table: &mut serde_json::Map<String, Value>) {
    table.retain(|key, value| !(value.is_string() && names_a_secret(key)));
    table.values_mut().for_each(drop_secrets_within);
}

fn drop_secrets_within(value: &mut Value) {
    match value {
        Value::Object(table) => drop_secrets(table),
        Value::Array(items) => items.iter_mut().for_each(drop_secrets_within),
        Value::String(text) => *text = without_login(text),
        _ => {}
    }
}

fn names_a_secret(key: &str) -> bool {
    const ENDINGS: [&str; 10] = [
        "token",
        "password",
        "passwd",
        "secret",
        "apikey",
        "accesskey",
        "secretkey",
        "privatekey",
        "credentials",
        "authorization",
    ];
    let letters: String = key.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect();
    ENDINGS.iter().any(|ending| letters.ends_with(ending))
}

/// A URL without its `user:password@`.
fn without_login(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.into() };
    let authority = rest.split('/').next().unwrap_or(rest);
    let start = authority.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[start..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_left_out_and_the_rest_reads_back() {
        let config = RunConfig::parse(
            "[[tracker]]\nuse = 'mlflow'\nconfig = { url = 'https://me:s3cret@h/a@b', \
             api_key = 's3cret', headers = { Authorization = 's3cret' }, tokenizer = 'bpe' }",
        );
        let text = config.unwrap().without_secrets().unwrap().to_string();
        assert!(!text.contains("s3cret"), "{text}");
        let read = &RunConfig::parse(&text).unwrap().tracker[0].config;
        assert_eq!((&read["url"], &read["tokenizer"]), (&"https://h/a@b".into(), &"bpe".into()));
    }
}
