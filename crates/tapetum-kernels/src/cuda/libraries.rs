//! NVIDIA's libraries, loaded at run time by their versioned names, so that the binary builds and
//! runs without them.
//!
//! The signatures and constants are those of `cuda.h`, `nvrtc.h`, `cublasLt.h` and `nccl.h`, which
//! CUDA 12 and 13 share.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::Library;

use crate::Error;

/// An opaque object that belongs to one of the libraries.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: it is only an identifier here. Each object is used by one thread at a time.
unsafe impl Send for Handle {}
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());
}

/// An address in a card's memory.
pub type Address = u64;

/// Kernels take this address for an optional input that is absent.
pub const NULL: Address = 0;

/// Declares a library's functions as methods that turn a status other than 0 into an error.
macro_rules! library {
    ($library:ident, $explain:expr, { $($name:ident($($argument:ident: $type:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub struct $library {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
            /// It is never unloaded, since the process may be running its exit handlers meanwhile.
            library: ManuallyDrop<Library>,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $library {
            /// A bare name is left to the loader's own search.
            pub fn open(file: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: these libraries' initialisers are harmless, and the signatures are those
                // of their headers.
                unsafe {
                    let library = Library::new(file)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        library: ManuallyDrop::new(library),
                    })
                }
            }

            pub fn outcome(&self, call: &'static str, status: c_int) -> Result<(), Error> {
                match status {
                    0 => Ok(()),
                    _ => Err(Error::Cuda { call, status, text: $explain(&self.library, status) }),
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Error> {
                self.outcome(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the libraries' messages are static C strings.
    let message = unsafe { CStr::from_ptr(pointer) };
    message.to_string_lossy().into_owned()
}

/// Explains statuses through the library's function `name`, which takes a status and returns its
/// meaning.
fn explained_by(name: &'static str) -> impl Fn(&Library, c_int) -> String {
    // SAFETY: that is each such function's signature.
    move |library, status| unsafe {
        let explain = library.get::<unsafe extern "C" fn(c_int) -> *const c_char>(name.as_bytes());
        explain
            .map(|explain| text(explain(status)))
            .unwrap_or_default()
    }
}

fn explain_driver(library: &Library, status: c_int) -> String {
    let mut message = std::ptr::null();
    // SAFETY: that is the function's signature.
    let explain = unsafe {
        library.get::<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>(b"cuGetErrorString")
    };
    if let Ok(explain) = explain {
        unsafe { explain(status, &mut message) };
    }
    text(message)
}

library!(Driver, explain_driver, {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxSetCurrent(context: Handle);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut Address, bytes: usize);
    cuMemFree_v2(address: Address);
    cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemcpyHtoDAsync_v2(to: Address, from: *const c_void, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: Address, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: Address, from: Address, bytes: usize, stream: Handle);
    cuMemsetD8Async(to: Address, value: u8, bytes: usize, stream: Handle);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamDestroy_v2(stream: Handle);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventDestroy_v2(event: Handle);
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint, stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphUpload(executable: Handle, stream: Handle);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphDestroy(graph: Handle);
    cuGraphExecDestroy(executable: Handle);
});

library!(Nvrtc, explained_by("nvrtcGetErrorString"), {
    nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    nvrtcGetNumSupportedArchs(count: *mut c_int);
    nvrtcGetSupportedArchs(capabilities: *mut c_int);
    nvrtcCreateProgram(
        program: *mut Handle, source: *const c_char, name: *const c_char, count: c_int, headers: *const *const c_char,
        names: *const *const c_char
    );
    nvrtcCompileProgram(program: Handle, count: c_int, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: Handle, bytes: *mut usize);
    nvrtcGetProgramLog(program: Handle, log: *mut c_char);
    nvrtcGetCUBINSize(program: Handle, bytes: *mut usize);
    nvrtcGetCUBIN(program: Handle, cubin: *mut c_char);
    nvrtcDestroyProgram(program: *mut Handle);
});

impl Nvrtc {
    pub fn version(&self) -> Result<(c_int, c_int), Error> {
        let mut minor = 0;
        // SAFETY: both are written once.
        let major = returned(0, |major| unsafe { self.nvrtcVersion(major, &mut minor) })?;
        Ok((major, minor))
    }

    /// The compute capabilities that it compiles for.
    pub fn capabilities(&self) -> Result<Vec<u32>, Error> {
        // SAFETY: the list has the length that NVRTC has just given.
        unsafe {
            let count = returned(0, |count| self.nvrtcGetNumSupportedArchs(count))?;
            let mut known = vec![0_u32; count as usize];
            self.nvrtcGetSupportedArchs(known.as_mut_ptr().cast())?;
            Ok(known)
        }
    }
}

/// `cublasLtMatmulHeuristicResult_t`
#[derive(Default)]
#[repr(C)]
pub struct Heuristic {
    pub algorithm: [u64; 8],
    workspace_bytes: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

library!(Blas, explained_by("cublasLtGetStatusString"), {
    cublasLtCreate(handle: *mut Handle);
    cublasLtDestroy(handle: Handle);
    cublasLtGetProperty(property: c_int, value: *mut c_int);
    cublasLtMatmulDescCreate(product: *mut Handle, compute_type: c_int, scale_type: c_int);
    cublasLtMatmulDescSetAttribute(product: Handle, attribute: c_int, value: *const c_void, bytes: usize);
    cublasLtMatmulDescDestroy(product: Handle);
    cublasLtMatrixLayoutCreate(layout: *mut Handle, data_type: c_int, rows: u64, columns: u64, stride: i64);
    cublasLtMatrixLayoutDestroy(layout: Handle);
    cublasLtMatmulPreferenceCreate(preference: *mut Handle);
    cublasLtMatmulPreferenceSetAttribute(preference: Handle, attribute: c_int, value: *const c_void, bytes: usize);
    cublasLtMatmulPreferenceDestroy(preference: Handle);
    cublasLtMatmulAlgoGetHeuristic(
        handle: Handle, product: Handle, a: Handle, b: Handle, c: Handle, d: Handle, preference: Handle, wanted: c_int,
        results: *mut Heuristic, found: *mut c_int
    );
    cublasLtMatmul(
        handle: Handle, product: Handle, alpha: *const f32, a: Address, a_layout: Handle, b: Address, b_layout: Handle,
        beta: *const f32, c: Address, c_layout: Handle, d: Address, d_layout: Handle, algorithm: *const [u64; 8],
        workspace: Address, workspace_bytes: usize, stream: Handle
    );
});

/// `ncclUniqueId`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as NCCL 2.14 has it. Later versions give the fields that it lacks their defaults.
#[repr(C)]
pub struct NcclConfig {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

impl NcclConfig {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21_400,
        blocking: 0,
    };
}

library!(Nccl, explained_by("ncclGetErrorString"), {
    ncclGetVersion(version: *mut c_int);
    ncclGetUniqueId(id: *mut UniqueId);
    ncclCommInitRankConfig(communicator: *mut Handle, ranks: c_int, id: UniqueId, rank: c_int, config: *mut NcclConfig);
    ncclCommGetAsyncError(communicator: Handle, status: *mut c_int);
    ncclAllReduce(from: Address, to: Address, count: usize, data_type: c_int, operation: c_int, communicator: Handle, stream: Handle);
    ncclCommAbort(communicator: Handle);
});

/// Calls a function that returns its result through a pointer. `empty` is what the pointer's target
/// holds before.
pub fn returned<T>(empty: T, call: impl FnOnce(*mut T) -> Result<(), Error>) -> Result<T, Error> {
    let mut value = empty;
    call(&mut value)?;
    Ok(value)
}
