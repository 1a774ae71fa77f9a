//! Gives the binaries a run path to libtorch, which `LD_LIBRARY_PATH` can still override.

fn main() {
    let built_with = std::env::var("DEP_ROUNDPEN_TORCH_LIB").expect("roundpen-torch names it");
    // The CUDA build has its libtorch beside the binary, and the wheel its C++ runtime.
    let path = format!("$ORIGIN/libtorch:$ORIGIN/runtime:{built_with}");
    println!("cargo:rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{path}");
    // So that a libtorch of another version gets its message, and not the loader's missing symbol.
    println!("cargo:rustc-link-arg=-Wl,-z,lazy");
    println!("cargo:rerun-if-changed=build.rs");
}
