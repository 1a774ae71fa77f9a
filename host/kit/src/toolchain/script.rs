//! Builds a Python, JavaScript or TypeScript plugin, with the project's own copy of the SDK.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use roundpen_core::plugin::Kind;
use serde_json::Value;

use super::programs::{find, require_success, run};
use crate::assets;
use crate::project::{Language, declared_kind};

/// The bundler's settings for a copy of the SDK that has none: the host's interfaces are no modules
/// to bundle, and the engine knows today's JavaScript.
const PLAIN_BUNDLE_CONFIG: &str =
    "export default { external: [/^roundpen:/], transform: { target: 'es2022' } };\n";

pub fn build(project: &Path, language: Language, scratch: &Path) -> Result<Vec<u8>> {
    let kind = declared_kind(project, language)?;
    let source = project.join(language.source());
    ensure!(source.is_file(), "{} is missing; it holds the plugin's code", source.display());
    let mut tool = Command::new(find_compiler(language, project)?);
    match language {
        Language::Python => python_arguments(&mut tool, project, kind, scratch)?,
        _ => javascript_arguments(&mut tool, project, &source, kind, scratch)?,
    }
    if language == Language::Ts && project.join("tsconfig.json").is_file() {
        let tsc = find("tsc", Some(project.join("node_modules/.bin")));
        let tsc =
            tsc.context("TypeScript plugins need tsc. Run `npm install` in the plugin's folder")?;
        run_tidily(Command::new(tsc).arg("--noEmit").current_dir(project))?;
    }
    let component = scratch.join("component.wasm");
    run_tidily(tool.arg(&component).current_dir(project))?;
    fs::read(&component).context("the toolchain left no component")
}

/// Runs a tool, and shows what it printed about the plugin.
fn run_tidily(command: &mut Command) -> Result<()> {
    let answer = run(command.stderr(Stdio::piped()))?;
    let stdout = if answer.status.success() { &[] } else { answer.stdout.as_slice() };
    let text = String::from_utf8_lossy(&[stdout, &answer.stderr].concat()).into_owned();
    for line in text.lines().filter(|line| !line.is_empty() && !is_about_the_tool(line)) {
        eprintln!("{line}");
    }
    require_success(command, &answer)
}

/// Whether a line is of jco's own stack, or about its copy of the WIT.
fn is_about_the_tool(line: &str) -> bool {
    let is_frame = line.starts_with("    at ") && line.contains("file://");
    is_frame || line.contains("Jco added") || ["  errors: [Getter/Setter]", "}"].contains(&line)
}

/// All but the output's path, which comes last.
fn python_arguments(tool: &mut Command, project: &Path, kind: Kind, scratch: &Path) -> Result<()> {
    let folder = Language::Python.sdk_folder();
    let mut sdk = project.join(folder);
    // A project without its own copy of the SDK gets this binary's.
    if !sdk.is_dir() {
        sdk = scratch.join(folder);
        assets::unpack_sdk(Language::Python, &sdk)?;
    }
    // The SDK comes first, to prepare the standard library for what the plugin imports.
    let entry = format!(
        "import sys\nsys.dont_write_bytecode = True\n\
         import {folder}\nimport plugin\nfrom {folder}._{kind}_world import *\n"
    );
    assets::write(&scratch.join("roundpen_entry.py"), &entry)?;
    if project.join(".venv").is_dir() {
        tool.env("VIRTUAL_ENV", project.join(".venv"));
    }
    // The tool's own stack would bury the plugin's traceback.
    tool.env("RUST_BACKTRACE", "0");
    tool.arg("--quiet").arg("--wit-path").arg(sdk.join("wit")).arg("--world").arg(kind.to_string());
    tool.args(["componentize", "roundpen_entry"]);
    tool.arg("--python-path").arg(project).arg("--python-path").arg(scratch).arg("--output");
    Ok(())
}

/// All but the output's path, which comes last.
fn javascript_arguments(
    tool: &mut Command,
    project: &Path,
    source: &Path,
    kind: Kind,
    scratch: &Path,
) -> Result<()> {
    let sdk = project.join(Language::Js.sdk_folder());
    ensure!(sdk.is_dir(), "{} is missing; `roundpen plugin update` writes it", sdk.display());
    let sdk = sdk.canonicalize()?;
    let quoted = |path: &Path| Value::from(path.to_string_lossy());
    let (mut entry, mut config) = (String::new(), PLAIN_BUNDLE_CONFIG.to_owned());
    if sdk.join("build/config.js").is_file() {
        entry += &format!("import {};\n", quoted(&sdk.join("runtime/globals.js")));
        if kind != Kind::Scheduler {
            entry += &format!("import {};\n", quoted(&sdk.join("runtime/globals-http.js")));
        }
        config = format!(
            "import {{ createRequire }} from 'node:module';\n\
             const {{ configFor }} = createRequire(import.meta.url)({});\n\
             export default configFor({}, '{kind}');\n",
            quoted(&sdk.join("build/config.js")),
            quoted(project),
        );
    }
    entry += &format!(
        "import Plugin from {};\nimport {{ exportsOf }} from {};\n\
         const made = exportsOf(Plugin);\n\
         export const lifecycle = made.lifecycle;\nexport const {kind}Api = made.api;\n",
        quoted(source),
        quoted(&sdk.join(format!("{kind}.js"))),
    );
    assets::write(&scratch.join("entry.js"), &entry)?;
    assets::write(&scratch.join("bundle.mjs"), &config)?;
    // jco writes into the WIT whatever Node.js's modules would need, so it gets a copy.
    for file in fs::read_dir(sdk.join("wit")).context("the SDK's copy has no WIT")? {
        let file = file?;
        if file.path().is_file() {
            assets::write(&scratch.join("wit").join(file.file_name()), fs::read(file.path())?)?;
        }
    }
    tool.arg("componentize").arg(scratch.join("entry.js")).arg("--bundle");
    tool.arg("--bundle-config").arg(scratch.join("bundle.mjs"));
    tool.arg("--wit").arg(scratch.join("wit")).arg("--world-name").arg(kind.to_string());
    // The SDK's `fetch` uses the contract's `http`, whose errors have words.
    tool.args(["--disable", "http", "--disable", "fetch-event", "--out"]);
    Ok(())
}

/// The program that builds a plugin in Python, JavaScript or TypeScript.
pub fn find_compiler(language: Language, folder: &Path) -> Result<PathBuf> {
    match language {
        Language::Python => find("componentize-py", Some(folder.join(".venv/bin"))).context(
            "Python plugins need componentize-py. Install it with `pip install componentize-py`",
        ),
        _ => {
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
