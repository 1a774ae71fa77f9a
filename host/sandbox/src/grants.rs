//! What the run file lets a plugin reach, and the refusals that name the grant to add.

use anyhow::{Result, bail, ensure};
use roundpen_core::config::Grant;
use roundpen_core::plugin::Kind;
use url::{Origin, Url};

/// A checked `grant` table.
pub struct Grants {
    kind: Kind,
    origins: Vec<Origin>,
    uploads: bool,
    /// Each granted variable, with its value when the plugin was loaded.
    variables: Vec<(String, Option<String>)>,
    tensors: bool,
    checkpoints: bool,
}

impl Grants {
    pub fn new(kind: Kind, grant: &Grant) -> Result<Self> {
        ensure!(
            kind != Kind::Scheduler || *grant == Grant::default(),
            "a scheduler gets no grants, since it must give the same rates on every rank"
        );
        let origins = grant.http.iter().map(|text| parse_origin(text)).collect::<Result<_>>()?;
        ensure!(
            !grant.uploads || !grant.http.is_empty(),
            "grant.uploads allows the upload addresses that a granted server names; add that \
             server to grant.http"
        );
        let mut variables = Vec::new();
        for name in &grant.env {
            // What follows "=" may be a secret, so it is not repeated.
            let shown = name.split('=').next().unwrap_or_default();
            ensure!(
                is_variable_name(name),
                "grant.env takes whole names of variables, with no value and no pattern; \
                 mend the one that begins \"{shown}\""
            );
            variables.push((name.clone(), std::env::var(name).ok()));
        }
        Ok(Self {
            kind,
            origins,
            uploads: grant.uploads,
            variables,
            tensors: grant.tensors,
            checkpoints: grant.checkpoints,
        })
    }

    /// Grants more variables, with values that are not the environment's.
    pub fn add_variables(&mut self, variables: &[(String, Option<String>)]) {
        self.variables.extend_from_slice(variables);
    }

    /// The granted variables that are set, with their values.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)))
    }

    pub fn variable(&self, name: &str) -> Result<Option<&str>, String> {
        match self.variables.iter().find(|(granted, _)| granted == name) {
            Some((_, value)) => Ok(value.as_deref()),
            None => {
                Err(self.refusal(&format!("the variable {name}"), &format!("env = [\"{name}\"]")))
            }
        }
    }

    pub fn has_http(&self) -> bool {
        !self.origins.is_empty()
    }

    pub fn has_uploads(&self) -> bool {
        self.uploads
    }

    pub fn check_origin(&self, url: &Url) -> Result<(), String> {
        let origin = url.origin();
        if self.origins.contains(&origin) {
            return Ok(());
        }
        let origin = origin.ascii_serialization();
        Err(self.refusal(&origin, &format!("http = [\"{origin}\"]")))
    }

    pub fn check_tensors(&self) -> Result<(), String> {
        self.check_reading("tensors", self.tensors)
    }

    pub fn check_checkpoints(&self) -> Result<(), String> {
        self.check_reading("checkpoints", self.checkpoints)
    }

    fn check_reading(&self, what: &str, is_granted: bool) -> Result<(), String> {
        match self.kind {
            _ if is_granted => Ok(()),
            Kind::Hook => Err(self.refusal(&format!("reading {what}"), &format!("{what} = true"))),
            kind => Err(format!("only hooks can read {what}, and this is a {kind}")),
        }
    }

    fn refusal(&self, what: &str, grant: &str) -> String {
        match self.kind {
            Kind::Scheduler => format!("{what} is not granted: a scheduler gets no grants"),
            kind => format!("{what} is not granted; add grant = {{ {grant} }} to this [[{kind}]]"),
        }
    }
}

pub fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0', '*', ' ', '$'])
}

/// An HTTP or HTTPS address. The error leaves the address out, since it may hold a password.
pub fn parse_url(text: &str) -> Result<Url, String> {
    const EXAMPLE: &str = "write one such as https://example.org or http://127.0.0.1:5000";
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) => Err(format!("the address begins with neither http:// nor https://; {EXAMPLE}")),
        Err(error) => Err(format!("the address is no URL ({error}); {EXAMPLE}")),
    }
}

/// Whether a URL is a scheme, a host and a port, and nothing more.
pub fn is_bare_origin(url: &Url) -> bool {
    url.as_str().strip_suffix('/') == Some(&url.origin().ascii_serialization())
}

fn parse_origin(text: &str) -> Result<Origin> {
    let shown = text.rsplit('@').next().unwrap_or_default();
    let url = match parse_url(text) {
        Ok(url) => url,
        Err(problem) => bail!("grant.http has \"{shown}\": {problem}"),
    };
    let origin = url.origin().ascii_serialization();
    ensure!(!origin.contains('*'), "grant.http has the pattern \"{origin}\"; name each origin");
    ensure!(
        is_bare_origin(&url),
        "grant.http takes whole origins, with no path, query or password; write \"{origin}\""
    );
    Ok(url.origin())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granting(origin: &str) -> Result<Grants> {
        Grants::new(Kind::Tracker, &Grant { http: vec![origin.into()], ..Grant::default() })
    }

    #[test]
    fn an_origin_is_its_scheme_host_and_port() {
        let grants = granting("https://Example.org/").unwrap();
        for (url, allowed) in [
            ("https://example.org/a?b", true),
            ("https://user:word@EXAMPLE.org:443", true),
            ("http://example.org", false),
            ("https://example.org:8443", false),
            ("https://a.example.org", false),
            ("https://example.org.test", false),
            ("https://example.org@other.test", false),
        ] {
            assert_eq!(grants.check_origin(&parse_url(url).unwrap()).is_ok(), allowed, "{url}");
        }
    }

    #[test]
    fn a_grant_that_is_no_origin_is_refused_with_the_fix() {
        for (grant, fix) in [
            ("https://example.org/api", "write \"https://example.org\""),
            ("https://me:hunter2@example.org", "write \"https://example.org\""),
            ("example.org", "https://example.org"),
            ("ftp://example.org", "http://"),
            ("https://*.example.org", "name each origin"),
        ] {
            let error = granting(grant).err().unwrap().to_string();
            assert!(error.contains(fix) && !error.contains("hunter2"), "{error}");
        }
    }
}
