//! Compiles the C++ bridge against the libtorch that `torch-sys` found.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Files that are compiled together, because nearly all of the time goes into their common headers.
const UNITS: [(&str, &[&str]); 2] = [
    ("local", &["guarded.h", "version.cpp", "allocator.cpp", "state.cpp", "ops.cpp"]),
    ("distributed", &["guarded.h", "gloo.h", "group.h", "group.cpp", "store.cpp", "reducer.cpp"]),
];

/// What `bridge/gloo.h` stands in for.
const GLOO_HEADERS: [&str; 5] =
    ["algorithm.h", "common/error.h", "context.h", "rendezvous/store.h", "transport/device.h"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let bridge = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("bridge");
    let lib = PathBuf::from(env::var("DEP_TCH_LIBTORCH_LIB")?);
    println!("cargo:rerun-if-changed=bridge");
    // Dependents read this as DEP_ROUNDPEN_TORCH_LIB, to give their binaries the same run path.
    println!("cargo:lib={}", lib.display());
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    if env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.ends_with("clippy-driver")) {
        return Ok(());
    }

    for header in GLOO_HEADERS.map(|header| out.join("gloo").join(header)) {
        fs::create_dir_all(header.parent().unwrap_or(&out))?;
        fs::write(header, "")?;
    }
    let include = env::var_os("LIBTORCH_INCLUDE")
        .map_or_else(|| lib.join(".."), PathBuf::from)
        .join("include");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").opt_level(1).debug(false).warnings(false);
    build.define("USE_C10D_GLOO", None).define("USE_DISTRIBUTED", None).define("NDEBUG", None);
    build.includes([&bridge, &out, &include, &include.join("torch/csrc/api/include")]);

    let mut archive = build.clone();
    for (name, files) in UNITS {
        let mut hasher = DefaultHasher::new();
        (&lib, fs::metadata(lib.join("libc10.so"))?.modified()?).hash(&mut hasher);
        include_str!("build.rs").hash(&mut hasher);
        for file in files {
            fs::read(bridge.join(file))?.hash(&mut hasher);
        }
        let object = out.join(format!("{name}-{:016x}.o", hasher.finish()));
        if !object.exists() {
            compile(&build, files, &out.join(format!("{name}.cpp")), &object)?;
        }
        archive.object(object);
    }
    Ok(archive.try_compile("roundpen_bridge")?)
}

fn compile(
    build: &cc::Build,
    files: &[&str],
    source: &Path,
    object: &Path,
) -> Result<(), Box<dyn std::error::Error>> {
    let lines: Vec<String> = files.iter().map(|file| format!("#include \"{file}\"\n")).collect();
    fs::write(source, lines.concat())?;
    for made in build.clone().file(source).try_compile_intermediates()? {
        fs::rename(made, object)?;
    }
    Ok(())
}
