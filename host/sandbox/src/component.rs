//! A component that is compiled and linked to the host.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;
use wasmtime::component::InstancePre;

use crate::budget::Budget;
use crate::compiler::Compiler;
use crate::host::Host;
use crate::outline::{API_VERSION, Outline};
use crate::runtime::Runtime;

/// A plugin's compiled code, before it has settings or grants. Clones share the code.
#[derive(Clone)]
pub struct Component(Arc<Compiled>);

struct Compiled {
    runtime: Arc<Runtime>,
    linked: InstancePre<Host>,
    label: String,
    outline: Outline,
    sha256: String,
    size: usize,
}

impl Component {
    pub(crate) fn new(
        runtime: Arc<Runtime>,
        compiler: &Compiler,
        config: &PluginConfig,
        bytes: &[u8],
        mut outline: Outline,
        sha256: String,
    ) -> Result<Self> {
        let label = &config.shown_source();
        let is_bundled = config.path().is_none() && !config.is_remote();
        if is_bundled {
            outline.version = Some(env!("CARGO_PKG_VERSION").into());
        }
        let compile = || {
            if is_bundled {
                // It compiles in less time than a process with libtorch takes to start.
                return runtime.engine.precompile_component(bytes).map_err(anyhow::Error::from);
            }
            compiler.compile(label, bytes, &Budget::new(outline.kind, &config.limits))
        };
        // SAFETY: both ways give the output of `precompile_component`, unchanged.
        let code = unsafe { runtime.cache.get(label, &sha256, compile) }?;
        let linked = runtime.linker.instantiate_pre(&code).map_err(|error| {
            anyhow!(
                "{label} imports what the sandbox does not offer: {error:#}. A plugin has the \
                 interfaces of roundpen:plugin@{API_VERSION}, and WASI 0.2; \
                 rebuild it with `roundpen plugin build` or, for a newer part of WASI, upgrade \
                 roundpen"
            )
        })?;
        let (label, size) = (label.clone(), bytes.len());
        Ok(Self(Arc::new(Compiled { runtime, linked, label, outline, sha256, size })))
    }

    /// Whether it is a tracker, a hook or a scheduler.
    pub fn kind(&self) -> Kind {
        self.0.outline.kind
    }

    /// Its own version: that in its file, if there is one, or Roundpen's for a bundled plugin.
    pub fn version(&self) -> Option<&str> {
        self.0.outline.version.as_deref()
    }

    /// The version of the contract that it was built for.
    pub fn api_version(&self) -> &str {
        &self.0.outline.api_version
    }

    /// The SHA-256 of its file, in hexadecimal.
    pub fn sha256(&self) -> &str {
        &self.0.sha256
    }

    /// The size of its file in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    pub(crate) fn label(&self) -> &str {
        &self.0.label
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub(crate) fn linked(&self) -> &InstancePre<Host> {
        &self.0.linked
    }

    pub(crate) fn uses_wasi(&self) -> bool {
        self.0.outline.uses_wasi
    }
}
