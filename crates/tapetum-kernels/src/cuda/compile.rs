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
    "pages.cuh",
    "attention.cuh",
    "draw.cuh"
);
const FLASH: &[(&str, &str)] = sources!("common.cuh", "pages.cuh", "flash.cuh", "flash_decode.cuh");
/// Other files include this.
const INSTRUCTIONS: &[(&str, &str)] = sources!("ptx.cuh");

pub struct Compiled {
    /// Machine code, since a driver may refuse the PTX of an NVRTC that is newer than itself.
    pub cubin: Vec<u8>,
    /// Gives each kernel's registers and spills.
    pub log: String,
}

/// All that decides a cubin, but for NVRTC's version.
#[derive(Debug)]
struct Source {
    main: String,
    /// By name.
    headers: Vec<(&'static str, Cow<'static, str>)>,
    options: Vec<String>,
}

fn read_header(name: &str, built_in: &'static str) -> Result<Cow<'static, str>, Error> {
    let Some(folder) = std::env::var_os(SOURCES_VARIABLE).filter(|folder| !folder.is_empty())
    else {
        return Ok(built_in.into());
    };
    let path = Path::new(&folder).join(name);
    match std::fs::read_to_string(&path) {
        Ok(text) => Ok(text.into()),
        Err(error)
            if error.kind() == std::io::ErrorKind::NotFound && Path::new(&folder).is_dir() =>
        {
            Ok(built_in.into())
        }
        Err(error) => Err(Error::Device(format!(
            "could not read {}, for {SOURCES_VARIABLE}: {error}",
            path.display()
        ))),
    }
}

/// For one generation of cards and one type.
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
        let headers = files
            .iter()
            .chain(INSTRUCTIONS)
            .map(|&(name, text)| Ok((name, read_header(name, text)?)));
        Ok(Source {
            main: files
                .iter()
                .map(|(name, _)| format!("#include \"{name}\"\n"))
                .collect(),
            headers: headers.collect::<Result<_, Error>>()?,
            options,
        })
    }

    pub fn compile(&self, module: Module) -> Result<Compiled, Error> {
        self.run_nvrtc(&self.source(module)?)
    }

    fn run_nvrtc(&self, source: &Source) -> Result<Compiled, Error> {
        let nvrtc = &self.nvrtc;
        let c_text = |text: &str| CString::new(text).expect("the sources hold no NUL");
        let pointers = |texts: &[CString]| {
            texts
                .iter()
                .map(|text| text.as_ptr())
                .collect::<Vec<*const c_char>>()
        };
        let main = c_text(&source.main);
        let names: Vec<CString> = source
            .headers
            .iter()
            .map(|(name, _)| c_text(name))
            .collect();
        let headers: Vec<CString> = source
            .headers
            .iter()
            .map(|(_, text)| c_text(text))
            .collect();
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
            let mut log =
                vec![0_u8; returned(0, |bytes| nvrtc.nvrtcGetProgramLogSize(program, bytes))?];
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
            let mut cubin =
                vec![0_u8; returned(0, |bytes| nvrtc.nvrtcGetCUBINSize(program, bytes))?];
            nvrtc.nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())?;
            nvrtc.nvrtcDestroyProgram(&mut program)?;
            Ok(Compiled { cubin, log })
        }
    }

    /// From memory, from disk, or else compiled now.
    pub fn cubin(&self, module: Module) -> Result<Arc<[u8]>, Error> {
        let cubins = || self.cubins.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cubin) = cubins().get(&module) {
            return Ok(Arc::clone(cubin));
        }
        let cubin: Arc<[u8]> = self.stored_or_compiled(module)?.into();
        cubins().insert(module, Arc::clone(&cubin));
        Ok(cubin)
    }

    /// A file is a hash of the cubin and then the cubin, so one that is cut short or damaged is
    /// compiled again.
    fn stored_or_compiled(&self, module: Module) -> Result<Vec<u8>, Error> {
        let source = self.source(module)?;
        let name = blake3::hash(format!("{:?} {source:?}", self.nvrtc.version()?).as_bytes());
        let path = cache_folder().map(|folder| folder.join(format!("{name}.cubin")));
        let stored = path
            .as_ref()
            .and_then(|path| std::fs::read(path).ok())
            .unwrap_or_default();
        if let Some((_, cubin)) = stored
            .split_first_chunk::<32>()
            .filter(|(hash, cubin)| blake3::hash(cubin) == **hash)
        {
            return Ok(cubin.to_vec());
        }
        let Compiled { cubin, .. } = self.run_nvrtc(&source)?;
        // It only saves time at the next start, so a read-only home may go without.
        if let Some(path) = path {
            let _ = path.parent().map(std::fs::create_dir_all);
            let _ = std::fs::write(
                path,
                [&blake3::hash(&cubin).as_bytes()[..], &cubin].concat(),
            );
        }
        Ok(cubin)
    }
}

fn cache_folder() -> Option<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from);
    Some(
        base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?
            .join("tapetum/kernels"),
    )
}
