//! Loads the kernels onto a card, and launches them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use super::compile::Compiler;
use super::libraries::{Driver, Handle, returned};
use super::program::{Kernel, Launch, Module};
use crate::Error;

pub struct Launcher {
    driver: Arc<Driver>,
    compiler: Arc<Compiler>,
    modules: HashMap<Module, Handle>,
    functions: HashMap<Kernel, Handle>,
}

// SAFETY, for every block below: the card's context is current on this thread, and the handles are
// this launcher's own.
impl Launcher {
    pub fn new(driver: Arc<Driver>, compiler: Arc<Compiler>) -> Self {
        Self {
            driver,
            compiler,
            modules: HashMap::new(),
            functions: HashMap::new(),
        }
    }

    fn module(&mut self, module: Module) -> Result<Handle, Error> {
        if let Some(&handle) = self.modules.get(&module) {
            return Ok(handle);
        }
        let cubin = self.compiler.cubin(module)?;
        let handle = returned(Handle::NULL, |it| unsafe {
            self.driver.cuModuleLoadData(it, cubin.as_ptr().cast())
        })?;
        self.modules.insert(module, handle);
        Ok(handle)
    }

    /// The first call for a kernel loads it, which is not allowed during a capture.
    pub fn load(&mut self, kernel: Kernel) -> Result<Handle, Error> {
        if let Some(&function) = self.functions.get(&kernel) {
            return Ok(function);
        }
        let module = self.module(kernel.module)?;
        let name = CString::new(kernel.name).expect("a kernel's name holds no NUL");
        let function = returned(Handle::NULL, |it| unsafe {
            self.driver.cuModuleGetFunction(it, module, name.as_ptr())
        })?;
        self.functions.insert(kernel, function);
        Ok(function)
    }

    /// # Safety
    /// The arguments must be those of the kernel, and all that it touches must lie in live buffers
    /// of this card.
    pub unsafe fn launch(&mut self, launch: &Launch, stream: Handle) -> Result<(), Error> {
        let function = self.load(launch.kernel)?;
        let [x, y, z] = launch.grid.map(|count| count as u32);
        let threads = launch.threads as u32;
        let mut arguments: Vec<*mut c_void> = launch
            .arguments
            .iter()
            .map(|word| std::ptr::from_ref(word).cast_mut().cast())
            .collect();
        unsafe {
            self.driver.cuLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        for &module in self.modules.values() {
            // Nothing can be done about a failure here.
            let _ = unsafe { self.driver.cuModuleUnload(module) };
        }
    }
}
