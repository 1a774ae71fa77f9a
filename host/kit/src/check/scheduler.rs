//! The rules for schedulers.

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::engine::ParameterGroup;
use roundpen_core::plugin::{Plan, Scheduler};
use roundpen_sandbox::Plugin;

use super::advice::is_deliberate;
use super::rule::Rule;
use super::samples::{self, LONG_RUN, NON_FINITE, val_loss};
use super::shared;
use super::subject::{Subject, is_refusal};
use super::verdict::Verdict;

pub(super) const RULES: &[Rule] = &[
    Rule {
        name: shared::CALL_ORDER,
        demand: "It takes a save and a resume before its first step",
        fix: "Mend the error shown. Let save, restore and resume work at any time after start",
        run: |subject| {
            let mut run = Run::start(subject, Some(STEPS))?;
            run.resume()?;
            run.steps(2).map(|()| Verdict::Pass)
        },
    },
    Rule {
        name: "empty-run",
        demand: "It takes, or refuses with an error, a run of no steps or of unknown length",
        fix: "Do not divide by the planned steps or count on them; return an error (in Python, a ValueError) that names the key to set",
        run: empty_run,
    },
    Rule {
        name: "finite-rates",
        demand: "Its rates are finite and not negative, in short and long runs and past their end",
        fix: "Clamp its progress to the planned length, and set only values that a group has",
        run: finite_rates,
    },
    Rule {
        name: "repeatable",
        demand: "Its rates are the same in every instance, however often it is saved",
        fix: "Compute rates from its config, its state and its arguments alone, and change nothing in save",
        run: |subject| {
            same_as_straight(subject, "when saved at each step", |run| run.save().map(drop))
        },
    },
    Rule {
        name: "state",
        demand: "Resumed at any step, it gives the rates of a straight run, bit for bit",
        fix: "Put its step count, and all else that it remembers, into its saved state",
        run: |subject| same_as_straight(subject, "after a resume", Run::resume),
    },
    Rule {
        name: "new-length",
        demand: "Its rates stay finite when the run is resumed with another length",
        fix: "Work out in start what depends on the plan, and keep it out of the saved state",
        run: new_length,
    },
    Rule {
        name: "non-finite",
        demand: "Its rates stay finite when the monitored metric does not",
        fix: "Treat a NaN or infinite metric as no improvement",
        run: non_finite,
    },
    Rule {
        name: "unicode",
        demand: "It takes parameter groups with any name",
        fix: "Return each group under the name that it came with",
        run: |subject| {
            let names = [samples::unicode_names(), samples::long_names()].concat();
            Run::start_named(subject, Some(STEPS), &names)?.steps(2).map(|()| Verdict::Pass)
        },
    },
    Rule {
        name: "limits",
        demand: shared::LIMITS_DEMAND,
        fix: shared::LIMITS_FIX,
        run: |subject| {
            let mut run = Run::start(subject, Some(LONG_RUN))?;
            run.steps(LONG_RUN)?;
            run.save()?;
            shared::check_usage(&run.plugin, LONG_RUN)
        },
    },
];

const STEPS: u64 = 40;

struct Run {
    plugin: Plugin,
    scheduler: Box<dyn Scheduler>,
    plan: Plan,
    first_groups: Vec<ParameterGroup>,
    groups: Vec<ParameterGroup>,
    step: u64,
}

impl Run {
    fn start(subject: &Subject, length: Option<u64>) -> Result<Self> {
        let names: Vec<String> = (0..8).map(|index| format!("group{index}")).collect();
        Self::start_named(subject, length, &names)
    }

    /// Starts on two groups, or on as many as its config asks for by giving a value for each.
    fn start_named(subject: &Subject, length: Option<u64>, names: &[String]) -> Result<Self> {
        let first = Self::start_on(subject, length, &names[..2]);
        if !first.as_ref().is_err_and(is_refusal) {
            return first;
        }
        let mut others =
            (1..=names.len()).map(|count| Self::start_on(subject, length, &names[..count]));
        others.find(Result::is_ok).unwrap_or(first)
    }

    fn start_on(subject: &Subject, length: Option<u64>, names: &[String]) -> Result<Self> {
        let group = |(number, name): (u32, &String)| {
            let values = [("lr".into(), 0.1 / f64::from(number)), ("momentum".into(), 0.9)];
            let more = subject.description.all_values.then(|| ("weight_decay".into(), 0.01));
            let values = values.into_iter().chain(more).collect();
            ParameterGroup { name: name.clone(), optimizer: 0, values }
        };
        let first_groups: Vec<_> = (1..).zip(names).map(group).collect();
        let (plan, plugin) = (plan_of(length), subject.plugin()?);
        let (mut scheduler, mut groups) = (plugin.scheduler(0)?, first_groups.clone());
        scheduler.start(plan, &mut groups).context("starting")?;
        let run = Self { plugin, scheduler, plan, first_groups, groups, step: 0 };
        run.check_values()?;
        Ok(run)
    }

    fn steps(&mut self, count: u64) -> Result<()> {
        (0..count).try_for_each(|_| self.step_with(val_loss(self.step)))
    }

