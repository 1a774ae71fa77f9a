//! Pairs a model's output with the true classes, whatever their shapes.

use anyhow::{Result, bail, ensure};
use roundpen_core::array::{Array, DType};

/// How an output and a target are to be understood.
#[derive(Clone, Copy)]
pub struct Reading {
    /// Whether each position is scored against the next one's target.
    pub shift: bool,
    /// Whether the output holds probabilities rather than logits.
    pub probabilities: bool,
    /// The target that is left out.
    pub ignore_index: i64,
}

/// What the model said of one sample.
pub enum Answer<'a> {
    /// A class, without scores.
    Class(usize),
    /// The logarithm of each class's probability, up to a constant.
    Logits(&'a [f64]),
}

/// The samples of a batch: rows, or their tokens or pixels.
pub struct Samples<'a> {
    output: &'a Array,
    targets: Vec<f64>,
    reading: Reading,
    /// Numbers in the output for each sample.
    width: usize,
    /// How far apart they lie: 1 where the classes come last.
    stride: usize,
    /// The size of the target's last dimension.
    length: usize,
}

impl<'a> Samples<'a> {
    /// The output may have the target's shape, or a dimension of classes too: last, or second.
    pub fn new(output: &'a Array, target: &Array, reading: Reading) -> Result<Self> {
        let (found, mut wanted) = (output.shape(), target.shape());
        if matches!(wanted, [_, 1]) && found.len() <= 2 {
            wanted = &wanted[..1];
        }
        let (width, stride) = match found {
            _ if found == wanted => (1, 1),
            [rest @ .., classes] if rest == wanted => (*classes, 1),
            [rows, classes, rest @ ..] if wanted.split_first() == Some((rows, rest)) => {
                (*classes, rest.iter().product())
            }
            _ => bail!(
                "shapes {found:?} and {:?} do not fit; the output needs the target's shape and a \
                 last dimension of classes",
                target.shape()
            ),
        };
        ensure!(width > 0, "the output has no classes");
        ensure!(!reading.shift || wanted.len() > 1, "shift needs sequences; set shift = false");
        let length = wanted.last().copied().unwrap_or(1);
        Ok(Self { output, targets: target.to_f64(), reading, width, stride, length })
    }

    /// How many classes the output scores, or `None` where it names classes.
    pub fn classes(&self) -> Option<usize> {
        (self.width > 1 || self.output.dtype().is_float()).then_some(self.width.max(2))
    }

    /// Calls `each` with the true class and the answer of each sample that counts.
    pub fn for_each(&self, mut each: impl FnMut(usize, Answer) -> Result<()>) -> Result<()> {
        let mut scores = Vec::with_capacity(self.width + 1);
        for sample in 0..self.targets.len() {
            if self.reading.shift && (sample + 1) % self.length == 0 {
                continue;
            }
            let target = self.targets[sample + usize::from(self.reading.shift)];
            if target == self.reading.ignore_index as f64 {
                continue;
            }
            let class = self.class_of(target, "target")?;
            let first = sample / self.stride * self.stride * self.width + sample % self.stride;
            scores.clear();
            scores.extend((0..self.width).map(|at| element(self.output, first + at * self.stride)));
            if self.classes().is_none() {
                each(class, Answer::Class(self.class_of(scores[0], "output")?))?;
                continue;
            }
            if self.width == 1 {
                scores.insert(0, if self.reading.probabilities { 1.0 - scores[0] } else { 0.0 });
            }
            if self.reading.probabilities {
                let outside = scores.iter().any(|&score| score < 0.0);
                ensure!(!outside, "the output is not from 0 to 1; set probabilities = false");
                scores.iter_mut().for_each(|score| *score = score.ln());
            }
            each(class, Answer::Logits(&scores))?;
        }
        Ok(())
    }

    fn class_of(&self, value: f64, what: &str) -> Result<usize> {
        let classes = self.classes().unwrap_or(1 << 24);
        ensure!(
            value.fract() == 0.0 && (0.0..classes as f64).contains(&value),
            "the {what} holds {value}, which is no class from 0 to {}",
            classes - 1
        );
        Ok(value as usize)
    }
}

/// One element. A language model's logits are too many to convert all at once.
fn element(array: &Array, index: usize) -> f64 {
    let bytes = array.bytes();
    match array.dtype() {
        DType::Bool | DType::U8 => bytes[index].into(),
        DType::I8 => bytes[index].cast_signed().into(),
        DType::I16 => i16::from_le_bytes(bytes.as_chunks().0[index]).into(),
        DType::I32 => i32::from_le_bytes(bytes.as_chunks().0[index]).into(),
        DType::I64 => i64::from_le_bytes(bytes.as_chunks().0[index]) as f64,
        DType::F16 => half::f16::from_le_bytes(bytes.as_chunks().0[index]).into(),
        DType::BF16 => half::bf16::from_le_bytes(bytes.as_chunks().0[index]).into(),
        DType::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]).into(),
        DType::F64 => f64::from_le_bytes(bytes.as_chunks().0[index]),
    }
}
