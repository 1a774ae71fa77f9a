//! Pulls a plugin from a registry, as the OCI distribution specification says, without a login.

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::config::Size;
use roundpen_core::storage;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use super::client::{Answer, Client, Untrusted};
use super::pin::{WrongHash, wrong_hash};
use crate::budget::MAX_FILE_SIZE;
use crate::host::transport::is_loopback;

const MAX_JSON_SIZE: Size = Size(4 << 20);
/// How many manifests of an index are read.
const MAX_MANIFESTS: usize = 16;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";

/// The layer of `reference` that has the SHA-256 `pin` or, without one, its only component.
pub fn pull(client: Client, reference: &str, pin: Option<&str>) -> Result<Vec<u8>> {
    let Reference { base, repository, version } = Reference::parse(reference).context(
        "this is no OCI reference; write oci://REGISTRY/NAME:TAG or \
         oci://REGISTRY/NAME@sha256:DIGEST, with NAME in lower case",
    )?;
    let mut registry = Registry { client, base, repository, token: None };
    registry.choose_scheme()?;
    let (mut manifest, digest) = registry.manifest(&version)?;
    for listed in manifest.manifests.iter().take(MAX_MANIFESTS) {
        manifest.layers.extend(registry.manifest(&listed.digest)?.0.layers);
    }

    let pinned = manifest.layers.iter().find(|layer| pin.is_some() && layer.sha256() == pin);
    let layer = pinned.map_or_else(|| only_component(&manifest.layers), Ok)?;
    let sha256 = layer.sha256().context("its layer has no SHA-256 digest")?;
    if let Some(pin) = pin.filter(|pin| *pin != sha256) {
        let mut wrong = wrong_hash(&format!("oci://{reference}"), sha256, pin);
        if pin == digest {
            wrong.0 +=
                ". The pin is the digest of the manifest, and must be that of the .wasm file";
        }
        bail!(wrong);
    }
    let file = registry.get(&format!("blobs/sha256:{sha256}"), "*/*", MAX_FILE_SIZE)?;
    ensure!(
        storage::sha256(&file) == sha256,
        "the registry's blob is damaged: its hash is not {sha256}"
    );
    Ok(file)
}

#[derive(Debug, PartialEq)]
struct Reference {
    /// The registry's address.
    base: Url,
    repository: String,
    /// A tag or a digest.
    version: String,
}

impl Reference {
    fn parse(text: &str) -> Option<Self> {
        let (host, rest) = text.split_once('/')?;
        let (named, digest) = rest.split_once('@').map_or((rest, None), |(n, d)| (n, Some(d)));
        let (repository, tag) = named.split_once(':').unwrap_or((named, "latest"));
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let is_valid = !host.is_empty()
            && !host.contains(['@', '?', '#'])
            && repository.split('/').all(is_word)
            && !repository.contains(char::is_uppercase)
            && is_word(tag)
            && digest.is_none_or(|digest| sha256_in(digest).is_some());
        Some(Self {
            base: Url::parse(&format!("https://{host}/v2/")).ok().filter(|_| is_valid)?,
            repository: repository.into(),
            version: digest.unwrap_or(tag).into(),
        })
    }
}

fn sha256_in(digest: &str) -> Option<&str> {
    let is_hash =
        |hex: &&str| hex.len() == 64 && hex.bytes().all(|b| b"0123456789abcdef".contains(&b));
    digest.strip_prefix("sha256:").filter(is_hash)
}

/// An image manifest, or an index of several.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    layers: Vec<Descriptor>,
    manifests: Vec<Descriptor>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
    annotations: Map<String, Value>,
}

impl Descriptor {
    fn sha256(&self) -> Option<&str> {
        sha256_in(&self.digest)
    }

    /// `oras push` calls every file a tar archive unless it is told a type, but keeps its name.
    fn is_component(&self) -> bool {
        let title = self.annotations.get("org.opencontainers.image.title").and_then(Value::as_str);
        self.media_type.contains("wasm") || title.is_some_and(|title| title.ends_with(".wasm"))
    }
}

fn only_component(layers: &[Descriptor]) -> Result<&Descriptor> {
    let components: Vec<_> = layers.iter().filter(|layer| layer.is_component()).collect();
    match (&components[..], layers) {
        (&[only], _) => Ok(only),
        ([], [only]) if !only.media_type.contains("tar") => Ok(only),
        ([], _) => bail!(
            "none of its layers is a .wasm file, as in a container image; publish the plugin with \
             `oras push REFERENCE FILE.wasm:application/wasm`"
        ),
        _ => {
            let hashes: Vec<_> = components.iter().filter_map(|layer| layer.sha256()).collect();
            let hashes = hashes.join(", ");
            bail!(WrongHash(format!("it has several .wasm files; pin one of {hashes}")))
        }
    }
}

