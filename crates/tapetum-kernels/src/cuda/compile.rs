//! Compiles the kernels with NVRTC, and keeps the result on disk.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::libraries::{Handle, Nvrtc, returned};
use super::program::Module;
use crate::{DType, Error};

/// Names a folder whose files replace the built-in sources of the same names, so that an edit needs
/// no rebuild.
const SOURCES_VARIABLE: &str = "TAPETUM_KERNELS";

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("kernels/", $name)))),*] };
}

/// Each module includes its files in this order.
const GENERAL: &[(&str, &str)] = sources!(
    "common.cuh",
    "rows.cuh",
    "inputs.cuh",
    "linear.cuh",
    "quantized.cuh",
    "adapters.cuh",
    "experts.cuh",
    "pages.cuh",
    "attention.cuh",
    "indexer.cuh",
    "recurrent.cuh",
    "draw.cuh"
);
const FLASH: &[(&str, &str)] = sources!("common.cuh", "pages.cuh", "flash.cuh", "flash_decode.cuh");
/// No module includes this directly, but `common.cuh` does.
const INSTRUCTIONS: &[(&str, &str)] = sources!("ptx.cuh");

pub struct Compiled {
    /// This is machine code and not PTX, since a driver may refuse the PTX of an NVRTC that is
    /// newer than itself.
    pub cubin: Vec<u8>,
    /// The assembler's report, which gives each kernel's registers and spills.
    pub log: String,
}

/// All that decides a cubin, but for NVRTC's version.
#[derive(Debug)]
struct Source {
    main: String,
    /// Each header's name and text.
    headers: Vec<(&'static str, Cow<'static, str>)>,
    options: Vec<String>,
}

/// The folder that an environment variable names, unless the variable is unset or empty.
fn folder_from(variable: &str) -> Option<PathBuf> {
    let value = std::env::var_os(variable)?;
    (!value.is_empty()).then(|| value.into())
}

