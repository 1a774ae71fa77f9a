//! The framing of a `.wandb` file: LevelDB's log format, with a header and a plain CRC-32.

use crc::{CRC_32_ISO_HDLC, Crc, Table};

static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);

pub const HEADER: &[u8] = b":W&B\xe1\xbe\x00";
const BLOCK: usize = 32768;
const CHUNK_HEADER: usize = 7;

/// Adds one record to `to`, which ends at `offset` in the file.
pub fn push(to: &mut Vec<u8>, offset: u64, mut record: &[u8]) {
    let mut room = BLOCK - (offset % BLOCK as u64) as usize;
    let mut is_first = true;
    while is_first || !record.is_empty() {
        if room < CHUNK_HEADER {
            to.resize(to.len() + room, 0);
            room = BLOCK;
        }
        let (chunk, rest) = record.split_at(record.len().min(room - CHUNK_HEADER));
        let kind: u8 = match (is_first, rest.is_empty()) {
            (true, true) => 1,
            (true, false) => 2,
            (false, false) => 3,
            (false, true) => 4,
        };
        let mut digest = CRC.digest();
        digest.update(&[kind]);
        digest.update(chunk);
        to.extend(digest.finalize().to_le_bytes());
        to.extend((chunk.len() as u16).to_le_bytes());
        to.push(kind);
        to.extend_from_slice(chunk);
        (record, room, is_first) = (rest, room - CHUNK_HEADER - chunk.len(), false);
    }
}
