//! Gives the module a run path to libtorch or to the shared bridge.

fn main() {
    let lib = std::env::var("DEP_ROUNDPEN_TORCH_LIB").expect("roundpen-torch names it");
    println!("cargo:rustc-link-arg=-Wl,--enable-new-dtags,-rpath,$ORIGIN:{lib}");
    println!("cargo:rerun-if-changed=build.rs");
}
