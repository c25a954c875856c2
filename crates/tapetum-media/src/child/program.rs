//! Starts a second copy of whatever program this crate is a part of.
//!
//! The copy never reaches its `main`, because the crate's start-up hook takes it over. Where the
//! crate is in a shared library, as in Python, the copy is made to load that library first.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// This link leads to the running program even after its file has been replaced or deleted.
const EXECUTABLE: &str = "/proc/self/exe";
/// A child needs these to find libraries and fonts. It is shown no others, which may be secrets.
const INHERITED_VARIABLES: [&str; 4] = [
    "LD_LIBRARY_PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "FONTCONFIG_FILE",
];

static LIBRARY: OnceLock<File> = OnceLock::new();

/// Opens the shared library that holds this code, if there is one. This is done as it is loaded,
/// so that children run the same version after an upgrade.
pub fn hold_library() {
    let Some(path) = mapped_file(hold_library as fn() as usize) else {
        return;
    };
    if fs::read_link(EXECUTABLE).is_ok_and(|executable| executable == path) {
        return;
    }
    // A clone never takes the number of a standard stream that happens to be closed.
    if let Ok(library) = File::open(path).and_then(|file| file.try_clone()) {
        LIBRARY.get_or_init(|| library);
    }
}

/// Finds the file that is mapped at an address. A line of the map starts with a range of addresses
/// in hexadecimal, and ends with a path.
fn mapped_file(address: usize) -> Option<PathBuf> {
    let map = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&map).lines().find_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, _) = rest.split_once(' ')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let path = &line[line.find('/')?..];
        range.contains(&address).then(|| path.into())
    })
}

pub fn command(name: &str) -> io::Result<Command> {
    let mut command = Command::new(EXECUTABLE);
    command.arg0(name);
    // Should the hook not run, this makes most programs end at once.
    command.arg("--version");
    command.env_clear();
    for variable in INHERITED_VARIABLES {
        command.envs(std::env::var_os(variable).map(|value| (variable, value)));
    }
    // Each further arena of glibc would take 64 MB of the child's address space.
    command.env("MALLOC_ARENA_MAX", "1");
    // Ctrl-C goes to a whole group, and a server that gets it still finishes its requests.
    command.process_group(0);
    command.stderr(Stdio::null());
    match LIBRARY.get() {
        // Only the standard streams are handed on, and the child has no other use for this one.
        Some(library) => command
            .stdout(library.try_clone()?)
            .env("LD_PRELOAD", "/proc/self/fd/1"),
        None => command.stdout(Stdio::null()),
    };
    Ok(command)
}
