//! Which device a run uses, and libtorch's process-wide settings.

use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::config::{Backend, Device, Precision, Size, TrainerConfig};

use crate::bridge::state;
use crate::cuda::{self, Driver, Gpu};
use crate::errors::readable;

/// With less than this free, a GPU cannot even hold cuBLAS's and NCCL's working memory.
const MIN_FREE_MEMORY: usize = 256 << 20;

/// What `trainer.device` resolves to on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hardware {
    /// The CPU or CUDA; never `Auto`.
    pub device: Device,
    /// How many GPUs the ranks of this node can use; 0 on the CPU.
    pub gpus: usize,
    found: Vec<Gpu>,
    /// Why `auto` chose the CPU.
    reason: Option<&'static str>,
}

/// What one rank computes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankDevice {
    /// The device.
    pub device: tch::Device,
    /// The UUID of its GPU, if NCCL carries its tensors. No two ranks may then have the same.
    pub nccl_gpu: Option<String>,
}

impl RankDevice {
    /// The CPU.
    pub const CPU: Self = Self { device: tch::Device::Cpu, nccl_gpu: None };
}

impl Hardware {
    /// Looks for GPUs unless the CPU was asked for. It must come before the first tensor is made.
    pub fn choose(config: &TrainerConfig) -> Result<Self> {
        if std::env::var_os("ROUNDPEN_CUDA").is_some_and(|value| value == "1") {
            cuda::load_kernels().context("ROUNDPEN_CUDA is 1")?;
        }
        if config.device == Device::Cpu {
            return Ok(Self::cpu(None));
        }
        Self::decide(config.device, Driver::find(), |driver| {
            cuda::load_kernels()?;
            let (major, minor) = driver.cuda;
            ensure!(
                tch::Cuda::is_available(),
                "libtorch cannot use the NVIDIA driver, which runs CUDA {major}.{minor} at most; \
                 upgrade the driver"
            );
            Ok(())
        })
    }

    fn cpu(reason: Option<&'static str>) -> Self {
        Self { device: Device::Cpu, gpus: 0, found: Vec::new(), reason }
    }

    fn decide(
        asked: Device,
        driver: Result<Option<Driver>>,
        load: impl FnOnce(&Driver) -> Result<()>,
    ) -> Result<Self> {
        let (reason, problem) = match driver {
            Ok(None) => ("no NVIDIA driver", None),
            Ok(Some(driver)) if driver.gpus.is_empty() => ("no GPU is visible", None),
            Ok(Some(driver)) => match load(&driver) {
                Ok(()) => {
                    let (device, gpus) = (Device::Cuda, driver.gpus.len());
                    return Ok(Self { device, gpus, found: driver.gpus, reason: None });
                }
                Err(error) => ("the GPU cannot be used", Some(error)),
            },
            Err(error) => ("the GPU cannot be used", Some(error)),
        };
        let detail = problem.as_ref().map_or_else(|| reason.into(), |error| format!("{error:#}"));
        if asked == Device::Cuda {
            bail!(
                "trainer.device is \"cuda\", but there is no usable GPU: {detail}. \
                 `roundpen doctor` shows more; device = \"cpu\" trains without one"
            );
        }
        if problem.is_some() {
            tracing::warn!("training on the CPU, although this machine has a GPU: {detail}");
        }
        Ok(Self::cpu(Some(reason)))
    }

    /// Whether NCCL reduces gradients between ranks, and not Gloo.
    pub fn uses_nccl(&self, config: &TrainerConfig) -> bool {
        self.device == Device::Cuda && config.backend != Backend::Gloo
    }

    /// A few words for the log, such as `cuda (NVIDIA H100)` or `cpu (auto: no NVIDIA driver)`.
    pub fn describe(&self) -> String {
        match (self.found.first(), self.reason) {
            (Some(gpu), _) => format!("cuda ({})", gpu.name),
            (None, Some(reason)) => format!("cpu (auto: {reason})"),
            (None, None) => "cpu".into(),
        }
    }

    /// Checks that this node can run `local_ranks` ranks as configured. It takes no GPU memory, so a
    /// launcher can call it.
    pub fn check(&self, config: &TrainerConfig, local_ranks: usize) -> Result<()> {
        if self.device == Device::Cpu {
            ensure!(
                config.backend != Backend::Nccl,
                "trainer.backend is \"nccl\", which needs GPUs, but the run is on the {}; remove it",
                self.describe()
            );
            return Ok(());
        }
        ensure!(
            local_ranks <= self.gpus || self.is_bound_by_slurm() || !self.uses_nccl(config),
            "{local_ranks} ranks on this node need a GPU each, but only {} can be seen; lower the \
             rank count, check CUDA_VISIBLE_DEVICES, or let them share with trainer.backend = \"gloo\"",
            self.gpus
        );
        for (number, Gpu { name, capability, .. }) in
            self.found.iter().enumerate().take(local_ranks)
        {
            ensure!(
                config.precision != Precision::Bf16Mixed || capability.0 >= 8,
                "bf16-mixed needs compute capability 8.0, but GPU {number} ({name}) has {}.{}; \
                 set trainer.precision = \"16-mixed\"",
                capability.0,
                capability.1
            );
        }
        Ok(())
    }

    /// SLURM can show each task just one GPU. The rendezvous checks that no two tasks have the same.
    fn is_bound_by_slurm(&self) -> bool {
        self.gpus == 1 && std::env::var_os("SLURM_STEP_GPUS").is_some()
    }

