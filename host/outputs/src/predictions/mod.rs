//! Writes a model's outputs as safetensors or CSV, in memory that does not grow with the rows.

mod spool;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::array::{Array, DType, NamedArrays};
use roundpen_core::storage;
use serde_json::json;
use spool::{Output, Spool};

/// A file of predictions in the making. It appears, whole, at [`Predictions::finish`].
pub struct Predictions {
    path: PathBuf,
    is_csv: bool,
    spools: Vec<Spool>,
}

impl Predictions {
    /// Checks that `path` names a format and can be written.
    pub fn new(path: &Path) -> Result<Self> {
        let shown = path.display();
        let is_csv = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => true,
            Some("safetensors") => false,
            _ => bail!("{shown} names no format; end it with .safetensors or .csv"),
        };
        ensure!(!path.is_dir(), "{shown} is a folder; name a file");
        let path = std::path::absolute(path)?;
        let predictions = Self { path, is_csv, spools: Vec::new() };
        tempfile::tempfile_in(predictions.folder())
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(|| format!("cannot write in the folder of {shown}"))?;
        Ok(predictions)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Adds the next rows. Every call gives the same outputs, in the same order.
    pub fn push(&mut self, outputs: &NamedArrays) -> Result<()> {
        if self.spools.is_empty() {
            for (name, array) in outputs {
                self.spools.push(Spool::new(name, array.dtype(), self.folder())?);
            }
        }
        let names = outputs.iter().map(|(name, _)| name);
        ensure!(
            names.eq(self.spools.iter().map(|spool| &spool.name)),
            "the outputs with a value for each row differ between batches; choose them with --select"
        );
        let mut spools = self.spools.iter_mut().zip(outputs);
        let pushed = spools.try_for_each(|(spool, (_, array))| spool.push(array));
        pushed.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Writes the file, and gives its number of rows. `class_names`, if any, label the scores.
    pub fn finish(self, class_names: &[String]) -> Result<usize> {
        let outputs: Vec<_> = self.spools.into_iter().map(Spool::close).collect::<Result<_>>()?;
        let rows = outputs.first().context("there were no rows to predict")?.shape[0];
        ensure!(outputs.iter().all(|output| output.shape[0] == rows), "the outputs' rows differ");
        storage::replace_with(&self.path, |out| match self.is_csv {
            true => write_csv(&outputs, class_names, out),
            false => write_safetensors(&outputs, class_names, out),
        })?;
        Ok(rows)
    }
}

/// The `safetensors` crate wants each tensor in memory, so the header is written here.
fn write_safetensors(
    outputs: &[Output],
    class_names: &[String],
    out: &mut dyn Write,
) -> Result<()> {
    // With the widest elements first, every tensor is aligned.
    let mut outputs: Vec<_> = outputs.iter().collect();
    outputs.sort_by_key(|output| std::cmp::Reverse(output.dtype.size()));
    let (mut header, mut start) = (json!({}), 0);
    if !class_names.is_empty() {
        header["__metadata__"] = json!({ "classes": serde_json::to_string(class_names)? });
    }
    for Output { name, dtype, shape, .. } in &outputs {
        let end = start + shape.iter().product::<usize>() * dtype.size();
        let dtype = format!("{dtype:?}").to_uppercase();
        header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        start = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for output in outputs {
        for row in output.rows() {
            row.walk(&mut |bytes, lacking| {
                out.write_all(bytes)?;
                io::copy(&mut io::repeat(0).take((lacking * output.dtype.size()) as u64), out)?;
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn write_csv(outputs: &[Output], class_names: &[String], out: &mut dyn Write) -> Result<()> {
    let mut csv = csv::Writer::from_writer(out);
    csv.write_record(outputs.iter().flat_map(|output| column_names(output, class_names)))?;
    let mut all_rows: Vec<_> = outputs.iter().map(|output| (output.dtype, output.rows())).collect();
    for _ in 0..outputs[0].shape[0] {
        for (dtype, rows) in &mut all_rows {
            rows.next().context("a row is missing")?.walk(&mut |bytes, lacking| {
                let cells = cells(*dtype, bytes)?.into_iter();
                let mut cells = cells.chain(std::iter::repeat_n(String::new(), lacking));
                Ok(cells.try_for_each(|cell| csv.write_field(cell))?)
            })?;
        }
        csv.write_record(None::<&str>)?;
    }
    Ok(csv.flush()?)
}

/// `score`; `logits_cat` for scores of named classes; otherwise with indices, as `hidden_3_0`.
fn column_names(output: &Output, class_names: &[String]) -> Vec<String> {
    let (name, row_shape) = (&output.name, &output.shape[1..]);
    let is_scores = name.contains("logit") || name.contains("prob");
    if is_scores && row_shape == [class_names.len()] {
        return class_names.iter().map(|class| format!("{name}_{class}")).collect();
    }
    row_shape.iter().fold(vec![name.clone()], |names, &size| {
        names.iter().flat_map(|name| (0..size).map(move |at| format!("{name}_{at}"))).collect()
    })
}

/// Each element, in the fewest digits that read back as the same number.
fn cells(dtype: DType, bytes: &[u8]) -> Result<Vec<String>> {
    if dtype == DType::I64 {
        return Ok(bytes
            .as_chunks()
            .0
            .iter()
            .map(|&n| i64::from_le_bytes(n).to_string())
            .collect());
    }
    let values = Array::new(dtype, vec![bytes.len() / dtype.size()], bytes.to_vec())?.to_f64();
    let cell = |value: f64| match dtype {
        DType::F64 => format!("{value:?}"),
        _ if dtype.is_float() => format!("{:?}", value as f32),
        _ => value.to_string(),
    };
    Ok(values.into_iter().map(cell).collect())
}
