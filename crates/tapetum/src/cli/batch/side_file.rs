//! The hidden files in which a batch prepares what will replace one of its outputs.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io;
use std::path::{Path, PathBuf};

/// It ends the name of a copy that will be renamed to the output.
pub const COPY_SUFFIX: &str = ".new";

pub fn path_beside(output: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(output.file_name().unwrap_or_default());
    name.push(suffix);
    output.with_file_name(name)
}

/// Makes an empty file. It will hold answers, so it takes the `permissions` of an output.
pub fn create(path: &Path, permissions: Permissions) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)?;
    file.set_len(0)?;
    // Some file systems have no permissions to set.
    let _ = file.set_permissions(permissions);
    Ok(file)
}
