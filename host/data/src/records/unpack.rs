//! Decompresses a text file, and recognises binary formats to refuse them by name.

use std::io::Read;

use anyhow::{Result, bail, ensure};
use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;

use super::limits::max_unpacked_bytes;
use crate::bytes::{Bytes, copy_unpacked};
use crate::cache::scratch_file;

/// The extensions of the compressed files that are read.
pub const EXTENSIONS: [&str; 5] = ["gz", "gzip", "zst", "zstd", "bz2"];

const DECOMPRESS: &str = "decompress it, or use gzip, zstd or bzip2";
const CONVERT: &str = "save it as Parquet or CSV";

/// How a format starts, what it is, and what to do about it.
const BINARY_FORMATS: [(&[u8], &str, &str); 13] = [
    (b"PK\x03\x04", "a workbook or a ZIP archive", "unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "a workbook", "save it as CSV"),
    (b"\xfd7zXZ\0", "compressed with xz", DECOMPRESS),
    (b"\x04\x22\x4d\x18", "compressed with LZ4", DECOMPRESS),
    (b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", "unpack it"),
    (b"PAR1\x15", "a compressed Parquet file", "decompress it"),
    (b"ARROW1", "an Arrow or Feather file", CONVERT),
    (b"\xff\xff\xff\xff", "an Arrow stream", CONVERT),
    (b"SQLite format 3\0", "a SQLite database", CONVERT),
    (b"\x89HDF", "an HDF5 file", CONVERT),
    (b"\x80\x04\x95", "a pickle", CONVERT),
    (b"\x80\x05\x95", "a pickle", CONVERT),
    (b"\x93NUMPY", "a NumPy array", "use the tensors source"),
];

/// The text in `bytes`, which may be compressed with gzip, zstd or bzip2.
pub fn text(bytes: &Bytes) -> Result<Bytes> {
    let text = match &bytes[..] {
        packed if bytes.is_gzip() => unpack(packed, MultiGzDecoder::new(packed))?,
        // The second is a skippable frame, with which `pzstd` starts.
        packed @ ([0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) => {
            let mut decoder = zstd::Decoder::with_buffer(packed)?;
            // `zstd --long=31`, as large corpora use it.
            decoder.window_log_max(31)?;
            unpack(packed, decoder)?
        }
        packed @ [b'B', b'Z', b'h', b'1'..=b'9', b'1' | 0x17, b'A' | b'r', ..] => {
            unpack(packed, MultiBzDecoder::new(packed))?
        }
        _ => bytes.clone(),
    };
    if let Some((_, what, fix)) = BINARY_FORMATS.iter().find(|(magic, ..)| text.starts_with(magic))
    {
        bail!("this is {what}, not text; {fix}");
    }
    if text.get(257..263).is_some_and(|magic| matches!(magic, b"ustar\0" | b"ustar "))
        && text[99] == 0
    {
        bail!("this is a tar archive, not text; unpack it");
    }
    Ok(text)
}

/// All that `decoder` makes of `packed`.
fn unpack(packed: &[u8], decoder: impl Read) -> Result<Bytes> {
    let most = max_unpacked_bytes(packed.len());
    let text = spool(decoder.take(most as u64 + 1))?;
    ensure!(
        text.len() <= most,
        "its {} bytes unpack to more than {} MiB, which is the limit for that size; if that is \
         right, decompress it",
        packed.len(),
        most >> 20
    );
    Ok(text)
}

/// Copies `input` to a temporary file and maps that, so that a large text needs no memory.
pub fn spool(mut input: impl Read) -> Result<Bytes> {
    let mut file = scratch_file()?;
    copy_unpacked(&mut input, &mut file)?;
    Bytes::map(&file)
}
