//! When two spellings of a label or a column's name mean the same.

use tokenizers::NormalizedString;

/// Whether a character is white space or invisible. Concatenated files contain byte-order marks.
pub fn is_padding(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}')
}

/// Collapses white space and composes accents (NFC), which macOS stores decomposed.
pub fn canonical(name: &str) -> String {
    let words: Vec<&str> = name.split(is_padding).filter(|word| !word.is_empty()).collect();
    let name = words.join(" ");
    if name.is_ascii() { name } else { NormalizedString::from(name).nfc().get().to_owned() }
}

/// A key for comparing names that ignores case, width, spaces, underscores and a final full stop.
pub fn fuzzy_key(name: &str) -> String {
    let name = match name.is_ascii() {
        true => name.to_lowercase(),
        false => NormalizedString::from(name).nfkc().get().to_lowercase(),
    };
    name.trim_end().trim_end_matches('.').replace(|c| is_padding(c) || c == '_', "")
}

/// Whether two names have the same [`fuzzy_key`].
pub fn same_name(a: &str, b: &str) -> bool {
    a == b || fuzzy_key(a) == fuzzy_key(b)
}

/// As much of the start of `text` as a message should quote.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(60)]
}
