//! The `csv` and `parquet` sources.

use roundpen_core::config::{Checked, require};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::files::Files;

/// What the labels of a table or a text file are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    /// Classes, as `int64`.
    Classification,
    /// Quantities, as `float32`.
    Regression,
    /// Text alone: the tokens themselves, packed into blocks.
    LanguageModel,
}

/// A table with one column to predict. Validation and test sets take their columns and
/// classes from the training set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableConfig {
    /// The file, or its shards.
    pub file: Files,
    /// The column that gives `y`.
    pub target: Option<String>,
    /// The columns that give `x`, in order; by default all others.
    pub features: Option<Vec<String>>,
    /// Columns left out of `x`, such as an id.
    pub ignore: Option<Vec<String>>,
    /// Columns of `x` that hold categories. Each gives one value for each of its categories.
    pub categorical: Option<Vec<String>>,
    /// What replaces a missing number; by default a missing number is an error.
    pub missing: Option<Missing>,
    /// What the target is; by default its values decide.
    pub task: Option<Task>,
    /// The name of each class, by number; by default the training set's labels, sorted.
    pub classes: Option<Vec<String>>,
    /// What separates cells; by default detected.
    pub delimiter: Option<char>,
    /// Whether quotes enclose cells; by default detected.
    pub quoting: Option<bool>,
    /// The decimal mark; by default detected.
    pub decimal: Option<char>,
    /// The file's encoding; by default detected.
    pub encoding: Option<String>,
}

/// What replaces a table's missing numbers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    /// The mean of the column in the training set.
    Mean,
    /// Its median.
    Median,
    /// This number.
    #[serde(untagged)]
    Constant(f64),
}

impl<'de> Deserialize<'de> for Missing {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(name) if name == "mean" => Ok(Self::Mean),
            toml::Value::String(name) if name == "median" => Ok(Self::Median),
            toml::Value::Integer(whole) => Ok(Self::Constant(whole as f64)),
            toml::Value::Float(number) if (number as f32).is_finite() => Ok(Self::Constant(number)),
            value => Err(D::Error::custom(format!(
                "{value} cannot fill a cell; write \"mean\", \"median\" or a number"
            ))),
        }
    }
}

impl TableConfig {
    pub(super) fn check(&self) -> Checked {
        let problem = "is for text; a table takes \"classification\" or \"regression\"";
        require(self.task != Some(Task::LanguageModel), "task", problem)?;
        let both = self.features.is_some() && self.ignore.is_some();
        require(!both, "ignore", "has no effect beside features; keep one")?;
        check_classes(self.classes.as_deref(), self.task)?;
        check_separators(self.delimiter, self.decimal)
    }
}

pub(super) fn check_classes(classes: Option<&[String]>, task: Option<Task>) -> Checked {
    let Some(classes) = classes else { return Ok(()) };
    let classifies = task.is_none_or(|task| task == Task::Classification);
    require(classifies, "classes", "is for task = \"classification\"; remove one of them")?;
    require(!classes.is_empty(), "classes", "is empty; list the classes or remove it")?;
    let mut seen = std::collections::BTreeSet::new();
    classes.iter().try_for_each(|name| {
        require(seen.insert(name), "classes", format!("lists \"{name}\" twice; remove one"))
    })
}

pub(super) fn check_separators(delimiter: Option<char>, decimal: Option<char>) -> Checked {
    let usable = |mark: char| mark == '\t' || (mark.is_ascii_punctuation() && mark != '"');
    let problem = "must be a tab or a punctuation mark, such as \",\" or \";\"";
    require(delimiter.is_none_or(usable), "delimiter", problem)?;
    require(matches!(decimal, None | Some('.' | ',')), "decimal", "must be \".\" or \",\"")
}
