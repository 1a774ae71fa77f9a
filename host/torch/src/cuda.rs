//! NVIDIA GPUs: what the driver says of them, and the libraries that are loaded to use them.
//!
//! The binary links no CUDA library. Where its libtorch has `libtorch_cuda.so`, loading that adds
//! the CUDA kernels to the dispatcher, and NCCL.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::driver::{CudaContext, DriverError, result, sys};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};

use crate::bridge::distributed;

const HOW_TO_GET_CUDA: &str = "use PyPI's torch, or build with ROUNDPEN_CUDA=1 ./x build";

/// NVIDIA's libraries that `import torch` loads from the wheels beside it, each after those that it
/// needs. Some open others by bare name, and would find none, or one of another CUDA toolkit.
const PRELOADED: [&str; 17] = [
    "libnvJitLink",
    "libcublasLt",
    "libcublas",
    "libcudnn",
    "libnvrtc",
    "libnvrtc-builtins",
    "libcudart",
    "libcupti",
    "libcufft",
    "libcurand",
    "libcusparse",
    "libcusparseLt",
    "libcusolver",
    "libnccl",
    "libnvshmem_host",
    "libcufile",
    "libnvToolsExt",
];

/// One GPU, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Its model.
    pub name: String,
    /// The same in every process, whichever GPUs each can see; as `nvidia-smi -L` prints it.
    pub uuid: String,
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
    use result::device::{get, get_attribute, get_name, get_uuid, total_mem};
    let device = get(number)?;
    // SAFETY: `device` came from the driver.
    let (major, minor, memory) = unsafe {
        (get_attribute(device, MAJOR)?, get_attribute(device, MINOR)?, total_mem(device)?)
    };
    let hex = format!("{:032x}", u128::from_be_bytes(get_uuid(device)?.bytes.map(|b| b as u8)));
    let uuid = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    Ok(Gpu { name: get_name(device)?, uuid, capability: (major, minor), memory })
}

/// The free and the total bytes of a GPU that this process uses.
pub fn memory(gpu: usize) -> Result<(usize, usize)> {
    // Dropping the last reference would destroy a context that is still this thread's current one.
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    let ask = || match CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner).entry(gpu) {
        Entry::Occupied(kept) => kept.get().mem_get_info(),
        Entry::Vacant(place) => place.insert(CudaContext::new(gpu)?).mem_get_info(),
    };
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
        for library in nvidia_libraries(&cpu.with_file_name("../../nvidia")) {
            // As in torch, one that fails here is left to whichever library needs it.
            if let Err(error) = load_permanently(&library, RTLD_LOCAL) {
                tracing::debug!("{error:#}");
            }
        }
        load_permanently(&file, RTLD_GLOBAL).map(|()| file)
    };
    LOADED.get_or_init(|| load().map_err(|e| format!("{e:#}"))).clone().map_err(|e| anyhow!(e))
}

/// Fails unless libtorch can make NCCL process groups. It needs no GPU.
pub fn find_nccl() -> Result<()> {
    load_kernels().and_then(|_| distributed::find_nccl())
}

/// The files of [`PRELOADED`] in the folder of NVIDIA's wheels, in that order.
fn nvidia_libraries(wheels: &Path) -> Vec<PathBuf> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let position = |file: &Path| {
        let (name, _version) = file.file_name()?.to_str()?.split_once(".so.")?;
        PRELOADED.iter().position(|own| *own == name)
    };
    let files = entries(wheels).flat_map(|wheel| entries(&wheel.path().join("lib")));
    let mut found: Vec<_> =
        files.filter_map(|file| Some((position(&file.path())?, file.path()))).collect();
    found.sort();
    found.into_iter().map(|(_, file)| file).collect()
}

fn load_permanently(file: &Path, visibility: i32) -> Result<()> {
    // SAFETY: the file is part of torch's installation; its initialisers only register kernels.
    let library = unsafe { Library::open(Some(file), RTLD_LAZY | visibility) };
    library.map(std::mem::forget).with_context(|| format!("cannot load {}", file.display()))
}
