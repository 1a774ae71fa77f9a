//! A plugin's description: its summary, its settings and the grants that it needs.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::probe::settings;

/// What `roundpen plugin inspect` shows, and `roundpen plugin check` uses.
///
/// A plugin's `describe` gets one that already has the summary from its Cargo.toml, and the name
/// and type of each setting.
#[derive(Clone, Debug)]
#[must_use]
pub struct About(Value);

impl About {
    /// The settings of `T`, under the summary from its Cargo.toml.
    #[cfg_attr(not(target_arch = "wasm32"), allow(dead_code))]
    pub(crate) fn of<T: DeserializeOwned>(summary: &str) -> Self {
        let about = Self(json!({})).summary(summary);
        match settings::<T>() {
            Some(settings) => about.with("config", settings.into()),
            None => about,
        }
    }

    /// Says in one sentence what the plugin does.
    pub fn summary(self, summary: &str) -> Self {
        self.with("summary", summary.into())
    }

    /// Explains a setting.
    pub fn doc(mut self, setting: &str, doc: &str) -> Self {
        self.setting(setting)["doc"] = doc.into();
        self
    }

    /// Shows a setting's default.
    pub fn default(mut self, setting: &str, value: impl Into<Value>) -> Self {
        self.setting(setting)["default"] = value.into();
        self
    }

    /// Adds the settings of one of several forms that the config can take, marked with its `name`.
    pub fn form<T: DeserializeOwned>(mut self, name: &str) -> Self {
        for found in settings::<T>().unwrap_or_default() {
            let setting = self.setting(found["name"].as_str().unwrap_or_default());
            setting["type"] = found["type"].clone();
            setting["doc"] = match setting["doc"].as_str() {
                Some(others) => format!("{others}, {name}").into(),
                None => format!("For {name}").into(),
            };
        }
        self
    }

    /// A config that works, which `roundpen plugin check` uses where it is given none. An address
    /// at `https://example.org` is pointed at a mock server that the check starts.
    pub fn example(self, config: Value) -> Self {
        self.with("example", config)
    }

    /// What that mock server answers to every request; by default `{}`.
    pub fn example_answer(self, answer: Value) -> Self {
        self.with("example_answer", answer)
    }

    /// That mock server's routes, for an API of several endpoints: a list such as
    /// `json!([{"method": "POST", "path": "/runs", "answer": {"id": "{{id}}"}}])`.
    pub fn example_routes(self, routes: Value) -> Self {
        self.with("example_routes", routes)
    }

    /// The value that a variable has during the check. Credentials get a made-up one without this.
    pub fn example_env(mut self, name: &str, value: &str) -> Self {
        self.0["example_env"][name] = value.into();
        self
    }

    /// Tells the check what a tracker's service does, where that is not the default:
    /// `json!({"rewind": false, "deduplicate": true, "non_finite": false})` says that it cannot take
    /// steps back, keeps one copy of a value sent twice, and cannot hold NaN or the infinities.
    pub fn service_traits(self, traits: Value) -> Self {
        self.with("service_traits", traits)
    }

    /// Tells people to grant an origin, such as `"the origin of url"`.
    pub fn needs_http(mut self, origin: &str) -> Self {
        list(&mut self.0["grants"]["http"]).push(origin.into());
        self
    }

    /// Tells people of an environment variable that it reads where that is granted.
    pub fn needs_env(mut self, name: &str) -> Self {
        list(&mut self.0["grants"]["env"]).push(name.into());
        self
    }

    /// Tells people to grant `tensors = true`.
    pub fn needs_tensors(mut self) -> Self {
        self.0["grants"]["tensors"] = true.into();
        self
    }

    /// Tells people to grant `checkpoints = true`.
    pub fn needs_checkpoints(mut self) -> Self {
        self.0["grants"]["checkpoints"] = true.into();
        self
    }

    /// Has a scheduler's groups show `weight_decay` and the run file's `[values]` too.
    pub fn all_values(self) -> Self {
        self.with("all_values", true.into())
    }

    /// The JSON that the host gets.
    #[cfg_attr(not(target_arch = "wasm32"), allow(dead_code))]
    pub(crate) fn into_json(self) -> Value {
        self.0
    }

    fn with(mut self, key: &str, value: Value) -> Self {
        self.0[key] = value;
        self
    }

    fn setting(&mut self, name: &str) -> &mut Value {
        let settings = list(&mut self.0["config"]);
        let index = settings.iter().position(|known| known["name"] == name).unwrap_or_else(|| {
            settings.push(json!({ "name": name }));
            settings.len() - 1
        });
        &mut settings[index]
    }
}

fn list(value: &mut Value) -> &mut Vec<Value> {
    match value {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            list(other)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Mode {
        Min,
        Max,
    }

    #[derive(Deserialize)]
    #[allow(dead_code)]
    struct Settings {
        url: String,
        every: Option<u32>,
        mode: Mode,
        #[serde(skip)]
        count: u64,
    }

    #[test]
    fn finds_each_setting_with_its_type() {
        let about = About::of::<Settings>("Posts.").doc("url", "The server.").needs_env("TOKEN");
        let config = json!([
            {"name": "url", "type": "string", "required": true, "doc": "The server."},
            {"name": "every", "type": "integer", "required": false},
            {"name": "mode", "type": "\"min\" | \"max\"", "required": true},
        ]);
        let expected = json!({"summary": "Posts.", "config": config, "grants": {"env": ["TOKEN"]}});
        assert_eq!(about.into_json(), expected);
    }
}
