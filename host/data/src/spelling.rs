//! When two spellings of a label or a column's name mean the same.

use tokenizers::NormalizedString;

/// Whether a character only pads. Joined files leave byte-order marks in the middle.
pub fn is_padding(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}')
}

/// One spelling for all that look the same: single spaces, and accents composed, as macOS does not.
pub fn canonical(name: &str) -> String {
    let words: Vec<&str> = name.split(is_padding).filter(|word| !word.is_empty()).collect();
    let name = words.join(" ");
    if name.is_ascii() { name } else { NormalizedString::from(name).nfc().get().to_owned() }
}

/// What is left of a name without case, width, spaces, underscores and a last full stop. Names
/// with one likeness are seldom meant to differ.
pub fn likeness(name: &str) -> String {
    let name = match name.is_ascii() {
        true => name.to_lowercase(),
        false => NormalizedString::from(name).nfkc().get().to_lowercase(),
    };
    name.trim_end().trim_end_matches('.').replace(|c| is_padding(c) || c == '_', "")
}

/// Whether two names have one [`likeness`].
pub fn same_name(a: &str, b: &str) -> bool {
    a == b || likeness(a) == likeness(b)
}
