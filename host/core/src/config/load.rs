//! Reads a run file, and says where its mistakes are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::overrides::{self, Override};
use super::{Mistake, RunConfig};
use crate::suggest;

impl RunConfig {
    /// Reads and checks the run file at `path`, with `overrides` applied in order.
    pub fn load(path: &Path, overrides: &[Override]) -> Result<Self> {
        let file = RunFile::read(path, overrides)?;
        let mut config = file.settings()?;
        config.check_inputs().map_err(|mistake| file.explain(&mistake))?;
        file.find_files(&mut config)?;
        Ok(config)
    }

    /// Reads the `run.toml` of a run folder, whose files need not exist any more.
    pub fn load_saved(path: &Path) -> Result<Self> {
        RunFile::read(path, &[])?.settings()
    }

    /// Reads settings for a program that brings its own model and data. Paths are relative to the
    /// current folder.
    pub fn parse(text: &str) -> Result<Self> {
        let file = RunFile { path: Path::new("run"), text: text.into(), overrides: &[] };
        let mut config = file.settings()?;
        file.find_files(&mut config)?;
        Ok(config)
    }
}

struct RunFile<'a> {
    path: &'a Path,
    text: String,
    overrides: &'a [Override],
}

impl<'a> RunFile<'a> {
    fn read(path: &'a Path, overrides: &'a [Override]) -> Result<Self> {
        let bytes = std::fs::read(path)
            .with_context(|| format!("cannot read the run file {}", path.display()))?;
        // TOML is UTF-8, but Windows editors add a byte-order mark or save as UTF-16.
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
        if let Some(at) = text.find('\u{FFFD}').filter(|_| damaged) {
            let line = line_of(&text, at);
            bail!("{}:{line}: this is not UTF-8 text; save the file as UTF-8", path.display());
        }
        Ok(Self { path, text: text.into_owned(), overrides })
    }

    fn settings(&self) -> Result<RunConfig> {
        let table: Table = self.text.parse().map_err(|error: toml::de::Error| {
            let line = line_of(&self.text, error.span().map_or(0, |span| span.start));
            let text = self.text.lines().nth(line - 1).unwrap_or_default().trim();
            let text: String = text.chars().take(120).collect();
            anyhow!(
                "{}:{line}: not valid TOML: {}, in: {text}",
                self.path.display(),
                error.message()
            )
        })?;
        let mut root = Value::Table(table);
        for change in self.overrides {
            change.apply(&mut root)?;
        }
        spell_out_for_plugins(&mut root, false);
        let mut config = deserialize(root).map_err(|mistake| self.explain(&mistake))?;
        config.fill_in(&self.path.file_stem().unwrap_or_default().to_string_lossy());
        config.out = self.folder()?.join(&config.out);
        config.check().map_err(|mistake| self.explain(&mistake))?;
        Ok(config)
    }

    fn folder(&self) -> Result<PathBuf> {
        let folder = self.path.parent().filter(|p| !p.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new("."));
        folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))
    }

    /// Makes every path absolute, and refuses one that leads nowhere.
    fn find_files(&self, config: &mut RunConfig) -> Result<()> {
        let folder = self.folder()?;
        config.visit_files(|key, path| {
            let beside = folder.join(path);
            if beside.exists() {
                return Ok(beside);
            }
            // A shell completes paths from the current folder.
            if self.override_of(key).is_some() && path.exists() {
                return Ok(std::path::absolute(path)?);
            }
            let problem = format!(
                "names {}, which does not exist (paths are relative to the run file)",
                beside.display()
            );
            Err(self.explain(&Mistake { key: key.into(), problem }))
        })
    }

    fn override_of(&self, key: &str) -> Option<&Override> {
        self.overrides.iter().rev().find(|change| change.covers(key))
    }

    fn explain(&self, Mistake { key, problem }: &Mistake) -> anyhow::Error {
        let place = match (self.override_of(key), self.line_of_key(key)) {
            (Some(change), _) => format!("{}, with {change}", self.path.display()),
            (None, Some(line)) => format!("{}:{line}", self.path.display()),
            (None, None) => self.path.display().to_string(),
        };
        anyhow!("{place}: {key} {problem}")
    }

    /// The line of `key`, or of the nearest table around it.
    fn line_of_key(&self, key: &str) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(&self.text).ok()?.into_inner());
        let (mut value, mut start) = (&root, None);
        for part in key.split('.') {
            let inner = match (value, part.parse::<usize>()) {
                (DeValue::Array(_), Ok(index)) => value.get(index),
                (DeValue::Table(_), Ok(0)) => continue,
                _ => value.get(part),
            };
            let Some(inner) = inner else { break };
            (value, start) = (inner.get_ref(), Some(inner.span().start));
        }
        start.map(|at| line_of(&self.text, at))
    }
}

