//! A Python function that makes a model or a dataset.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::mistake::{Checked, require};

/// The keyword arguments of a [`Factory`].
pub type Arguments = serde_json::Map<String, serde_json::Value>;

/// `net.py:make_model`, or `package.module:make_model`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Factory {
    module: PathBuf,
    function: String,
}

impl Factory {
    /// Its file, unless Python is to find the module.
    pub fn file(&mut self) -> Option<&mut PathBuf> {
        self.module
            .extension()
            .is_some_and(|extension| extension == "py")
            .then_some(&mut self.module)
    }

    /// Refuses `args` in a table without `python`.
    pub fn check(python: Option<&Self>, args: Option<&Arguments>) -> Checked {
        require(python.is_some() || args.is_none(), "args", "has no effect without python")
    }
}

impl TryFrom<String> for Factory {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.rsplit_once(':') {
            Some((module, function)) if !module.is_empty() && !function.is_empty() => {
                Ok(Self { module: module.into(), function: function.into() })
            }
            _ => Err(format!("\"{text}\" names no function; write it as \"net.py:make_model\"")),
        }
    }
}

impl fmt::Display for Factory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.module.display(), self.function)
    }
}

impl From<Factory> for String {
    fn from(factory: Factory) -> Self {
        factory.to_string()
    }
}
