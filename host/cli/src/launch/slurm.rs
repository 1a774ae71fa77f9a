//! The environment of a task that `srun` started.

use anyhow::{Context, Result};

use super::ancestors::Process;
use super::environment::{Variables, port_of_job};
use super::flags::ClusterFlags;
use super::member::Member;

/// A batch script has `SLURM_PROCID` too, so only a step's variables count. They do not count in a
/// step of one task, in an interactive shell, or where the flags place a launcher on each task.
pub(super) fn member(variables: &Variables<'_>, flags: &ClusterFlags) -> Result<Option<Member>> {
    const TASKS: &str = "SLURM_STEP_NUM_TASKS";
    let Some(ranks) = variables.number(TASKS)? else { return Ok(None) };
    if flags.are_launchers(ranks) || is_interactive(variables)? {
        return Ok(None);
    }
    let list = variables.text("SLURM_STEP_NODELIST").context("srun set no SLURM_STEP_NODELIST")?;
    let (host, nodes) = first_and_count(&list)
        .with_context(|| format!("cannot read SLURM_STEP_NODELIST={list}"))?;
    let node = variables.number("SLURM_NODEID")?.unwrap_or(0);
    let local_rank = variables.required("SLURM_LOCALID", TASKS)?;
    let (local_ranks, is_one_a_node) = match variables.text("SLURM_STEP_TASKS_PER_NODE") {
        Some(counts) => (
            tasks_on(&counts, node)
                .with_context(|| format!("cannot read SLURM_STEP_TASKS_PER_NODE={counts}"))?,
            counts == format!("1(x{ranks})") || ranks == nodes,
        ),
        None => (usize::div_ceil(ranks, nodes).max(local_rank + 1), ranks == nodes),
    };
    let has_whole_node = is_one_a_node || flags.nodes.map(usize::from) == Some(ranks);
    let (local_rank, local_ranks) = if has_whole_node { (0, 1) } else { (local_rank, local_ranks) };
    Ok(Some(Member {
        rank: variables.required("SLURM_PROCID", TASKS)?,
        ranks,
        local_rank,
        local_ranks,
        has_whole_node,
        own_cores: variables.number("SLURM_CPUS_PER_TASK")?,
        ranks_per_launcher: 1,
        told_by: TASKS,
        host,
        port: port_of_job(
            ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]
                .map(|name| variables.text(name)),
        ),
        ..Member::default()
    }))
}

/// Whether someone typed this command in `srun --pty bash`, where the other tasks do not run it.
///
/// The variables are the same for `srun --pty roundpen`, and a step that is started from such a
/// shell inherits them, so the processes have to tell the difference.
fn is_interactive(variables: &Variables<'_>) -> Result<bool> {
    if variables.text("SLURM_PTY_PORT").is_none() || variables.number("SLURM_PROCID")? != Some(0) {
        return Ok(false);
    }
    let Some(task) = variables.number("SLURM_TASK_PID")? else { return Ok(true) };
    // An interactive shell puts each command in a process group of its own.
    let is_the_task = Process::current().is_some_and(|process| [task, 0].contains(&process.group));
    // So does `timeout`, but only a task with a terminal leads a session.
    let has_no_terminal = Process::find(task).is_some_and(|task| {
        task.session != task.id && task.parent().is_some_and(|parent| parent.name == "slurmstepd")
    });
    Ok(!is_the_task && !has_no_terminal)
}

/// The first host and the number of hosts in a list such as `gpu[08-11,14],login1`.
fn first_and_count(list: &str) -> Option<(String, usize)> {
    let mut depth = 0;
    let between_hosts = |c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && depth == 0
    };
    let groups: Vec<_> = list.split(between_hosts).map(expand).collect::<Option<_>>()?;
    let count = groups.iter().try_fold(0usize, |sum, (_, count)| sum.checked_add(*count))?;
    Some((groups.into_iter().next()?.0, count))
}

/// The same for one pattern, which may have several ranges: `rack[1-2]n[01-04]`.
fn expand(mut pattern: &str) -> Option<(String, usize)> {
    let (mut first, mut hosts) = (String::new(), 1usize);
    while let Some((before, rest)) = pattern.split_once('[') {
        let (ranges, after) = rest.split_once(']')?;
        let mut count = 0usize;
        for range in ranges.split(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            count = count
                .checked_add(high.parse::<usize>().ok()?.checked_sub(low.parse().ok()?)?)?
                .checked_add(1)?;
        }
        first.extend([before, ranges.split([',', '-']).next()?]);
        (pattern, hosts) = (after, hosts.checked_mul(count)?);
    }
    first.push_str(pattern);
    (!first.is_empty() && !first.contains(']')).then_some((first, hosts))
}

