//! A run file that names Python code runs in Python, which loads this same command as a module.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use roundpen_run::RunConfig;

use crate::inputs::Supplier;

static SUPPLIER: OnceLock<Box<dyn Supplier + Send + Sync>> = OnceLock::new();
/// The command's arguments, where the process's are those of an interpreter.
static ARGUMENTS: OnceLock<Vec<OsString>> = OnceLock::new();

/// Says that this process is Python. It has a `supplier` if it has imported torch.
pub(crate) fn set_supplier(
    supplier: Option<Box<dyn Supplier + Send + Sync>>,
    arguments: &[OsString],
) {
    ARGUMENTS.get_or_init(|| arguments.to_vec());
    if let Some(supplier) = supplier {
        SUPPLIER.get_or_init(|| supplier);
    }
}

/// The supplier, if the run names Python code. A process that has none is replaced with
/// `python -m roundpen`, and this then returns only if that fails.
pub(crate) fn supplier_for(config: &RunConfig) -> Result<Option<&'static dyn Supplier>> {
    match SUPPLIER.get() {
        _ if !config.needs_python() => return Ok(None),
        Some(supplier) => return Ok(Some(&**supplier)),
        None => {}
    }
    let python = env::var_os("ROUNDPEN_PYTHON").unwrap_or_else(|| "python3".into());
    let error = Command::new(&python)
        .args(["-m", "roundpen"])
        .args(ARGUMENTS.get_or_init(|| env::args_os().collect()).iter().skip(1))
        .env("ROUNDPEN_BIN", env::current_exe()?)
        .exec();
    Err(anyhow!(
        "the run file names Python code, but {} does not start: {error}; name a Python that has \
         torch and roundpen in ROUNDPEN_PYTHON",
        python.display()
    ))
}
