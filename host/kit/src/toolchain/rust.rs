//! Builds a Rust plugin with cargo.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wit_component::ComponentEncoder;

use super::programs::{BuildFailed, find, require_success, run};
use super::std_io;
use crate::project::{Language, declared_target};

/// The default target, for which `std` does no I/O.
const BARE: &str = "wasm32-unknown-unknown";
const WASI: &str = "wasm32-wasip2";

/// Finds cargo, and checks that it has the project's target.
pub fn find_cargo(project: &Path) -> Result<PathBuf> {
    let target = declared_target(project).unwrap_or(BARE.into());
    ensure!(
        [BARE, WASI].contains(&target.as_str()),
        "Cargo.toml names the target \"{target}\"; a plugin's is \"{BARE}\" or \"{WASI}\""
    );
    let missing = "Rust plugins need cargo. Install it with \
        `curl --proto '=https' -sSf https://sh.rustup.rs | sh`";
    let cargo = find("cargo", None).context(missing)?;
    let libraries = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--print", "target-libdir", "--target", &target])
        .current_dir(project)
        .output()
        .context(missing)?;
    let conda =
        if target == BARE { format!(", or with conda's rust-std-{BARE}") } else { "".into() };
    ensure!(
        Path::new(String::from_utf8_lossy(&libraries.stdout).trim()).is_dir(),
        "Rust plugins need the {target} target. Install it with `rustup target add {target}`{conda}"
    );
    Ok(cargo)
}

pub fn build(project: &Path) -> Result<Vec<u8>> {
    let declared = declared_target(project);
    let target = declared.as_deref().unwrap_or(BARE);
    let mut cargo = Command::new(find_cargo(project)?);
    cargo.args(["build", "--release", "--lib", "--target", target]);
    cargo.arg("--message-format=json-render-diagnostics");
    let answer = run(cargo.current_dir(project).stderr(Stdio::inherit()))?;
    require_success(&cargo, &answer)?;
    let manifest = project.join("Cargo.toml");
    let module = String::from_utf8_lossy(&answer.stdout)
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
    if target == BARE {
        let uses = uses_of_std_io(project, Path::new(&module));
        match declared {
            _ if uses.is_empty() => {}
            // A manifest without a target is from a version that let such code build.
            None => eprintln!("warning: {uses}"),
            Some(_) => Err(BuildFailed(uses))?,
        }
    }
    let module = fs::read(&module).with_context(|| format!("cannot read {module}"))?;
    const EXPORT: &[u8] = b"roundpen:plugin/";
    ensure!(
        module.windows(EXPORT.len()).any(|window| window == EXPORT),
        "{} exports no plugin; end src/lib.rs with export_tracker!, export_hook! or export_scheduler!",
        project.display()
    );
    if target == WASI {
        // Its linker has made a component already.
        return Ok(module);
    }
    let component =
        ComponentEncoder::default().validate(true).module(&module).and_then(|mut e| e.encode());
    component.context("cannot make a component of the module; does a dependency need wasm-bindgen?")
}

/// Says where the project's own files that went into `module` use I/O that cannot work, if they do.
fn uses_of_std_io(project: &Path, module: &Path) -> String {
    // Cargo lists the sources in a Makefile's syntax.
    let sources = fs::read_to_string(module.with_extension("d")).unwrap_or_default();
    let sources = sources.replace("\\ ", "\0");
    let mut lines = String::new();
    for file in sources.split_whitespace().map(|file| PathBuf::from(file.replace('\0', " "))) {
        let Ok(own) = file.strip_prefix(project) else { continue };
        let is_foreign = own.starts_with(Language::Rust.sdk_folder()) || own.ends_with("build.rs");
        if own.extension().is_some_and(|extension| extension == "rs") && !is_foreign {
            for found in std_io::find(&fs::read_to_string(&file).unwrap_or_default()) {
                let std_io::Finding { line, code, advice } = found;
                lines += &format!("  {}:{line}: {code} {advice}\n", own.display());
            }
        }
    }
    if lines.is_empty() {
        return lines;
    }
    format!(
        "std does no I/O on {BARE}:\n{lines}For std's own files, clock, variables and printing, set \
         target = \"{WASI}\" under [package.metadata.roundpen] in Cargo.toml"
    )
}
