//! Tokenizes a file into the parts of a cache entry.

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::encoder::Encoder;
use super::format::Format;
use super::special::{Arrangement, SpecialIds};
use super::writers::{PackWriter, SampleWriter};
use crate::cache::Part;
use crate::config::{Task, TextConfig};
use crate::notes;
use crate::options::ReadOptions;
use crate::progress::Progress;
use crate::records::{
    Cell, Dialect, LabelWriter, Labels, NumberFormat, Records, Target, Unlabelled,
};
use crate::shards::Shards;

/// What the samples of a text dataset are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// One text each, with a label.
    Labelled(Labels),
    /// Fixed-length blocks of concatenated tokens.
    Packed,
}

/// The metadata of a cache entry.
#[derive(Clone, Serialize, Deserialize)]
pub struct Metadata {
    pub mode: Mode,
    /// The longest sample.
    pub length: usize,
    pub special: SpecialIds,
    pub pads_left: bool,
    /// The encoding of a file of rows, unless it is UTF-8 or UTF-16.
    pub encoding: Option<String>,
}

/// One file's conversion.
pub struct Conversion<'a> {
    pub config: &'a TextConfig,
    pub shards: &'a Shards,
    pub dialect: &'a Dialect,
    /// The mode of the run's first text dataset, if this is a later one.
    pub first: Option<&'a Mode>,
    /// That dataset's special tokens, if it has the same tokenizer.
    pub special: Option<SpecialIds>,
    pub reading: ReadOptions,
}

