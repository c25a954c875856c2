//! Issues commands to one card, and keeps its graphs. It lives on that card's thread.

use std::ffi::c_int;
use std::sync::Arc;

use super::blas::Multiplier;
use super::compile::Compiler;
use super::launcher::Launcher;
use super::libraries::{Address, Blas, Driver, Handle, returned};
use super::membership::Membership;
use super::program::{Command, Launch, Product, Program, Upload, words};
use super::stream::{DownloadId, Stream};
use crate::Error;

const CAPTURE_MODE_THREAD_LOCAL: c_int = 1;
const MAX_GRID_HEIGHT: usize = 65_535;

/// All that a card's thread needs to start.
pub struct Setup {
    pub driver: Arc<Driver>,
    pub blas: Arc<Blas>,
    pub compiler: Arc<Compiler>,
    pub device: c_int,
    pub workspace_bytes: usize,
    pub membership: Membership,
}

/// A card's primary context, which is current on this thread for as long as the value lives.
struct Context {
    driver: Arc<Driver>,
    device: c_int,
}

impl Context {
    fn enter(driver: Arc<Driver>, device: c_int) -> Result<Self, Error> {
        // SAFETY: the first call writes one handle, which the second takes.
        unsafe {
            let context = returned(Handle::NULL, |it| {
                driver.cuDevicePrimaryCtxRetain(it, device)
            })?;
            driver.cuCtxSetCurrent(context)?;
        }
        Ok(Self { driver, device })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once. Nothing can be done about a failure here.
        let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A captured graph, with the commands that it stands for.
struct Graph {
    commands: Vec<Command>,
    executable: Handle,
}

/// The fields are dropped in this order, so the stream waits for its work, and the context outlives
/// all that it holds.
pub struct Executor {
    stream: Stream,
    launcher: Launcher,
    multiplier: Multiplier,
    workspace: Address,
    /// The bytes of all the buffers that are allocated.
    pub held_bytes: usize,
    graphs: Vec<Graph>,
    capture_has_failed: bool,
    /// Whether the log has said that cuBLASLt lacks an algorithm.
    has_warned_of_fallback: bool,
    membership: Membership,
    context: Context,
}

// SAFETY, for every block below: the card's context is current on this thread. Addresses come from
// `Buffer`s, each of which is freed only through the card's queue, after the commands that name it.
// The backend checks their extents.
impl Executor {
    pub fn new(setup: Setup) -> Result<Self, Error> {
        let Setup {
            driver,
            blas,
            compiler,
            device,
            workspace_bytes,
            membership,
        } = setup;
        let context = Context::enter(Arc::clone(&driver), device)?;
        let workspace = returned(0, |it| unsafe { driver.cuMemAlloc_v2(it, workspace_bytes) })?;
        let executor = Self {
            stream: Stream::new(Arc::clone(&driver))?,
            launcher: Launcher::new(driver, compiler),
            multiplier: Multiplier::new(blas, workspace, workspace_bytes)?,
            workspace,
            held_bytes: workspace_bytes,
            graphs: Vec::new(),
            capture_has_failed: false,
            has_warned_of_fallback: false,
            membership,
            context,
        };
        if let Some((group, rank)) = &executor.membership.group {
            group.join(*rank)?;
        }
        Ok(executor)
    }

    pub fn free_bytes(&self) -> Result<usize, Error> {
        returned(0, |free| unsafe {
            self.context.driver.cuMemGetInfo_v2(free, &mut 0)
        })
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Address, Error> {
        let address = returned(0, |it| unsafe {
            self.context.driver.cuMemAlloc_v2(it, bytes.max(1))
        })?;
        self.held_bytes += bytes;
        Ok(address)
    }

    /// Frees memory once all earlier work is done. A graph that names the memory stays, but is
    /// launched only for equal commands.
    pub fn free(&mut self, address: Address, bytes: usize) -> Result<(), Error> {
        self.stream.synchronize(&|| self.membership.watch())?;
        self.held_bytes -= bytes;
        unsafe { self.context.driver.cuMemFree_v2(address) }
    }

    pub fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), Error> {
        self.stream.upload(to, bytes, &|| self.membership.watch())
    }

    pub fn start_download(&mut self, from: Address, bytes: usize) -> Result<DownloadId, Error> {
        self.stream.start_download(from, bytes)
    }

    /// Waits for the download, and gives it as whole words. The last is padded with zeros.
    pub fn finish_download(&self, id: DownloadId) -> Result<Vec<u32>, Error> {
        let bytes = self
            .stream
            .finish_download(id, &|| self.membership.watch())
            .inspect_err(|error| self.fail(error))?;
        let mut words = vec![0; bytes.len().div_ceil(4)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Ok(words)
    }

    pub fn release_download(&mut self, id: DownloadId) {
        self.stream.release(id);
    }

    /// Makes a program's uploads, and issues its commands one by one.
    pub fn run(&mut self, program: &Program) -> Result<(), Error> {
        self.write_all(&program.uploads)?;
        self.issue_all(&program.commands)
    }

    /// Like [`Executor::run`], but with one graph launch if equal commands have been captured.
    pub fn replay(&mut self, program: &Program) -> Result<(), Error> {
        self.write_all(&program.uploads)?;
        let graph = self
            .graphs
            .iter()
            .find(|graph| graph.commands == program.commands);
        let Some(graph) = graph else {
            return self.issue_all(&program.commands);
        };
        let driver = &self.context.driver;
        unsafe { driver.cuGraphLaunch(graph.executable, self.stream.handle) }
    }

    fn write_all(&mut self, uploads: &[Upload]) -> Result<(), Error> {
        for upload in uploads {
            self.write(upload.to, &upload.bytes)?;
        }
        Ok(())
    }

    fn issue_all(&mut self, commands: &[Command]) -> Result<(), Error> {
        for command in commands {
            self.issue(command)?;
        }
        Ok(())
    }

    /// Captures the commands as a graph. After one capture has failed, no more are tried.
    pub fn capture(&mut self, commands: Vec<Command>) -> Result<(), Error> {
        if self.capture_has_failed {
            return Ok(());
        }
        // Nothing may be loaded during a capture. cuBLASLt loads what a product needs only by
        // running it, which does no harm, whatever the matrices hold.
        for command in &commands {
            match command {
                Command::Launch(launch) => self.launcher.load(launch.kernel).map(drop)?,
                Command::Product(_) => self.issue(command)?,
                _ => {}
            }
        }
        match self.try_capture(&commands) {
            Ok(executable) => self.graphs.push(Graph {
                commands,
                executable,
            }),
            Err(error) => {
                tracing::warn!(
                    "cuda:{} goes on without graphs, which is slower, as {error}",
                    self.context.device
                );
                self.capture_has_failed = true;
            }
        }
        Ok(())
    }

    fn try_capture(&mut self, commands: &[Command]) -> Result<Handle, Error> {
        let driver = Arc::clone(&self.context.driver);
        let stream = self.stream.handle;
        unsafe {
            driver.cuStreamBeginCapture_v2(stream, CAPTURE_MODE_THREAD_LOCAL)?;
            // The capture must be ended even if a command has failed, whose error then comes first.
            let issued = self.issue_all(commands);
            let graph = match returned(Handle::NULL, |it| driver.cuStreamEndCapture(stream, it)) {
                Ok(graph) => graph,
                Err(error) => return issued.and(Err(error)),
            };
            let executable = issued.and_then(|()| {
                returned(Handle::NULL, |it| {
                    driver.cuGraphInstantiateWithFlags(it, graph, 0)
                })
            });
            driver.cuGraphDestroy(graph)?;
            let executable = executable?;
            // Otherwise its first launch would pay for the upload.
            driver.cuGraphUpload(executable, stream)?;
            Ok(executable)
        }
    }

    fn issue(&mut self, command: &Command) -> Result<(), Error> {
        let driver = &self.context.driver;
        let stream = self.stream.handle;
        match *command {
            Command::Launch(ref launch) => unsafe { self.launcher.launch(launch, stream) },
            Command::Product(product) => self.multiply(product),
            Command::AllReduce { values, count } => {
                let (group, rank) = self
                    .membership
                    .group
                    .as_ref()
                    .expect("there are several ranks");
                unsafe { group.all_reduce(*rank, values, count, stream) }
            }
            Command::Copy { from, to, bytes } => unsafe {
                driver.cuMemcpyDtoDAsync_v2(to, from, bytes, stream)
            },
            Command::Zero { to, bytes } => unsafe { driver.cuMemsetD8Async(to, 0, bytes, stream) },
        }
    }

    /// Runs a product through cuBLASLt, or through our own plain kernel if that has no algorithm
    /// for it.
    fn multiply(&mut self, product: Product) -> Result<(), Error> {
        let is_queued = unsafe { self.multiplier.multiply(&product, self.stream.handle)? };
        if is_queued {
            return Ok(());
        }
        let Product {
            dtype,
            inputs,
            weights,
            bias,
            out,
            rows,
            terms,
            outputs,
            out_stride,
            add,
        } = product;
        if !self.has_warned_of_fallback {
            self.has_warned_of_fallback = true;
            tracing::warn!(
                "cuBLASLt has no {dtype} product of {rows}x{terms} by {terms}x{outputs}, so a slower kernel does such ones"
            );
        }
        let launch = Launch {
            kernel: "multiply_plain".into(),
            grid: [
                rows.div_ceil(4),
                outputs.div_ceil(4).min(MAX_GRID_HEIGHT),
                1,
            ],
            threads: 128,
            arguments: words![
                weights, inputs, rows, terms, outputs, bias, add, out, out_stride
            ],
        };
        unsafe { self.launcher.launch(&launch, self.stream.handle) }
    }

    /// Marks the model's cards as failed, and releases the ranks that wait for this one.
    pub fn fail(&self, error: &Error) {
        let message = format!("cuda:{} has failed: {error}", self.context.device);
        self.membership.failure.record(message);
        self.membership.leave();
    }

    /// Runs `work` unless a card has failed. It is an error too if one fails meanwhile, since an
    /// aborted all-reduce ends as if it had its sum.
    pub fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.membership.failure.check()?;
        let result = work(self);
        self.membership.failure.check()?;
        result
    }

    /// Polls for a fault of a kernel or of NCCL, which only a query reveals. An idle rank must do
    /// this, because nobody else will while the other cards wait in an all-reduce.
    pub fn look_for_faults(&self) {
        if let Err(error) = self.stream.check().and_then(|()| self.membership.watch()) {
            self.fail(&error);
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.membership.leave();
        let driver = &self.context.driver;
        // Nothing can be done about a failure here.
        let _ = unsafe { driver.cuStreamSynchronize(self.stream.handle) };
        for graph in &self.graphs {
            let _ = unsafe { driver.cuGraphExecDestroy(graph.executable) };
        }
        let _ = unsafe { driver.cuMemFree_v2(self.workspace) };
    }
}
