//! Gives each input to the parser that the variable `PARSER` names. An error is fine, and a panic or a hang is a fault.
//!
//! They are one target because each would link the whole engine. `fuzz/run` makes the seeds and runs one.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use tapetum::internal::{self, Embedded};
use tapetum_engine::{Constraint, GrammarCompiler};
use tapetum_kernels::DType;
use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_media::{Clip, Medium, PdfOptions, Picture};
use tapetum_models::chat::{
    ArgumentTypes, CallFormat, Offer, Output, Reader, Reasoning, ReasoningFormat, Signature,
};
use tapetum_models::checkpoint::{Checkpoint, HubOptions};
use tapetum_models::{Capacity, LayoutOptions, ModelSpec, SpecOverrides, Weights};

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").expect("PARSER is set"));
/// Holds `checkpoints/`, with a folder for each tiny checkpoint, and this process's own files.
static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var("FOLDER").expect("FOLDER is set").into());

libfuzzer_sys::fuzz_target!(init: allow_panics_of_decoders(), |data: &[u8]| {
    // A first line may say where the rest goes.
    let (place, rest) = data
        .iter()
        .position(|&byte| byte == b'\n')
        .map_or((data, data), |end| (&data[..end], &data[end + 1..]));
    let place = String::from_utf8_lossy(place);
    let text = || String::from_utf8_lossy(data).into_owned();
    match PARSER.as_str() {
        "picture" => drop(Picture::new(data.to_vec(), 1 << 20).map(|picture| picture.decode())),
        "document" => _ = document(&place, rest),
        "video" => _ = video(data),
        "data-url" => drop(tapetum_media::decode_inline(&text())),
        "grammar" => grammar(text()),
        "answer" => answer(data),
        "request" => request(&SERVER, &place, rest),
        "flags" => drop(internal::embed(
            text().lines().map(str::to_owned).collect(),
            false,
            false,
        )),
        "model-yaml" => model_yaml(data),
        "checkpoint" => drop(checkpoint(&place, rest)),
        "batch" => batch(data),
        other => panic!("there is no parser {other}"),
    }
});

/// The media crate turns a panic of another's decoder into an error. One that it does not catch is still a fault.
fn allow_panics_of_decoders() {
    if !["picture", "document", "video"].contains(&PARSER.as_str()) {
        return;
    }
    let report_and_abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let file = panic.location().map_or("", |location| location.file());
        if !file.contains("/registry/src/") {
            report_and_abort(panic);
        }
    }));
}

/// `ranges` chooses the pages, of which the last is read and rendered.
fn document(ranges: &str, data: &[u8]) -> Option<()> {
    let Medium::Document(document) = Medium::open(data.to_vec(), 1 << 16).ok()? else {
        return None;
    };
    let options = PdfOptions {
        pages: ranges.parse().ok(),
        dpi: None,
    };
    let page = document.pages(&options).ok()?.pop()?;
    drop(page.text_layer());
    assert_eq!(page.decode().ok()?.size(), page.size());
    Some(())
}

fn video(data: &[u8]) -> Option<()> {
    let clip = Clip::open(data.to_vec(), 1 << 16).ok()?;
    assert!(clip.frame_rate().is_finite() && clip.frame_rate() > 0.0);
    let last = clip.frame_count() - 1;
    assert!(clip.time_of(last).is_finite());
    for frame in clip.frames(&[last / 3, last]) {
        assert_eq!(frame.ok()?.size(), clip.size());
    }
    Some(())
}

fn tiny(name: &str) -> String {
    FOLDER
        .join("checkpoints")
        .join(name)
        .to_string_lossy()
        .into_owned()
}

fn read_spec(folder: &str) -> Option<ModelSpec> {
    ModelSpec::read(
        Checkpoint::open(folder, &HubOptions::default()).ok()?,
        SpecOverrides::default(),
    )
    .ok()
}

fn write(name: &str, data: &[u8]) -> String {
    std::fs::write(FOLDER.join(name), data).unwrap();
    FOLDER.join(name).to_string_lossy().into_owned()
}

fn grammar(text: String) {
    static COMPILER: LazyLock<GrammarCompiler> =
        LazyLock::new(|| GrammarCompiler::new(Arc::new(read_spec(&tiny("llama")).unwrap())));
    let constraint = serde_json::from_str(&text).map_or_else(
        |_| Constraint::Grammar(text.clone()),
        Constraint::JsonSchema,
    );
    drop(COMPILER.compile(&constraint, 0));
}

