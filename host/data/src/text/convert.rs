//! Tokenizes a file into the parts of a cache entry.

use std::path::Path;

use crate::config::{Task, TextConfig};
use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::encoder::{Encoder, TextChunk, Writer};
use crate::Reading;
use crate::bytes::Bytes;
use crate::cache::Part;
use crate::progress::Progress;
use crate::records::{
    Cell, Dialect, Document, FormatHints, LabelWriter, Labels, NumberFormat, Position, Records,
    Target, Unlabelled,
};
use crate::shards::Shards;

/// Plain text is tokenized in chunks of at least this many bytes.
const CHUNK_BYTES: usize = 1 << 15;

/// What the samples of a text dataset are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// One text each, with a label.
    Labelled(Labels),
    /// Fixed-length blocks of concatenated tokens.
    Packed,
}

/// The metadata of a cache entry.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub mode: Mode,
    /// The longest sample.
    pub length: usize,
    pub pad: u32,
    pub pads_left: bool,
    /// That of a file of rows, unless it is UTF-8 or UTF-16.
    pub encoding: Option<String>,
}

/// One file's conversion.
pub struct Conversion<'a> {
    pub config: &'a TextConfig,
    pub shards: &'a Shards,
    pub dialect: &'a Dialect,
    /// The mode of the run's first text dataset, if this is a later one.
    pub first: Option<&'a Mode>,
    pub reading: Reading,
}

