//! Compiles this crate's C++ against the libtorch that tch links, or links the shared bridge.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    let lib = if cfg!(feature = "shared-bridge") { link_shared_bridge() } else { compile() };
    // For this crate's own tests.
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
}

fn link_shared_bridge() -> PathBuf {
    println!("cargo:rerun-if-env-changed=ROUNDPEN_BRIDGE");
    let folder = env::var("ROUNDPEN_BRIDGE")
        .expect("the feature shared-bridge needs the library that `./x build` compiles");
    println!("cargo:rustc-link-search=native={folder}");
    println!("cargo:rustc-link-lib=dylib=roundpen_torch");
    println!("cargo:bridge={folder}");
    folder.into()
}

fn compile() -> PathBuf {
    println!("cargo:rerun-if-changed=src/bridge.cpp");
    println!("cargo:rerun-if-changed=../bridge/guarded.h");
    println!("cargo:rerun-if-env-changed=LIBTORCH_INCLUDE");
    let lib = PathBuf::from(env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch"));
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .debug(false)
        .warnings(false)
        .includes([Path::new("../bridge"), &root.join("include")])
        .define("GLOG_USE_GLOG_EXPORT", None)
        .file("src/bridge.cpp")
        .compile("roundpen_graph_bridge");
    lib
}
