//! Tokenizes texts in batches on all cores, and writes their ids in the order that they came.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::encoder::{Encoder, Sample};
use super::pieces::{Piece, Pieces};
use crate::cache::Part;
use crate::notes;
use crate::records::Position;

/// How much text waits to be tokenized at once.
const PENDING_BYTES: usize = 1 << 20;
const PENDING_TEXTS: usize = 4096;

/// Work that waits for a batch to fill.
struct Pending<T> {
    jobs: Vec<(Position, T)>,
    bytes: usize,
}

impl<T: Sync> Pending<T> {
    fn new() -> Self {
        Self { jobs: Vec::new(), bytes: 0 }
    }

    /// Adds a job on `bytes` of text, and says whether the batch is full.
    fn push(&mut self, position: Position, job: T, bytes: usize) -> bool {
        self.jobs.push((position, job));
        self.bytes += bytes;
        self.bytes >= PENDING_BYTES || self.jobs.len() >= PENDING_TEXTS
    }

    fn run<R: Send>(
        &mut self,
        work: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<(Position, R)>> {
        let results: Vec<_> = self.jobs.par_iter().map(|(_, job)| work(job)).collect();
        self.bytes = 0;
        let finish = |((position, _), result): ((Position, T), Result<R>)| {
            let result = result.with_context(|| format!("{position} cannot be tokenized"))?;
            Ok((position, result))
        };
        self.jobs.drain(..).zip(results).map(finish).collect()
    }
}

fn write_ids(ids: &[u32], out: &mut Part) -> Result<()> {
    Ok(ids.iter().try_for_each(|id| out.write_all(&id.to_le_bytes()))?)
}

fn warn_of_forced_cut() {
    notes::warn(
        "a text has a megabyte without a break between tokens, so a few of its ids may differ from Python's".into(),
    );
}

/// Writes each text, or pair of texts, as a sample.
pub struct SampleWriter<'a> {
    encoder: &'a Encoder<'a>,
    /// Every id, as `u32`.
    ids: &'a mut Part,
    /// For each sample two `u64`: where its ids end, and where its second segment starts.
    index: &'a mut Part,
    pending: Pending<(String, Option<String>)>,
    tokens: usize,
}

impl<'a> SampleWriter<'a> {
    pub fn new(encoder: &'a Encoder, ids: &'a mut Part, index: &'a mut Part) -> Self {
        Self { encoder, ids, index, pending: Pending::new(), tokens: 0 }
    }

    /// Adds a sample.
    pub fn push(&mut self, position: Position, text: String, pair: Option<String>) -> Result<()> {
        let bytes = text.len() + pair.as_ref().map_or(0, String::len);
        if self.pending.push(position, (text, pair), bytes) { self.flush() } else { Ok(()) }
    }

    /// Writes what is left, and gives the number of all ids.
    pub fn finish(mut self) -> Result<usize> {
        self.flush().map(|()| self.tokens)
    }

    fn flush(&mut self) -> Result<()> {
        let encoder = self.encoder;
        let samples = self.pending.run(|(text, pair)| encoder.sample(text, pair.as_deref()))?;
        for (position, Sample { ids, second, is_forced }) in samples {
            ensure!(!ids.is_empty(), "{position} gives no tokens; mend it or remove it");
            if is_forced {
                warn_of_forced_cut();
            }
            self.tokens += ids.len();
            write_ids(&ids, self.ids)?;
            self.index.write_all(&(self.tokens as u64).to_le_bytes())?;
            self.index.write_all(&(second as u64).to_le_bytes())?;
        }
        Ok(())
    }
}

/// A step in the stream of packed ids.
enum Step {
    DocumentStart,
    /// A piece, whose first `context_ids` ids belong to the piece before.
    Text {
        text: String,
        context_ids: usize,
    },
    DocumentEnd,
}

/// Writes texts end to end.
pub struct PackWriter<'a> {
    encoder: &'a Encoder<'a>,
    /// Every id, as `u32`.
    ids: &'a mut Part,
    /// The special tokens before and after each document.
    prefix_and_suffix: (Vec<u32>, Vec<u32>),
    /// What follows each document that does not end with it already.
    eos: Option<u32>,
    pending: Pending<Step>,
    tokens: usize,
    /// The last id of the current document.
    last: Option<u32>,
}

impl<'a> PackWriter<'a> {
    pub fn new(encoder: &'a Encoder, eos: Option<u32>, ids: &'a mut Part) -> Result<Self> {
        Ok(Self {
            encoder,
            ids,
            prefix_and_suffix: encoder.prefix_and_suffix()?,
            eos,
            pending: Pending::new(),
            tokens: 0,
            last: None,
        })
    }

    /// Adds a document, with its special tokens.
    pub fn push_document(&mut self, position: Position, text: &str) -> Result<()> {
        self.push(position, Step::DocumentStart, 0)?;
        let encoder = self.encoder;
        for piece in Pieces::new(text, |text| encoder.ids(text)) {
            let piece = piece.with_context(|| format!("{position} cannot be tokenized"))?;
            self.push_piece(position, piece.text.to_owned(), &piece)?;
        }
        self.push(position, Step::DocumentEnd, 0)
    }

    /// Adds a file of plain text, with line ends as Python reads them, and without special tokens.
    /// `progress` gets the size of each piece.
    pub fn push_plain(&mut self, text: &str, progress: impl Fn(usize)) -> Result<()> {
        let with_newlines = |text: &str| text.replace("\r\n", "\n").replace('\r', "\n");
        let (encoder, mut line) = (self.encoder, 1);
        for piece in Pieces::new(text, |text| encoder.ids(&with_newlines(text))) {
            let position = Position::Line(line);
            let piece = piece.with_context(|| format!("{position} cannot be tokenized"))?;
            self.push_piece(position, with_newlines(piece.text), &piece)?;
            line += piece.text[piece.text.len() - piece.size..].matches('\n').count();
            progress(piece.size);
        }
        Ok(())
    }

    /// Writes what is left, and gives the number of all ids.
    pub fn finish(mut self) -> Result<usize> {
        self.flush().map(|()| self.tokens)
    }

    fn push_piece(&mut self, position: Position, text: String, piece: &Piece) -> Result<()> {
        if piece.is_forced {
            warn_of_forced_cut();
        }
        self.push(position, Step::Text { text, context_ids: piece.context_ids }, piece.size)
    }

    fn push(&mut self, position: Position, step: Step, bytes: usize) -> Result<()> {
        if self.pending.push(position, step, bytes) { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let (encoder, (before, after)) = (self.encoder, &self.prefix_and_suffix);
        let results = self.pending.run(|step| match step {
            Step::DocumentStart => Ok((before.clone(), false)),
            Step::Text { text, context_ids } => {
                Ok((encoder.ids(text)?.into_iter().skip(*context_ids).collect(), false))
            }
            Step::DocumentEnd => Ok((after.clone(), true)),
        })?;
        for (_, (mut ids, ends_document)) in results {
            self.last = ids.last().copied().or(self.last);
            if ends_document && self.last.take() != self.eos {
                ids.extend(self.eos);
            }
            self.tokens += ids.len();
            write_ids(&ids, self.ids)?;
        }
        Ok(())
    }
}
