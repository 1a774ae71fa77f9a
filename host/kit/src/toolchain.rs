//! `plugin build`: runs a language's toolchain, and leaves a component.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use roundpen_core::storage;
use serde_json::Value;
use wit_component::ComponentEncoder;

use crate::assets;
use crate::project::{Language, declared_kind};

const RUST_TARGET: &str = "wasm32-unknown-unknown";
/// The host's interfaces are no modules to bundle, and the engine knows today's JavaScript.
const BUNDLE_CONFIG: &str =
    "export default { external: [/^roundpen:/], transform: { target: 'es2022' } };\n";

/// The toolchain ran and refused the source; its own messages have gone to standard error.
#[derive(Debug)]
pub struct BuildFailed(String);

impl fmt::Display for BuildFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} could not build the plugin; its messages are above", self.0)
    }
}

impl std::error::Error for BuildFailed {}

/// Builds the plugin in `folder` into `output`, by default `FOLDER/NAME.wasm` after the folder's
/// name, and gives that path. The file appears whole or not at all.
pub fn build(folder: &Path, output: Option<&Path>) -> Result<PathBuf> {
    let language = Language::of_project(folder)?;
    let project = folder.canonicalize()?;
    let name = project.file_name().unwrap_or_default().to_string_lossy();
    let output = output.map_or_else(|| folder.join(format!("{name}.wasm")), Path::to_owned);
    ensure!(!output.is_dir(), "{} is a folder; name a file, such as {name}.wasm", output.display());
    let component = match language {
        Language::Rust => build_rust(&project)?,
        Language::Python | Language::Js => build_script(&project, language)?,
    };
    let component = crate::version::stamped(component, &project, language)?;
    let made = output.parent().map_or(Ok(()), fs::create_dir_all);
    made.with_context(|| format!("cannot write {}", output.display()))?;
    storage::replace(&output, &component)?;
    Ok(output)
}

/// The program that builds plugins in `language`, looked for in the project's `folder` and then on
/// `PATH`. The error gives the command that installs what is missing.
pub fn find_toolchain(language: Language, folder: &Path) -> Result<PathBuf> {
    match language {
        Language::Rust => {
            let missing = "Rust plugins need cargo. Install it with \
                `curl --proto '=https' -sSf https://sh.rustup.rs | sh`";
            let cargo = find("cargo", None).context(missing)?;
            let libraries = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
                .args(["--print", "target-libdir", "--target", RUST_TARGET])
                .current_dir(folder)
                .output()
                .context(missing)?;
            ensure!(
                Path::new(String::from_utf8_lossy(&libraries.stdout).trim()).is_dir(),
                "Rust plugins need the {RUST_TARGET} target. Install it with \
                 `rustup target add {RUST_TARGET}`, or with conda's rust-std-{RUST_TARGET}"
            );
            Ok(cargo)
        }
        Language::Python => find("componentize-py", Some(folder.join(".venv/bin"))).context(
            "Python plugins need componentize-py. Install it with `pip install componentize-py`",
        ),
        Language::Js => {
            find("node", None).context(
                "JavaScript plugins need Node.js 22 or later and jco. Install the first with \
                 `conda install -c conda-forge nodejs`, then run `npm install` in the plugin's folder",
            )?;
            find("jco", Some(folder.join("node_modules/.bin"))).context(
                "JavaScript plugins need jco. Run `npm install` in the plugin's folder, or \
                 `npm install -g @bytecodealliance/jco`",
            )
        }
    }
}

fn find(program: &str, first: Option<PathBuf>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = first.into_iter().chain(std::env::split_paths(&path));
    let found = folders.map(|folder| folder.join(program)).find(|file| file.is_file())?;
    std::path::absolute(found).ok()
}

/// Runs a tool, whose errors go to the terminal, and gives its standard output.
fn run(command: &mut Command) -> Result<Vec<u8>> {
    let tool = Path::new(command.get_program()).file_name().unwrap_or_default();
    let tool = tool.to_string_lossy().into_owned();
    let answer = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let answer = answer.with_context(|| format!("cannot run {tool}"))?;
    ensure!(answer.status.success(), BuildFailed(tool));
    Ok(answer.stdout)
}

