//! The entry point of the `tapetum` binary.

/// Rust's runtime opens /dev/null for a closed stdout before `main`, and an answer would vanish there with status 0.
/// The loader calls this earlier.
// SAFETY: the section holds pointers to C functions, and this one uses nothing that the runtime has yet to set up.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static RESERVE_CLOSED_STREAMS: extern "C" fn() = tapetum::internal::reserve_closed_streams;

fn main() -> std::process::ExitCode {
    tapetum::internal::run_command(std::env::args_os().collect()).into()
}
