//! The settings as they may be stored, shown and compared: without secrets.

use std::path::PathBuf;

use anyhow::Result;
use roundpen_core::config::{Flat, drop_secrets, flatten};

use super::tables::RunConfig;

impl RunConfig {
    /// The settings, less each plugin's passwords and tokens.
    pub(super) fn without_secrets(&self) -> Result<toml::Table> {
        let mut public = self.clone();
        for plugin in public.scheduler.iter_mut().chain(&mut public.hook).chain(&mut public.tracker)
        {
            plugin.drop_secrets();
        }
        let data = &mut public.data;
        let sets = data.train.iter_mut().chain(&mut data.val).chain(&mut data.test);
        sets.map(|set| &mut set.args)
            .chain([&mut public.model.args])
            .flatten()
            .for_each(drop_secrets);
        Ok(toml::Table::try_from(public)?)
    }

    /// The settings to compare between ranks and on resume: no `out`, and file names without folders.
    pub(super) fn comparable(&self) -> Result<Flat> {
        let mut portable = self.clone();
        portable
            .visit_files(|_, path| Ok(path.file_name().map(PathBuf::from).unwrap_or_default()))?;
        let mut table = portable.without_secrets()?;
        table.remove("out");
        Ok(flatten(&table))
    }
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
