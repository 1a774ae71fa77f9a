//! Halves the weight decay in each step, and takes 0.25 from the named value `penalty`.

use roundpen_sdk::prelude::*;

#[derive(Deserialize)]
struct Values {}

impl Scheduler for Values {
    fn describe(about: About) -> About {
        about.all_values()
    }

    fn step(&mut self, _: Option<f64>, groups: &mut [Group]) -> Result {
        for group in groups.iter_mut() {
            let decay = group.get("weight_decay").context("there is no weight_decay")?;
            group.set("weight_decay", decay / 2.0);
        }
        if let Some(penalty) = groups[0].get("penalty") {
            groups[0].set("penalty", penalty - 0.25);
        }
        Ok(())
    }
}

export_scheduler!(Values);
