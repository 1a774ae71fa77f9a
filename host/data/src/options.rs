//! How a dataset is read, apart from what the run file says.

use serde::Serialize;

/// The rules by which columns and classes are guessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Guessing {
    /// The rules of this release.
    #[default]
    Current,
    /// Those of release 0.1, whose runs saved no schema, and whose weights fit only what it guessed.
    Release0_1,
}

/// What validation and test sets give as labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Targets {
    /// The dataset must have labels.
    #[default]
    Required,
    /// For prediction: missing labels become zeros, since an exported `forward` takes them.
    Optional,
    /// For prediction: labels are dropped.
    Omitted,
}

/// How one dataset is opened.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct ReadOptions {
    /// Whether labels may be missing, and every row must give a sample.
    pub to_predict: bool,
    pub guessing: Guessing,
}
