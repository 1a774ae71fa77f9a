//! What the mock server answers: the first of a list of routes that fits the request.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use wildmatch::WildMatch;

use super::request::Request;
use super::template::{self, fill, fill_text};
use crate::check::run_id::RUN_ID;

/// The ids that the server gives out follow this number, which is like none in a made-up run.
pub const FIRST_ID: u64 = 88_000_000;

#[derive(Clone, Debug, Default)]
pub struct Script {
    routes: Vec<Route>,
    /// For a request that no route fits.
    fallback: Route,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Route {
    method: Option<String>,
    /// A pattern, with `*` for any text.
    path: Option<String>,
    /// A text that the body or the query must hold.
    contains: Option<String>,
    /// A key that an earlier request must have saved.
    if_saved: Option<String>,
    status: Option<u16>,
    headers: BTreeMap<String, String>,
    answer: Option<Value>,
    /// A body that is no JSON.
    text: Option<String>,
    /// Values to remember for the rest of the run.
    save: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Answer {
    pub fn busy(status: u16) -> Self {
        let headers = [("content-type".into(), "application/json".into())].into();
        Self { status, headers, body: "{}".into() }
    }
}

/// What the script remembers during one run.
#[derive(Default)]
pub struct ScriptState {
    pub rank: usize,
    pub varies_ids: bool,
    saved: Map<String, Value>,
    /// How many ids it has given out.
    ids: u64,
}

impl Script {
    pub fn parse(routes: Value) -> Result<Self> {
        let Value::Array(routes) = routes else {
            bail!("write a list of routes, such as [{{\"path\": \"/runs\", \"answer\": {{}}}}]");
        };
        let parse = |route: Value| {
            template::check(&route)?;
            let route: Route = serde_json::from_value(route)?;
            let status = route.status.unwrap_or(200);
            ensure!((200..600).contains(&status), "status is {status}; give 200 to 599");
            Ok(route)
        };
        let numbered = |(n, route)| parse(route).with_context(|| format!("route {n}"));
        let routes = (1..).zip(routes).map(numbered).collect::<Result<_>>()?;
        Ok(Self { routes, fallback: Route::default() })
    }

    /// Sets the answer to a request that no route fits.
    pub fn or_else(self, answer: Option<Value>) -> Self {
        Self { fallback: Route { answer, ..Route::default() }, ..self }
    }

    pub fn answer(&self, request: &Request, memory: &mut ScriptState, origin: &str) -> Answer {
        memory.ids += 1;
        let headers = request.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut sources = json!({
            "origin": origin, "id": (FIRST_ID + memory.ids).to_string(), "rank": memory.rank,
            "query": request.query(), "path": request.path().split('/').skip(1).collect::<Value>(),
            "headers": headers.collect::<Value>(), "saved": memory.saved,
        });
        if !self.routes.is_empty() {
            sources["body"] = request.parsed_body();
        }
        let fitting = self.routes.iter().find(|route| route.fits(request, &sources));
        let route = fitting.unwrap_or(&self.fallback);
        if let Some(key) = &route.if_saved {
            sources["item"] = memory.saved[&fill_text(key, &sources)].clone();
        }

        let mut answer = route.answer.clone().unwrap_or(json!({}));
        if memory.varies_ids {
            replace_ids(&mut answer, id_for(request, memory));
        }
        let (kind, body) = match &route.text {
            Some(text) => ("text/plain", fill_text(text, &sources)),
            None if route.status == Some(204) => ("text/plain", String::new()),
            None => ("application/json", fill(&answer, &mut sources.clone()).to_string()),
        };
        let mut headers = BTreeMap::from([("content-type".into(), kind.into())]);
        for (name, value) in &route.headers {
            headers
                .insert(name.to_lowercase(), fill_text(value, &sources).replace(['\r', '\n'], ""));
        }
        for (key, value) in &route.save {
            memory.saved.insert(fill_text(key, &sources), fill(value, &mut sources));
        }
        Answer { status: route.status.unwrap_or(200), headers, body }
    }
}

impl Route {
    fn fits(&self, request: &Request, sources: &Value) -> bool {
        let holds = |text: &String| {
            String::from_utf8_lossy(&request.body).contains(text) || request.target.contains(text)
        };
        let is_saved = |key: &String| sources["saved"].get(fill_text(key, sources)).is_some();
        self.method.as_ref().is_none_or(|method| method.eq_ignore_ascii_case(&request.method))
            && self.path.as_ref().is_none_or(|path| WildMatch::new(path).matches(request.path()))
            && self.contains.as_ref().is_none_or(holds)
            && self.if_saved.as_ref().is_none_or(is_saved)
    }
}

/// The id that a real server would answer with: a new one only for a `POST` that names neither the
/// run nor an earlier id.
fn id_for(request: &Request, memory: &ScriptState) -> u64 {
    let Request { target, headers, body, .. } = request;
    let text = format!("{target} {headers:?} {}", String::from_utf8_lossy(body));
    if text.contains(&RUN_ID[..8]) {
        return FIRST_ID;
    }
    let earlier = (FIRST_ID..FIRST_ID + memory.ids).rfind(|id| text.contains(&id.to_string()));
    earlier.unwrap_or(if request.method == "POST" { FIRST_ID + memory.ids } else { FIRST_ID })
}

/// Puts `id` into each fixed value whose key is like `id`, `run_id` or `runKey`.
fn replace_ids(answer: &mut Value, id: u64) {
    match answer {
        Value::Array(items) => items.iter_mut().for_each(|item| replace_ids(item, id)),
        Value::Object(table) => {
            for (key, value) in table {
                let key = key.to_lowercase();
                let is_id = ["id", "key", "run", "handle", "slug"].iter().any(|e| key.ends_with(e));
                match value {
                    Value::Number(_) if is_id => *value = id.into(),
                    Value::String(text) if is_id && !text.contains("{{") => {
                        *text = format!("{}{id}", text.trim_end_matches(char::is_numeric));
                    }
                    _ => replace_ids(value, id),
                }
            }
        }
        _ => {}
    }
}
