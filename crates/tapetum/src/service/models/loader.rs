//! Loads models within the memory. When that is short, a model waits until another is idle, and takes its room.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tapetum_engine::{Engine, EngineOptions, MemoryShort, available_bytes};
use tapetum_kernels::Device;
use tapetum_models::{AdapterFiles, ModelSpec, Weights};

use super::profile::Profile;
use super::served::{ModelConfig, Served};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A model that is to make room takes no new request for this long. If it is still busy then, it takes those that
/// have come, and the next period is twice as long. So neither its requests nor the other model's wait for ever.
const FIRST_DRAIN: Duration = Duration::from_secs(2);
/// How long it takes requests between two such periods.
const DRAIN_PAUSE: Duration = Duration::from_millis(100);

pub type ReadSpec = dyn Fn(&str) -> Result<ModelSpec> + Send + Sync;

/// The state of one model's loading.
#[derive(Default)]
struct Slot {
    /// It is held from the first download to the end, so that a model is loaded once.
    turn: Mutex<()>,
    /// The model has not fitted even alone, so waiting for busy models would stall them for nothing.
    is_too_large: AtomicBool,
}

pub struct Loader {
    pub configs: Vec<Arc<ModelConfig>>,
    pub device: Device,
    pub options: EngineOptions,
    read_spec: Box<ReadSpec>,
    /// What was free before any model was loaded. A loaded model may not yet have touched all that it planned for.
    memory: usize,
    /// One for each of `configs`.
    slots: Vec<Slot>,
    /// The most recently used come last.
    loaded: Mutex<Vec<Arc<Served>>>,
    /// One model at a time plans its memory and reads its weights, while the others go on serving or downloading.
    planning: Mutex<()>,
    /// Whether the first of `loaded` takes no new request, so that it becomes idle.
    is_draining: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Loader {
    pub fn new(
        configs: Vec<ModelConfig>,
        device: Device,
        options: EngineOptions,
        read_spec: Box<ReadSpec>,
    ) -> Self {
        Self {
            slots: configs.iter().map(|_| Slot::default()).collect(),
            configs: configs.into_iter().map(Arc::new).collect(),
            device,
            memory: options.memory.unwrap_or_else(available_bytes),
            options,
            read_spec,
            loaded: Mutex::default(),
            planning: Mutex::default(),
            is_draining: AtomicBool::new(false),
        }
    }

    pub fn loaded(&self) -> MutexGuard<'_, Vec<Arc<Served>>> {
        lock(&self.loaded)
    }

    fn position(&self, loaded: &[Arc<Served>], index: usize) -> Option<usize> {
        let config = &self.configs[index];
        loaded
            .iter()
            .position(|served| Arc::ptr_eq(&served.config, config))
    }

    /// The model, if it is loaded and takes requests.
    pub fn find(&self, index: usize) -> Option<Arc<Served>> {
        let mut loaded = self.loaded();
        let position = self.position(&loaded, index)?;
        if position == 0 && self.is_draining.load(Relaxed) {
            return None;
        }
        loaded[position..].rotate_left(1);
        loaded.last().cloned()
    }

    /// The model, if it is loaded. A request that holds its model already must get it even while it is drained.
    pub fn peek(&self, index: usize) -> Option<Arc<Served>> {
        let loaded = self.loaded();
        let position = self.position(&loaded, index)?;
        Some(Arc::clone(&loaded[position]))
    }

    /// Blocks until the model takes requests. It waits for room only as long as `is_awaited` returns true.
    pub fn load(&self, index: usize, is_awaited: &dyn Fn() -> bool) -> Result<Arc<Served>> {
        let _turn = lock(&self.slots[index].turn);
        while self.position(&self.loaded(), index).is_some() {
            if let Some(served) = self.find(index) {
                return Ok(served);
            }
            std::thread::sleep(POLL_INTERVAL);
        }

        let config = &self.configs[index];
        let started = Instant::now();
        let spec = self.download(config)?;
        let _planning = lock(&self.planning);
        let engine = self.load_engine(index, &spec, is_awaited)?;
        tracing::info!("loaded {} in {:.2?}", config.names[0], started.elapsed());
        let served = Arc::new(Served::new(Arc::clone(config), engine));
        self.loaded().push(Arc::clone(&served));
        Ok(served)
    }

