//! NVIDIA GPUs: what the driver says of them, and the libraries that are loaded to use them.
//!
//! The binary links no CUDA library. Where its libtorch has `libtorch_cuda.so`, loading that adds
//! the CUDA kernels to the dispatcher; `libroundpen_cuda.so` adds NCCL for several ranks.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::driver::{CudaContext, DriverError, result, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::bridge::distributed::MakeNccl;

const HOW_TO_GET_CUDA: &str = "use PyPI's torch, or build with ROUNDPEN_CUDA=1 ./x build";

/// One GPU, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Its model.
    pub name: String,
    /// Its compute capability, major and minor.
    pub capability: (i32, i32),
    /// Its memory, in bytes.
    pub memory: usize,
}

/// The NVIDIA driver, and the GPUs that this process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    /// The newest CUDA that it runs, major and minor.
    pub cuda: (i32, i32),
    /// In the order of their numbers.
    pub gpus: Vec<Gpu>,
}

impl Driver {
    /// Asks the driver, without taking memory on any GPU. `None` where none is installed.
    pub fn find() -> Result<Option<Self>> {
        // SAFETY: this loads NVIDIA's own library. Any other call would panic without it.
        if !unsafe { sys::is_culib_present() } {
            return Ok(None);
        }
        let ask = || -> Result<Self, DriverError> {
            let mut version = 0;
            // SAFETY: the driver writes one integer.
            unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
            let count = match result::init() {
                Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
                started => started.and_then(|()| result::device::get_count())?,
            };
            let gpus = (0..count).map(describe).collect::<Result<_, _>>()?;
            Ok(Self { cuda: (version / 1000, version % 1000 / 10), gpus })
        };
        ask().map(Some).map_err(|error| anyhow!("the NVIDIA driver does not work: {:?}", error.0))
    }
}

fn describe(number: i32) -> Result<Gpu, DriverError> {
    use result::device::{get, get_attribute, get_name, total_mem};
    let device = get(number)?;
    // SAFETY: `device` came from the driver.
    let (major, minor, memory) = unsafe {
        (get_attribute(device, MAJOR)?, get_attribute(device, MINOR)?, total_mem(device)?)
    };
    Ok(Gpu { name: get_name(device)?, capability: (major, minor), memory })
}

/// The free and the total bytes of a GPU that this process uses.
pub fn memory(gpu: usize) -> Result<(usize, usize)> {
    let ask = || CudaContext::new(gpu)?.mem_get_info();
    ask().map_err(|error| anyhow!("cannot read the memory of GPU {gpu}: {:?}", error.0))
}

/// The file of a shared library that this process has loaded.
pub fn loaded_library(name: &str) -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let files = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    files.into_iter().find(|file| file.ends_with(name))
}

/// Loads libtorch's CUDA kernels. libtorch looks for them only once, so this must come before the
/// first tensor is made.
pub fn load_kernels() -> Result<PathBuf> {
    static LOADED: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let load = || {
        let cpu = loaded_library("libtorch_cpu.so").context("cannot tell where libtorch is")?;
        let file = cpu.with_file_name("libtorch_cuda.so");
        ensure!(file.exists(), "{} was built without CUDA; {HOW_TO_GET_CUDA}", cpu.display());
        load_for_good(&file).map(|_| file)
    };
    LOADED.get_or_init(|| load().map_err(|e| format!("{e:#}"))).clone().map_err(|e| anyhow!(e))
}

/// Loads the library that makes NCCL process groups, and gives its file.
pub fn load_nccl() -> Result<PathBuf> {
    nccl().and_then(|_| nccl_file())
}

pub(crate) fn nccl() -> Result<MakeNccl> {
    load_kernels()?;
    let library = load_for_good(&nccl_file()?)?;
    // SAFETY: only C++ calls it, with the type that its versioned name stands for.
    let make = unsafe { library.get::<unsafe extern "C" fn()>("roundpen_make_nccl_v1") };
    Ok(MakeNccl(*make.context("libroundpen_cuda.so belongs to another version of roundpen")?))
}

fn nccl_file() -> Result<PathBuf> {
    let file: PathBuf = match std::env::var_os("ROUNDPEN_CUDA_LIBRARY") {
        Some(file) => file.into(),
        None => std::env::current_exe()?.with_file_name("libroundpen_cuda.so"),
    };
    if !file.exists() {
        bail!(
            "several GPUs need {}, which is missing; ROUNDPEN_CUDA=1 ./x build makes it, \
             and ROUNDPEN_CUDA_LIBRARY can say where it is",
            file.display()
        );
    }
    Ok(file)
}

fn load_for_good(file: &std::path::Path) -> Result<&'static Library> {
    // SAFETY: the file is part of libtorch or of roundpen; its initialisers only register kernels.
    let library = unsafe { Library::open(Some(file), RTLD_LAZY | RTLD_GLOBAL) };
    Ok(Box::leak(Box::new(library.with_context(|| format!("cannot load {}", file.display()))?)))
}
