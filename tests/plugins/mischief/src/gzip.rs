//! The simplest gzip that leaves no text readable: one block of literals in the fixed Huffman code.

/// `plain` as one gzip member.
pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut bits = vec![true, true, false];
    for byte in plain.iter().map(|&byte| u16::from(byte)) {
        let (code, length) = if byte < 144 { (0x30 + byte, 8) } else { (0x190 + byte - 144, 9) };
        bits.extend((0..length).rev().map(|bit| code >> bit & 1 == 1));
    }
    bits.extend([false; 7]);
    let packed = |bits: &[bool]| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
    let shift = |crc: u32, _| (crc >> 1) ^ (0xedb8_8320 * (crc & 1));
    let crc = !plain.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));

    let mut member = vec![0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
    member.extend(bits.chunks(8).map(packed));
    member.extend([crc, plain.len() as u32].map(u32::to_le_bytes).concat());
    member
}
