//! Reads which quantization scheme a checkpoint has, and how that agrees with `--quantization`.

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tapetum_kernels::Code;

use crate::checkpoint::files::Checkpoint;
use crate::checkpoint::settings::Settings;

/// Scales for quantizing activations and the KV cache, which stay in the model's own type here.
const UNUSED_TENSORS: [&str; 11] = [
    ".input_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".activation_scale",
    ".weight_shape",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".weight_zero_point",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Gptq,
    Awq,
    Fp8,
    CompressedTensors,
}

impl Method {
    /// Takes the names that checkpoints and flags use. Marlin is a layout of GPTQ's or AWQ's weights for one kernel.
    fn named(name: &str) -> Option<Self> {
        match name {
            "gptq" | "gptq_marlin" | "marlin" => Some(Self::Gptq),
            "awq" | "awq_marlin" => Some(Self::Awq),
            "fp8" | "fbgemm_fp8" => Some(Self::Fp8),
            "compressed-tensors" | "compressed_tensors" => Some(Self::CompressedTensors),
            _ => None,
        }
    }
}

/// Whether `--quantization` may have this value.
pub fn is_quantization(name: &str) -> bool {
    Method::named(name).is_some() || ["int8", "int4"].contains(&name)
}

/// What is quantized at load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantization {
    pub decoder: Option<Code>,
    pub head: Option<Code>,
    pub tower: Option<Code>,
}

/// What the settings say that the tensors do not show. Each layer's own tensors tell whether it is quantized.
#[derive(Default)]
pub struct Scheme {
    /// It is `None` for a checkpoint that is not quantized.
    pub(super) method: Option<Method>,
    /// The method as the checkpoint spells it.
    name: String,
    /// The number of inputs that share a scale.
    pub(super) group: Option<usize>,
    /// It is set where every layer has this many bits, in groups of the size above.
    pub(super) uniform_bits: Option<usize>,
    /// The numbers of outputs and of inputs that share a scale, where scales are given by block.
    pub(super) block: Option<[usize; 2]>,
    /// GPTQ's first format stores each zero point less one.
    pub(super) zeros_are_lowered: bool,
    /// Every layer is asymmetric, so one without zero points has lost them.
    pub(super) needs_zeros: bool,
    /// Every layer is in act-order, so one without a `g_idx` has lost it.
    pub(super) needs_order: bool,
    /// What a single weights file may be called, besides the usual.
    pub file_names: Vec<String>,
}

fn first_set<'k>(settings: &Settings, keys: &[&'k str]) -> Option<&'k str> {
    keys.iter().copied().find(|key| settings.has(key))
}

/// Reads the first of `keys` that is set, in lower case.
fn lower_case(settings: &Settings, keys: &[&str]) -> Result<Option<String>> {
    let Some(key) = first_set(settings, keys) else {
        return Ok(None);
    };
    Ok(Some(settings.get::<String>(key)?.to_lowercase()))
}

/// Refuses the first of `keys` that is set, unless it has one of the implemented values.
fn require_among(settings: &Settings, keys: &[&str], implemented: &[&str]) -> Result<()> {
    let Some(key) = first_set(settings, keys) else {
        return Ok(());
    };
    let value = settings.get::<String>(key)?.to_lowercase();
    ensure!(
        implemented.contains(&value.as_str()),
        settings.unsupported(key)
    );
    Ok(())
}

/// Reads a number of bits, whose default is the first of `implemented`.
fn require_bits(settings: &Settings, key: &str, implemented: &[u64]) -> Result<u64> {
    let bits = settings.or(key, implemented[0])?;
    ensure!(
        implemented.contains(&bits),
        "{} asks for {bits}-bit weights, which tapetum does not implement",
        settings.name(key)
    );
    Ok(bits)
}

