//! Training and evaluation.

/// Which graph runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The model after `train()`.
    Training,
    /// The model after `eval()`.
    Evaluation,
}
