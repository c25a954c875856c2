//! Finds NVIDIA's libraries where they are usually installed, so that no variable has to be set.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

use super::libraries::{Blas, Driver, Nccl, Nvrtc};
use crate::Error;

/// Where container runtimes and WSL mount the driver.
const DRIVER_FOLDERS: [&str; 3] = [
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/usr/lib/wsl/lib",
];
const TOOLKIT_FOLDER: &str = "/usr/local/cuda/lib64";

/// The sorted paths in a folder. One that cannot be read counts as empty.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let Ok(listing) = folder.read_dir() else {
        return Vec::new();
    };
    let mut paths: Vec<PathBuf> = listing.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name_starts_with(path: &Path, start: &str) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// The Python interpreters to ask: first any beside this program, then the one on the path.
fn pythons() -> Vec<PathBuf> {
    let mut programs = Vec::new();
    // Inside Python, only the first argument still names the virtual environment.
    programs.extend(std::env::args_os().next().map(PathBuf::from));
    programs.extend(std::env::current_exe());
    let beside = programs
        .iter()
        .map(|program| program.with_file_name("python3"));
    beside.chain(["python3".into()]).collect()
}

/// The folders from which a Python imports. There are none if it does not run.
fn import_folders(python: &Path) -> Vec<PathBuf> {
    let output = Command::new(python)
        .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
        .stdin(Stdio::null())
        .output();
    let Ok(output) = output else {
        return Vec::new();
    };
    let listing = String::from_utf8_lossy(&output.stdout);
    // The list also has the working folder, as a relative path, which is no place to load code
    // from.
    let folders = listing.lines().map(PathBuf::from);
    folders.filter(|folder| folder.is_absolute()).collect()
}

/// The `lib` folders of pip's `nvidia` packages.
fn wheel_folders() -> &'static [PathBuf] {
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| {
        let mut folders = Vec::new();
        for python in pythons() {
            for root in import_folders(&python) {
                for package in entries(&root.join("nvidia")) {
                    folders.push(package.join("lib"));
                }
            }
        }
        folders
    })
}

/// The files to try, in order: each bare name, for the loader's own search, and then each file of
/// these names in the usual folders. The iterator is lazy, so Python is asked for its folders only
/// once the others have been used up.
fn candidates(names: &[String]) -> impl Iterator<Item = PathBuf> {
    let system = DRIVER_FOLDERS
        .into_iter()
        .chain([TOOLKIT_FOLDER])
        .map(PathBuf::from);
    let wheels = std::iter::once_with(wheel_folders).flatten().cloned();
    let files = system
        .chain(wheels)
        .flat_map(move |folder| names.iter().map(move |name| folder.join(name)));
    let bare_names = names.iter().map(PathBuf::from);
    bare_names.chain(files.filter(|file| file.exists()))
}

/// Opens the first file that is new enough. A damaged one is an error, so that another is never
/// used in its place unnoticed.
fn open_first<T>(
    files: impl Iterator<Item = PathBuf>,
    open: impl Fn(&Path) -> Result<T, Unusable>,
) -> Result<T, Unusable> {
    let mut problem = Unusable::Absent;
    for file in files {
        match open(&file) {
            Ok(library) => return Ok(library),
            Err(error @ Unusable::Broken(_)) => return Err(error),
            Err(error) if matches!(problem, Unusable::Absent) => problem = error,
            Err(_) => {}
        }
    }
    Err(problem)
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is not installed")]
    Absent,
    #[error("it is too old: {0}")]
    TooOld(String),
    #[error("{0}")]
    Broken(String),
}

impl Unusable {
    fn new(file: &Path, error: &libloading::Error) -> Self {
        let text = error.to_string();
        // The loader has only its message to tell a missing file from a missing dependency or a
        // damaged file.
        let missing = format!(
            "{}: cannot open shared object file: No such",
            file.display()
        );
        match error {
            libloading::Error::DlSym { .. } => Self::TooOld(text),
            _ if text.starts_with(&missing) => Self::Absent,
            _ => Self::Broken(text),
        }
    }
}