impl Conversion<'_> {
    /// Writes the ids, the index of samples, and the labels.
    pub fn run(&self, mut encoder: Encoder, parts: &mut [Part; 3]) -> Result<Metadata> {
        let config = self.config;
        let wanted = [config.column.as_deref().unwrap_or("text")];
        let needs_columns = config.plain == Some(false)
            || config.delimiter.is_some()
            || (config.column.is_some() && self.first.is_none())
            || config.target.is_some()
            || config.task.is_some_and(|task| task != Task::LanguageModel)
            || matches!(self.first, Some(Mode::Labelled(_)));
        let format = Format { config, dialect: self.dialect };
        let (path, bytes) = self.shards.first();
        let is_plain = !needs_columns
            && self.shards.in_shard(path, || format.plain_text(path, bytes))?.is_some();
        ensure!(
            is_plain || config.plain != Some(true),
            "plain text has no labels, and data.train has them"
        );
        let mut encoding = None;
        let (mode, special) = if is_plain {
            self.pack_plain(&format, &encoder, &mut parts[0])?
        } else {
            let records = Records::of_shards(self.shards, self.dialect, &wanted)?;
            encoding = records.legacy_encoding();
            let text = records.column(wanted[0]);
            let text = text.map_err(|error| {
                anyhow!("{error} (column names the text; for running text, set plain = true)")
            })?;
            self.convert_records(&records, text, &mut encoder, parts)?
        };
        Ok(Metadata {
            mode,
            length: encoder.length,
            special,
            pads_left: encoder.pads_left,
            encoding,
        })
    }

    fn convert_records(
        &self,
        records: &Records,
        text: usize,
        encoder: &mut Encoder,
        parts: &mut [Part; 3],
    ) -> Result<(Mode, SpecialIds)> {
        let config = self.config;
        let usual = || Ok::<_, anyhow::Error>(records.find("label")?.or(records.find("labels")?));
        let target = match config.target.as_deref() {
            _ if config.task == Some(Task::LanguageModel) => None,
            Some(name) => records.find(name)?,
            None => usual()?,
        };
        let asks_for_labels = config.target.is_some()
            || config.pair.is_some()
            || config.classes.is_some()
            || config.task.is_some_and(|task| task != Task::LanguageModel);
        match self.first {
            Some(Mode::Packed) => {
                ensure!(
                    !asks_for_labels,
                    "data.train is packed for a language model; so must this be"
                );
                return self.pack_records(records, text, encoder, &mut parts[0]);
            }
            None if target.is_none() && !asks_for_labels => {
                if config.task.is_none() {
                    let guess = "it has no column \"label\", so the task is a language model";
                    notes::info(format!("{guess}; set target to name another column of labels"));
                }
                return self.pack_records(records, text, encoder, &mut parts[0]);
            }
            Some(Mode::Labelled(_)) if self.reading.to_predict => {
                if target.map(|column| records.has_no_labels(column)).transpose()? == Some(true) {
                    return self.write_labelled(records, text, None, encoder, parts);
                }
            }
            _ if target.is_none() => {
                records.column(config.target.as_deref().unwrap_or("label"))?;
            }
            _ => {}
        }
        self.write_labelled(records, text, target, encoder, parts)
    }

    fn write_labelled(
        &self,
        records: &Records,
        text: usize,
        target: Option<usize>,
        encoder: &mut Encoder,
        [ids, index, labels_out]: &mut [Part; 3],
    ) -> Result<(Mode, SpecialIds)> {
        let config = self.config;
        let (task, classes) = (config.task, config.classes.as_deref());
        let number_format = NumberFormat::infer(records, target.as_slice(), config.decimal)?;
        let labels = match (self.first, target) {
            (Some(Mode::Labelled(labels)), _) => labels.for_later_set(task, classes),
            (_, Some(column)) => {
                let guessing = self.reading.guessing;
                Target { column, task, classes, allows_missing: false, guessing }
                    .infer(records, &number_format)
            }
            _ => bail!("it has no column of labels; name it with target"),
        }?;
        let pair = config.pair.as_deref().map(|name| records.column(name)).transpose()?;
        encoder.for_samples(pair.is_some())?;
        let special = encoder.special_ids(Arrangement::Samples, self.special)?;

        let progress = self.progress(records, text)?;
        let mut writer = SampleWriter::new(encoder, ids, index);
        let columns: Vec<usize> = [text].into_iter().chain(pair).chain(target).collect();
        let unlabelled =
            if self.reading.to_predict { Unlabelled::Keep } else { Unlabelled::SkipMarked };
        let mut label_writer =
            target.map(|at| (at, LabelWriter::new(&labels, at, &number_format, unlabelled)));
        let is_delimited = matches!(records.first_shard(), Records::Delimited(_));
        let mut totals = None;
        records.for_each(&columns, &mut |position, cells| {
            progress.add(1);
            totals = (is_delimited && cells[0].names_totals()).then_some(position);
            if let (Some((column, label_writer)), Some(cell)) = (&mut label_writer, cells.last())
                && !records.at(position, *column, label_writer.write(cell, labels_out))?
            {
                return Ok(());
            }
            let read = |at: usize| records.at(position, columns[at], non_empty_text(&cells[at]));
            let pair = pair.map(|_| read(1)).transpose()?;
            writer.push(position, read(0)?, pair)
        })?;
        // Unlike a table's, this row is not refused, since the word may well be a text.
        if let Some(position) = totals {
            notes::warn(format!("{position} looks like a row of totals; remove it if it is one"));
        }
        label_writer.map(|(_, labels)| labels.finish()).transpose()?;
        ensure!(writer.finish()? > 0, "it has no rows");
        Ok((Mode::Labelled(labels), special))
    }

    fn pack_records(
        &self,
        records: &Records,
        column: usize,
        encoder: &Encoder,
        ids: &mut Part,
    ) -> Result<(Mode, SpecialIds)> {
        let special = encoder.special_ids(Arrangement::Documents, self.special)?;
        let progress = self.progress(records, column)?;
        let mut writer = PackWriter::new(encoder, special.eos, ids)?;
        records.for_each(&[column], &mut |position, cells| {
            progress.add(1);
            match records.at(position, column, text_of(&cells[0]))? {
                text if text.is_empty() => Ok(()),
                text => writer.push_document(position, &text),
            }
        })?;
        Ok((finish_packing(writer)?, special))
    }

    fn pack_plain(
        &self,
        format: &Format,
        encoder: &Encoder,
        ids: &mut Part,
    ) -> Result<(Mode, SpecialIds)> {
        let special = encoder.special_ids(Arrangement::Plain, self.special)?;
        let mut writer = PackWriter::new(encoder, None, ids)?;
        let sizes = self.shards.iter().map(|(_, bytes)| bytes.len());
        let progress = Progress::start("tokenizing", self.shards.first().0, sizes.sum());
        for (path, bytes) in self.shards.iter() {
            self.shards.in_shard(path, || {
                let Some(text) = format.plain_text(path, bytes)? else {
                    bail!("it has columns, but the first shard is plain text; if this is too, set plain = true");
                };
                // Progress counts the bytes of files, which may be compressed.
                let text = text.as_str()?;
                writer.push_plain(text, |done| progress.add(done * bytes.len() / text.len()))
            })?;
        }
        Ok((finish_packing(writer)?, special))
    }

    /// Counting the records first also finds a bad line before the slow work starts.
    fn progress(&self, records: &Records, column: usize) -> Result<Progress> {
        let mut rows = 0;
        records.for_each(&[column], &mut |_, _| {
            rows += 1;
            Ok(())
        })?;
        Ok(Progress::start("tokenizing", self.shards.first().0, rows))
    }
}

fn finish_packing(writer: PackWriter) -> Result<Mode> {
    ensure!(writer.finish()? > 1, "it gives fewer than two tokens");
    Ok(Mode::Packed)
}

fn text_of(cell: &Cell) -> Result<String> {
    Ok(match cell {
        Cell::Text(text) => text.to_string(),
        Cell::Integer(whole) => whole.to_string(),
        Cell::Float(number) => number.to_string(),
        Cell::Empty => bail!("it is empty or missing; fill it in, or remove the row"),
        Cell::List(_) => bail!("it holds a list, not text; for token ids, use the records source"),
        Cell::Other(what) => bail!("it holds {what}, not text"),
    })
}

fn non_empty_text(cell: &Cell) -> Result<String> {
    let text = text_of(cell)?;
    ensure!(!text.trim().is_empty(), "it is empty; fill it in, or remove the row");
    Ok(text)
}
