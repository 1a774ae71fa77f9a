//! Compiles the C++ bridge against the libtorch that `torch-sys` found, unless it is a shared
//! library of its own.

use std::env;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=build.rs");
    let is_shared = cfg!(feature = "shared-bridge");
    let variable = if is_shared { "DEP_ROUNDPEN_GRAPH_BRIDGE" } else { "DEP_TCH_LIBTORCH_LIB" };
    let lib = PathBuf::from(env::var(variable)?);
    // Dependents read this as DEP_ROUNDPEN_TORCH_LIB, to give their binaries the same run path.
    println!("cargo:lib={}", lib.display());
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    if is_shared {
        return Ok(());
    }

    println!("cargo:rerun-if-changed=bridge");
    println!("cargo:rerun-if-env-changed=LIBTORCH_INCLUDE");
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    // roundpen_bridge.py gives the shared library the same options.
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").opt_level(1).debug(false).warnings(false);
    for name in ["USE_C10D_GLOO", "USE_DISTRIBUTED", "NDEBUG"] {
        build.define(name, None);
    }
    build.include("bridge").include(root.join("include"));
    build.include(root.join("include/torch/csrc/api/include"));
    Ok(build
        .files(["bridge/local.cpp", "bridge/distributed.cpp"])
        .try_compile("roundpen_bridge")?)
}