struct Registry {
    client: Client,
    base: Url,
    repository: String,
    token: Option<String>,
}

impl Registry {
    /// A registry on this machine may speak plain HTTP, as it may for Docker.
    fn choose_scheme(&mut self) -> Result<()> {
        if !is_loopback(&self.base) {
            return Ok(());
        }
        self.client.allows_plain_loopback = true;
        match self.client.get(self.base.clone(), &[], MAX_JSON_SIZE) {
            Err(error) if error.is::<Untrusted>() => return Err(error),
            Err(_) => _ = self.base.set_scheme("http"),
            Ok(_) => {}
        }
        Ok(())
    }

    /// The manifest of a tag or a digest, and its own SHA-256.
    fn manifest(&mut self, version: &str) -> Result<(Manifest, String)> {
        let text = self.get(&format!("manifests/{version}"), MANIFEST_TYPES, MAX_JSON_SIZE)?;
        let sha256 = storage::sha256(&text);
        let is_as_asked = sha256_in(version).is_none_or(|asked| asked == sha256);
        ensure!(is_as_asked, "the registry sent another manifest than {version}");
        let manifest = serde_json::from_slice(&text);
        Ok((manifest.context("the server sent no manifest; is it an OCI registry?")?, sha256))
    }

    fn get(&mut self, path: &str, accept: &str, limit: Size) -> Result<Vec<u8>> {
        let url = self.base.join(&format!("{}/{path}", self.repository))?;
        let ask = |registry: &Self| {
            let token =
                registry.token.iter().map(|token| ("authorization", format!("Bearer {token}")));
            let headers: Vec<_> = token.chain([("accept", accept.into())]).collect();
            registry.client.get(url.clone(), &headers, limit)
        };
        let mut answer = ask(self)?;
        if let Some(challenge) = bearer_challenge(&answer) {
            let token = self.anonymous_token(&challenge);
            self.token = Some(token.context("the registry gives no token without a login")?);
            answer = ask(self)?;
        }
        answer.into_body()
    }

    fn anonymous_token(&self, challenge: &[(String, String)]) -> Result<String> {
        let parameter =
            |key| challenge.iter().find(|(name, _)| name == key).map(|(_, value)| value);
        let realm = parameter("realm").and_then(|realm| Url::parse(realm).ok());
        let mut url = realm.context("its challenge has no realm")?;
        let pull = format!("repository:{}:pull", self.repository);
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", parameter("scope").unwrap_or(&pull));
        let answer = self.client.get(url, &[], MAX_JSON_SIZE)?.into_body()?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        Ok(token.context("the answer holds none")?.into())
    }
}

fn bearer_challenge(answer: &Answer) -> Option<Vec<(String, String)>> {
    let challenge = answer.header("www-authenticate").filter(|_| answer.status == 401)?;
    let (scheme, parameters) = challenge.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| challenge_parameters(parameters))
}

/// From `realm="https://…",scope="repository:a:pull,push"`, where commas may be within quotes.
fn challenge_parameters(text: &str) -> Vec<(String, String)> {
    let mut is_quoted = false;
    let ends_parameter = |c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    };
    let pairs = text.split(ends_parameter).filter_map(|parameter| parameter.split_once('='));
    pairs
        .map(|(key, value)| (key.trim().to_lowercase(), value.trim().trim_matches('"').into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_references() {
        let digest = format!("sha256:{}", "0".repeat(64));
        for (text, manifest) in [
            ("r.test/me/poster:1.2.0", "r.test/v2/me/poster 1.2.0".into()),
            ("[::1]:5000/poster", "[::1]:5000/v2/poster latest".into()),
            ("r.test/poster:V1", "r.test/v2/poster V1".into()),
            (&format!("r.test/poster:1@{digest}"), format!("r.test/v2/poster {digest}")),
        ] {
            let Reference { base, repository, version } = Reference::parse(text).unwrap();
            assert_eq!(format!("{base}{repository} {version}"), format!("https://{manifest}"));
        }
        for text in
            ["poster", "/a", "r.test/", "r.test/A", "r.test/../a", "r.test/a:", "r.test/a@b"]
        {
            assert_eq!(Reference::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_challenge_may_have_commas_and_equals_signs_within_quotes() {
        let found = challenge_parameters(r#"Realm="https://a.test/?b=1", scope="a:pull,push",c=d"#);
        let expected = [("realm", "https://a.test/?b=1"), ("scope", "a:pull,push"), ("c", "d")];
        assert_eq!(found, expected.map(|(key, value)| (key.into(), value.into())));
    }
}
