//! Cuts a long text into pieces whose ids, joined, are those of the whole text.
//!
//! Tokenizing takes about a hundred times the text's size in memory, so a long text cannot go in at
//! once. But a piece on its own may get other ids: Llama 2's tokenizer, for one, puts a space before
//! whatever it is given. So each piece is tokenized together with the characters before it, whose
//! ids are then dropped, and each cut is first tried on the text around it.

use anyhow::Result;

/// The usual size of a piece.
const PIECE_BYTES: usize = 1 << 16;
/// The size at which a piece ends even if no place for a cut was found.
const MAX_PIECE_BYTES: usize = 1 << 20;
/// How many characters on each side of a cut are looked at. WordPiece gives up on words over 100.
const CONTEXT: usize = 128;
/// In a run of digits or of a repeated pattern, tokens depend on where the run starts. Starting
/// the context this many characters earlier reveals that.
const SHIFTS: [usize; 5] = [0, 1, 2, 3, 5];

/// A part of a text.
pub struct Piece<'a> {
    /// The part, after its context.
    pub text: &'a str,
    /// How many ids the context gives.
    pub context_ids: usize,
    /// Whether the cut before it was made without a safe place, so that ids around it may differ.
    pub is_forced: bool,
    /// The bytes of the part alone.
    pub size: usize,
}

/// The pieces of a text. A short text is one piece, and an empty one none.
pub struct Pieces<'a, F> {
    text: &'a str,
    tokenize: F,
    next: Cut,
}

#[derive(Clone, Copy, Default)]
struct Cut {
    at: usize,
    context_start: usize,
    context_ids: usize,
    is_forced: bool,
}

impl<'a, F: Fn(&str) -> Result<Vec<u32>>> Pieces<'a, F> {
    pub fn new(text: &'a str, tokenize: F) -> Self {
        Self { text, tokenize, next: Cut::default() }
    }

    fn cut_after(&self, start: usize) -> Result<Cut> {
        let mut at = start;
        while at - start < MAX_PIECE_BYTES {
            if self.text.len() - at < 2 * PIECE_BYTES {
                return Ok(Cut { at: self.text.len(), ..Cut::default() });
            }
            at = self.text.floor_char_boundary(at + PIECE_BYTES);
            // The end of a word is the likeliest place, but not every language has spaces.
            let window = &self.text.as_bytes()[at..at + PIECE_BYTES / 2];
            let is_word_end = |(_, pair): &(usize, &[u8])| {
                !pair[0].is_ascii_whitespace() && pair[1].is_ascii_whitespace()
            };
            let word_ends = window.windows(2).enumerate().filter(is_word_end).map(|(i, _)| i + 1);
            let characters = self.text[at..].char_indices().map(|(i, _)| i);
            for offset in word_ends.take(8).chain(characters.take(32)) {
                if let Some(cut) = self.try_cut(at + offset)? {
                    return Ok(cut);
                }
            }
        }
        Ok(Cut { at, context_start: at, context_ids: 0, is_forced: true })
    }

    /// A cut is safe if what follows it leaves the ids before it alone, and gets the same ids
    /// wherever the context starts.
    fn try_cut(&self, at: usize) -> Result<Option<Cut>> {
        let (before, after) = self.text.split_at(at);
        let end = at + after.char_indices().nth(CONTEXT).map_or(after.len(), |(i, _)| i);
        let (mut cut, mut expected) = (None, None);
        for shift in SHIFTS {
            let context_start =
                before.char_indices().nth_back(CONTEXT + shift).map_or(0, |(i, _)| i);
            let context = (self.tokenize)(&before[context_start..])?;
            let joined = (self.tokenize)(&self.text[context_start..end])?;
            let Some(following) = joined.strip_prefix(&context[..]) else { return Ok(None) };
            if *expected.get_or_insert_with(|| following.to_vec()) != following {
                return Ok(None);
            }
            cut = Some(Cut { at, context_start, context_ids: context.len(), is_forced: false });
        }
        Ok(cut)
    }
}

impl<'a, F: Fn(&str) -> Result<Vec<u32>>> Iterator for Pieces<'a, F> {
    type Item = Result<Piece<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        let Cut { at, context_start, context_ids, is_forced } = self.next;
        (at < self.text.len()).then(|| {
            self.next = self.cut_after(at)?;
            let text = &self.text[context_start..self.next.at];
            Ok(Piece { text, context_ids, is_forced, size: self.next.at - at })
        })
    }
}
