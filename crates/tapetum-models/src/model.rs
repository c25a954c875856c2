//! Loads a model's weights onto a device's ranks, or checks them in a dry run.

use std::sync::Arc;

use anyhow::{Context, Result};
use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_kernels::{Backend, DType, DryRun, Memory};

use crate::adapter::RankSites;
use crate::checkpoint::{LoadPass, Quantization, TensorCatalog, TensorFiles};
use crate::{
    AdaptableLayers, Adapter, AdapterFiles, Capacity, Decoder, Encoder, Footprint, ModelSpec,
    Needs, PoolKind,
};

pub struct Model {
    pub decoder: Decoder,
    /// Each rank has a whole encoder, and takes whole tiles. There are none for a model that reads only text.
    pub encoders: Vec<(Arc<dyn Backend>, Box<dyn Encoder>)>,
}

/// Loads an adapter for the model of `spec`. Its `layers` must not be a dry run's, which has read none of the factors
/// that are folded into weights.
pub fn load_adapter(
    spec: &ModelSpec,
    layers: &AdaptableLayers,
    files: &Arc<AdapterFiles>,
) -> Result<Adapter> {
    files.warn_of_other_template(spec.template.as_ref())?;
    let stem = spec.family.names.stem;
    let open_base = || TensorFiles::open(&spec.checkpoint, stem, &spec.scheme.file_names);
    layers
        .load(files, open_base)
        .with_context(|| files.cannot_use())
}

/// A checkpoint's weights files and those of its adapters, downloaded if need be.
pub struct Weights<'a> {
    spec: &'a ModelSpec,
    files: TensorFiles,
    quantization: Quantization,
    skips_vision: bool,
    /// The names of the layers that are left out with it, for which an adapter may have tensors.
    skipped_layers: Vec<String>,
}

impl<'a> Weights<'a> {
    /// `quantization` is the flag's value. A sharded checkpoint's tensor names are checked before any download.
    pub fn open(spec: &'a ModelSpec, quantization: Option<&str>) -> Result<Self> {
        let checkpoint = &spec.checkpoint;
        let quantization = spec.scheme.reconcile(quantization, checkpoint.name())?;
        let stem = spec.family.names.stem;
        let other_stems = &spec.scheme.file_names;
        if let Some(files) = TensorFiles::indexed(checkpoint, stem, other_stems)? {
            let index = Self {
                spec,
                files,
                quantization,
                skips_vision: false,
                skipped_layers: Vec::new(),
            };
            index.check_names()?;
        }
        let files = TensorFiles::open(checkpoint, stem, other_stems)?;
        for adapter in &spec.adapters {
            adapter.tensors()?;
        }
        Ok(Self {
            spec,
            files,
            quantization,
            skips_vision: false,
            skipped_layers: Vec::new(),
        })
    }

    /// Leaves the vision encoder out. The names are checked first, since its tensors then count as unused.
    pub fn skip_vision(&mut self) -> Result<()> {
        self.skipped_layers = self
            .check_names()?
            .layers
            .picture_layers()
            .map(str::to_owned)
            .collect();
        self.skips_vision = true;
        Ok(())
    }

    /// Checks every tensor's name and shape against the settings, those of the adapters too, and reads none.
    pub fn check(&self) -> Result<()> {
        let layers = self.check_names()?.layers;
        for adapter in &self.spec.adapters {
            layers.measure(adapter)?;
        }
        Ok(())
    }

    /// Makes the smallest dry run, since the names depend on neither the device nor the capacity.
    fn check_names(&self) -> Result<Needs> {
        let backend = Cpu::new(InstructionSet::Portable, 1)?.backend(DType::Bf16);
        let capacity = Capacity {
            step_tokens: 1,
            context: 1,
            sequences: 1,
            drafts: false,
        };
        self.dry_run(&[backend], capacity)
    }

    pub fn stored_dtype(&self) -> DType {
        self.files.main_dtype()
    }

    /// Checks every name and shape without reading a weight.
    pub fn dry_run(&self, ranks: &[Arc<dyn Backend>], capacity: Capacity) -> Result<Needs> {
        let dry_runs: Vec<DryRun<'_>> = ranks.iter().map(|rank| DryRun(&**rank)).collect();
        let memories = dry_runs
            .iter()
            .map(|memory| memory as &dyn Memory)
            .collect();
        let (_, needs) = self.read(&self.files.without_values(), ranks, memories, capacity)?;
        Ok(needs)
    }

    pub fn load(
        &self,
        ranks: &[Arc<dyn Backend>],
        capacity: Capacity,
    ) -> Result<(Model, AdaptableLayers)> {
        let memories = ranks.iter().map(|rank| &**rank as &dyn Memory).collect();
        let (model, needs) = self.read(&self.files, ranks, memories, capacity)?;
        log_quantized_size(&needs.footprints);
        Ok((model, needs.layers))
    }

    /// `memories` has one entry for each rank.
    fn read(
        &self,
        files: &TensorFiles,
        ranks: &[Arc<dyn Backend>],
        memories: Vec<&dyn Memory>,
        capacity: Capacity,
    ) -> Result<(Model, Needs)> {
        let catalog = TensorCatalog::new(files, &self.spec.family.names);
        let scheme = &self.spec.scheme;
        let mut passes = Vec::new();
        for (backend, memory) in ranks.iter().zip(memories) {
            passes.push(LoadPass::new(
                backend,
                memory,
                &catalog,
                scheme,
                self.quantization,
            ));
        }
        let loaders: Vec<_> = passes.iter().map(LoadPass::loader).collect();

        let decoder = Decoder::load(&loaders, self.spec.decoder(), capacity)?;
        let decoder_sites: Vec<usize> = passes.iter().map(LoadPass::site_count).collect();
        let mut encoders = Vec::new();
        if !self.skips_vision {
            if let Some(vision) = self.spec.vision() {
                for loader in &loaders {
                    encoders.push((loader.backend(), vision.load(loader, capacity.context)?));
                }
            }
            catalog.check_all_used(scheme.unused_tensors())?;
        }

        let mut footprints = Vec::new();
        for (rank, pass) in passes.iter().enumerate() {
            let mut footprint = pass.footprint();
            footprint.page = decoder.page_bytes(rank, PoolKind::Full);
            footprint.sliding_page = decoder.page_bytes(rank, PoolKind::Sliding);
            footprint.state = decoder.slot_bytes(rank);
            footprint.workspace +=
                decoder.spares() * (footprint.page + footprint.sliding_page + footprint.state);
            footprints.push(footprint);
        }
        let mut layers = AdaptableLayers {
            names: self
                .spec
                .family
                .names
                .clone()
                .ignoring(&self.skipped_layers),
            ranks: Vec::new(),
        };
        for (pass, in_decoder) in passes.iter().zip(decoder_sites) {
            layers.ranks.push(RankSites {
                backend: pass.loader().backend(),
                sites: pass.take_sites(),
                in_decoder,
            });
        }
        let needs = Needs {
            footprints,
            heads: passes[0].heads(),
            layers,
        };
        Ok((Model { decoder, encoders }, needs))
    }
}

fn log_quantized_size(footprints: &[Footprint]) {
    let packed: usize = footprints.iter().map(|rank| rank.quantized[0]).sum();
    let plain: usize = footprints.iter().map(|rank| rank.quantized[1]).sum();
    if packed > 0 {
        tracing::info!("quantized layers take {packed} bytes, against {plain} in 16 bits");
    }
}
