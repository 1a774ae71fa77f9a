//! The `{{placeholders}}` in a script's answers.

use anyhow::{Result, ensure};
use roundpen_core::suggest;
use serde_json::Value;

/// What a placeholder may begin with.
const SOURCES: [&str; 9] =
    ["origin", "id", "rank", "body", "query", "path", "headers", "saved", "item"];

/// Refuses a placeholder that could never have a value.
pub fn check(template: &Value) -> Result<()> {
    let text = template.to_string();
    let names = text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0.trim()));
    for name in names {
        let source = name.split('.').next().unwrap_or_default();
        let hint = suggest::hint(source, SOURCES);
        ensure!(SOURCES.contains(&source), "there is no placeholder {{{{{name}}}}}; {hint}");
    }
    Ok(())
}

/// `template` with its placeholders filled from `sources`, an object with the keys in [`SOURCES`].
pub fn fill(template: &Value, sources: &mut Value) -> Value {
    match template {
        Value::String(text) => {
            // A placeholder that stands alone keeps its type.
            let inner = text.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
            match inner.filter(|name| !name.contains("{{")) {
                Some(name) => look_up(sources, name).cloned().unwrap_or_default(),
                None => fill_text(text, sources).into(),
            }
        }
        Value::Array(items) => items.iter().map(|item| fill(item, sources)).collect(),
        Value::Object(table) => match (table.get("$each"), table.get("$item")) {
            (Some(list), Some(each)) => {
                let items = fill(list, sources).as_array().cloned().unwrap_or_default();
                let filled = items.into_iter().map(|item| {
                    sources["item"] = item;
                    fill(each, sources)
                });
                filled.collect()
            }
            _ => table.iter().map(|(key, value)| (key.clone(), fill(value, sources))).collect(),
        },
        other => other.clone(),
    }
}

/// Like [`fill`], for a text. An address at example.org becomes the mock server's.
pub fn fill_text(text: &str, sources: &Value) -> String {
    let text =
        example_origin(text).map_or(text.into(), |origin| text.replacen(origin, "{{origin}}", 1));
    let (mut filled, mut rest) = (String::new(), text.as_str());
    while let Some((before, after)) = rest.split_once("{{")
        && let Some((name, after)) = after.split_once("}}")
    {
        filled += before;
        match look_up(sources, name) {
            Some(Value::String(value)) => filled += value,
            Some(value) => filled += &value.to_string(),
            None => {}
        }
        rest = after;
    }
    filled + rest
}

/// The value at a path such as `body.rows.-1.seq`, where a negative index counts from the end.
fn look_up<'a>(sources: &'a Value, path: &str) -> Option<&'a Value> {
    let (mut value, mut rest) = (sources, path.trim());
    while !rest.is_empty() {
        // A key may hold dots itself, so the longest one that is there counts.
        let ends = rest.rmatch_indices('.').map(|(end, _)| end);
        let step = |end: usize| Some((child(value, &rest[..end])?, rest.get(end + 1..)));
        let (next, after) = std::iter::once(rest.len()).chain(ends).find_map(step)?;
        (value, rest) = (next, after.unwrap_or_default());
    }
    Some(value)
}

fn child<'a>(value: &'a Value, key: &str) -> Option<&'a Value> {
    let Value::Array(items) = value else { return value.get(key) };
    let index: isize = key.parse().ok()?;
    items.get(if index < 0 { items.len().checked_add_signed(index)? } else { index as usize })
}

/// The part of `text` that is an origin at example.org or a subdomain, if it begins with one.
pub fn example_origin(text: &str) -> Option<&str> {
    let rest = text.strip_prefix("https://")?;
    let host = rest.split(['/', '?']).next()?;
    let is_example = host == "example.org" || host.ends_with(".example.org");
    is_example.then(|| &text[..text.len() - rest.len() + host.len()])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fills_paths_lists_and_addresses() {
        let mut sources = json!({"origin": "O", "body": {"a.b": [{"seq": 1}, {"seq": 2}]}});
        let template = json!({
            "last": "{{body.a.b.-1.seq}}", "none": "{{body.c}}", "url": "https://up.example.org/x",
            "all": {"$each": "{{body.a.b}}", "$item": "{{origin}}/{{item.seq}}"},
        });
        let expected = json!({"last": 2, "none": null, "url": "O/x", "all": ["O/1", "O/2"]});
        assert_eq!(fill(&template, &mut sources), expected);
        assert!(check(&template).is_ok() && check(&json!("{{bdy.a}}")).is_err());
    }
}
