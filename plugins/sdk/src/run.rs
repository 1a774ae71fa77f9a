//! The identity of a run.

use crate::bindings::roundpen::plugin::types::RunInfo;

/// The identity of a run. All but `rank` is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// 32 hexadecimal digits; kept on resume.
    pub id: String,
    /// The run file's `name`.
    pub name: String,
    /// The main rank's run folder, for showing to people: a plugin cannot open it.
    pub folder: String,
    /// The run file's `seed`.
    pub seed: u64,
    /// This process's rank, from 0.
    pub rank: u32,
    /// How many ranks there are, on all nodes.
    pub ranks: u32,
    /// This plugin's name in the run, which is also the name of its folder.
    pub plugin_name: String,
}

impl Run {
    #[cfg_attr(not(target_arch = "wasm32"), allow(dead_code))]
    pub(crate) fn of(info: RunInfo) -> Self {
        let RunInfo { id, name, folder, seed, rank, ranks, plugin_name } = info;
        Self { id, name, folder, seed, rank, ranks, plugin_name }
    }
}