    /// Makes one step. The scheduler gets `metric` if it has a default monitor, or refuses to step
    /// without one.
    fn step_with(&mut self, metric: f64) -> Result<()> {
        self.step += 1;
        let given = self.plugin.default_monitor().map(|_| metric);
        let stepped = match self.scheduler.step(given, &mut self.groups) {
            Err(error) if given.is_none() && is_refusal(&error) => {
                self.scheduler.step(Some(metric), &mut self.groups).map_err(|_| error)
            }
            stepped => stepped,
        };
        stepped.with_context(|| format!("at step {}", self.step))?;
        self.check_values()
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        self.scheduler.save().with_context(|| format!("saving at step {}", self.step))
    }

    fn resume(&mut self) -> Result<()> {
        let state = self.save()?;
        self.scheduler = self.plugin.scheduler(0)?;
        self.scheduler.start(self.plan, &mut self.first_groups.clone())?;
        let restored = self.scheduler.restore(&state, &mut self.groups);
        restored.with_context(|| format!("resuming at step {}", self.step))?;
        self.check_values()
    }

    fn check_values(&self) -> Result<()> {
        for (group, first) in self.groups.iter().zip(&self.first_groups) {
            for (key, value) in &group.values {
                ensure!(first.values.contains_key(key), "it sets the unknown value \"{key}\"");
                let step = self.step;
                ensure!(
                    value.is_finite() && *value >= 0.0,
                    "at step {step} it sets {key} to {value}"
                );
            }
        }
        Ok(())
    }
}

fn plan_of(length: Option<u64>) -> Plan {
    let updates_per_epoch = length.map(|length| length.min(10));
    Plan { scheduler_steps: length, updates: length, updates_per_epoch }
}

pub(super) fn ordinary_run(subject: &Subject) -> Result<()> {
    Run::start(subject, Some(STEPS))?.steps(STEPS)
}

fn empty_run(subject: &Subject) -> Result<Verdict> {
    let mut verdict = Verdict::Pass;
    for (length, steps, run) in [(Some(0), 0, "of no steps"), (None, STEPS, "of unknown length")] {
        match Run::start(subject, length) {
            Err(error) if is_deliberate(&error) => {
                let note = format!("it refuses a run {run}: {}", error.root_cause());
                verdict = verdict.and(Verdict::Note(note));
            }
            started => started
                .and_then(|mut s| s.steps(steps))
                .with_context(|| format!("in a run {run}"))?,
        }
    }
    Ok(verdict)
}

fn finite_rates(subject: &Subject) -> Result<Verdict> {
    for length in [1, 2, 7, STEPS, 500] {
        // An error of its own is a fair answer to a run that is too short, or that has ended.
        let fairly = |result: Result<()>| {
            result.or_else(|e| if is_deliberate(&e) { Ok(()) } else { Err(e) })
        };
        let result = match Run::start(subject, Some(length)) {
            Ok(mut run) => run.steps(length).and_then(|()| fairly(run.steps(5))),
            Err(error) if length < STEPS => fairly(Err(error)),
            Err(error) => Err(error),
        };
        result.with_context(|| format!("in a run planned for {length} steps"))?;
    }
    Ok(Verdict::Pass)
}

/// A run may be resumed with more steps or fewer.
fn new_length(subject: &Subject) -> Result<Verdict> {
    let mut verdict = Verdict::Pass;
    for (made, length) in [(STEPS, 3 * STEPS), (STEPS / 2, STEPS / 2 + 5)] {
        let mut run = Run::start(subject, Some(STEPS))?;
        run.steps(made)?;
        run.plan = plan_of(Some(length));
        match run.resume().and_then(|()| run.steps(length - made)) {
            Err(error) if is_deliberate(&error) => {
                verdict = Verdict::Note(format!("it refuses another length: {error:#}"));
            }
            resumed => resumed.with_context(|| {
                format!("planned for {STEPS} steps, and resumed at step {made} for {length}")
            })?,
        }
    }
    Ok(verdict)
}

/// Compares a straight run with one that is disturbed after each step.
fn same_as_straight(
    subject: &Subject,
    how: &str,
    disturb: fn(&mut Run) -> Result<()>,
) -> Result<Verdict> {
    let mut straight = Run::start(subject, Some(STEPS))?;
    let mut other = Run::start(subject, Some(STEPS))?;
    for step in 1..=STEPS {
        straight.steps(1)?;
        other.steps(1)?;
        disturb(&mut other)?;
        if let Some((left, right)) = straight.groups.iter().zip(&other.groups).find(|(a, b)| a != b)
        {
            bail!("at step {step} it gives {:?}, but {how} {:?}", left.values, right.values);
        }
    }
    Ok(Verdict::Pass)
}

fn non_finite(subject: &Subject) -> Result<Verdict> {
    for metric in NON_FINITE {
        let mut run = Run::start(subject, Some(STEPS))?;
        let mut play = || {
            (0..STEPS / 2).try_for_each(|_| run.step_with(metric))?;
            run.resume()?;
            run.steps(STEPS / 2)
        };
        play().with_context(|| format!("with a metric of {metric}"))?;
    }
    Ok(Verdict::Pass)
}
