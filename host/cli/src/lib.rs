//! Roundpen trains PyTorch models in a native process. Its trackers, hooks and learning-rate
//! schedulers are sandboxed WebAssembly components.
//!
//! This library does what the `roundpen` command does, for a [`Model`] written with [`tch`] and for
//! data that a program brings itself. It runs the same loop, plugins, checkpoints and ranks.
//!
//! ```no_run
//! use roundpen::tch::nn::{self, Module, VarStore};
//! use roundpen::tch::{Device, Kind, Reduction, Tensor};
//! use roundpen::{Data, Mode, Model, NamedTensors, Resume, RunConfig, Trainer, Weight};
//!
//! struct Line {
//!     store: VarStore,
//!     layer: nn::Linear,
//! }
//!
//! impl Model for Line {
//!     fn weights(&self) -> Vec<Weight> {
//!         Weight::all_in(&self.store)
//!     }
//!
//!     fn forward(&mut self, batch: &NamedTensors, _: Mode) -> anyhow::Result<NamedTensors> {
//!         let guess = self.layer.forward(batch.get("x")?);
//!         Ok([("loss", guess.f_mse_loss(batch.get("y")?, Reduction::Mean)?)].into())
//!     }
//! }
//!
//! fn points(rows: i64) -> NamedTensors {
//!     let x = Tensor::linspace(-1.0, 1.0, rows, (Kind::Float, Device::Cpu)).view([rows, 1]);
//!     [("y", &x * 3.0 + 1.0), ("x", x)].into()
//! }
//!
//! fn main() -> anyhow::Result<()> {
//!     let config = RunConfig::parse(
//!         r#"
//!         out = "runs/line"
//!         trainer = { max_epochs = 20 }
//!         optimizer = { kind = "sgd", lr = 0.1 }
//!         tracker = { use = "tensorboard" }
//!         "#,
//!     )?;
//!     let store = VarStore::new(Device::Cpu);
//!     let layer = nn::linear(store.root() / "layer", 1, 1, Default::default());
//!
//!     let mut trainer = Trainer::new(config, Line { store, layer })?.resume(Resume::Newest);
//!     let summary = trainer.fit(Data::new(points(1000)).val(points(100)))?;
//!     println!("{} at step {}: {:?}", summary.status, summary.step, summary.metrics);
//!     Ok(())
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | Train, resume and evaluate | [`Trainer`], [`RunConfig`], [`Resume`], [`Summary`] |
//! | Bring a model | [`Model`], [`Weight`] |
//! | Bring data | [`Data`], [`Dataset`], [`Set::stream`] |
//! | Log to the run's trackers | [`Trainer::fit_with`], [`TrackerHandle`] |
//!
//! Errors are [`anyhow::Error`]s; print one with `{:#}` for its whole cause. Logs go through
//! [`tracing`], to standard error unless the program has set a subscriber of its own.
//!
//! A program needs libtorch's folder on `LD_LIBRARY_PATH` or in its run path.

mod command;
mod config;
mod dataset;
mod doctor;
mod eval;
mod eval_flags;
mod flags;
#[doc(hidden)]
pub mod guest;
mod init;
mod inputs;
mod job;
mod launch;
mod output;
mod predict;
mod process;
mod progress;
mod python;
mod signals;
mod train;
mod trainer;
mod world;

#[doc(hidden)]
pub use command::run_command_line;
pub use config::RunConfig;
pub use dataset::{Data, Dataset, Draw, Set};
pub use roundpen_core::metrics::Metrics;
pub use roundpen_core::run::{RunInfo, Status};
pub use roundpen_core::tracking::{Delivery, Histogram, Summary, Table, TrackerHandle};
pub use roundpen_run::Resume;
pub use roundpen_torch::{Mode, Model, NamedTensors, Role, Weight};
pub use tch;
pub use trainer::Trainer;