pub fn open_driver() -> Result<Driver, Unusable> {
    let name = "libcuda.so.1";
    let mounted = DRIVER_FOLDERS
        .into_iter()
        .map(|folder| Path::new(folder).join(name));
    let files = std::iter::once(name.into()).chain(mounted.filter(|file| file.exists()));
    open_first(files, |file| {
        Driver::open(file).map_err(|error| Unusable::new(file, &error))
    })
}

/// The names `stem.so.N`, for each CUDA version from `major` down to 12.
fn versioned(stem: &str, major: c_int) -> Vec<String> {
    (12..=major)
        .rev()
        .map(|version| format!("{stem}.so.{version}"))
        .collect()
}

/// The name of a library's wheel. Only the wheels for CUDA 12 have the version in their names.
fn wheel(name: &str, major: c_int) -> String {
    if major == 12 {
        format!("{name}-cu12")
    } else {
        name.to_owned()
    }
}

fn advice(library: &str, problem: &Unusable, package: &str, wheel: &str) -> Error {
    let upgrade = if matches!(problem, Unusable::TooOld(_)) {
        " --upgrade"
    } else {
        ""
    };
    Error::Device(format!(
        "the GPU needs {library} ({problem}); `pip install {wheel}{upgrade}`, or install NVIDIA's {package} package, or \
         give --device cpu"
    ))
}

/// NVRTC asks the loader for its built-ins by name. Outside the loader's path, that works only once
/// they are loaded.
fn load_nvrtc_builtins(nvrtc_file: &Path) {
    let Some(folder) = nvrtc_file.parent() else {
        return;
    };
    for path in entries(folder) {
        if name_starts_with(&path, "libnvrtc-builtins.so.") {
            // SAFETY: its initialisers are harmless. It stays loaded for as long as the process
            // lives.
            std::mem::forget(unsafe { Library::new(&path) });
        }
    }
}

/// Opens an NVRTC that can compile for all these compute capabilities.
pub fn open_nvrtc(major: c_int, capabilities: &[u32]) -> Result<Nvrtc, Error> {
    let open = |file: &Path| {
        load_nvrtc_builtins(file);
        let nvrtc = Nvrtc::open(file).map_err(|error| Unusable::new(file, &error))?;
        let broken = |error: Error| Unusable::Broken(error.to_string());
        let known = nvrtc.capabilities().map_err(broken)?;
        let Some(unknown) = capabilities
            .iter()
            .find(|capability| !known.contains(capability))
        else {
            return Ok(nvrtc);
        };
        let (major, minor) = nvrtc.version().map_err(broken)?;
        Err(Unusable::TooOld(format!(
            "NVRTC {major}.{minor} cannot compile for this card's sm_{unknown}"
        )))
    };
    let wheel = wheel("nvidia-cuda-nvrtc", major);
    open_first(candidates(&versioned("libnvrtc", major)), open)
        .map_err(|problem| advice("libnvrtc", &problem, "cuda-nvrtc", &wheel))
}

pub fn open_blas(major: c_int) -> Result<Blas, Error> {
    let open = |file: &Path| Blas::open(file).map_err(|error| Unusable::new(file, &error));
    let wheel = wheel("nvidia-cublas", major);
    open_first(candidates(&versioned("libcublasLt", major)), open)
        .map_err(|problem| advice("libcublasLt", &problem, "libcublas", &wheel))
}

pub fn open_nccl(major: c_int) -> Result<Nccl, Error> {
    let open = |file: &Path| Nccl::open(file).map_err(|error| Unusable::new(file, &error));
    let wheel = format!("nvidia-nccl-cu{major}");
    open_first(candidates(&["libnccl.so.2".to_owned()]), open)
        .map_err(|problem| advice("libnccl", &problem, "libnccl2", &wheel))
}
