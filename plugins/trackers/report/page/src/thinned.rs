//! An even sample of a sequence of any length.

const MAX_ITEMS: usize = 24;

/// Every nth item, with n doubling as the sequence grows, and the latest.
pub struct Thinned<T> {
    items: Vec<T>,
    seen: u64,
    every: u64,
}

impl<T> Default for Thinned<T> {
    fn default() -> Self {
        Self { items: Vec::new(), seen: 0, every: 1 }
    }
}

impl<T> Thinned<T> {
    pub fn push(&mut self, item: T) {
        // Drop the previous item if it was kept only because it was the latest.
        if self.seen > 0 && !(self.seen - 1).is_multiple_of(self.every) {
            self.items.pop();
        }
        if self.items.len() == MAX_ITEMS {
            self.items = std::mem::take(&mut self.items).into_iter().step_by(2).collect();
            self.every *= 2;
        }
        self.items.push(item);
        self.seen += 1;
    }

    pub fn items(&self) -> &[T] {
        &self.items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_first_the_latest_and_even_steps_between() {
        let mut thinned = Thinned::default();
        (0..1000).for_each(|item| thinned.push(item));
        assert_eq!(thinned.items(), (0..1000).step_by(64).chain([999]).collect::<Vec<_>>());
    }
}