    /// Blocks while it reads the model's small files.
    pub fn profile(&self, index: usize) -> Result<Profile> {
        if let Some(served) = self.peek(index) {
            let context = served.engine.prompts().context();
            return Profile::read(served.spec(), Some(context), served.config.formats);
        }
        let config = &self.configs[index];
        let spec = (self.read_spec)(&config.source)?;
        Profile::read(
            &spec,
            config.context.or(self.options.context),
            config.formats,
        )
    }

    fn download(&self, config: &ModelConfig) -> Result<Arc<ModelSpec>> {
        let mut spec = (self.read_spec)(&config.source)?;
        if let Some(template) = &mut spec.template {
            template.apply(&config.template_overrides);
        }
        for adapter in &config.adapters {
            let files = spec
                .checkpoint
                .open_another(&adapter.source, adapter.revision.clone());
            let files =
                files.with_context(|| format!("the adapter {} is not found", adapter.name))?;
            let name = Some(adapter.name.clone());
            spec.adapters
                .push(Arc::new(AdapterFiles::read(name, files)?));
        }
        // The engine would download the weights too, but no other model could load meanwhile.
        if self.configs.len() > 1 {
            Weights::open(&spec, self.options.quantization.as_deref())?;
        }
        Ok(Arc::new(spec))
    }

    /// Unloads other models for as long as memory is short.
    fn load_engine(
        &self,
        index: usize,
        spec: &Arc<ModelSpec>,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<Engine> {
        let is_too_large = &self.slots[index].is_too_large;
        loop {
            let planned_bytes = |served: &Arc<Served>| served.engine.planned_bytes();
            let taken: usize = self.loaded().iter().map(planned_bytes).sum();
            let options = EngineOptions {
                context: self.configs[index].context.or(self.options.context),
                memory: Some(self.memory.saturating_sub(taken)),
                ..self.options.clone()
            };
            let engine = Engine::load(Arc::clone(spec), &self.device, &options);
            if !matches!(&engine, Err(error) if error.is::<MemoryShort>()) {
                is_too_large.store(false, Relaxed);
                return engine;
            }
            if self.loaded().is_empty() {
                is_too_large.store(true, Relaxed);
                return engine;
            }
            if self.unload_idle_model() {
                continue;
            }
            if is_too_large.load(Relaxed) {
                return engine;
            }
            let name = &self.configs[index].names[0];
            tracing::info!("{name} waits for room, until another model is idle");
            if !self.drain_and_unload(is_awaited) {
                return engine;
            }
        }
    }

    /// Waits until a model is idle, and unloads it. Returns false if nobody waits for that any more.
    fn drain_and_unload(&self, is_awaited: &dyn Fn() -> bool) -> bool {
        let mut period = FIRST_DRAIN;
        let mut period_start = Instant::now();
        let mut has_unloaded = false;
        while !has_unloaded && is_awaited() {
            if period_start.elapsed() > period + DRAIN_PAUSE && !self.is_draining.load(Relaxed) {
                period *= 2;
                period_start = Instant::now();
            }
            self.is_draining
                .store(period_start.elapsed() < period, Relaxed);
            std::thread::sleep(POLL_INTERVAL);
            has_unloaded = self.unload_idle_model();
        }
        self.is_draining.store(false, Relaxed);
        has_unloaded
    }

    /// Unloads the least recently used of the models that no request holds. Returns false if there is none.
    fn unload_idle_model(&self) -> bool {
        let idle = self
            .loaded()
            .extract_if(.., |served| served.is_idle())
            .next();
        if let Some(served) = &idle {
            tracing::info!("unloading {}, which is idle, to make room", served.name());
        }
        idle.is_some()
    }
}
