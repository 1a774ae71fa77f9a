//! A compiled component: its kind, its API version, and whether this host can run it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;
use wasmtime::component::InstancePre;

use crate::host::Host;
use crate::instance::Instance;
use crate::profile::Profile;
use crate::runtime::Runtime;
use crate::{API_VERSION, Description, Plugin};

const PACKAGE: &str = "roundpen:plugin/";

/// A plugin's compiled code, before it has settings or grants. Clones share the code.
#[derive(Clone)]
pub struct Component(Arc<Compiled>);

struct Compiled {
    runtime: Arc<Runtime>,
    linked: InstancePre<Host>,
    label: String,
    kind: Kind,
    api_version: String,
    sha256: String,
    size: usize,
    uses_wasi: bool,
}

impl Component {
    pub(crate) fn new(
        runtime: Arc<Runtime>,
        label: &str,
        bytes: &[u8],
        sha256: String,
    ) -> Result<Self> {
        check_header(label, bytes)?;
        let code = runtime.cache.get(label, bytes, &sha256).map_err(|error| {
            anyhow!("{label} is not a valid WebAssembly component: {}", error.root_cause())
        })?;
        let shape = code.component_type();
        let imports: Vec<&str> = shape.imports(&runtime.engine).map(|(name, _)| name).collect();
        let exports: Vec<&str> = shape.exports(&runtime.engine).map(|(name, _)| name).collect();

        let api_version = check_version(label, imports.iter().chain(&exports).copied())?;
        let kind = kind_of(label, &exports)?;
        let linked = runtime.linker.instantiate_pre(&code).map_err(|error| {
            anyhow!(
                "{label} imports what the sandbox does not offer: {error:#}. A plugin has the \
                 interfaces of roundpen:plugin@{API_VERSION}, and WASI 0.2 without wasi:http; \
                 rebuild it with `roundpen plugin build`"
            )
        })?;
        let uses_wasi = imports.iter().any(|name| name.starts_with("wasi:"));
        let (label, size) = (label.to_owned(), bytes.len());
        let compiled =
            Compiled { runtime, linked, label, kind, api_version, sha256, size, uses_wasi };
        Ok(Self(Arc::new(compiled)))
    }

    /// Whether it is a tracker, a hook or a scheduler.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The version of the contract that it was built for.
    pub fn api_version(&self) -> &str {
        &self.0.api_version
    }

    /// The SHA-256 of its file, in hexadecimal.
    pub fn sha256(&self) -> &str {
        &self.0.sha256
    }

    /// The size of its file in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// What it says about itself, asked of an instance with no settings and no grants.
    pub fn describe(&self) -> Result<Description> {
        let profile = Profile::new(self.kind(), &PluginConfig::new(self.label()))?;
        let describe = || Instance::new(self, Arc::new(profile), true)?.describe();
        describe().with_context(|| format!("{} {}", self.kind(), self.label()))
    }

    /// Gives it settings, grants and limits, and has a throwaway instance check the settings.
    pub fn configure(&self, config: &PluginConfig) -> Result<Plugin> {
        Plugin::new(self.clone(), config).with_context(|| {
            let (kind, name, label) = (self.kind(), &config.name, self.label());
            let file = if name == label { String::new() } else { format!(" ({label})") };
            format!("{kind} \"{name}\"{file}")
        })
    }

    fn label(&self) -> &str {
        &self.0.label
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub(crate) fn linked(&self) -> &InstancePre<Host> {
        &self.0.linked
    }

    pub(crate) fn uses_wasi(&self) -> bool {
        self.0.uses_wasi
    }
}

fn check_header(label: &str, bytes: &[u8]) -> Result<()> {
    let problem = match bytes {
        [0, b'a', b's', b'm', _, _, 1, 0, ..] => return Ok(()),
        [0, b'a', b's', b'm', _, _, 0, 0, ..] => "it is a core module, which must be wrapped first",
        [] => "it is empty",
        _ if bytes.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer to one",
        _ => "it does not begin as one",
    };
    bail!("{label} is not a WebAssembly component: {problem}. `roundpen plugin build` makes one")
}

/// The interface and the version in a name such as `roundpen:plugin/log@0.1.0`.
fn interface_of(name: &str) -> Option<(&str, &str)> {
    let name = name.strip_prefix(PACKAGE)?;
    Some(name.split_once('@').unwrap_or((name, "without a version")))
}

/// The newest version of the contract among `names`, if this host offers all of them.
fn check_version<'a>(label: &str, names: impl Iterator<Item = &'a str>) -> Result<String> {
    let numbers = |version: &str| -> Vec<u64> {
        version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect()
    };
    let offered = numbers(API_VERSION);
    let mut versions: Vec<&str> = names.filter_map(interface_of).map(|(_, v)| v).collect();
    versions.sort_by_key(|version| numbers(version));
    let (Some(oldest), Some(newest)) = (versions.first(), versions.last()) else {
        bail!(
            "{label} is a component, but no Roundpen plugin; start one with `roundpen plugin new`"
        );
    };
    ensure!(
        numbers(newest) <= offered,
        "{label} needs plugin API {newest}; this host offers {API_VERSION}. Upgrade roundpen, or \
         rebuild the plugin with SDK {API_VERSION}"
    );
    ensure!(
        numbers(oldest).starts_with(&offered[..2]),
        "{label} was built for plugin API {oldest}; this host offers {API_VERSION}. Rebuild the \
         plugin with SDK {API_VERSION}"
    );
    Ok((*newest).to_owned())
}

fn kind_of(label: &str, exports: &[&str]) -> Result<Kind> {
    let exported = |kind: &Kind| {
        let mut interfaces = exports.iter().filter_map(|name| interface_of(name));
        interfaces.any(|(interface, _)| interface == format!("{kind}-api"))
    };
    let mut kinds = [Kind::Tracker, Kind::Hook, Kind::Scheduler].into_iter().filter(exported);
    match (kinds.next(), kinds.next()) {
        (Some(kind), None) => Ok(kind),
        _ => bail!(
            "{label} must export exactly one of tracker-api, hook-api and scheduler-api; build it \
             for the world tracker, hook or scheduler"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_that_the_host_lacks_is_refused_with_the_fix() {
        let check = |version: &str| {
            let name = format!("roundpen:plugin/lifecycle@{version}");
            let names = ["wasi:io/poll@0.2.9", "roundpen:plugin/log@0.1.0", &name];
            check_version("a.wasm", names.into_iter()).map_err(|error| error.to_string())
        };
        assert_eq!(check("0.1.0"), Ok("0.1.0".into()));
        for (version, fix) in [
            ("0.1.1", "Upgrade"),
            ("0.10.0", "Upgrade"),
            ("1.0.0", "Upgrade"),
            ("0.0.9", "Rebuild"),
        ] {
            let error = check(version).unwrap_err();
            assert!([version, API_VERSION, fix].iter().all(|part| error.contains(part)), "{error}");
        }
    }
}
