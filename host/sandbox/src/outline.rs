//! What a component's file shows before it is compiled: its kind, its version and its API version.

use anyhow::{Result, anyhow, bail, ensure};
use roundpen_core::plugin::Kind;
use wasmparser::{Parser, Payload};

/// The version of the plugin contract that this host offers.
pub const API_VERSION: &str = "0.1.1";
/// The custom section that holds a plugin's own version, as in `wasm-tools metadata`.
pub const VERSION_SECTION: &str = "version";
const PACKAGE: &str = "roundpen:plugin/";
/// The outline is read in the host's own process, so the memory that a file can take there is
/// bounded.
const MAX_NAMES: usize = 10_000;
const MAX_DEPTH: usize = 100;

/// Is read before compiling. That refuses a wrong file in milliseconds, and gives the right error
/// for a newer plugin that this engine could not even compile.
pub struct Outline {
    pub kind: Kind,
    pub api_version: String,
    pub uses_wasi: bool,
    pub version: Option<String>,
}

impl Outline {
    pub fn read(label: &str, bytes: &[u8]) -> Result<Self> {
        check_header(label, bytes)?;
        let Outer { imports, exports, version } = outer_parts(bytes)
            .map_err(|error| anyhow!("{label} is not a valid WebAssembly component: {error}"))?;
        Ok(Self {
            api_version: check_version(label, imports.iter().chain(&exports).copied())?,
            kind: kind_of(label, &exports)?,
            uses_wasi: imports.iter().any(|name| name.starts_with("wasi:")),
            version: version.map(String::from),
        })
    }
}

/// Whether `text` can be a plugin's version. It may follow any scheme, but must be short and printable.
pub fn is_version(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// What belongs to the outermost component.
struct Outer<'a> {
    imports: Vec<&'a str>,
    exports: Vec<&'a str>,
    version: Option<&'a str>,
}

fn outer_parts(bytes: &[u8]) -> Result<Outer<'_>> {
    let mut version = None;
    let (mut imports, mut exports, mut depth) = (Vec::new(), Vec::new(), 0);
    for payload in Parser::new(0).parse_all(bytes) {
        match payload? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(section) if depth == 1 => {
                for import in section.into_iter().take(MAX_NAMES + 1) {
                    imports.push(import?.name.name);
                }
            }
            Payload::ComponentExportSection(section) if depth == 1 => {
                for export in section.into_iter().take(MAX_NAMES + 1) {
                    exports.push(export?.name.name);
                }
            }
            Payload::CustomSection(section) if depth == 1 && section.name() == VERSION_SECTION => {
                version = str::from_utf8(section.data()).ok().filter(|text| is_version(text));
            }
            _ => {}
        }
        ensure!(depth <= MAX_DEPTH, "it nests more than {MAX_DEPTH} components");
        let names = imports.len() + exports.len();
        ensure!(names <= MAX_NAMES, "it has more than {MAX_NAMES} imports and exports");
    }
    Ok(Outer { imports, exports, version })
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
    fn deep_nesting_and_floods_of_names_are_refused() {
        const HEADER: &[u8] = b"\0asm\x0d\0\x01\0";
        let nested = (0..MAX_DEPTH).fold(HEADER.to_vec(), |inner, _| {
            let size = [inner.len() as u8 | 0x80, (inner.len() >> 7) as u8];
            [HEADER, &[4], &size, &inner].concat()
        });
        // A section with one import, of a function named "a".
        let flood = [HEADER, &b"\x0a\x06\x01\0\x01a\x01\0".repeat(MAX_NAMES + 1)].concat();
        for (bytes, words) in [(nested, "nests more than"), (flood, "imports and exports")] {
            let error = Outline::read("a.wasm", &bytes).err().unwrap().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_version_that_the_host_lacks_is_refused_with_the_fix() {
        let check = |version: &str| {
            let name = format!("roundpen:plugin/lifecycle@{version}");
            let names = ["wasi:io/poll@0.2.9", "roundpen:plugin/log@0.1.0", &name];
            check_version("a.wasm", names.into_iter()).map_err(|error| error.to_string())
        };
        assert_eq!(check("0.1.0"), Ok("0.1.0".into()));
        assert_eq!(check("0.1.1"), Ok("0.1.1".into()));
        for (version, fix) in [
            ("0.1.2", "Upgrade"),
            ("0.10.0", "Upgrade"),
            ("1.0.0", "Upgrade"),
            ("0.0.9", "Rebuild"),
        ] {
            let error = check(version).unwrap_err();
            assert!([version, API_VERSION, fix].iter().all(|part| error.contains(part)), "{error}");
        }
    }
}
