//! Embeds what a scaffold carries: the WIT, the three SDKs and the templates.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Each embedded name, and where it lies in the repository.
const SOURCES: &[(&str, &str)] = &[
    ("wit", "wit"),
    ("sdk/rust/Cargo.toml", "plugins/sdk/Cargo.toml"),
    ("sdk/rust/src", "plugins/sdk/src"),
    ("sdk/python", "plugins/sdk-python/roundpen_sdk"),
    ("sdk/js", "plugins/sdk-js"),
    ("Cargo.lock", "plugins/Cargo.lock"),
    ("templates", "host/kit/templates"),
];

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).unwrap_or_default());
    let root = folder("CARGO_MANIFEST_DIR").join("../..").canonicalize()?;
    let mut table = String::from("&[\n");
    for (name, source) in SOURCES {
        println!("cargo::rerun-if-changed={}", root.join(source).display());
        embed(name, &root.join(source), &mut table)?;
    }
    fs::write(folder("OUT_DIR").join("assets.rs"), table + "]\n")
}

fn embed(name: &str, path: &Path, table: &mut String) -> io::Result<()> {
    if !path.is_dir() {
        return writeln!(table, "    ({name:?}, include_str!({path:?})),")
            .map_err(io::Error::other);
    }
    let mut entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let own = entry.file_name().to_string_lossy().into_owned();
        if !own.starts_with('.') && own != "__pycache__" {
            embed(&format!("{name}/{own}"), &entry.path(), table)?;
        }
    }
    Ok(())
}
