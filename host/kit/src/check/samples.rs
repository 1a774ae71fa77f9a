//! The awkward names and values that the rules use.

use roundpen_core::metrics::Metrics;

pub const NON_FINITE: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

/// How many steps the rule `limits` makes.
pub const LONG_RUN: u64 = 3000;

pub fn unicode_names() -> Vec<String> {
    [
        "损失/训练",
        "précision@5",
        "📉 loss",
        "دقة",
        "a,b;\"c\"",
        "<b>&amp;'",
        "back\\slash",
        "../up",
        "/lead//trail/",
    ]
    .map(String::from)
    .into()
}

/// Names of about 4,096 bytes: a plain one, one with slashes, and one whose byte 256 is inside a
/// character.
pub fn long_names() -> Vec<String> {
    vec!["n".repeat(4096), "part/".repeat(800) + "end", "€".repeat(1365)]
}

pub fn many_names() -> Vec<String> {
    (0..10_000).map(|index| format!("layer{}/unit{}", index / 100, index % 100)).collect()
}

pub fn metrics_named(names: &[String], value: f64) -> Metrics {
    names.iter().map(|name| (name.clone(), value)).collect()
}

/// A validation loss that improves five times, and then never again.
pub fn val_loss(pass: u64) -> f64 {
    1.0 / (1 + pass.min(5)) as f64 + 0.001 * pass as f64
}

/// A PNG file of one grey pixel.
pub const PNG: &[u8] = b"\x89PNG\x0d\x0a\x1a\x0a\0\0\0\x0dIHDR\0\0\0\x01\0\0\0\x01\x08\
    \0\0\0\0\x3a\x7e\x9b\x55\0\0\0\x0aIDAT\x78\x9c\x63\x68\0\0\0\x82\0\
    \x81\x77\xcd\x72\xb6\0\0\0\0IEND\xae\x42\x60\x82";
