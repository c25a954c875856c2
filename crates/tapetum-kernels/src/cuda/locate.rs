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

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

fn has_name_from(path: &Path, start: &str) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// The `lib` folders of pip's `nvidia` packages: first for a Python beside this program, then for
/// the one on the path.
fn wheel_folders() -> &'static [PathBuf] {
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| {
        // Inside Python, only the first argument still names the virtual environment.
        let programs = std::env::args_os()
            .next()
            .map(PathBuf::from)
            .into_iter()
            .chain(std::env::current_exe());
        let beside = programs.map(|program| program.with_file_name("python3"));
        let mut folders = Vec::new();
        for python in beside.chain(["python3".into()]) {
            let mut command = Command::new(python);
            command
                .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
                .stdin(Stdio::null());
            let listing = command
                .output()
                .map(|output| output.stdout)
                .unwrap_or_default();
            // The list also has the working folder, as a relative path, which is no place to load
            // code from.
            for root in String::from_utf8_lossy(&listing)
                .lines()
                .map(Path::new)
                .filter(|root| root.is_absolute())
            {
                folders.extend(
                    entries(&root.join("nvidia"))
                        .into_iter()
                        .map(|package| package.join("lib")),
                );
            }
        }
        folders
    })
}

/// Each name for the loader's own search, and then each file of these names in the usual folders.
/// Python is asked for its folders only once the others have been used up.
fn candidates(names: &[String]) -> impl Iterator<Item = PathBuf> {
    let system = DRIVER_FOLDERS
        .into_iter()
        .chain([TOOLKIT_FOLDER])
        .map(PathBuf::from);
    let wheels = std::iter::once_with(wheel_folders).flatten().cloned();
    let files = system
        .chain(wheels)
        .flat_map(move |folder| names.iter().map(move |name| folder.join(name)));
    names
        .iter()
        .map(PathBuf::from)
        .chain(files.filter(|file| file.exists()))
}

/// The first that is new enough. A damaged one is reported, so that another is never used in its
/// place unnoticed.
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
        match error {
            libloading::Error::DlSym { .. } => Self::TooOld(text),
            // The loader has only its message to tell a missing file from a missing dependency or a
            // damaged file.
            _ if text.starts_with(&format!(
                "{}: cannot open shared object file: No such",
                file.display()
            )) =>
            {
                Self::Absent
            }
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

/// `stem.so.N`, from the newest CUDA that is no newer than `major`.
fn versioned(stem: &str, major: c_int) -> Vec<String> {
    (12..=major)
        .rev()
        .map(|version| format!("{stem}.so.{version}"))
        .collect()
}

/// Only the wheels for CUDA 12 have that in their names.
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

/// One that can compile for all these compute capabilities.
pub fn open_nvrtc(major: c_int, capabilities: &[u32]) -> Result<Nvrtc, Error> {
    let open = |file: &Path| {
        // NVRTC asks the loader for its built-ins by name, which works outside the loader's path
        // only once they are loaded.
        let beside = file.parent().map(entries).unwrap_or_default();
        for builtins in beside
            .iter()
            .filter(|path| has_name_from(path, "libnvrtc-builtins.so."))
        {
            // SAFETY: its initialisers are harmless. It stays loaded for as long as the process
            // lives.
            std::mem::forget(unsafe { Library::new(builtins) });
        }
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
    open_first(candidates(&versioned("libnvrtc", major)), open).map_err(|problem| {
        advice(
            "libnvrtc",
            &problem,
            "cuda-nvrtc",
            &wheel("nvidia-cuda-nvrtc", major),
        )
    })
}

pub fn open_blas(major: c_int) -> Result<Blas, Error> {
    let open = |file: &Path| Blas::open(file).map_err(|error| Unusable::new(file, &error));
    open_first(candidates(&versioned("libcublasLt", major)), open).map_err(|problem| {
        advice(
            "libcublasLt",
            &problem,
            "libcublas",
            &wheel("nvidia-cublas", major),
        )
    })
}

pub fn open_nccl(major: c_int) -> Result<Nccl, Error> {
    let open = |file: &Path| Nccl::open(file).map_err(|error| Unusable::new(file, &error));
    open_first(candidates(&["libnccl.so.2".to_owned()]), open).map_err(|problem| {
        advice(
            "libnccl",
            &problem,
            "libnccl2",
            &format!("nvidia-nccl-cu{major}"),
        )
    })
}
