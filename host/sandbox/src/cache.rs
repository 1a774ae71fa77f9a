//! Compiled code on disk, shared by ranks and runs.
//!
//! An entry is native code that runs unchecked, so the folder must be the user's alone. Each entry
//! ends with its own SHA-256, and a damaged one is compiled again.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use roundpen_core::storage;
use sha2::{Digest, Sha256};
use wasmtime::Engine;
use wasmtime::component::Component;

const DAY: Duration = Duration::from_secs(86_400);
const UNUSED_DAYS: u32 = 30;

pub struct Cache {
    engine: Engine,
    /// `None` where no folder is both writable and private.
    folder: Option<PathBuf>,
}

impl Cache {
    /// The cache in `wanted` or, where that cannot be used, in the folder for temporary files.
    pub fn new(engine: &Engine, wanted: Option<PathBuf>) -> Self {
        Self { engine: engine.clone(), folder: private_folder(wanted) }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The code of the file whose SHA-256 is `sha256`, from the cache or else from `compile`.
    ///
    /// # Safety
    ///
    /// `compile` must give what `Engine::precompile_component` gave.
    pub unsafe fn get(
        &self,
        label: &str,
        sha256: &str,
        compile: impl Fn() -> Result<Vec<u8>>,
    ) -> Result<Component> {
        let compile = || -> Result<(Component, Vec<u8>)> {
            tracing::info!("compiling plugin {label}");
            let code = compile()?;
            // SAFETY: the caller vouches for the code.
            let loaded = unsafe { Component::deserialize(&self.engine, &code) };
            let loaded = loaded.map_err(anyhow::Error::from);
            Ok((loaded.with_context(|| format!("cannot load the code of {label}"))?, code))
        };
        let Some(folder) = &self.folder else { return Ok(compile()?.0) };
        let mut settings = DefaultHasher::new();
        self.engine.precompile_compatibility_hash().hash(&mut settings);
        let entry = folder.join(format!("{sha256}-{:016x}.compiled", settings.finish()));
        if let Some(component) = self.read(&entry) {
            return Ok(component);
        }

        // One process compiles while the others wait. Without locks each compiles for itself.
        let lock_path = entry.with_extension("lock");
        let _lock = File::create(&lock_path).inspect(|file| drop(file.lock()));
        if let Some(component) = self.read(&entry) {
            return Ok(component);
        }
        let compiled = compile().map(|(component, code)| {
            if let Err(error) = write(&entry, code) {
                tracing::debug!("{label} will be compiled again next time: {error:#}");
            }
            component
        });
        drop(fs::remove_file(lock_path));
        remove_unused(folder);
        compiled
    }

    fn read(&self, entry: &Path) -> Option<Component> {
        let bytes = fs::read(entry).ok()?;
        let (code, checksum) = bytes.split_last_chunk::<32>()?;
        if Sha256::digest(code)[..] != checksum[..] {
            return None;
        }
        if age(entry) > DAY {
            drop(File::open(entry).and_then(|file| file.set_modified(SystemTime::now())));
        }
        // SAFETY: `write` was given these bytes by the compiler: only this user can write to
        // the folder, no plugin's folder holds it, and the checksum shows that they are whole.
        unsafe { Component::deserialize(&self.engine, code) }.ok()
    }
}

/// `wanted` or else the [`fallback_folder`], if it can be made and only this user can write to it.
pub fn private_folder(wanted: Option<PathBuf>) -> Option<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    wanted.into_iter().chain([fallback_folder()]).find_map(|folder| {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
        let real = folder.canonicalize().ok()?;
        let is_private = [&folder, &real].iter().all(|path| {
            fs::symlink_metadata(path).is_ok_and(|metadata| {
                metadata.uid() == user && (metadata.is_symlink() || metadata.mode() & 0o022 == 0)
            })
        });
        if !is_private {
            tracing::debug!("no plugins are kept in {}: others can write there", real.display());
        }
        is_private.then_some(real)
    })
}

/// Where plugins are kept if the user's cache cannot be used.
pub fn fallback_folder() -> PathBuf {
    std::env::temp_dir().join(format!("roundpen-plugins-{}", rustix::process::geteuid().as_raw()))
}

fn write(entry: &Path, mut code: Vec<u8>) -> Result<()> {
    code.extend(Sha256::digest(&code));
    storage::replace(entry, &code)
}

fn age(path: &Path) -> Duration {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

/// Each build of a plugin under development leaves an entry, of up to tens of megabytes.
fn remove_unused(folder: &Path) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.extension().is_some_and(|e| e == "compiled") && age(&path) > DAY * UNUSED_DAYS {
            drop(fs::remove_file(path));
        }
    }
}
