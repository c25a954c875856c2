//! A model's weights on a device's ranks.

use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_kernels::{Backend, DType, DryRun, Heads, Memory};

use crate::checkpoint::{Quantization, Reading, TensorFiles};
use crate::{Decoder, Encoder, ModelSpec};

/// What the workspace must hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    pub context: usize,
    pub sequences: usize,
}

/// Of one rank, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub weights: usize,
    pub workspace: usize,
    /// One page of the KV cache.
    pub page: usize,
    /// The quantized layers alone, as they are packed and as they would be in 16 bits.
    pub quantized: [usize; 2],
}

/// What a model will need, as far as that is known before any weight is read.
pub struct Needs {
    /// One for each rank.
    pub footprints: Vec<Footprint>,
    /// Those of each attention in the model.
    pub heads: Vec<Heads>,
}

pub struct Model {
    pub decoder: Decoder,
    /// Each rank has a whole encoder, and takes whole tiles. There are none for a model that reads only text.
    pub encoders: Vec<(Arc<dyn Backend>, Box<dyn Encoder>)>,
}

/// A checkpoint's weights files, downloaded if need be.
pub struct Weights<'a> {
    spec: &'a ModelSpec,
    files: TensorFiles,
    quantization: Quantization,
}

impl<'a> Weights<'a> {
    /// `quantization` is the flag's value. A sharded checkpoint's tensor names are checked before any download.
    pub fn open(spec: &'a ModelSpec, quantization: Option<&str>) -> Result<Self> {
        let quantization = spec
            .scheme
            .reconcile(quantization, spec.checkpoint.name())?;
        let (stem, other_stems) = (spec.family.names.stem, &spec.scheme.file_names);
        if let Some(files) = TensorFiles::indexed(&spec.checkpoint, stem, other_stems)? {
            let backend = Cpu::new(InstructionSet::Portable, 1)?.backend(DType::Bf16);
            Self {
                spec,
                files,
                quantization,
            }
            .dry_run(
                &[backend],
                Capacity {
                    step_tokens: 1,
                    context: 1,
                    sequences: 1,
                },
            )?;
        }
        Ok(Self {
            spec,
            files: TensorFiles::open(&spec.checkpoint, stem, other_stems)?,
            quantization,
        })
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

    pub fn load(&self, ranks: &[Arc<dyn Backend>], capacity: Capacity) -> Result<Model> {
        let memories = ranks.iter().map(|rank| &**rank as &dyn Memory).collect();
        let (model, Needs { footprints, .. }) =
            self.read(&self.files, ranks, memories, capacity)?;
        let [packed, plain] = [0, 1].map(|form| {
            footprints
                .iter()
                .map(|rank| rank.quantized[form])
                .sum::<usize>()
        });
        if packed > 0 {
            tracing::info!("quantized layers take {packed} bytes, against {plain} in 16 bits");
        }
        Ok(model)
    }

    /// There is one memory for each rank.
    fn read(
        &self,
        files: &TensorFiles,
        ranks: &[Arc<dyn Backend>],
        memories: Vec<&dyn Memory>,
        capacity: Capacity,
    ) -> Result<(Model, Needs)> {
        let reading =
            |(backend, memory)| Reading::new(backend, memory, files, self.spec, self.quantization);
        let readings: Vec<Reading<'_>> = ranks.iter().zip(memories).map(reading).collect();
        let loaders: Vec<_> = readings.iter().map(Reading::loader).collect();
        let decoder = Decoder::load(&loaders, self.spec.decoder(), capacity)?;
        let encoder = |loader: &crate::checkpoint::Loader<'_>| {
            Some(
                self.spec
                    .vision()?
                    .load(loader, capacity.context)
                    .map(|encoder| (loader.backend(), encoder)),
            )
        };
        let encoders = loaders.iter().filter_map(encoder).collect::<Result<_>>()?;
        readings[0].check_all_used()?;
        let footprint = |(reading, page): (&Reading<'_>, usize)| {
            let loaded = reading.footprint();
            Footprint {
                page,
                workspace: loaded.workspace + decoder.spare_pages() * page,
                ..loaded
            }
        };
        let footprints = readings
            .iter()
            .zip(decoder.page_bytes())
            .map(footprint)
            .collect();
        Ok((
            Model { decoder, encoders },
            Needs {
                footprints,
                heads: readings[0].heads(),
            },
        ))
    }
}
