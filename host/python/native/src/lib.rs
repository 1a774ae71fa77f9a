//! The extension module under `roundpen.Trainer`.
//!
//! The loop runs with the GIL released, and calls the objects of `roundpen._training` for the model's
//! passes, the batches and the optimizers' steps.

mod calls;
mod data;
mod model;
mod optimizer;
mod peers;
mod rank;
mod settings;
mod supply;
mod tensors;

use pyo3::prelude::*;

#[pymodule]
mod roundpen_python {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use roundpen_sandbox::Sandbox;

    #[pymodule_export]
    use crate::peers::Peers;
    #[pymodule_export]
    use crate::rank::{Interrupt, Rank, launched_as};
    #[pymodule_export]
    use crate::settings::Settings;
    use crate::supply::Job;

    /// Names the command that compiles plugins, since this process's executable cannot.
    #[pyfunction]
    fn compile_plugins_with(program: PathBuf, arguments: Vec<OsString>) {
        Sandbox::compile_with(program, arguments);
    }

    /// Runs the `roundpen` command, and gives its exit status. Without a `job` it acts like the binary.
    #[pyfunction]
    #[pyo3(signature = (arguments, job = None))]
    fn command(py: Python<'_>, arguments: Vec<OsString>, job: Option<Py<PyAny>>) -> u8 {
        let supplier = job.map(|job| Box::new(Job(job)) as _);
        py.detach(|| roundpen::guest::run_with_supplier(arguments, supplier))
    }

    /// Writes a line to the run's log.
    #[pyfunction]
    fn log(py: Python<'_>, message: &str, is_warning: bool) {
        py.detach(|| match is_warning {
            true => tracing::warn!("{message}"),
            false => tracing::info!("{message}"),
        });
    }
}
