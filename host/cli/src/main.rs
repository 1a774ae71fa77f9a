//! The `roundpen` command.

fn main() -> std::process::ExitCode {
    roundpen::run_command_line()
}
