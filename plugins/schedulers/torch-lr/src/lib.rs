//! PyTorch's learning-rate schedulers, under their own names and arguments.

mod cosine;
mod cycle;
mod factor;
mod plateau;
mod schedule;
#[cfg(test)]
mod tests;

use roundpen_sdk::config;
use roundpen_sdk::prelude::*;
use schedule::{Position, Schedule};

macro_rules! kinds {
    ($($name:literal $type:ty,)*) => {
        const KINDS: &[&str] = &[$($name),*];

        fn read(kind: &str, arguments: &Value) -> Option<Result<Box<dyn Schedule>>> {
            match kind {
                $($name => Some(config::parse::<$type>(arguments).map(|parsed| Box::new(parsed) as _)),)*
                _ => None,
            }
        }

        fn describe_arguments(about: About) -> About {
            about$(.form::<$type>($name))*
        }
    };
}

kinds! {
    "StepLR" factor::Step,
    "MultiStepLR" factor::MultiStep,
    "ExponentialLR" factor::Exponential,
    "ConstantLR" factor::Constant,
    "LinearLR" factor::Linear,
    "PolynomialLR" factor::Polynomial,
    "CosineAnnealingLR" cosine::Annealing,
    "CosineAnnealingWarmRestarts" cosine::WarmRestarts,
    "OneCycleLR" cycle::OneCycle,
    "CyclicLR" cycle::Cyclic,
    "ReduceLROnPlateau" plateau::Plateau,
}

#[derive(Deserialize)]
#[serde(try_from = "Settings")]
struct TorchLr {
    schedule: Box<dyn Schedule>,
    position: Position,
}

impl TryFrom<Settings> for TorchLr {
    type Error = String;

    fn try_from(mut settings: Settings) -> Result<Self, String> {
        let Some(Value::String(kind)) = settings.remove("kind") else {
            return Err(format!("set kind to one of {}", KINDS.join(", ")));
        };
        let Some(schedule) = read(&kind, &settings.into()) else {
            let hint = config::hint(&kind, KINDS.iter().copied());
            return Err(format!("kind: no scheduler \"{kind}\"; {hint}"));
        };
        let schedule = schedule.and_then(|schedule| schedule.check().map(|()| schedule));
        let schedule = schedule.map_err(|error| format!("{kind}: {error:#}"))?;
        Ok(Self { schedule, position: Position::default() })
    }
}

impl Scheduler for TorchLr {
    fn describe(about: About) -> About {
        let about = about.doc("kind", &format!("Required: one of {}", KINDS.join(", ")));
        describe_arguments(about).example(json!({ "kind": "CosineAnnealingLR" }))
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.position)
    }

    fn default_monitor(&self) -> Option<String> {
        self.schedule.default_monitor()
    }

    fn start(&mut self, plan: Plan, groups: &mut [Group]) -> Result {
        self.schedule.start(plan, groups)?;
        self.position.length = self.schedule.length();
        self.schedule.apply(&mut self.position, None, groups)
    }

    fn resume(&mut self, groups: &mut [Group]) -> Result {
        if self.position.length == self.schedule.length() {
            return Ok(());
        }
        self.position.length = self.schedule.length();
        self.schedule.recompute(&mut self.position, groups)
    }

    fn step(&mut self, metric: Option<f64>, groups: &mut [Group]) -> Result {
        self.position.step += 1;
        self.schedule.apply(&mut self.position, metric, groups)
    }
}

export_scheduler!(TorchLr);
