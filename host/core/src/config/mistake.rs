//! How a check of a table says what is wrong.

/// A setting that is wrong although its type is right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// The dotted key, from the table that was checked.
    pub key: String,
    /// What is wrong, and the fix.
    pub problem: String,
}

/// The result of checking a table.
pub type Checked = Result<(), Mistake>;

/// Fails with `problem` for `key` unless the condition `holds`.
pub fn require(holds: bool, key: &str, problem: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(Mistake { key: key.into(), problem: problem.into() }) }
}

/// Puts the key of a mistake under `table`.
pub fn within(table: &str, checked: Checked) -> Checked {
    checked.map_err(|Mistake { key, problem }| {
        let key = if key.is_empty() { table.into() } else { format!("{table}.{key}") };
        Mistake { key, problem }
    })
}
