//! The files of a run's final weights, as `from_pretrained` loads them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use roundpen_core::ranks::Ranks;
use roundpen_core::weights::{self, Entry, TensorFile, TensorFiles, TensorSource};
use roundpen_core::{folder, storage};
use serde_json::json;

use crate::checkpoint;

/// Writes `weights` one tensor at a time, and gives the files' names. They are `STEM.safetensors` if
/// all fits into `largest` bytes, and otherwise numbered files and an index.
pub(crate) fn save(
    out: &Path,
    stem: &str,
    weights: &dyn TensorSource,
    largest: u64,
) -> Result<Vec<String>> {
    let (parts, total_size) = split_into_files(weights::file_order(weights)?, largest);
    let temporary = |name: &str| out.join(format!("{}{name}", storage::TEMPORARY_PREFIX));
    let (mut names, mut weight_map) = (Vec::new(), BTreeMap::new());
    for (n, entries) in parts.iter().enumerate() {
        let name = match parts.len() {
            1 => format!("{stem}.safetensors"),
            count => format!("{stem}-{:05}-of-{count:05}.safetensors", n + 1),
        };
        storage::replace_with(&temporary(&name), |own| {
            weights::write_entries(weights, entries, None, own)
        })?;
        weight_map.extend(entries.iter().map(|(tensor, ..)| (tensor, name.clone())));
        names.push(name);
    }
    if parts.len() > 1 {
        let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        names.push(format!("{stem}.safetensors.index.json"));
        storage::replace(&temporary(&names[parts.len()]), format!("{index:#}\n").as_bytes())?;
    }

    // An earlier attempt's files move out of the way, unless the new ones equal them. Its index goes
    // first and the new one comes last, so that no index ever names a mixture.
    let (hash, earlier) =
        (|path| File::open(path).and_then(storage::sha256_of).ok(), find(out, stem)?);
    if !earlier.iter().all(|name| hash(out.join(name)) == hash(temporary(name))) {
        for name in earlier {
            let kept = folder::earlier_path(out, &name)?;
            fs::rename(out.join(&name), &kept)?;
            tracing::info!("the earlier {name} is now {}", kept.display());
        }
    }
    for name in &names {
        let target = out.join(name);
        fs::rename(temporary(name), &target)
            .with_context(|| format!("cannot write {}", target.display()))?;
    }
    Ok(names)
}

/// Collective: [`save`] for a sharded model. Each rank writes its shards, and the main rank joins them.
pub(crate) fn save_sharded(
    out: Option<&Path>,
    stem: &str,
    weights: &dyn TensorSource,
    largest: u64,
    ranks: &dyn Ranks,
) -> Result<Vec<String>> {
    let own = out.map(|out| out.join(format!("{}shards", storage::TEMPORARY_PREFIX)));
    let scratch = checkpoint::main_ranks_path(own.as_deref(), ranks)?;
    let files = checkpoint::write_shards(&scratch, [(stem, weights)], ranks)?;
    let Some(out) = out else { return Ok(Vec::new()) };
    let open = |name: &String| TensorFile::new(File::open(scratch.join(name))?);
    let joined = TensorFiles::new(files.keys().map(open).collect::<Result<_>>()?)?;
    let names = save(out, stem, &joined, largest)?;
    drop(joined);
    fs::remove_dir_all(&scratch)?;
    Ok(names)
}

/// Groups tensors into files of at most `largest` bytes, and gives their total size. A larger tensor
/// gets a file of its own.
fn split_into_files(entries: Vec<Entry>, largest: u64) -> (Vec<Vec<Entry>>, u64) {
    let (mut parts, mut current, mut filled, mut total) = (Vec::new(), Vec::new(), 0, 0);
    for entry in entries {
        let size = (entry.2.iter().product::<usize>() * entry.1.size()) as u64;
        if filled > 0 && filled + size > largest {
            parts.push(std::mem::take(&mut current));
            filled = 0;
        }
        (filled, total) = (filled + size, total + size);
        current.push(entry);
    }
    parts.push(current);
    (parts, total)
}

/// The names of the files that `out` has for `stem`, any index first.
fn find(out: &Path, stem: &str) -> Result<Vec<String>> {
    let is_own = |name: &String| {
        let rest = name.strip_prefix(stem).unwrap_or_default();
        let numbers = rest.strip_prefix('-').and_then(|own| own.strip_suffix(".safetensors"));
        let numbers = numbers.and_then(|own| own.split_once("-of-"));
        matches!(rest, ".safetensors" | ".safetensors.index.json")
            || numbers.is_some_and(|(n, all)| n.parse::<u32>().and(all.parse::<u32>()).is_ok())
    };
    let names = fs::read_dir(out)?.flatten().filter_map(|own| own.file_name().into_string().ok());
    let mut names: Vec<String> = names.filter(is_own).collect();
    names.sort_by_key(|name| !name.ends_with(".json"));
    Ok(names)
}
