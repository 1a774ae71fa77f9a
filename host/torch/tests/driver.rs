//! The calls into NVIDIA's driver, against a mock of it.

use std::process::Command;

use libloading::Library;
use roundpen_torch::cuda::{self, Driver, Gpu};

#[test]
fn a_gpu_is_described_and_its_context_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("libcuda.so");
    let mut compile = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    compile.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so", "tests/driver.c", "-o"]).arg(&file);
    assert!(compile.status().unwrap().success());
    // SAFETY: the mock has no initialisers. Once loaded, it is what the name libcuda.so finds.
    let mock = unsafe { Library::new(&file) }.unwrap();
    // SAFETY: the mock defines this as an `int`, and only this thread calls the mock.
    let references = || unsafe { **mock.get::<*const i32>("context_references").unwrap() };

    let uuid = "GPU-00112233-4455-6677-8899-aabbccddeeff".into();
    let gpu = Gpu { name: "Mock".into(), uuid, capability: (9, 0), memory: 4096 };
    assert_eq!(Driver::find().unwrap(), Some(Driver { cuda: (13, 2), gpus: vec![gpu] }));
    assert_eq!(references(), 0, "a launcher must take no memory on a GPU");
    for _ in 0..2 {
        assert_eq!(cuda::memory(0).unwrap(), (1024, 4096));
        assert_eq!(references(), 1);
    }
}
