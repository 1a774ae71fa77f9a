//! Defaults and checks that span several tables.

use std::path::{Path, PathBuf};

use anyhow::Result;
use roundpen_core::config::{
    Checked, EmaConfig, OptimizerConfig, PluginConfig, is_default, require, within,
};
use roundpen_core::plugin::{INITIAL_LR, Kind};
use roundpen_core::suggest;

use super::tables::RunConfig;

/// What schedulers can set in each parameter group.
const GROUP_VALUES: [&str; 3] = ["lr", "momentum", "weight_decay"];

impl RunConfig {
    /// Every plugin with its kind, and its position among those of its kind.
    pub fn plugins(&self) -> impl Iterator<Item = (Kind, usize, &PluginConfig)> {
        [
            (Kind::Scheduler, &self.scheduler),
            (Kind::Hook, &self.hook),
            (Kind::Tracker, &self.tracker),
        ]
        .into_iter()
        .flat_map(|(kind, list)| list.iter().enumerate().map(move |(i, p)| (kind, i, p)))
    }

    /// Fills in the defaults for names, the run folder and the optimizer.
    pub(super) fn fill_in(&mut self, default_name: &str) {
        if self.name.is_empty() {
            self.name = default_name.into();
        }
        if self.out.as_os_str().is_empty() {
            self.out = Path::new("runs").join(self.name.replace('/', "-"));
        }
        if self.optimizer.is_empty() {
            self.optimizer.push(OptimizerConfig::default());
        }
        let several = self.optimizer.len() > 1;
        for (i, optimizer) in self.optimizer.iter_mut().enumerate().filter(|o| o.1.name.is_empty())
        {
            let kind = &optimizer.kind;
            optimizer.name = if several { format!("{kind}-{i}") } else { kind.clone() };
        }
        for plugin in self.hook.iter_mut().chain(&mut self.tracker).filter(|p| p.name.is_empty()) {
            plugin.name = PluginConfig::new(&plugin.source).name;
        }
        // Schedulers have no folder, so the same one twice needs no name from the user.
        for i in 0..self.scheduler.len() {
            if self.scheduler[i].name.is_empty() {
                let name = PluginConfig::new(&self.scheduler[i].source).name;
                let taken = self.scheduler.iter().any(|other| other.name == name);
                self.scheduler[i].name = if taken { format!("{name}-{i}") } else { name };
            }
        }
        for (i, set) in self.data.val.iter_mut().enumerate().skip(1) {
            set.name.get_or_insert_with(|| i.to_string());
        }
    }

    /// Checks all but `[model]` and the data sets, which a program may bring itself.
    pub(super) fn check(&self) -> Checked {
        require(self.data.batch_size > 0, "data.batch_size", "is 0; give 1 or more")?;
        within("trainer", self.trainer.check())?;
        within("checkpoint", self.checkpoint.check())?;
        within("ema", self.ema.as_ref().map_or(Ok(()), EmaConfig::check))?;
        within("fsdp", self.fsdp.check())?;
        let problem = "does nothing without trainer.strategy = \"fsdp\"; set that, or remove it";
        require(self.trainer.is_sharded() || is_default(&self.fsdp), "fsdp", problem)?;
        for (name, value) in &self.values {
            let (key, is_taken) = (format!("values.{name}"), GROUP_VALUES.contains(&name.as_str()));
            require(
                !is_taken && ![INITIAL_LR, "name"].contains(&&**name),
                &key,
                "is a parameter group's; choose another name",
            )?;
            require(value.is_finite(), &key, format!("is {value}; give a finite number"))?;
        }
        for (i, metric) in self.metric.iter().enumerate() {
            within(&format!("metric.{i}"), metric.check())?;
        }
        for (i, optimizer) in self.optimizer.iter().enumerate() {
            within(&format!("optimizer.{i}"), roundpen_torch::check_optimizer(optimizer))?;
            let taken = self.optimizer[..i].iter().any(|other| other.name == optimizer.name);
            require(!taken, &format!("optimizer.{i}.name"), "is taken; give each its own name")?;
        }
        let mut names = Vec::new();
        for (kind, i, plugin) in self.plugins() {
            within(&format!("{kind}.{i}"), plugin.check(kind))?;
            let problem = format!("\"{}\" is taken; set name = \"…\" on one of them", plugin.name);
            require(!names.contains(&&plugin.name), &format!("{kind}.{i}.name"), problem)?;
            names.push(&plugin.name);
        }
        self.scheduler.iter().enumerate().try_for_each(|(i, scheduler)| {
            within(&format!("scheduler.{i}.optimizer"), self.check_optimizer_of(scheduler))?;
            let Some(target) = &scheduler.target else { return Ok(()) };
            let known = || GROUP_VALUES.into_iter().chain(self.values.keys().map(String::as_str));
            let problem = format!(
                "cannot be \"{target}\"; {}. A value that the model reads needs an entry in [values]",
                suggest::hint(target, known())
            );
            require(known().any(|name| name == target), &format!("scheduler.{i}.target"), problem)
        })
    }

    fn check_optimizer_of(&self, scheduler: &PluginConfig) -> Checked {
        let names: Vec<&str> = self.optimizer.iter().map(|o| o.name.as_str()).collect();
        match scheduler.optimizer.as_deref() {
            Some(name) => {
                let hint = suggest::hint(name, names.iter().copied());
                require(names.contains(&name), "", format!("cannot be \"{name}\"; {hint}"))
            }
            None => {
                require(names.len() == 1, "", format!("is needed: one of {}", names.join(", ")))
            }
        }
    }

    pub(super) fn check_inputs(&self) -> Checked {
        within("model", self.model.check())?;
        within("data", self.data.check())?;
        require(
            !self.trainer.is_sharded() || self.model.python.is_some(),
            "trainer.strategy",
            "\"fsdp\" needs a model in Python, and cannot shard an exported or built-in one; set \
             model.python, or use trainer.shard_optimizer",
        )?;
        require(self.data.train.is_some(), "data.train", "is missing; add [data.train] with a file")
    }

    /// Replaces the path of each input file by what `visit` makes of its key and path.
    pub(super) fn visit_files(
        &mut self,
        mut visit: impl FnMut(&str, &Path) -> Result<PathBuf>,
    ) -> Result<()> {
        for (table, files) in [("model", self.model.files()), ("data", self.data.files())] {
            for (key, path) in files {
                *path = visit(&format!("{table}.{key}"), path)?;
            }
        }
        let lists = [
            ("scheduler", &mut self.scheduler),
            ("hook", &mut self.hook),
            ("tracker", &mut self.tracker),
        ];
        for (kind, list) in lists {
            for (i, plugin) in list.iter_mut().enumerate() {
                if let Some(path) = plugin.path() {
                    plugin.source =
                        visit(&format!("{kind}.{i}.use"), path)?.to_string_lossy().into();
                }
            }
        }
        Ok(())
    }
}
