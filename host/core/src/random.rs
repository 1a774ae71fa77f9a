//! Randomness that is a function of its keys, so that nothing about it needs saving.
//!
//! Resumed runs depend on these exact sequences, which is why they come from no library: a
//! library may change its streams between releases.

/// SplitMix64, started from a list of keys such as seed, epoch and row.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// A generator for one `purpose`; other purposes and other keys give unrelated sequences.
    pub fn new(purpose: &str, keys: &[u64]) -> Self {
        let mut random = Self(0);
        for key in purpose.bytes().map(u64::from).chain(keys.iter().copied()) {
            random.0 = random.next_u64() ^ key;
        }
        random
    }

    /// The next 64 bits.
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mut z = self.0;
        z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ (z >> 31)
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// A number in `[0, 1)`.
    pub fn uniform(&mut self) -> f64 {
        (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_published_splitmix64_sequence() {
        let mut random = Random(1_234_567);
        let first = [random.next_u64(), random.next_u64()];
        assert_eq!(first, [6_457_827_717_110_365_317, 3_203_168_211_198_807_973]);
    }
}
