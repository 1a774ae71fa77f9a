//! Decodes a text file to UTF-8.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::bytes::{Bytes, copy_unpacked};
use crate::cache::scratch_file;

/// The detector is slow, so it sees only this many bytes from the first that is not ASCII.
const DETECTOR_BYTES: usize = 1 << 20;

/// Memory-mapped text without a byte-order mark.
pub struct Utf8(Bytes);

impl Utf8 {
    /// Decompresses and decodes `bytes`, the content of `path`. A byte-order mark overrides the
    /// encoding that `label` names. Without either, the encoding is UTF-8 or else a guess.
    pub fn decode(path: &Path, bytes: &Bytes, label: Option<&str>) -> Result<Self> {
        let bytes = if bytes.is_gzip() { &spool(MultiGzDecoder::new(&bytes[..]))? } else { bytes };
        let is_workbook =
            bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0");
        ensure!(!is_workbook, "this is a workbook or an archive, not text; save it as CSV");
        let (encoding, bom_length) = match (Encoding::for_bom(bytes), label) {
            (Some(found), _) => found,
            (None, Some(label)) => (named(label)?, 0),
            (None, None) if str::from_utf8(bytes).is_ok() => (UTF_8, 0),
            (None, None) => return Self::decode_by_guess(path, bytes),
        };
        Self::decode_as(encoding, bytes.slice(bom_length, bytes.len() - bom_length)?)
    }

    fn decode_by_guess(path: &Path, bytes: &Bytes) -> Result<Self> {
        let end = bytes.len().min(Encoding::ascii_valid_up_to(bytes) + DETECTOR_BYTES);
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(&bytes[..end], end == bytes.len());
        // A western domain makes Windows-1252 win over similar encodings when accents are few.
        let encoding = detector.guess(Some(b"uk"), Utf8Detection::Deny);
        // One stray byte in a UTF-8 file must not garble all of its other accents.
        let is_partly_utf8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
        let name = encoding.name();
        ensure!(
            !is_partly_utf8,
            "line {} is not UTF-8, unlike other parts of the file; mend it, or set encoding, such \
             as \"{name}\"",
            line_at(bytes, Encoding::utf8_valid_up_to(bytes))
        );
        let text = Self::decode_as(encoding, bytes.clone())?;
        let path = path.display();
        tracing::warn!("{path} is not UTF-8 and was read as {name}; set encoding if that is wrong");
        Ok(text)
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
        Ok(Self(text))
    }

    /// The text, without the end-of-file mark of old Windows programs. Each call validates it.
    pub fn as_str(&self) -> Result<&str> {
        let text = str::from_utf8(&self.0).context("the file changed while it was read")?;
        Ok(text.trim_end_matches('\x1a'))
    }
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

/// Copies `input` to a temporary file and maps that, so that a large text needs no memory.
fn spool(mut input: impl Read) -> Result<Bytes> {
    let mut file = scratch_file()?;
    copy_unpacked(&mut input, &mut file)?;
    Bytes::map(&file)
}