    /// Sets this process up as one of the node's ranks, and gives its device. `own_cores` is how many
    /// cores a scheduler has set aside for this rank alone.
    pub fn claim(
        &self,
        config: &TrainerConfig,
        local_rank: usize,
        local_ranks: usize,
        own_cores: Option<usize>,
    ) -> Result<RankDevice> {
        let threads = config.threads.unwrap_or_else(|| default_threads(local_ranks, own_cores));
        tch::set_num_threads(threads.try_into()?);
        crate::memory::avoid_page_faults();
        state::configure(self.device_of(local_rank), config).map_err(readable)?;
        self.assign(config, local_rank, local_ranks)
    }

    fn device_of(&self, local_rank: usize) -> tch::Device {
        match self.device {
            Device::Cuda => tch::Device::Cuda(local_rank % self.gpus),
            _ => tch::Device::Cpu,
        }
    }

    /// Gives the device of one of the node's ranks, and leaves libtorch's settings to the caller.
    pub fn assign(
        &self,
        config: &TrainerConfig,
        local_rank: usize,
        local_ranks: usize,
    ) -> Result<RankDevice> {
        self.check(config, local_ranks)?;
        let device = self.device_of(local_rank);
        let tch::Device::Cuda(number) = device else { return Ok(RankDevice::CPU) };
        let (free, total) = cuda::memory(number)?;
        let sizes = format!("{} of {} free", Size(free as u64), Size(total as u64));
        ensure!(
            free >= MIN_FREE_MEMORY,
            "GPU {number} has only {sizes}; choose another with CUDA_VISIBLE_DEVICES"
        );
        if free < total / 2 {
            tracing::warn!(audience = "all", "GPU {number} is in use already: {sizes}");
        }
        let uses_nccl = self.uses_nccl(config);
        if uses_nccl && local_ranks > self.gpus {
            tracing::warn!(
                "each task sees one GPU, so NCCL may fail to reach the others of its node; \
                 ask SLURM for --gpus-per-node in place of --gpus-per-task"
            );
        }
        Ok(RankDevice { device, nccl_gpu: uses_nccl.then(|| self.found[number].uuid.clone()) })
    }
}

/// libtorch's own choice (the physical cores, or `OMP_NUM_THREADS`), shared between the ranks.
pub fn default_threads(local_ranks: usize, own_cores: Option<usize>) -> usize {
    static AT_START: OnceLock<usize> = OnceLock::new();
    let threads = *AT_START.get_or_init(|| tch::get_num_threads().max(1) as usize);
    if std::env::var_os("OMP_NUM_THREADS").is_some() {
        return threads;
    }
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    share_of_cores(threads.min(allowed), local_ranks, own_cores)
}

fn share_of_cores(usable: usize, local_ranks: usize, own_cores: Option<usize>) -> usize {
    own_cores.map_or(usable / local_ranks.max(1), |own| own.min(usable)).max(1)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn driver(gpus: usize, capability: (i32, i32)) -> Result<Option<Driver>> {
        let gpu = Gpu { name: "T4".into(), uuid: "GPU-0".into(), capability, memory: 16 << 30 };
        Ok(Some(Driver { cuda: (13, 0), gpus: vec![gpu; gpus] }))
    }

    #[test]
    fn auto_falls_back_and_says_why_where_cuda_refuses() {
        let broken = || Err(anyhow!("driver mismatch"));
        type Found = fn() -> Result<Option<Driver>>;
        let cases: [(Found, bool, &str, Option<&str>); 5] = [
            (|| driver(2, (8, 0)), true, "cuda (T4)", None),
            (|| Ok(None), true, "cpu (auto: no NVIDIA driver)", Some("no NVIDIA driver")),
            (
                || driver(0, (8, 0)),
                true,
                "cpu (auto: no GPU is visible)",
                Some("no GPU is visible"),
            ),
            (|| driver(1, (8, 0)), false, "cpu (auto: the GPU cannot be used)", Some("no kernels")),
            (broken, true, "cpu (auto: the GPU cannot be used)", Some("driver mismatch")),
        ];
        for (found, loads, auto, refusal) in cases {
            let load = |_: &Driver| if loads { Ok(()) } else { Err(anyhow!("no kernels")) };
            assert_eq!(Hardware::decide(Device::Auto, found(), load).unwrap().describe(), auto);
            match (Hardware::decide(Device::Cuda, found(), load), refusal) {
                (Ok(hardware), None) => {
                    assert_eq!(
                        (hardware.gpus, hardware.uses_nccl(&TrainerConfig::default())),
                        (2, true)
                    )
                }
                (Err(error), Some(cause)) => assert!(error.to_string().contains(cause), "{error}"),
                (outcome, _) => panic!("{outcome:?}"),
            }
        }
    }

    #[test]
    fn cores_that_are_a_ranks_own_are_not_divided_again() {
        for (usable, ranks, own, expected) in [
            (32, 4, None, 8),
            (2, 4, None, 1),
            (8, 4, Some(8), 8),
            (32, 4, Some(6), 6),
            (4, 4, Some(8), 4),
        ] {
            assert_eq!(share_of_cores(usable, ranks, own), expected);
        }
    }

    #[test]
    fn too_few_gpus_and_too_old_ones_are_refused() {
        let hardware = Hardware::decide(Device::Cuda, driver(2, (7, 5)), |_| Ok(())).unwrap();
        let mut config = TrainerConfig::default();
        hardware.check(&config, 2).unwrap();
        assert!(hardware.check(&config, 3).unwrap_err().to_string().contains("only 2"));
        hardware.check(&TrainerConfig { backend: Backend::Gloo, ..config.clone() }, 3).unwrap();
        config.precision = Precision::Bf16Mixed;
        assert!(hardware.check(&config, 2).unwrap_err().to_string().contains("has 7.5"));
    }
}