fn read_header(name: &str, built_in: &'static str) -> Result<Cow<'static, str>, Error> {
    let Some(folder) = folder_from(SOURCES_VARIABLE) else {
        return Ok(built_in.into());
    };
    let path = folder.join(name);
    match std::fs::read_to_string(&path) {
        Ok(text) => Ok(text.into()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && folder.is_dir() => {
            Ok(built_in.into())
        }
        Err(error) => Err(Error::Device(format!(
            "could not read {}, for {SOURCES_VARIABLE}: {error}",
            path.display()
        ))),
    }
}

/// Compiles modules for one compute capability and one type, and keeps their cubins.
pub struct Compiler {
    nvrtc: Arc<Nvrtc>,
    capability: u32,
    dtype: DType,
    cubins: Mutex<HashMap<Module, Arc<[u8]>>>,
}

impl Compiler {
    pub fn new(nvrtc: Arc<Nvrtc>, capability: u32, dtype: DType) -> Self {
        Self {
            nvrtc,
            capability,
            dtype,
            cubins: Mutex::default(),
        }
    }

    fn source(&self, module: Module) -> Result<Source, Error> {
        let stored = match self.dtype {
            DType::F32 => "F32",
            DType::Bf16 => "BF16",
            DType::F16 => "F16",
        };
        let mut options = vec![
            format!("-arch=sm_{}", self.capability),
            format!("-DSTORED={stored}"),
            "-std=c++17".to_owned(),
            "--ptxas-options=-v".to_owned(),
        ];
        let files = match module {
            Module::General => GENERAL,
            Module::Flash(head) => {
                options.push(format!("-DHEAD={head}"));
                FLASH
            }
        };
        let includes = files
            .iter()
            .map(|(name, _)| format!("#include \"{name}\"\n"));
        let mut headers = Vec::new();
        for &(name, built_in) in files.iter().chain(INSTRUCTIONS) {
            headers.push((name, read_header(name, built_in)?));
        }
        Ok(Source {
            main: includes.collect(),
            headers,
            options,
        })
    }

    pub fn compile(&self, module: Module) -> Result<Compiled, Error> {
        self.run_nvrtc(&self.source(module)?)
    }

    fn run_nvrtc(&self, source: &Source) -> Result<Compiled, Error> {
        let nvrtc = &self.nvrtc;
        let main = c_text(&source.main);
        let mut names = Vec::new();
        let mut headers = Vec::new();
        for (name, text) in &source.headers {
            names.push(c_text(name));
            headers.push(c_text(text));
        }
        let options: Vec<CString> = source.options.iter().map(|option| c_text(option)).collect();
        // SAFETY: the texts outlive the calls, and each buffer has the size that NVRTC has just
        // given.
        unsafe {
            let mut program = returned(Handle::NULL, |program| {
                nvrtc.nvrtcCreateProgram(
                    program,
                    main.as_ptr(),
                    c"tapetum.cu".as_ptr(),
                    headers.len() as i32,
                    pointers(&headers).as_ptr(),
                    pointers(&names).as_ptr(),
                )
            })?;
            let outcome = nvrtc.nvrtcCompileProgram(
                program,
                options.len() as i32,
                pointers(&options).as_ptr(),
            );
            let log_bytes = returned(0, |bytes| nvrtc.nvrtcGetProgramLogSize(program, bytes))?;
            let mut log = vec![0_u8; log_bytes];
            nvrtc.nvrtcGetProgramLog(program, log.as_mut_ptr().cast())?;
            let log = String::from_utf8_lossy(&log)
                .trim_end_matches('\0')
                .to_owned();
            outcome.map_err(|error| {
                Error::Device(format!(
                    "the kernels do not compile for sm_{}: {error}\n{log}",
                    self.capability
                ))
            })?;
            let cubin_bytes = returned(0, |bytes| nvrtc.nvrtcGetCUBINSize(program, bytes))?;
            let mut cubin = vec![0_u8; cubin_bytes];
            nvrtc.nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())?;
            nvrtc.nvrtcDestroyProgram(&mut program)?;
            Ok(Compiled { cubin, log })
        }
    }

    /// Takes a module's cubin from memory or from disk, or else compiles it.
    pub fn cubin(&self, module: Module) -> Result<Arc<[u8]>, Error> {
        let cubins = || self.cubins.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cubin) = cubins().get(&module) {
            return Ok(Arc::clone(cubin));
        }
        let cubin: Arc<[u8]> = self.stored_or_compiled(module)?.into();
        cubins().insert(module, Arc::clone(&cubin));
        Ok(cubin)
    }

    fn stored_or_compiled(&self, module: Module) -> Result<Vec<u8>, Error> {
        let source = self.source(module)?;
        let name = blake3::hash(format!("{:?} {source:?}", self.nvrtc.version()?).as_bytes());
        let path = cache_folder().map(|folder| folder.join(format!("{name}.cubin")));
        if let Some(cubin) = path.as_deref().and_then(read_cubin) {
            return Ok(cubin);
        }
        let Compiled { cubin, .. } = self.run_nvrtc(&source)?;
        if let Some(path) = path {
            // The file only saves time at the next start, so a read-only home may go without.
            let _ = write_cubin(&path, &cubin);
        }
        Ok(cubin)
    }
}

fn c_text(text: &str) -> CString {
    CString::new(text).expect("the sources hold no NUL")
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

fn cache_folder() -> Option<PathBuf> {
    let base = match folder_from("XDG_CACHE_HOME") {
        Some(folder) => folder,
        None => std::env::home_dir()?.join(".cache"),
    };
    Some(base.join("tapetum/kernels"))
}

/// Returns `None` if the file is missing, cut short or damaged.
fn read_cubin(path: &Path) -> Option<Vec<u8>> {
    let stored = std::fs::read(path).ok()?;
    let (hash, cubin) = stored.split_first_chunk::<32>()?;
    (blake3::hash(cubin) == *hash).then(|| cubin.to_vec())
}

/// Writes the cubin's hash, and then the cubin.
fn write_cubin(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    let hash = blake3::hash(cubin);
    std::fs::write(path, [hash.as_bytes(), cubin].concat())
}
