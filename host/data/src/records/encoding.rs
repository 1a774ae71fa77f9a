//! Text files as people save them, made UTF-8.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use flate2::bufread::MultiGzDecoder;

use crate::bytes::Bytes;
use crate::cache::scratch_file;
use crate::tensors::copy_unpacked;

/// Mapped text without a byte-order mark.
pub struct Utf8(Bytes);

impl Utf8 {
    /// Unpacks and decodes `bytes`. `label` names the encoding where no byte-order mark does.
    pub fn decode(bytes: &Bytes, label: Option<&str>) -> Result<Self> {
        let bytes = if bytes.is_gzip() { &unpack(bytes)? } else { bytes };
        let is_workbook =
            bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0");
        ensure!(!is_workbook, "this is a workbook or an archive, not text; save it as CSV");
        let is_utf32 = bytes.starts_with(b"\xff\xfe\0\0") || bytes.starts_with(b"\0\0\xfe\xff");
        ensure!(!is_utf32, "it is UTF-32; save it as UTF-8");
        let (encoding, mark) = match (Encoding::for_bom(bytes), label) {
            (Some(found), _) => found,
            (None, Some(label)) => (named(label)?, 0),
            (None, None) => (detect(bytes), 0),
        };
        let mut text = bytes.slice(mark, bytes.len() - mark)?;
        if encoding != UTF_8 {
            text = transcode(&text, encoding)?;
        }
        if let Err(error) = str::from_utf8(&text) {
            bail!(
                "line {} is not UTF-8, unlike the rest; mend it, or set encoding, such as \
                 \"windows-1252\"",
                count_lines(&text[..error.valid_up_to()]) + 1
            );
        }
        if let Some(at) = text.iter().position(|&byte| byte == 0) {
            let line = count_lines(&text[..at]) + 1;
            bail!("line {line} holds a zero byte (NUL); remove it, if this is a text file at all");
        }
        Ok(Self(text))
    }

    /// The text, less the end-of-file mark of old Windows programs. Each call checks it anew.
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

fn named(label: &str) -> Result<&'static Encoding> {
    let python_style = || Encoding::for_label(label.replace(['-', '_'], "").as_bytes());
    Encoding::for_label(label.as_bytes()).or_else(python_style).with_context(|| {
        format!(
            "no encoding is named \"{label}\"; try \"utf-8\", \"windows-1252\" or \"shift_jis\""
        )
    })
}

fn detect(bytes: &[u8]) -> &'static Encoding {
    let pairs = bytes[..bytes.len().min(4096)].as_chunks::<2>().0;
    let zeros = |side: usize| pairs.iter().filter(|p| p[side] == 0 && p[1 - side] != 0).count();
    let has_wide_utf8 = || bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    match [zeros(0), zeros(1)] {
        [even, odd] if odd > 4 * even && odd * 8 > pairs.len() => UTF_16LE,
        [even, odd] if even > 4 * odd && even * 8 > pairs.len() => UTF_16BE,
        // One stray byte must not turn every other accent of a UTF-8 file into two characters.
        _ if str::from_utf8(bytes).is_ok() || has_wide_utf8() => UTF_8,
        _ => WINDOWS_1252,
    }
}

fn unpack(packed: &[u8]) -> Result<Bytes> {
    let mut file = scratch_file()?;
    copy_unpacked(&mut MultiGzDecoder::new(packed), &mut file)?;
    Bytes::map(&file)
}

fn transcode(mut input: &[u8], encoding: &'static Encoding) -> Result<Bytes> {
    let mut out = BufWriter::new(scratch_file()?);
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let (mut buffer, mut line) = (vec![0; 1 << 16], 1);
    loop {
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(input, &mut buffer, true);
        input = &input[read..];
        out.write_all(&buffer[..written])?;
        line += buffer[..written].iter().filter(|&&byte| byte == b'\n').count();
        match result {
            DecoderResult::OutputFull => {}
            DecoderResult::InputEmpty => return Bytes::map(&out.into_inner()?),
            DecoderResult::Malformed(..) => {
                bail!("line {line} is not valid {}; the file may be truncated", encoding.name())
            }
        }
    }
}
