//! Fits a line with the library: a tch model, a stream that differs by rank, and a set that reloads.
//!
//! Run it with `./x cargo run --release --example library -- runs/line 2`, for two ranks.

use anyhow::Result;
use roundpen::tch::nn::{self, Module, VarStore};
use roundpen::tch::{self, Device, Reduction, Tensor};
use roundpen::{
    Data, Dataset, Draw, Mode, Model, NamedTensors, Resume, RunConfig, Set, Trainer, Weight,
};

struct Line {
    store: VarStore,
    layer: nn::Linear,
}

impl Model for Line {
    fn weights(&self) -> Vec<Weight> {
        Weight::all_in(&self.store)
    }

    fn forward(&mut self, batch: &NamedTensors, _: Mode) -> Result<NamedTensors> {
        let loss =
            self.layer.forward(batch.get("x")?).f_mse_loss(batch.get("y")?, Reduction::Mean)?;
        Ok([("loss", loss)].into())
    }
}

/// Points on the line y = 3x + 1.
fn points(numbers: impl Iterator<Item = usize>) -> NamedTensors {
    let x: Vec<f32> = numbers.map(|number| (number as f32).sin()).collect();
    let x = Tensor::from_slice(&x).view([x.len() as i64, 1]);
    [("y", &x * 3.0 + 1.0), ("x", x)].into()
}

/// A set that gains a row with each epoch.
struct Growing(usize);

impl Dataset for Growing {
    fn rows(&self) -> usize {
        self.0
    }

    fn fetch(&mut self, indices: &[usize], _: Draw) -> Result<NamedTensors> {
        Ok(points(indices.iter().copied()))
    }

    fn reload(&mut self, epoch: u64) -> Result<()> {
        self.0 = 10 + epoch as usize;
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let mut config = RunConfig::parse(
        r#"
        trainer = { max_epochs = 20, log_every_n_steps = 1 }
        optimizer = { kind = "sgd", lr = 0.2 }
        tracker = { use = "csv" }
        "#,
    )?;
    config = config.set("out", arguments.next().unwrap_or("runs/line".into()))?;
    if let Some(ranks) = arguments.next() {
        config = config.set("trainer.ranks", ranks.parse::<u16>()?)?;
    }

    tch::manual_seed(0);
    let store = VarStore::new(Device::Cpu);
    let layer = nn::linear(store.root() / "layer", 1, 1, Default::default());
    let mut trainer = Trainer::new(config, Line { store, layer })?.resume(Resume::Newest);

    // Rank 0 has five batches and an empty one; the other ranks have three.
    let stream = Set::stream(|_epoch, rank, _ranks| {
        let sizes = if rank == 0 { vec![8, 8, 0, 8, 8, 8] } else { vec![8; 3] };
        let batch =
            move |(index, rows)| Ok(points((0..rows).map(|row| 100 * rank + 8 * index + row)));
        Ok(sizes.into_iter().enumerate().map(batch))
    });
    let data = Data::new(stream).val(Growing(10));
    let summary = trainer.fit_with(data, |trackers| trackers.log_text("goal", "y = 3x + 1"))?;

    let validation = trainer.validate(Growing(10))?;
    let test = trainer.test(points(1000..1100))?;
    if trainer.rank() == 0 {
        println!(
            "{} steps; val/loss {:e}; test/loss {:e}",
            summary.step, validation["val/loss"], test["test/loss"]
        );
    }
    Ok(())
}