/// The tasks on one node, from counts such as `2(x3),1`.
fn tasks_on(counts: &str, mut node: usize) -> Option<usize> {
    for group in counts.split(',') {
        let (tasks, repeats) = group.trim_end_matches(')').split_once("(x").unwrap_or((group, "1"));
        match node.checked_sub(repeats.parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};
    use roundpen_core::config::TrainerConfig;

    use super::super::cluster::Cluster;
    use super::super::detect::read;
    use super::*;

    #[test]
    fn node_lists_are_read_in_their_documented_forms() {
        for (list, expected) in [
            ("node1", Some(("node1", 1))),
            ("a,b,c", Some(("a", 3))),
            ("gpu[08-11,14],login1", Some(("gpu08", 6))),
            ("lx[15,18,32-33]", Some(("lx15", 4))),
            ("rack[0-63]_blade[0-41]", Some(("rack0_blade0", 64 * 42))),
            ("n[1-2].example.org,m[3-4]", Some(("n1.example.org", 4))),
            ("n[1-", None),
            ("n[4-2]", None),
        ] {
            assert_eq!(
                first_and_count(list),
                expected.map(|(host, count)| (host.into(), count)),
                "{list}"
            );
        }
    }

    proptest::proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_list_is_refused_or_begins_with_a_plain_host(
            list in r"(n|é|[0-9]{1,2}|18446744073709551615|[\[\],()x+-]|\[1-2\]|\(x[0-9]\)){0,10}",
            node in 0..4usize,
        ) {
            tasks_on(&list, node);
            if let Some((host, count)) = first_and_count(&list) {
                assert!(count > 0 && !host.is_empty() && !host.contains(['[', ']', ',']), "{host}");
            }
        }
    }

    #[test]
    fn tasks_are_counted_by_node() {
        assert_eq!(
            [0, 2, 3, 4].map(|node| tasks_on("2(x3),1", node)),
            [Some(2), Some(2), Some(1), None]
        );
    }

    #[test]
    fn a_step_makes_ranks_but_a_batch_script_does_not() {
        let script = "SLURM_JOB_ID=7 SLURM_NTASKS=7 SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3";
        assert_eq!(read(script, &ClusterFlags::default()).unwrap(), None);
        let step = format!(
            "{script} SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NODELIST=n[03-06] SLURM_STEP_TASKS_PER_NODE=2(x3),1"
        );
        let member = read(&step, &ClusterFlags::default()).unwrap().unwrap();
        assert_eq!(
            (member.rank, member.ranks, member.local_ranks, member.host.as_str()),
            (6, 7, 1, "n03")
        );
        let inner = read(&format!("{step} WORLD_SIZE=2 RANK=1"), &ClusterFlags::default())
            .unwrap()
            .unwrap();
        assert_eq!((inner.rank, inner.ranks), (1, 2));
    }

    #[test]
    fn the_only_task_of_a_node_starts_as_many_ranks_as_are_wanted() {
        let step =
            "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[1-2] SLURM_LOCALID=0 SLURM_PROCID=1";
        for (exported, ranks, gpus, max_restarts, expected) in [
            ("", None, 0, 0, None),
            ("", None, 1, 0, None),
            ("", None, 4, 0, Some(4)),
            ("", Some(2), 4, 0, None),
            ("", Some(6), 0, 0, Some(3)),
            ("", None, 0, 1, Some(1)),
            ("WORLD_SIZE=4", None, 4, 0, Some(2)),
            ("WORLD_SIZE=2", None, 4, 0, Some(4)),
            ("WORLD_SIZE=2 RANK=1", None, 4, 0, None),
        ] {
            let task = read(&format!("{step} {exported}"), &ClusterFlags::default());
            let trainer = TrainerConfig { ranks, ..TrainerConfig::default() };
            let cluster = Cluster::for_task(&task.unwrap().unwrap(), &trainer, gpus, max_restarts);
            let local_ranks = cluster.unwrap().map(|cluster| cluster.local_ranks);
            assert_eq!(local_ranks, expected, "{exported} {ranks:?} {gpus} {max_restarts}");
        }
    }
}
