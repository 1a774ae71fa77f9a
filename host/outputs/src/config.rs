//! `[[metric]]`.

use roundpen_core::config::{Checked, require};
use serde::{Deserialize, Serialize};

/// A metric over a whole evaluation set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetricConfig {
    /// What is computed.
    pub kind: MetricKind,
    /// The `NAME` of `val/NAME`; by default the kind, or `top5` for top-k.
    pub name: Option<String>,
    /// The model's output that is scored; by default `logits`.
    pub output: Option<String>,
    /// The batch's tensor that holds the true classes; by default `y` or `labels`.
    pub target: Option<String>,
    /// Top-k: how many of the highest scores count; by default 5.
    pub k: Option<usize>,
    /// How classes combine; by default `binary` for two classes and `macro` for more.
    pub average: Option<Average>,
    /// The class that a binary metric is about; by default class 1.
    pub positive: Option<Class>,
    /// Whether the output holds probabilities, not logits; by default, whether its name has `prob`.
    pub probabilities: Option<bool>,
    /// Whether each position's output is scored against the next position's target; by default,
    /// only for perplexity, and only if the model's loss shifts them too.
    pub shift: Option<bool>,
    /// The target that is left out; by default -100.
    pub ignore_index: Option<i64>,
}

/// The metrics that there are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum MetricKind {
    #[default]
    Accuracy,
    TopK,
    Precision,
    Recall,
    F1,
    Auc,
    Perplexity,
    Confusion,
}

/// How the classes' scores become one, under scikit-learn's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Average {
    /// The positive class alone.
    Binary,
    /// The plain mean over classes.
    Macro,
    /// The mean over classes, weighted by their numbers of samples.
    Weighted,
}

/// One class.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "this is no class; write its number, or its name in quotes")]
#[allow(missing_docs)]
pub enum Class {
    Number(usize),
    Name(String),
}

impl MetricConfig {
    /// The `NAME` of `val/NAME`.
    pub fn name(&self) -> String {
        let default = match self.kind {
            MetricKind::Accuracy => "accuracy",
            MetricKind::TopK => &format!("top{}", self.k()),
            MetricKind::Precision => "precision",
            MetricKind::Recall => "recall",
            MetricKind::F1 => "f1",
            MetricKind::Auc => "auc",
            MetricKind::Perplexity => "perplexity",
            MetricKind::Confusion => "confusion",
        };
        self.name.as_deref().unwrap_or(default).to_owned()
    }

    /// How many of the highest scores count in top-k.
    pub fn k(&self) -> usize {
        self.k.unwrap_or(5)
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        use MetricKind::{Auc, F1, Precision, Recall, TopK};
        let name = self.name();
        require(!name.is_empty(), "name", "is empty; give a name or remove it")?;
        require(name != "loss", "name", "is taken by the model's loss; choose another")?;
        require(self.k.is_none() || self.kind == TopK, "k", "is for kind = \"top-k\" alone")?;
        require(self.k() > 0, "k", "is 0; give 1 or more")?;
        let by_class = matches!(self.kind, Precision | Recall | F1 | Auc);
        let problem = "is for precision, recall, f1 and auc alone";
        require(by_class || self.average.is_none(), "average", problem)?;
        require(by_class || self.positive.is_none(), "positive", problem)?;
        let binary = self.average.is_none_or(|average| average == Average::Binary);
        require(binary || self.positive.is_none(), "positive", "is for average = \"binary\" alone")
    }
}
