//! Measures the lists of a Parquet column without decoding them.
//!
//! The `parquet` crate builds a whole row before we see it, at 32 bytes or more for each item, and a
//! few bytes of a file can stand for a billion items. Their repetition levels say beforehand where
//! each row starts: at a level of 0.

use parquet::basic::Encoding;
use parquet::column::page::Page;

/// Counts the items of each row, across the pages of one column chunk.
#[derive(Default)]
pub struct RowLengths {
    current: usize,
    /// The most items of any row so far.
    pub longest: usize,
}

impl RowLengths {
    /// Takes in a page whose levels go up to `max_level`. Damage is left for the decoder to report.
    pub fn add_page(&mut self, page: &Page, max_level: i16) {
        let levels = match page {
            // The levels follow their size in four bytes.
            Page::DataPage { buf, rep_level_encoding: Encoding::RLE, .. } => buf.get(4..),
            Page::DataPageV2 { buf, .. } => Some(&buf[..]),
            _ => None,
        };
        let bits = (i16::BITS - max_level.leading_zeros()) as usize;
        self.add_runs(levels.unwrap_or_default(), bits, page.num_values() as usize);
    }

    /// Reads `left` levels of `bits` each, in Parquet's hybrid of repeated and bit-packed runs.
    fn add_runs(&mut self, mut input: &[u8], bits: usize, mut left: usize) -> Option<()> {
        while left > 0 {
            let header_size = input.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
            let header = input.split_off(..header_size)?.iter().rev();
            let header = header.fold(0usize, |value, byte| (value << 7) | usize::from(byte & 0x7f));
            let (count, is_packed) = (header >> 1, header & 1 == 1);
            let size = if is_packed { count * bits } else { bits.div_ceil(8) };
            let run = input.split_off(..size)?;
            let count = left.min(if is_packed { count * 8 } else { count });
            left -= count;
            if is_packed {
                let is_clear = |bit: usize| run[bit / 8] & (1 << (bit % 8)) == 0;
                (0..count).for_each(|at| self.add(1, (at * bits..(at + 1) * bits).all(is_clear)));
            } else if count > 0 {
                self.add(count, run.iter().all(|&byte| byte == 0));
            }
        }
        Some(())
    }

    fn add(&mut self, items: usize, each_starts_a_row: bool) {
        self.current = if each_starts_a_row { 1 } else { self.current + items };
        self.longest = self.longest.max(self.current);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_row_goes_on_across_runs() {
        // Levels 0 1 1 0 1 1 1 1 packed, 300 times 1, twice 0, and 8 packed of which 3 count.
        let runs = [3, 0b1111_0110, 0xd8, 4, 1, 4, 0, 3, 0xff];
        let mut lengths = RowLengths::default();
        lengths.add_runs(&runs, 1, 313).unwrap();
        assert_eq!((lengths.longest, lengths.current), (305, 4));
    }

    #[test]
    fn an_empty_run_starts_no_row() {
        // Once 0, 5 times 1, no times 0, and 5 times 1.
        let mut lengths = RowLengths::default();
        lengths.add_runs(&[2, 0, 10, 1, 0, 0, 10, 1], 1, 11).unwrap();
        assert_eq!(lengths.longest, 11);
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn no_row_has_more_items_than_its_page(runs: Vec<u8>, bits in 1..=16usize, items: u32) {
            let mut lengths = RowLengths::default();
            lengths.add_runs(&runs, bits, items as usize);
            prop_assert!(lengths.longest <= items as usize);
        }
    }
}
