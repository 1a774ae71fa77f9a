//! Gives the binaries a run path to libtorch or to the shared bridge, which `LD_LIBRARY_PATH` can
//! still override.

fn main() {
    let built_with = std::env::var("DEP_ROUNDPEN_TORCH_LIB").expect("roundpen-torch names it");
    // The CUDA build has its libraries beside the binary.
    let beside = if cfg!(feature = "shared-bridge") { "$ORIGIN" } else { "$ORIGIN/libtorch" };
    println!("cargo:rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{beside}:{built_with}");
    // So that a libtorch of another version gets its message, and not the loader's missing symbol.
    println!("cargo:rustc-link-arg=-Wl,-z,lazy");
    println!("cargo:rerun-if-changed=build.rs");
}
