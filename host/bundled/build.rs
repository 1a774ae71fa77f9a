//! Builds each crate in `plugins/{trackers,hooks,schedulers}` into a component, to be embedded.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use wit_component::ComponentEncoder;

const TARGET: &str = "wasm32-unknown-unknown";
const KINDS: [&str; 3] = ["trackers", "hooks", "schedulers"];

fn main() -> Result<()> {
    let root = path_in("CARGO_MANIFEST_DIR")?.join("../..").canonicalize()?;
    let plugins = root.join("plugins");
    let out = path_in("OUT_DIR")?;

    // Not all of `plugins/`, which may hold a target folder.
    let sources = ["Cargo.toml", "Cargo.lock", "sdk", "support", "../wit"].iter().chain(&KINDS);
    for source in sources.map(|name| plugins.join(name)).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", source.display());
    }

    let names = plugin_names(&plugins)?;
    // `OUT_DIR` is TARGET/PROFILE/build/PACKAGE/out. Beside the profiles, builds and lints share
    // the plugins, and the nested cargo does not wait for the lock of the outer one.
    let target_folder = out.ancestors().nth(4).unwrap_or(&out).join("plugins");
    if !names.is_empty() {
        require_wasm_target()?;
        build(&plugins, &names, &target_folder)?;
    }

    let mut table = String::from("&[\n");
    for name in &names {
        let module = format!("{TARGET}/release/roundpen_{}.wasm", name.replace('-', "_"));
        let component = out.join(format!("{name}.wasm"));
        wrap(&target_folder.join(module), &component)
            .with_context(|| format!("cannot make a component of the plugin {name}"))?;
        writeln!(table, "    ({name:?}, include_bytes!({component:?})),")?;
    }
    Ok(fs::write(out.join("all.rs"), table + "]\n")?)
}

fn path_in(variable: &str) -> Result<PathBuf> {
    env::var_os(variable).map(PathBuf::from).with_context(|| format!("cargo set no {variable}"))
}

fn plugin_names(plugins: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for folder in KINDS.map(|kind| plugins.join(kind)).iter().filter(|folder| folder.is_dir()) {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.path().join("Cargo.toml").is_file() {
                names.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
    }
    names.sort();
    Ok(names)
}

fn require_wasm_target() -> Result<()> {
    let answer = Command::new(path_in("RUSTC")?)
        .args(["--print", "target-libdir", "--target", TARGET])
        .output()
        .context("cannot run rustc")?;
    ensure!(
        Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir(),
        "the bundled plugins need Rust's {TARGET} target, which is not installed. Run \
         `rustup target add {TARGET}`, or with conda install rust-std-{TARGET}"
    );
    Ok(())
}

fn build(plugins: &Path, names: &[String], target_folder: &Path) -> Result<()> {
    let mut cargo = Command::new(path_in("CARGO")?);
    cargo.current_dir(plugins).args(["build", "--release", "--target", TARGET]);
    cargo.arg("--target-dir").arg(target_folder);
    cargo.args(names.iter().map(|name| format!("--package=roundpen-{name}")));
    for (variable, _) in env::vars_os() {
        if variable.to_str().is_some_and(describes_the_outer_build) {
            cargo.env_remove(variable);
        }
    }
    let answer = cargo.output().context("cannot run cargo")?;
    ensure!(
        answer.status.success(),
        "cannot build the bundled plugins:\n{}",
        String::from_utf8_lossy(&answer.stderr)
    );
    Ok(())
}

/// Whether a variable holds flags for the host's code, or makes the build a lint. What says where
/// crates come from, how many jobs may run, and how to link a macro must stay.
fn describes_the_outer_build(variable: &str) -> bool {
    const STAYS: [&str; 5] = ["HOME", "MAKEFLAGS", "NET_", "HTTP_", "REGISTR"];
    const GOES: [&str; 7] =
        ["RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CC", "CXX", "AR", "CFLAGS", "CXXFLAGS"];
    match variable.strip_prefix("CARGO_") {
        Some(rest) => {
            !STAYS.iter().any(|kept| rest.starts_with(kept)) && !rest.ends_with("_LINKER")
        }
        None => GOES.contains(&variable) || variable.starts_with("CLIPPY_"),
    }
}

fn wrap(module: &Path, component: &Path) -> Result<()> {
    let module = fs::read(module).with_context(|| format!("cannot read {}", module.display()))?;
    let encoded = ComponentEncoder::default().validate(true).module(&module)?.encode()?;
    Ok(fs::write(component, encoded)?)
}
