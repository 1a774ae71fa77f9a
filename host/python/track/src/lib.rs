//! The extension module under `roundpen.track`: the journal, the sandbox and the tracker handle,
//! without libtorch. It also runs the commands that need none, and compiles plugins.

mod attempt;
mod command;
mod error;
mod settings;
mod trackers;

pub use error::value_error;
use pyo3::prelude::*;
pub use trackers::Trackers;

#[pymodule]
mod roundpen_track {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use roundpen_sandbox::Sandbox;

    #[pymodule_export]
    use crate::attempt::{Attempt, run_id};
    #[pymodule_export]
    use crate::trackers::Trackers;

    /// Names the command that compiles plugins, since this process's executable cannot.
    #[pyfunction]
    fn compile_plugins_with(program: PathBuf, arguments: Vec<OsString>) {
        Sandbox::compile_with(program, arguments);
    }

    /// Has plugins leave all signal handlers to the program.
    #[pyfunction]
    fn trap_without_signals() {
        Sandbox::trap_without_signals();
    }

    /// Compiles the plugin on standard input, and gives the exit status.
    #[pyfunction]
    fn serve_as_compiler() -> i32 {
        Sandbox::serve_as_compiler()
    }

    /// Runs the `roundpen` command, and gives its exit status. What needs libtorch gets `refusal`.
    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>, refusal: &str) -> u8 {
        py.detach(|| crate::command::run(arguments, refusal))
    }
}