/// Two bytes choose the formats, and the rest is what a model wrote. It must be read the same whole and a character at a
/// time.
fn answer(data: &[u8]) {
    let [calls, reasoning, text @ ..] = data else {
        return;
    };
    let mut formats = CallFormat::NAMED.to_vec();
    formats.extend([
        &CallFormat::MISTRAL_LIST,
        &CallFormat::BARE_LIST,
        &CallFormat::BARE_ARGUMENTS,
    ]);
    let format = formats[usize::from(*calls) % formats.len()];
    let function = Signature {
        name: "f".to_owned(),
        types: ArgumentTypes::default(),
    };
    let offer = Offer {
        format,
        functions: vec![function],
        follows_text: !format.marker.is_empty(),
        parallel: format.has_name,
    };
    let reasoning = Reasoning {
        format: ReasoningFormat::NAMED[usize::from(reasoning / 2) % ReasoningFormat::NAMED.len()],
        is_open: reasoning % 2 == 1,
    };
    let reader = Reader::new(Some(reasoning), Some(Arc::new(offer)));
    let read = |pieces: Vec<&str>| {
        let mut reader = reader.clone();
        let mut deltas = Vec::new();
        for piece in pieces {
            deltas.extend(reader.read(piece, false));
        }
        deltas.extend(reader.read("", true));
        let output: Output = deltas.into_iter().collect();
        let arguments: Vec<_> = output
            .calls
            .into_iter()
            .map(|call| call.arguments)
            .collect();
        (output.reasoning, output.text, arguments)
    };
    let text = String::from_utf8_lossy(text);
    assert_eq!(
        read(vec![&text]),
        read(text.split_inclusive(|_: char| true).collect())
    );
}

const SMALL: [&str; 4] = [
    "--threads=1",
    "--max-model-len=96",
    "--max-best-of=3",
    "--max-image-pixels=100000",
];

fn load(flags: &[&str]) -> Option<Embedded> {
    internal::embed(
        flags
            .iter()
            .chain(&SMALL)
            .map(|flag| flag.to_string())
            .collect(),
        false,
        false,
    )
    .ok()
}

static SERVER: LazyLock<Embedded> =
    LazyLock::new(|| load(&[&tiny("qwen2_vl"), "--trust-request-chat-template"]).unwrap());

fn request(server: &Embedded, route: &str, body: &[u8]) {
    if let Ok(reply) = server.request("POST", route, &[], body.to_vec()) {
        reply.wait();
    }
}

fn model_yaml(data: &[u8]) {
    let Some(server) = load(&["--config-file", &write("model.yaml", data)]) else {
        return;
    };
    request(
        &server,
        "/chat_tokenize",
        br#"{"messages": [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]}"#,
    );
}

/// `place` is one file of one checkpoint, which `data` stands in for.
fn checkpoint(place: &str, data: &[u8]) -> Option<()> {
    let (name, file) = place
        .split_once('/')
        .filter(|(name, file)| !name.contains('.') && !file.contains('/'))?;
    let folder = tiny(name);
    let path = Path::new(&folder).join(file);
    let original = std::fs::read(&path).ok()?;
    std::fs::write(&path, data).unwrap();
    let _ = read_spec(&folder).map(|spec| {
        let _ = spec
            .tokenizer
            .encode("<s> Ça va? <|im_end|>\n  123 中文 [INST]", None)
            .map(|tokens| spec.tokenizer.decode(&tokens));
        let _ = spec.vision().map(|vision| {
            vision.layout(
                tapetum_media::Size::new(97, 31),
                0,
                &LayoutOptions::default(),
            )
        });
        let ranks = [Cpu::new(InstructionSet::Portable, 1)
            .unwrap()
            .backend(DType::F32)];
        let weights = Weights::open(&spec, None).ok()?;
        let capacity = Capacity {
            step_tokens: 1,
            context: 64,
            sequences: 1,
            drafts: true,
        };
        // The engine would refuse what does not fit.
        let footprint = weights.dry_run(&ranks, capacity).ok()?.footprints[0];
        (footprint.weights + footprint.workspace < 1 << 30)
            .then(|| weights.load(&ranks, capacity).ok())
    });
    std::fs::write(&path, original).ok()
}

/// The input, a NUL, and what the output holds already.
fn batch(data: &[u8]) {
    let mut files = data.splitn(2, |&byte| byte == 0);
    let [input, output] =
        ["in.jsonl", "out.jsonl"].map(|name| write(name, files.next().unwrap_or_default()));
    let model = tiny("llama");
    internal::run_command(
        ["tapetum", "batch", &model, "-i", &input, "-o", &output]
            .iter()
            .chain(&SMALL)
            .map(Into::into)
            .collect(),
    );
}
