//! Reads a run file, and says where its mistakes are.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundpen_core::config::{Mistake, Problem, deserialize};
use roundpen_data::config::matching_files;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::limits::{self, DEEPEST, LARGEST_FILE, shortened};
use super::overrides::{self, Override};
use super::tables::RunConfig;

impl RunConfig {
    /// The settings in `text`, which may leave out the model and the data.
    pub fn parse(text: &str) -> Result<Self> {
        let file = RunFile::of_text(text);
        let mut config = file.settings()?;
        file.find_files(&mut config)?;
        Ok(config)
    }
}

/// A run file's text, and the changes that are made to it.
#[derive(Clone, Debug)]
pub struct RunFile {
    path: PathBuf,
    text: String,
    /// Whether a person wrote the text, so that messages can name its lines.
    has_lines: bool,
    /// Applied in order.
    pub overrides: Vec<Override>,
}

impl RunFile {
    /// A run file that is not on disk. Its paths are relative to the current folder.
    pub fn of_text(text: &str) -> Self {
        Self { path: "run".into(), text: text.into(), has_lines: true, overrides: Vec::new() }
    }

    /// The same for settings that a program has put together.
    pub fn of_table(table: &Table) -> Self {
        Self { has_lines: false, ..Self::of_text(&table.to_string()) }
    }

    /// Reads the text at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the run file {}", path.display()))?;
        ensure!(
            bytes.len() as u64 <= LARGEST_FILE.0,
            "{} is larger than a run file's limit of {LARGEST_FILE}; is it the right file?",
            path.display()
        );
        // TOML is UTF-8, but Windows editors add a byte-order mark or save as UTF-16.
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
        if let Some(at) = text.find('\u{FFFD}').filter(|_| damaged) {
            let line = line_of(&text, at);
            bail!("{}:{line}: this is not UTF-8 text; save the file as UTF-8", path.display());
        }
        Ok(Self { path: path.into(), ..Self::of_text(&text) })
    }

    /// The checked settings. Input files are named as written until [`RunFile::find_files`].
    pub fn settings(&self) -> Result<RunConfig> {
        let parsed = DeTable::parse(&self.text).map(|table| DeValue::Table(table.into_inner()));
        ensure!(
            !parsed.is_ok_and(|root| limits::is_deeper(&root, DEEPEST)),
            "{}: its tables and lists are nested deeper than the limit of {DEEPEST}",
            self.path.display()
        );
        let table: Table = self.text.parse().map_err(|error: toml::de::Error| {
            let line = line_of(&self.text, error.span().map_or(0, |span| span.start));
            let text = self.text.lines().nth(line - 1).unwrap_or_default().trim_ascii();
            let hint = hint_for(text).map(|hint| format!(" ({hint})")).unwrap_or_default();
            let text: String = text.chars().take(120).collect();
            let (path, message) = (self.path.display(), shortened(error.message(), 200));
            anyhow!("{path}:{line}: not valid TOML: {message}{hint}, in: {text}")
        })?;
        let mut root = Value::Table(table);
        for change in &self.overrides {
            change.apply(&mut root)?;
        }
        limits::check(&root, 0).map_err(|mistake| self.explain(&mistake))?;
        stringify_for_json(&mut root, false);
        let mut config = self.deserialize(root).map_err(|mistake| self.explain(&mistake))?;
        config.fill_in(&self.path.file_stem().unwrap_or_default().to_string_lossy());
        config.out = self.folder()?.join(&config.out);
        config.check().map_err(|mistake| self.explain(&mistake))?;
        Ok(config)
    }

    /// Refuses settings that lack a model or a training set.
    pub fn check_inputs(&self, config: &RunConfig) -> Result<()> {
        config.check_inputs().map_err(|mistake| self.explain(&mistake))
    }

    fn folder(&self) -> Result<PathBuf> {
        let folder = self.path.parent().filter(|p| !p.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new("."));
        folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))
    }

    /// Makes every path absolute, and refuses one that does not exist.
    pub fn find_files(&self, config: &mut RunConfig) -> Result<()> {
        config.visit_files(|key, path| {
            let found = self.locate(key, path)?;
            if exists(key, &found) {
                return Ok(found);
            }
            let problem = format!(
                "names {}, which does not exist (paths are relative to the run file)",
                found.display()
            );
            Err(self.explain(&Mistake { key: key.into(), problem }))
        })
    }

    /// Every file and folder that it names as an input, whether it exists or not.
    pub fn inputs(&self) -> Result<Vec<PathBuf>> {
        let mut inputs = Vec::new();
        self.settings()?.visit_files(|key, path| {
            let found = self.locate(key, path)?;
            inputs.extend(matching_files(&found).unwrap_or_default());
            inputs.push(found);
            Ok(path.into())
        })?;
        Ok(inputs)
    }

    fn locate(&self, key: &str, path: &Path) -> Result<PathBuf> {
        let beside = self.folder()?.join(path);
        // A path in `--set` may be relative to the current folder, as a shell completes it.
        let is_completed =
            self.override_of(key).is_some() && !exists(key, &beside) && exists(key, path);
        Ok(if is_completed { std::path::absolute(path)? } else { beside })
    }

    fn deserialize(&self, mut root: Value) -> Result<RunConfig, Mistake> {
        loop {
            let (key, Problem { message, needs_string }) = match deserialize(&root) {
                Ok(config) => return Ok(config),
                Err(error) => error,
            };
            let typed = self.override_of(&key).and_then(Override::bare_text);
            match (overrides::find(&mut root, &key), typed) {
                // A shell takes the quotes off `name="2024"`, so try again with a string.
                (Some(value), Some(typed)) if needs_string && !value.is_str() => {
                    *value = typed.into();
                }
                (Some(Value::Array(_)), _) if key == "data.train" || key == "data.test" => {
                    let problem = format!(
                        "{message}: a run has one [{key}], in single brackets. To join several \
                         files, list them there, as file = [\"a\", \"b\"]"
                    );
                    return Err(Mistake { key, problem });
                }
                _ => return Err(Mistake { key, problem: message }),
            }
        }
    }

    fn override_of(&self, key: &str) -> Option<&Override> {
        self.overrides.iter().rev().find(|change| change.covers(key))
    }

    fn explain(&self, Mistake { key, problem }: &Mistake) -> anyhow::Error {
        let place = match (self.override_of(key), self.line_of_key(key)) {
            (Some(change), _) => format!("{}, with {change}", self.path.display()),
            (None, _) if !self.has_lines => "settings".into(),
            (None, Some(line)) => format!("{}:{line}", self.path.display()),
            (None, None) => self.path.display().to_string(),
        };
        anyhow!("{place}: {} {}", shortened(key, 120), shortened(problem, 1000))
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

/// Whether `path` is there. Where `key` names data files, it may be a pattern that matches some.
fn exists(key: &str, path: &Path) -> bool {
    let takes_shards =
        key.starts_with("data.") && !key.ends_with(".folder") && !key.ends_with(".tokenizer");
    // A pattern that cannot be expanded is reported when the data is opened.
    path.exists() || takes_shards && !matching_files(path).is_ok_and(|files| files.is_empty())
}

fn line_of(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// A hint for invalid TOML whose cause is hard to see, as in text pasted from a web page.
fn hint_for(line: &str) -> Option<&'static str> {
    let is_odd_space =
        |c: char| !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200B}' | '\u{FEFF}');
    if line.contains(is_odd_space) {
        Some("the line has a no-break or invisible space; type it again")
    } else if line.contains(['“', '”', '„', '‘', '’']) {
        Some("the line has curly quotes; type straight ones")
    } else {
        line.contains('\\').then_some("write a path with / between its folders")
    }
}