/// Reads a block's size, which is written as `[128, 128]` or as `"128x128"`.
fn read_block(settings: &Settings, key: &str) -> Result<Option<[usize; 2]>> {
    let parse = |text: &str| {
        let (rows, columns) = text.split_once('x')?;
        Some([rows.parse().ok()?, columns.parse().ok()?])
    };
    let block: Option<[usize; 2]> = match settings.value(key) {
        None => return Ok(None),
        Some(Value::String(text)) => parse(text),
        Some(_) => settings.optional(key)?,
    };
    ensure!(
        block.is_some_and(|block| !block.contains(&0)),
        settings.unsupported(key)
    );
    Ok(block)
}

/// The settings write -1 where a whole row is one group.
fn group_size(listed: i64) -> Option<usize> {
    usize::try_from(listed).ok().filter(|&size| size > 0)
}

/// Returns the quantization settings, with the method that their place implies if they name none.
fn find_settings(
    checkpoint: &Checkpoint,
    config: &Settings,
) -> Result<Option<(Settings, &'static str)>> {
    for place in [
        config,
        &config.section("text_config"),
        &config.section("llm_config"),
    ] {
        if let Some(key) = first_set(place, &["quantization_config", "compression_config"]) {
            return Ok(Some((place.section(key), "an unnamed method")));
        }
    }
    // Mistral's params.json has a section of its own, and fp8 is the only format that it is known to name.
    let mistral = config.section("quantization");
    if mistral.has("qformat_weight") {
        mistral.require("qformat_weight", "fp8_e4m3".to_owned())?;
        return Ok(Some((mistral, "fp8")));
    }
    // Older tools keep the settings in a file of their own, which does not name the method.
    let gptq_file = checkpoint.optional_settings("quantize_config.json")?;
    let awq_file = checkpoint.optional_settings("quant_config.json")?;
    if let Some(settings) = gptq_file {
        return Ok(Some((settings, "gptq")));
    }
    Ok(awq_file.map(|settings| (settings, "awq")))
}

fn method_name(settings: &Settings, implied: &str) -> Result<String> {
    let is_bitsandbytes =
        settings.or("load_in_4bit", false)? || settings.or("load_in_8bit", false)?;
    Ok(match lower_case(settings, &["quant_method"])? {
        Some(name) => name,
        None if is_bitsandbytes => "bitsandbytes".to_owned(),
        None => implied.to_owned(),
    })
}

impl Scheme {
    pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Self> {
        let Some((settings, implied)) = find_settings(checkpoint, config)? else {
            return Ok(Self::default());
        };
        let name = method_name(&settings, implied)?;
        let method = match Method::named(&name) {
            // A flag may name Marlin, but weights that are stored in its layout are not read.
            Some(method) if !name.contains("marlin") => method,
            _ => bail!(
                "{} is quantized with {name} (quantization_config), which tapetum does not implement; it reads gptq, awq, fp8 and compressed-tensors",
                checkpoint.name()
            ),
        };
        let awq_group = settings.or("q_group_size", -1)?;
        let mut scheme = Self {
            method: Some(method),
            name,
            group: group_size(settings.or("group_size", awq_group)?),
            ..Self::default()
        };
        match method {
            Method::Gptq => {
                let own_file = checkpoint.settings("quantize_config.json")?;
                scheme.read_gptq(&settings, &own_file)?;
            }
            Method::Awq => scheme.read_awq(&settings)?,
            Method::Fp8 => {
                require_among(&settings, &["fmt"], &["e4m3"])?;
                scheme.block = read_block(&settings, "weight_block_size")?;
            }
            Method::CompressedTensors => scheme.read_compressed(&settings)?,
        }
        Ok(scheme)
    }