fn build_rust(project: &Path) -> Result<Vec<u8>> {
    let messages = run(Command::new(find_toolchain(Language::Rust, project)?)
        .args(["build", "--release", "--lib", "--target", RUST_TARGET])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(project))?;
    let manifest = project.join("Cargo.toml");
    let module = String::from_utf8_lossy(&messages)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| {
            let path =
                message["manifest_path"].as_str().and_then(|path| fs::canonicalize(path).ok());
            path.is_some_and(|path| path == manifest)
        })
        .filter_map(|message| {
            serde_json::from_value::<Vec<String>>(message["filenames"].clone()).ok()
        })
        .flatten()
        .find(|file| file.ends_with(".wasm"))
        .with_context(|| {
            format!(
                "{} makes no .wasm file; add [lib] crate-type = [\"cdylib\"]",
                manifest.display()
            )
        })?;
    let module = fs::read(&module).with_context(|| format!("cannot read {module}"))?;
    const EXPORT: &[u8] = b"roundpen:plugin/";
    ensure!(
        module.windows(EXPORT.len()).any(|window| window == EXPORT),
        "{} exports no plugin; end src/lib.rs with export_tracker!, export_hook! or export_scheduler!",
        project.display()
    );
    let component =
        ComponentEncoder::default().validate(true).module(&module).and_then(|mut e| e.encode());
    component.context("cannot make a component of the module; does a dependency need wasm-bindgen?")
}

fn build_script(project: &Path, language: Language) -> Result<Vec<u8>> {
    let kind = declared_kind(project, language)?.to_string();
    let source = project.join(language.source());
    ensure!(source.is_file(), "{} is missing; it holds the plugin's code", source.display());
    let mut tool = Command::new(find_toolchain(language, project)?);
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let (scratch, mut sdk) = (scratch.path(), project.join(language.sdk_folder()));
    let component = scratch.join("component.wasm");

    if language == Language::Python {
        // A project without its own copy of the SDK gets this binary's.
        if !sdk.is_dir() {
            sdk = scratch.join(language.sdk_folder());
            assets::unpack_sdk(language, &sdk)?;
        }
        let entry = format!("import plugin\nfrom roundpen_sdk._{kind}_world import *\n");
        assets::write(&scratch.join("roundpen_entry.py"), &entry)?;
        tool.arg("--quiet").arg("--wit-path").arg(sdk.join("wit")).args(["--world", &kind]);
        tool.args(["componentize", "roundpen_entry", "--output"]).arg(&component);
        tool.arg("--python-path").arg(project).arg("--python-path").arg(scratch);
        if project.join(".venv").is_dir() {
            tool.env("VIRTUAL_ENV", project.join(".venv"));
        }
    } else {
        ensure!(sdk.is_dir(), "{} is missing; copy it from `roundpen plugin new`", sdk.display());
        let quoted = |path: &Path| Value::from(path.to_string_lossy());
        let entry = format!(
            "import Plugin from {};\nimport {{ exportsOf }} from {};\n\
             const made = exportsOf(Plugin);\n\
             export const lifecycle = made.lifecycle;\nexport const {kind}Api = made.api;\n",
            quoted(&source),
            quoted(&sdk.join(format!("{kind}.js"))),
        );
        assets::write(&scratch.join("entry.js"), &entry)?;
        assets::write(&scratch.join("bundle.mjs"), BUNDLE_CONFIG)?;
        tool.arg("componentize").arg(scratch.join("entry.js")).arg("--bundle");
        tool.arg("--bundle-config").arg(scratch.join("bundle.mjs"));
        tool.arg("--wit").arg(sdk.join("wit")).args(["--world-name", &kind]);
        tool.args(["--disable", "http", "--disable", "fetch-event", "--out"]).arg(&component);
    }
    run(tool.current_dir(project))?;
    fs::read(&component).context("the toolchain left no component")
}
