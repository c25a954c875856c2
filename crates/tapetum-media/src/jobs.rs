//! Lists the jobs that run in child processes, and hooks them into the start of the program.

use crate::child::{self, Job};
use crate::{decode, pdf, video};

static JOBS: &[&Job] = &[
    &decode::HEIF_JOB,
    &decode::JPEG_2000_JOB,
    &pdf::JOB,
    &video::JOB,
];

/// The loader calls this before `main`, or as it loads the shared library that holds this crate. So
/// any program that links the crate can be its own child, and has nothing to set up.
// SAFETY: the section holds pointers to C functions. This one uses only libc, which is set up by
// then, and parts of the standard library that do not depend on `main`.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;

extern "C" fn at_start() {
    child::serve_if_child(JOBS);
    child::hold_library();
}
