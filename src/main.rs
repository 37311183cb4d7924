//! The `handoff-fs` program. All of it is in the library.

fn main() -> std::process::ExitCode {
    handoff_fs::run_command_line()
}
