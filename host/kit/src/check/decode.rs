//! Undoes the compression and the encodings that would hide a value from the check.

use std::io::{Cursor, Read};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use flate2::bufread::{GzDecoder, ZlibDecoder};

/// The most that one compressed stream is expanded to.
const MAX_EXPANDED_BYTES: u64 = 64 << 20;
const GZIP: &[u8] = b"\x1f\x8b\x08";

/// Expands zip, Zstandard or zlib, and each gzip member wherever it stands, as in a form's part.
pub fn decompress(bytes: Vec<u8>) -> Vec<u8> {
    let whole = match bytes[..] {
        [b'P', b'K', 3, 4, ..] => unzip(&bytes),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => zstd::Decoder::new(&bytes[..]).ok().and_then(expand),
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => inflate_all(&bytes),
        _ => None,
    };
    let bytes = whole.unwrap_or(bytes);
    let (mut plain, mut rest) = (Vec::new(), &bytes[..]);
    while let Some(start) = rest.windows(GZIP.len()).position(|window| window == GZIP) {
        plain.extend(&rest[..start]);
        let mut after = &rest[start..];
        match expand(GzDecoder::new(&mut after)) {
            Some(member) => plain.extend(member),
            None => {
                plain.extend(GZIP);
                after = &rest[start + GZIP.len()..];
            }
        }
        rest = after;
    }
    plain.extend(rest);
    plain
}

/// All that can be read of a stream, which may be cut short.
fn expand(stream: impl Read) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    let result = stream.take(MAX_EXPANDED_BYTES).read_to_end(&mut plain);
    (result.is_ok() || !plain.is_empty()).then_some(plain)
}

fn inflate_all(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let mut plain = expand(ZlibDecoder::new(&mut bytes))?;
    while !bytes.is_empty()
        && let Some(more) = expand(ZlibDecoder::new(&mut bytes))
    {
        plain.extend(more);
    }
    Some(plain)
}

fn unzip(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).ok()?;
    let mut plain = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).ok()?;
        plain.extend(format!("{}\n", member.name()).bytes());
        plain.extend(expand(member)?);
        plain.push(b'\n');
    }
    Some(plain)
}

/// Whether this is text, and no binary format.
pub fn is_text(bytes: &[u8]) -> bool {
    let is_control = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    !bytes.iter().any(is_control) && str::from_utf8(bytes).is_ok()
}

/// A text with each run of Base64 that hides text replaced by that text.
pub fn without_base64(text: &str) -> String {
    const SHORTEST: usize = 12;
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/-_".contains(c);
    let decoded = |run: &str| {
        let bytes = STANDARD_NO_PAD.decode(run).or_else(|_| URL_SAFE_NO_PAD.decode(run)).ok()?;
        String::from_utf8(Some(decompress(bytes)).filter(|bytes| is_text(bytes))?).ok()
    };
    let mut plain = String::new();
    for piece in text.split_inclusive(|c| !is_base64(c)) {
        let run = piece.trim_end_matches(|c| !is_base64(c));
        match (run.len() >= SHORTEST).then(|| decoded(run)).flatten() {
            Some(inner) => plain += &format!("{inner} {}", &piece[run.len()..]),
            None => plain += piece,
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::{GzEncoder, ZlibEncoder};

    use super::*;

    fn gzip(text: &str) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn expands_streams_wherever_they_stand() {
        let form = [b"head ".to_vec(), gzip("one "), gzip("two"), b" tail".to_vec()].concat();
        assert_eq!(decompress(form), b"head one two tail");
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
        zlib.write_all(b"ab").unwrap();
        assert_eq!(decompress(zlib.finish().unwrap().repeat(2)), b"abab");
        assert_eq!(decompress(zstd::encode_all(&b"ab"[..], 0).unwrap()), b"ab");
        assert_eq!(decompress(b"x^\x1f\x8b\x08 no stream".to_vec()), b"x^\x1f\x8b\x08 no stream");
        let text = format!("\"{}\" a_long_plain_name", STANDARD_NO_PAD.encode(gzip("12.5")));
        assert_eq!(without_base64(&text), "\"12.5 \" a_long_plain_name");
    }
}
