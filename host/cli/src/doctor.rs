//! `roundpen doctor`: what this machine offers, and whether ranks can talk on it.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundpen_core::config::{Device, Size, TrainerConfig};
use roundpen_core::ranks::Rendezvous;
use roundpen_plugin::{Language, find_toolchain};
use roundpen_torch::cuda::{self, Driver};
use roundpen_torch::{Group, Hardware};

use crate::output::report;

const LANGUAGES: [(&str, Language); 3] = [
    ("Rust plugins", Language::Rust),
    ("Python plugins", Language::Python),
    ("JavaScript plugins", Language::Js),
];

/// Prints the report. It fails if something that training needs is broken, not if it is absent.
pub(crate) fn run() -> Result<ExitCode> {
    let mut is_healthy = true;
    let mut check = |topic: &str, outcome: Result<String>| {
        is_healthy &= outcome.is_ok();
        line(topic, &outcome.unwrap_or_else(|error| format!("FAILED: {error:#}")));
    };
    line("roundpen", env!("CARGO_PKG_VERSION"));
    let file = cuda::loaded_library("libtorch_cpu.so").unwrap_or_default();
    line("libtorch", &format!("{} ({})", roundpen_torch::torch_version(), file.display()));
    let bridge = cuda::loaded_library("libroundpen_torch.so");
    line("bridge", &bridge.map_or("built in".into(), |file| file.display().to_string()));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    line("CPU", &format!("{cores} cores available"));

    check("NVIDIA driver", Driver::find().map(describe_driver));
    let loaded = |file: PathBuf| format!("loaded {}", file.display());
    let none = |error: anyhow::Error| format!("none: {error:#}");
    line("CUDA kernels", &cuda::load_kernels().map_or_else(none, loaded));
    if cuda::load_kernels().is_ok() {
        line("NCCL", &cuda::find_nccl().map_or_else(none, |()| "found".into()));
    }
    let config = TrainerConfig { threads: Some(1), ..TrainerConfig::default() };
    let hardware = Hardware::choose(&config)?;
    line("device = \"auto\"", &hardware.describe());

    let cpu = Hardware::choose(&TrainerConfig { device: Device::Cpu, ..config.clone() })?;
    check("all-reduce, gloo", all_reduce(&cpu, &config, 2));
    // One GPU trains without NCCL.
    if hardware.gpus > 1 || hardware.gpus == 1 && cuda::find_nccl().is_ok() {
        check("all-reduce, nccl", all_reduce(&hardware, &config, hardware.gpus));
    }
    for (topic, language) in LANGUAGES {
        let found = find_toolchain(language, Path::new(".")).map(|program| describe_tool(&program));
        line(topic, &found.unwrap_or_else(none));
    }
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn line(topic: &str, finding: &str) {
    report(&format!("{topic:<20}{finding}"));
}

fn describe_driver(driver: Option<Driver>) -> String {
    let Some(Driver { cuda: (major, minor), gpus }) = driver else { return "none".into() };
    let mut text = format!("runs CUDA {major}.{minor}; GPUs: {}", gpus.len());
    for (number, gpu) in gpus.iter().enumerate() {
        let ((major, minor), memory) = (gpu.capability, Size(gpu.memory as u64));
        let topic = format!("GPU {number}");
        text += &format!("\n{topic:<20}{}, capability {major}.{minor}, {memory}", gpu.name);
    }
    text
}

/// Has ranks on threads of this process sum their numbers, through the store and the sockets that
/// a run would use.
fn all_reduce(hardware: &Hardware, config: &TrainerConfig, ranks: usize) -> Result<String> {
    let socket =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let (port, listener) = (socket.local_addr()?.port(), socket.into_raw_fd());
    let run_rank = |rank: usize| -> Result<_> {
        let device = hardware.claim(config, rank, ranks, None)?;
        let rendezvous = Rendezvous {
            rank,
            ranks,
            local_rank: rank,
            local_ranks: ranks,
            host: Ipv4Addr::LOCALHOST.to_string(),
            port,
            serves: rank == 0,
            listener: (rank == 0).then_some(listener),
            timeout: Duration::from_secs(60),
            told_by: "",
        };
        let group = Group::connect(&rendezvous, &device)?;
        let sum = group.sum(&[rank as f32 + 1.0], device.device)?;
        ensure!(sum == [(ranks * (ranks + 1) / 2) as f32], "rank {rank} got the sum {sum:?}");
        Ok(group)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || run_rank(rank))).collect();
        let groups =
            threads.into_iter().map(|t| t.join().map_err(|_| anyhow!("a rank panicked"))?);
        groups.collect::<Result<Vec<_>>>().map(|_| format!("ok between {ranks} local ranks"))
    })
}

fn describe_tool(program: &Path) -> String {
    let output = Command::new(program).arg("--version").stdin(Stdio::null()).output();
    let version = output.map(|output| output.stdout).unwrap_or_default();
    format!("{} ({})", String::from_utf8_lossy(&version).trim(), program.display())
}