    /// Returns parts of the names of tensors that a checkpoint of this scheme may ship and that are never read.
    pub fn unused_tensors(&self) -> &'static [&'static str] {
        match self.method {
            Some(_) => &UNUSED_TENSORS,
            None => &[],
        }
    }

    fn read_gptq(&mut self, settings: &Settings, own_file: &Settings) -> Result<()> {
        const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];
        let bits = require_bits(settings, "bits", &[4, 8])?;
        // `dynamic` gives some layers other bits or groups.
        if !settings.has("dynamic") {
            self.uniform_bits = Some(bits as usize);
        }
        self.zeros_are_lowered = true;
        for settings in [settings, own_file] {
            require_among(settings, &FORMAT_KEYS, &["gptq", "gptq_v2"])?;
            require_among(settings, &["pack_dtype"], &["int32"])?;
            settings.require("is_marlin_format", false)?;
            // GPTQModel adds the low-rank correction that this names, from a file of its own.
            settings.forbid("adapter")?;
            self.needs_order |= settings.or("desc_act", false)?;
            if lower_case(settings, &FORMAT_KEYS)?.as_deref() == Some("gptq_v2") {
                self.zeros_are_lowered = false;
            }
            if let Some(stem) = settings.optional("model_file_base_name")? {
                self.file_names.push(stem);
            }
        }
        let group = self.group.map_or(-1, |size| size as i64);
        self.file_names
            .push(format!("gptq_model-{bits}bit-{group}g"));
        Ok(())
    }

    fn read_awq(&mut self, settings: &Settings) -> Result<()> {
        require_bits(settings, "bits", &[4])?;
        require_bits(settings, "w_bit", &[4])?;
        require_among(settings, &["version", "format"], &["gemm"])?;
        let backend = lower_case(settings, &["backend"])?;
        ensure!(
            backend.as_deref() != Some("llm-awq"),
            settings.unsupported("backend")
        );
        settings.require("zero_point", true)?;
        self.uniform_bits = Some(4);
        Ok(())
    }

    fn read_compressed(&mut self, settings: &Settings) -> Result<()> {
        const FORMATS: [&str; 5] = [
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "mixed-precision",
        ];
        require_among(
            &settings.section("sparsity_config"),
            &["format"],
            &["dense"],
        )?;
        require_among(settings, &["format"], &FORMATS)?;
        ensure!(
            settings.section("transform_config").keys().next().is_none(),
            "{} asks for transforms, which tapetum does not implement",
            settings.name("transform_config")
        );
        let groups = settings.section("config_groups");
        let mut weight_schemes = Vec::new();
        for group in groups.keys().map(|name| groups.section(name)) {
            let weights = group.section("weights");
            require_among(&group, &["format"], &FORMATS)?;
            require_among(
                &weights,
                &["strategy"],
                &["tensor", "channel", "group", "block"],
            )?;
            require_among(&weights, &["type"], &["int", "float"])?;
            require_bits(&weights, "num_bits", &[8, 4])?;
            self.block = read_block(&weights, "block_structure")?.or(self.block);
            self.group = group_size(weights.or("group_size", -1)?).or(self.group);
            if weights.has("num_bits") {
                weight_schemes.push(weights);
            }
        }
        let all_have = |key, value: Value| {
            let has_value = |weights: &Settings| weights.value(key) == Some(&value);
            !weight_schemes.is_empty() && weight_schemes.iter().all(has_value)
        };
        self.needs_zeros = all_have("symmetric", false.into());
        self.needs_order = all_have("actorder", "group".into());
        Ok(())
    }

    /// Returns what to quantize at load. The flag names either the checkpoint's own method, or what to make of a
    /// checkpoint of floats.
    pub fn reconcile(&self, flag: Option<&str>, checkpoint: &str) -> Result<Quantization> {
        let Some(flag) = flag else {
            return Ok(Quantization::default());
        };
        if self.method.is_some() {
            ensure!(
                Method::named(flag) == self.method,
                "--quantization is {flag}, but {checkpoint} is quantized with {}; remove the flag",
                self.name
            );
            return Ok(Quantization::default());
        }
        let only_decoder = |code| Quantization {
            decoder: Some(code),
            ..Quantization::default()
        };
        match flag {
            "int8" => Ok(Quantization {
                decoder: Some(Code::Int8),
                head: Some(Code::Int8),
                tower: Some(Code::Int8),
            }),
            "int4" => Ok(only_decoder(Code::Int4)),
            "fp8" => Ok(only_decoder(Code::Fp8)),
            _ => bail!(
                "--quantization {flag} needs a checkpoint that was saved so, and {checkpoint} is not quantized; int8, int4 and fp8 apply at load"
            ),
        }
    }
}
