//! Finds the parts of Rust's `std` that compile for `wasm32-unknown-unknown`, and then panic, fail
//! or do nothing.

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const PRINT: &str = "prints nothing; use log::info or log::warn";
const CLOCK: &str = "has no clock; use system::now";
const VARIABLES: &str = "finds no variables; use system::env";

/// Consecutive tokens, and what is wrong with them.
const UNSUPPORTED: [(&[&str], &str); 17] = [
    (&["print", "!"], PRINT),
    (&["println", "!"], PRINT),
    (&["eprint", "!"], PRINT),
    (&["eprintln", "!"], PRINT),
    (&["dbg", "!"], PRINT),
    (&["io", "::", "stdout"], PRINT),
    (&["io", "::", "stderr"], PRINT),
    (&["Instant", "::", "now"], CLOCK),
    (&["SystemTime", "::", "now"], CLOCK),
    (&["env", "::", "var"], VARIABLES),
    (&["env", "::", "var_os"], VARIABLES),
    (&["env", "::", "vars"], VARIABLES),
    (&["thread", "::", "sleep"], "cannot wait; use system::sleep"),
    (&["thread", "::", "spawn"], "has one thread; do the work in the method itself"),
    (&["std", "::", "fs"], "finds no files; use files::read, files::append and the rest of files"),
    (&["TcpStream", "::", "connect"], "has no sockets; use http::get or http::post"),
    (&["process", "::", "Command"], "starts no programs; use files and http"),
];

/// One use of such a part.
#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub line: usize,
    pub code: String,
    pub advice: &'static str,
}

/// Code under `#[cfg(…)]` or `#[test]` is passed over, since it may not be for this target.
pub fn find(source: &str) -> Vec<Finding> {
    let mut tokens = Vec::new();
    flatten(source.parse().unwrap_or_default(), &mut tokens);
    let mut findings = Vec::new();
    for (index, (_, line)) in tokens.iter().enumerate() {
        for (pattern, advice) in UNSUPPORTED {
            let here = tokens[index..].iter().map(|(text, _)| text.as_str()).take(pattern.len());
            if here.eq(pattern.iter().copied()) {
                findings.push(Finding { line: *line, code: pattern.concat(), advice });
            }
        }
    }
    findings
}

/// Lists each token with its line, and writes `std::{a, b}` as `std::a, std::b`.
fn flatten(stream: TokenStream, tokens: &mut Vec<(String, usize)>) {
    let path: Vec<_> = match tokens.last_chunk::<2>() {
        Some([(module, _), (colons, _)]) if colons == "::" => vec![module.clone(), colons.clone()],
        _ => Vec::new(),
    };
    let mut trees = stream.into_iter().peekable();
    while let Some(tree) = trees.next() {
        let line = tree.span().start().line;
        match tree {
            TokenTree::Group(group) => {
                let is_attribute = tokens.last().is_some_and(|(text, _)| text == "#");
                let first = group.stream().into_iter().next().map(|first| first.to_string());
                if is_attribute && matches!(first.as_deref(), Some("cfg" | "test")) {
                    trees.find(ends_an_item);
                } else {
                    flatten(group.stream(), tokens);
                }
                tokens.push((String::new(), line));
            }
            TokenTree::Punct(mark) => {
                let doubles = |next: &TokenTree| matches!(next, TokenTree::Punct(next) if "=:".contains(next.as_char()));
                let second =
                    trees.next_if(doubles).map(|next| next.to_string()).unwrap_or_default();
                tokens.push((format!("{mark}{second}"), line));
                if mark.as_char() == ',' {
                    let line = trees.peek().map_or(line, |next| next.span().start().line);
                    tokens.extend(path.iter().map(|text| (text.clone(), line)));
                }
            }
            other => tokens.push((other.to_string(), line)),
        }
    }
}

fn ends_an_item(tree: &TokenTree) -> bool {
    match tree {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        TokenTree::Punct(mark) => mark.as_char() == ';',
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn finds_uses_and_passes_over_what_only_looks_like_one() {
        let source = r#"use std::{fmt,
            fs::File, time::Instant};
            // println!("a comment");
            fn f(print: bool) { if print != true { log::info("std::fs") } }
            fn g() { let _ = (Instant::now(), ::std::env::var("A"), env!("B")); }
            #[cfg(test)]
            mod tests { fn h() { println!(); } }
            #[cfg(not(target_arch = "wasm32"))]
            use std::fs;
            fn i() { eprintln!("{}", 1); }"#;
        let found: Vec<_> = find(source).into_iter().map(|one| (one.line, one.code)).collect();
        let expected = [(2, "std::fs"), (5, "Instant::now"), (5, "env::var"), (10, "eprintln!")];
        assert_eq!(found, expected.map(|(line, code)| (line, code.to_owned())));
    }
}