impl Conversion<'_> {
    /// Writes the ids, the index of samples, and the labels.
    pub fn run(&self, mut encoder: Encoder, parts: &mut [Part; 3]) -> Result<Summary> {
        let config = self.config;
        let wanted = [config.column.as_deref().unwrap_or("text")];
        let needs_columns = config.delimiter.is_some()
            || (config.column.is_some() && self.first.is_none())
            || config.target.is_some()
            || config.task.is_some_and(|task| task != Task::LanguageModel)
            || matches!(self.first, Some(Mode::Labelled(_)));
        let (path, bytes) = self.shards.first();
        let is_plain =
            !needs_columns && matches!(self.document(path, bytes, &wanted)?, Document::Plain(_));
        let mut encoding = None;
        let mode = if is_plain {
            self.pack_plain(&wanted, &mut encoder, &mut parts[0])?
        } else {
            let records = Records::of_shards(self.shards, self.dialect, &wanted)?;
            encoding = records.legacy_encoding();
            let text = records.column(wanted[0]);
            let text = text.map_err(|error| anyhow!("{error} (column names the text)"))?;
            self.convert_records(&records, text, &mut encoder, parts)?
        };
        Ok(Summary {
            mode,
            length: encoder.length,
            pad: encoder.pad,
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
    ) -> Result<Mode> {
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
                return self.pack_records(records, text, encoder, &mut parts[0]);
            }
            Some(Mode::Labelled(_)) if self.reading.to_predict => {
                if target.map(|column| records.has_no_labels(column)).transpose()? == Some(true) {
                    return self.label(records, text, None, encoder, parts);
                }
            }
            _ if target.is_none() => {
                records.column(config.target.as_deref().unwrap_or("label"))?;
            }
            _ => {}
        }
        self.label(records, text, target, encoder, parts)
    }

    fn label(
        &self,
        records: &Records,
        text: usize,
        target: Option<usize>,
        encoder: &mut Encoder,
        [ids, index, labels_out]: &mut [Part; 3],
    ) -> Result<Mode> {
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
        encoder.for_rows(pair.is_some())?;

        let progress = self.progress(records, text)?;
        let mut writer = Writer::new(encoder, ids, Some(index));
        let columns: Vec<usize> = [text].into_iter().chain(pair).chain(target).collect();
        let unlabelled =
            if self.reading.to_predict { Unlabelled::Keep } else { Unlabelled::SkipMarked };
        let mut label_writer =
            target.map(|at| (at, LabelWriter::new(&labels, at, &number_format, unlabelled)));
        records.for_each(&columns, &mut |position, cells| {
            progress.add(1);
            if let (Some((column, label_writer)), Some(cell)) = (&mut label_writer, cells.last())
                && !records.at(position, *column, label_writer.write(cell, labels_out))?
            {
                return Ok(());
            }
            let read = |at: usize| records.at(position, columns[at], filled(&cells[at]));
            let pair = pair.map(|_| read(1)).transpose()?;
            writer.push(TextChunk { position, text: read(0)?, pair, is_whole: true })
        })?;
        label_writer.map(|(_, own)| own.finish()).transpose()?;
        ensure!(writer.finish()? > 0, "it has no rows");
        Ok(Mode::Labelled(labels))
    }

    fn pack_records(
        &self,
        records: &Records,
        column: usize,
        encoder: &mut Encoder,
        ids: &mut Part,
    ) -> Result<Mode> {
        encoder.for_packing()?;
        let progress = self.progress(records, column)?;
        let mut writer = Writer::new(encoder, ids, None);
        records.for_each(&[column], &mut |position, cells| {
            progress.add(1);
            match records.at(position, column, text_of(&cells[0]))? {
                text if text.is_empty() => Ok(()),
                text => writer.push(TextChunk { position, text, pair: None, is_whole: true }),
            }
        })?;
        packed(writer)
    }

    fn pack_plain(&self, wanted: &[&str], encoder: &mut Encoder, ids: &mut Part) -> Result<Mode> {
        encoder.for_packing()?;
        let mut writer = Writer::new(encoder, ids, None);
        for (path, bytes) in self.shards.iter() {
            let Document::Plain(text) = self.document(path, bytes, wanted)? else {
                bail!("{} has columns, but the first shard is plain text", path.display());
            };
            let (mut rest, mut line) = (text.as_str()?, 1);
            let progress = Progress::start("tokenizing", path, rest.len());
            while !rest.is_empty() {
                let chunk;
                (chunk, rest) = rest.split_at(end_of_chunk(rest));
                let text = chunk.replace("\r\n", "\n").replace('\r', "\n");
                let position = Position::Line(line);
                line += text.matches('\n').count();
                writer.push(TextChunk { position, text, pair: None, is_whole: false })?;
                progress.add(chunk.len());
            }
        }
        packed(writer)
    }

    fn document(&self, path: &Path, bytes: &Bytes, wanted: &[&str]) -> Result<Document> {
        let hints = FormatHints::new(path, self.dialect);
        Document::open(path, bytes, &hints, wanted)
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

fn packed(writer: Writer) -> Result<Mode> {
    ensure!(writer.finish()? > 1, "it gives fewer than two tokens");
    Ok(Mode::Packed)
}

/// Where to cut plain text so that the ids equal those of the whole: before a single space
/// between two letters, since every usual tokenizer starts a word there. Text without one is cut
/// before a line end, or at last anywhere.
fn end_of_chunk(text: &str) -> usize {
    if text.len() <= 8 * CHUNK_BYTES {
        return text.len();
    }
    let window = &text.as_bytes()[CHUNK_BYTES..8 * CHUNK_BYTES];
    let is_letter = |byte: u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
    let cut = |gaps: &[u8]| {
        let is_gap = |w: &[u8]| is_letter(w[0]) && gaps.contains(&w[1]) && w[2] != b' ';
        window.windows(3).position(is_gap).map(|at| CHUNK_BYTES + at + 1)
    };
    cut(b" ").or_else(|| cut(b"\r\n")).unwrap_or_else(|| {
        let at = text.floor_char_boundary(8 * CHUNK_BYTES);
        at - usize::from(text[..at].ends_with('\r'))
    })
}

fn text_of(cell: &Cell) -> Result<String> {
    Ok(match cell {
        Cell::Text(text) => text.to_string(),
        Cell::Integer(whole) => whole.to_string(),
        Cell::Float(number) => number.to_string(),
        Cell::Empty => bail!("it is empty or missing; fill it in, or remove the row"),
        Cell::Other(what) => bail!("it holds {what}, not text"),
    })
}

fn filled(cell: &Cell) -> Result<String> {
    let text = text_of(cell)?;
    ensure!(!text.trim().is_empty(), "it is empty; fill it in, or remove the row");
    Ok(text)
}
