//! Decodes a text file to UTF-8.

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::dialect::Dialect;
use super::unpack::{self, spool};
use crate::bytes::Bytes;
use crate::notes;

/// The detector is slow, so it sees only this many bytes from the first that is not ASCII.
const DETECTOR_BYTES: usize = 1 << 20;

/// Memory-mapped text without a byte-order mark.
pub struct Utf8 {
    bytes: Bytes,
    /// What it was decoded from.
    encoding: &'static Encoding,
}

impl Utf8 {
    /// Decompresses and decodes a file. A byte-order mark overrides the dialect's encoding. Without
    /// either, the encoding is UTF-8, or else the training set's, or else a guess.
    pub fn decode(bytes: &Bytes, dialect: &Dialect) -> Result<Self> {
        let bytes = &unpack::text(bytes)?;
        let (encoding, bom_length) = match (Encoding::for_bom(bytes), &dialect.encoding) {
            (Some(found), _) => found,
            (None, Some(label)) => (named(label)?, 0),
            (None, None) if str::from_utf8(bytes).is_ok() => (UTF_8, 0),
            (None, None) => return Self::decode_by_guess(bytes, dialect),
        };
        Self::decode_as(encoding, bytes.slice(bom_length, bytes.len() - bom_length)?)
    }

    fn decode_by_guess(bytes: &Bytes, dialect: &Dialect) -> Result<Self> {
        let inherited = dialect.training_encoding.as_deref().map(named).transpose()?;
        let encoding = inherited.unwrap_or_else(|| guess(bytes));
        // One stray byte in a UTF-8 file must not garble all of its other accents.
        let is_partly_utf8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
        let name = encoding.name();
        ensure!(
            !is_partly_utf8 || inherited.is_some_and(|encoding| !encoding.is_single_byte()),
            "line {} is not UTF-8, unlike other parts of the file; mend it, or set encoding, such \
             as \"{name}\"",
            line_at(bytes, Encoding::utf8_valid_up_to(bytes))
        );
        let text = Self::decode_as(encoding, bytes.clone())?;
        match inherited {
            Some(_) => notes::info(format!("it is read in the training set's encoding, {name}")),
            None => notes::warn(format!(
                "it is not UTF-8 and was read as {name}; set encoding if that is wrong"
            )),
        }
        Ok(text)
    }

    /// The name of the file's encoding, unless that is UTF-8 or UTF-16.
    pub fn legacy_encoding(&self) -> Option<String> {
        (self.encoding.output_encoding() != UTF_8).then(|| self.encoding.name().into())
    }

    fn decode_as(encoding: &'static Encoding, mut text: Bytes) -> Result<Self> {
        let mut invalid_at = None;
        if encoding != UTF_8 {
            let mut decoder = DecodeReaderBytesBuilder::new();
            text = spool(decoder.encoding(Some(encoding)).build(&text[..]))?;
            invalid_at = str::from_utf8(&text)?.find(char::REPLACEMENT_CHARACTER);
        }
        if let Some(at) = text.iter().position(|&byte| byte == 0) {
            bail!(
                "line {} holds a zero byte (NUL); remove it, or save the file as UTF-8. For UTF-16 \
                 without a byte-order mark, set encoding = \"utf-16le\" or \"utf-16be\"",
                line_at(&text, at)
            );
        }
        if let Some(at) = invalid_at.or(str::from_utf8(&text).err().map(|e| e.valid_up_to())) {
            bail!(
                "line {} is not valid {}; the file may be truncated. Mend it, or set encoding",
                line_at(&text, at),
                encoding.name()
            );
        }
        Ok(Self { bytes: text, encoding })
    }

    /// The text, without the end-of-file mark of old Windows programs. Each call validates it.
    pub fn as_str(&self) -> Result<&str> {
        let text = str::from_utf8(&self.bytes).context("the file changed while it was read")?;
        Ok(text.trim_end_matches('\x1a'))
    }
}

fn guess(bytes: &[u8]) -> &'static Encoding {
    let end = bytes.len().min(Encoding::ascii_valid_up_to(bytes) + DETECTOR_BYTES);
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes[..end], end == bytes.len());
    // A western domain makes Windows-1252 win over similar encodings when accents are few.
    detector.guess(Some(b"uk"), Utf8Detection::Deny)
}

/// How many line ends `text` holds: LF, CRLF or CR.
pub fn count_lines(text: &[u8]) -> usize {
    let ends_line = |at: &usize| match text[*at] {
        b'\n' => true,
        b'\r' => text.get(at + 1) != Some(&b'\n'),
        _ => false,
    };
    (0..text.len()).filter(ends_line).count()
}

fn line_at(text: &[u8], offset: usize) -> usize {
    count_lines(&text[..offset]) + 1
}

fn named(label: &str) -> Result<&'static Encoding> {
    let python_style = || Encoding::for_label(label.replace(['-', '_'], "").as_bytes());
    Encoding::for_label(label.as_bytes()).or_else(python_style).with_context(|| {
        format!(
            "no encoding is named \"{label}\"; try \"utf-8\", \"windows-1252\" or \"shift_jis\""
        )
    })
}