fn line_of(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

fn deserialize(mut root: Value) -> Result<RunConfig, Mistake> {
    loop {
        let error = match serde_path_to_error::deserialize(root.clone()) {
            Ok(config) => return Ok(config),
            Err(error) => error,
        };
        let parts = error.path().iter().map(|segment| match segment {
            Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        });
        let key = parts.collect::<Vec<_>>().join(".");
        let message = error.inner().message();
        // Wherever a list of tables may stand, one plain table may too.
        match overrides::find(&mut root, &key) {
            Some(table @ Value::Table(_)) if message.ends_with("map, expected a sequence") => {
                *table = Value::Array(vec![table.clone()]);
            }
            _ => return Err(Mistake { key, problem: reword(message) }),
        }
    }
}

/// Puts one of serde's messages in the user's terms.
fn reword(message: &str) -> String {
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    if let Some((name, known)) = quoted.split_first() {
        let hint = suggest::hint(name, known.iter().copied());
        if message.starts_with("unknown field") {
            return format!("is an unknown key; {hint}");
        } else if message.starts_with("unknown variant") {
            return format!("cannot be \"{name}\"; {hint}");
        } else if message.starts_with("missing field") {
            return format!("needs the key {name}");
        }
    }
    let Some((found, expected)) = message.split_once(", expected ") else {
        return format!("is wrong: {message}");
    };
    let found = found.split_once(": ").map_or(found, |(_, value)| value).replace('`', "");
    let found = match found.as_str() {
        "map" => "a table",
        "sequence" => "a list",
        other => other,
    };
    let expected = match expected {
        "u8" | "u16" | "u32" | "u64" | "usize" => "a whole number, 0 or more",
        "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list, in [ ]",
        "path string" | "string only" | "string or table" => "a string, in quotes",
        other if other.starts_with("struct") || other == "a map" => "a table, in { }",
        other => other,
    };
    format!("is {found}; give {expected}")
}

/// A plugin's `config` travels as JSON, which has neither dates nor non-finite numbers.
fn spell_out_for_plugins(value: &mut Value, in_config: bool) {
    match value {
        Value::Table(table) => {
            for (key, inner) in table.iter_mut() {
                spell_out_for_plugins(inner, in_config || key == "config");
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|v| spell_out_for_plugins(v, in_config)),
        Value::Datetime(date) => *value = date.to_string().into(),
        Value::Float(x) if in_config && !x.is_finite() => {
            *value = x.to_string().replace("inf", "Infinity").into();
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_name_line_key_and_fix() {
        for (text, expected) in [
            (
                "[trainer]\nmax_epoch = 3",
                "run:2: trainer.max_epoch is an unknown key; did you mean \"max_epochs\"?",
            ),
            (
                "\n[trainer]\nmax_steps = -2",
                "run:3: trainer.max_steps is -2; give 0 or more, or -1",
            ),
            ("seed = \"a\"", "run:1: seed is string \"a\"; give a whole number"),
            (
                "[optimizer]\nkind = \"adamW\"",
                "run:2: optimizer.0.kind cannot be \"adamW\"; did you mean \"adamw\"?",
            ),
            ("[[hook]]\nuse = \"a\"\n[[hook]]\nuse = \"a\"", "run:3: hook.1.name \"a\" is taken"),
            (
                "[trainer]\nmax_time = \"soon\"",
                "run:2: trainer.max_time is wrong: \"soon\" is no duration",
            ),
            ("name = digits", "run:1: not valid TOML"),
        ] {
            let message = RunConfig::parse(text).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn one_table_stands_for_a_list() {
        let [plain, list] = ["[tracker]\nuse = \"csv\"", "[[tracker]]\nuse = \"csv\""];
        assert_eq!(RunConfig::parse(plain).unwrap(), RunConfig::parse(list).unwrap());
    }
}
