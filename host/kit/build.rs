//! Rebuilds the crate when a file is added to a folder that `assets.rs` embeds.

fn main() {
    for folder in ["wit", "plugins/sdk/src", "plugins/sdk-python", "plugins/sdk-js"] {
        println!("cargo::rerun-if-changed=../../{folder}");
    }
    println!("cargo::rerun-if-changed=templates");
}
