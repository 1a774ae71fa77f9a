//! Gives the binaries a run path to libtorch, which `LD_LIBRARY_PATH` can still override.

fn main() {
    let built_with = std::env::var("DEP_ROUNDPEN_TORCH_LIB").expect("roundpen-torch names it");
    // First the CUDA build's, then that of the Python environment which the wheel is installed in.
    let path = format!("$ORIGIN/libtorch:$ORIGIN/../../torch/lib:{built_with}");
    println!("cargo:rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{path}");
    println!("cargo:rerun-if-changed=build.rs");
}
