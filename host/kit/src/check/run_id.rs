//! The made-up runs' id, which the plugin gets and the mock server looks for.

/// The id of every run that reaches no real service, so that runs can be compared.
pub const RUN_ID: &str = "c0ffeeabcdef9fedcba8badcafe7dead";