/// A plugin's `config` travels as JSON, which has neither dates nor non-finite numbers.
fn stringify_for_json(value: &mut Value, in_config: bool) {
    match value {
        Value::Table(table) => {
            for (key, inner) in table.iter_mut() {
                stringify_for_json(inner, in_config || key == "config");
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|v| stringify_for_json(v, in_config)),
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
            ("seed = -1", "run:1: seed is integer -1; give a whole number, 0 or more"),
            ("trainer = 3", "run:1: trainer is integer 3; give a table"),
            ("tracker = \"csv\"", "run:1: tracker is string \"csv\"; give a list"),
            ("[[data.train]]\nfile = \"a\"", "run:1: data.train is a list; give a table"),
            (
                "[[data.test]]\n[[data.test]]",
                "run:1: data.test is a list; give a table, in { }: a run has one",
            ),
            ("[data.val]\ncsv = {}", "run:2: data.val.0.csv needs the key file"),
            ("[optimizer]\nbetas = [0.9]", "run:2: optimizer.0.betas is a list; give a list of 2"),
            ("name = digits", "run:1: not valid TOML"),
        ] {
            let message = RunConfig::parse(text).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn slips_that_are_hard_to_see_are_named() {
        for (text, expected) in [
            ("seed =\u{A0}1", "no-break"),
            ("\u{A0}\u{A0}seed = 1", "no-break"),
            ("name = “digits”", "curly quotes"),
            (r#"out = "runs\digits""#, "with / between"),
        ] {
            let message = RunConfig::parse(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_bare_number_is_text_where_text_is_needed() {
        let mut file = RunFile::of_text("");
        file.overrides = ["name=1e-3", "out=2024", "seed=7"].map(|set| set.parse().unwrap()).into();
        let config = file.settings().unwrap();
        assert_eq!((config.name.as_str(), config.seed), ("1e-3", 7));
        assert!(config.out.ends_with("2024"));
    }

    #[test]
    fn a_bare_number_is_text_in_a_table_that_stands_for_a_list() {
        let mut file = RunFile::of_text("[tracker]\nuse = \"csv\"");
        file.overrides = vec!["tracker.name=7".parse().unwrap()];
        assert_eq!(file.settings().unwrap().tracker[0].name, "7");
    }

    #[test]
    fn one_table_stands_for_a_list() {
        let [plain, list] = ["[tracker]\nuse = \"csv\"", "[[tracker]]\nuse = \"csv\""];
        assert_eq!(RunConfig::parse(plain).unwrap(), RunConfig::parse(list).unwrap());
    }
}
