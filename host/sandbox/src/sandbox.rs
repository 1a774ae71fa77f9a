//! Finds plugins and loads them.

use std::borrow::Cow;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use roundpen_core::config::{Mistake, PluginConfig, Size};
use roundpen_core::plugin::Kind;
use roundpen_core::{storage, suggest};

use crate::budget::MAX_FILE_SIZE;
use crate::compiler::{Compiler, serve_compiler};
use crate::component::Component;
use crate::outline::Outline;
use crate::plugin::Plugin;
use crate::remote;
use crate::runtime::{Runtime, WITHOUT_SIGNALS};

static COMPILER: OnceLock<Compiler> = OnceLock::new();

/// Loads plugins. One serves a whole process; it costs nothing until the first plugin.
pub struct Sandbox {
    bundled: &'static [(&'static str, &'static [u8])],
    compiler: &'static Compiler,
    runtime: OnceLock<Arc<Runtime>>,
}

impl Sandbox {
    /// A sandbox that knows the `bundled` components by name, and uses the user's cache. It
    /// compiles a plugin's file by starting the current executable, which must contain this crate.
    pub fn new(bundled: &'static [(&'static str, &'static [u8])]) -> Result<Self> {
        let compiler = COMPILER
            .get_or_init(|| Compiler { program: "/proc/self/exe".into(), args: Vec::new() });
        Ok(Self { bundled, compiler, runtime: OnceLock::new() })
    }

    /// Has every sandbox of this process start `program` instead, where the executable is another's,
    /// such as Python. It must lead to an executable with this version of this crate, or to its
    /// [`Sandbox::serve_as_compiler`]; the output is run unchecked. Only the first call counts.
    pub fn compile_with(program: PathBuf, args: Vec<OsString>) {
        COMPILER.get_or_init(|| Compiler { program, args });
    }

    /// Has every later sandbox of this process catch traps by checks in the plugin's code, and set no
    /// signal handler. A program that resets handlers, as Lightning does after each fit, would
    /// otherwise die of the next trap. The program that compiles must call this too.
    pub fn trap_without_signals() {
        WITHOUT_SIGNALS.store(true, Relaxed);
    }

    /// What the program of [`Sandbox::compile_with`] calls where this crate is in a library. Gives the
    /// status with which it must exit.
    pub fn serve_as_compiler() -> i32 {
        serve_compiler().unwrap_or(1)
    }

    /// The names of the bundled plugins.
    pub fn bundled(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.bundled.iter().map(|(name, _)| *name)
    }

    /// Loads one plugin of a run file, and finds all that is wrong with it: the file, its kind,
    /// API version and SHA-256, the grants, and its own settings. Writes nothing but the caches.
    pub fn load(&self, config: &PluginConfig, kind: Kind) -> Result<Plugin> {
        let component = self.compile(config, Some(kind));
        Plugin::new(&component.with_context(|| format!("{kind} \"{}\"", config.name))?, config)
    }

    /// The component of any kind that `config` names, compiled within its limits.
    pub fn open(&self, config: &PluginConfig) -> Result<Component> {
        self.compile(config, None)
    }

    /// Pins an address that has no `sha256` to what it holds now, so that a person can look at it.
    pub fn pin(config: &mut PluginConfig) -> Result<()> {
        if config.is_remote() && config.sha256.is_none() {
            config.check_scheme().map_err(explain)?;
            config.sha256 = Some(remote::current_sha256(config)?);
        }
        Ok(())
    }

    fn compile(&self, config: &PluginConfig, wanted: Option<Kind>) -> Result<Component> {
        config.check_source().map_err(explain)?;
        let (source, bytes) = (&config.shown_source(), self.read(config)?);
        let sha256 = storage::sha256(&bytes);
        check_pin(config, &sha256)?;
        let outline = Outline::read(source, &bytes)?;
        let (found, kind) = (outline.kind, wanted.unwrap_or(outline.kind));
        ensure!(found == kind, "{source} is a {found}, not a {kind}; list it under [[{found}]]");
        Component::new(self.runtime()?, self.compiler, config, &bytes, outline, sha256)
    }

    fn runtime(&self) -> Result<Arc<Runtime>> {
        if let Some(runtime) = self.runtime.get() {
            return Ok(runtime.clone());
        }
        let runtime = Runtime::new(storage::cache_folder("plugins"))?;
        Ok(self.runtime.get_or_init(|| Arc::new(runtime)).clone())
    }

    fn read(&self, config: &PluginConfig) -> Result<Cow<'static, [u8]>> {
        if let Some(pin) = config.sha256.as_ref().filter(|_| config.is_remote()) {
            return remote::read(config, pin).map(Cow::Owned);
        }
        if let Some(path) = config.path() {
            return read_file(path).map(Cow::Owned);
        }
        let source = config.source.as_str();
        let found = self.bundled.iter().find(|(name, _)| *name == source);
        found.map(|(_, bytes)| Cow::Borrowed(*bytes)).ok_or_else(|| {
            let hint = suggest::hint(source, self.bundled());
            anyhow!("no bundled plugin \"{source}\"; {hint}. For your own, give its .wasm file")
        })
    }
}

fn explain(Mistake { key, problem }: Mistake) -> anyhow::Error {
    anyhow!("{key} {problem}")
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let unreadable = || format!("cannot read {}", path.display());
    let metadata = fs::metadata(path).with_context(unreadable)?;
    ensure!(
        metadata.is_file(),
        "{} is no file; give the .wasm file that `roundpen plugin build` makes",
        path.display()
    );
    ensure!(
        metadata.len() <= MAX_FILE_SIZE.0,
        "{} is not a plugin: it has {}, and a component may have {MAX_FILE_SIZE}",
        path.display(),
        Size(metadata.len())
    );
    fs::read(path).with_context(unreadable)
}

fn check_pin(config: &PluginConfig, sha256: &str) -> Result<()> {
    let pinned = config.sha256.as_deref().unwrap_or(sha256);
    ensure!(
        pinned.eq_ignore_ascii_case(sha256),
        "{} has the sha256 {sha256}, but the run file pins {pinned}; restore the file or, if you \
         trust the new one, change the pin",
        config.source
    );
    Ok(())
}
