//! The `tapetum` command.

mod cli;
mod server;

use std::process::ExitCode;

fn main() -> ExitCode {
    tapetum_kernels::cpu::limit_allocator_arenas();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader of our output has gone, as `head` does.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            cli::report_fatal(&error);
            ExitCode::FAILURE
        }
    }
}
