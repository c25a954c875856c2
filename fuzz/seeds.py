"""Writes one parser's first inputs, and the checkpoints that they refer to: `python -m fuzz.seeds PARSER FOLDER`."""

import base64
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from reference.decode import BILEVEL, GREY, RGB, RGBA, exif, save
from reference.server import ROOT
from tests.pictures import test_documents, test_heic
from tests.video import files as video_files

FAMILIES, QUANTIZED = ROOT / "tests/fixtures/families", ROOT / "tests/fixtures/quantized"
FORMATS = ROOT / "crates/tapetum-media/tests/data/formats"
URL = "data:image/png;base64," + base64.b64encode((FORMATS / "png_1_bit.png").read_bytes()).decode()
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"anyOf": [{"enum": [1, "x"]}, {"type": "array", "maxItems": 2}]}},
    "allOf": [{"required": ["a"]}],
    "$defs": {"a": {"type": "string", "pattern": "^a+$"}},
}
GRAMMARS = [
    'root ::= ("a" | item)+ # c\nitem ::= [^\\n0-9]{1,3} "\\x41"?',
    'start: A | "b"\nA: /a+/',
    json.dumps(SCHEMA),
]
CHAT = {"messages": [{"role": "user", "content": [{"image_url": {"url": URL}}, {"text": "Hi"}]}], "max_tokens": 2}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
TEMPLATE = "{% for m in messages %}{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}{% endfor %}"
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
BLOCKS = [
    {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [IMAGE]}}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE], "is_error": True}]},
]
OLLAMA = {"options": {"num_predict": 2, "repeat_last_n": 3, "repeat_penalty": 1.1}, "think": "low", "logprobs": True}
REQUESTS = [
    ("/v1/chat/completions", CHAT | {"stream": True, "logprobs": True, "top_logprobs": 2, "stop": ["a"], "n": 2}),
    ("/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 30}),
    ("/v1/chat/completions", CHAT | {"tools": TOOLS, "chat_template": TEMPLATE, "max_image_tokens": 9}),
    ("/v1/completions", {"prompt": "a<image>[img-1]", "multi_modal_data": {"image": [URL, URL]}, "echo": True}),
    ("/v1/completions", {"prompt": [[1, 2]], "use_beam_search": True, "n": 2, "truncate_prompt_tokens": 1}),
    ("/v1/responses", {"input": [{"role": "user", "content": "Hi"}], "max_output_tokens": 2}),
    ("/generate", {"inputs": f"![]({URL})a", "parameters": {"grammar": {"type": "regex", "value": "a+"}}}),
    ("/v1/messages", {"messages": BLOCKS, "tools": [{"name": "f", "input_schema": SCHEMA}], "max_tokens": 2}),
    ("/api/chat", OLLAMA | {"messages": [{"role": "user", "content": "a[img]", "images": [URL]}], "tools": TOOLS}),
    ("/api/generate", OLLAMA | {"prompt": "a", "context": [0x110001, 97], "format": SCHEMA}),
    ("/tokenize", {"inputs": f"é![]({URL})"}),
    ("/ui/preview", CHAT | {"mm_processor_kwargs": {"max_pixels": 900}}),
]
ANSWERS = [
    '<think>a</think>b<tool_call>{"name": "f", "arguments": {"a": [1, "\\u00e9"]}}</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    '<|channel>thought\na<channel|><|tool_call>call:f{a:[<|"|>b<|"|>,{c:1}]}<tool_call|>',
    '[THINK]a[/THINK][TOOL_CALLS]f[CALL_ID]a[ARGS]{"a": 1}',
    '[TOOL_CALLS][{"name": "f", "arguments": {}}]',
    "<tool_call>f<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>",
    "<|tool_call_start|>[f(a='b', c=[None, True]), f()]<|tool_call_end|>",
]
FLAGS = [
    "--model-id\nnone\n--max-total-tokens=1k\n--hostname\nx\n--num-shard\n1\n--sharded\nfalse\n--device\ncpu",
    'none\n--limit-mm-per-prompt.image\n4\n--mm_processor_kwargs={"size":{"longest_edge":9}}\n-q\nint8\n-tp=2',
    "--address\n[::1]:80\n--api-keys\na,b\n--limit-mm-per-prompt\nimage=4,video=0\n--body-timeout\n1.5",
]
YAML = """- name: a
  parameters: {model: checkpoints/llama, temperature: 0.2, top_k: 4}
  roles: {user: "U:"}
  stopwords: [x]
  template:
    chat: &t '{{.SystemPrompt | trim}}{{if eq .Input "a"}}{{toJson .Functions}}{{end}}{{.Input | upper}}'
    chat_message: '{{.RoleName}}{{if contains "a" .Content}}{{replace "a" "b" .Content}}{{end}}{{add 1 .MessageIndex}}'
    completion: *t
"""
LINE = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}})
RECORD = json.dumps({"id": "batch_req_0", "custom_id": "a", "response": {}}, separators=(",", ":"))
# Others' libraries read these.
NOT_OURS = ["tokenizer.json", "*.bin", "*.md"]
# A fuzzer that changes a larger file seldom hits its structure.
MOST_SEED_BYTES = 20_000


def checkpoint_files(checkpoints: Path) -> Iterator[bytes]:
    for file in sorted(checkpoints.glob("*/*")):
        is_wanted = file.suffix != ".safetensors" or "-" in file.parent.name or file.parent.name == "llama"
        if is_wanted and not any(map(file.match, NOT_OURS)):
            yield f"{file.relative_to(checkpoints)}\n".encode() + file.read_bytes()


def documents() -> Iterator[bytes]:
    for kind, is_big in [("PDF", False), ("TIFF", False), ("TIFF", True)]:
        later_pages = [GREY.copy(), BILEVEL.copy()]
        yield b"1,2-\n" + save(RGB, kind, save_all=True, append_images=later_pages, big_tiff=is_big)
    broken = [data for data, _ in [*test_documents.BROKEN.values(), *test_documents.NOT_EMBEDDED.values()]]
    for data in [*test_documents.SOUND.values(), *broken]:
        if len(data) < MOST_SEED_BYTES:
            yield b"1-\n" + data


def more_pictures() -> Iterator[bytes]:
    yield from (save(RGBA, kind) for kind in ["JPEG2000", "ICO"])
    yield save(RGBA, "ICO", bitmap_format="bmp")
    yield save(RGB, "PPM")
    yield save(RGB, "JPEG", progressive=True)[:-2]
    variants: list[dict[str, object]] = [{}, {"chroma": 444}, {"mode": "L"}, {"mode": "RGBA"}, {"deep": True}]
    variants.append({"exif": exif(6).tobytes()})
    for options in variants:
        yield test_heic.heic((33, 21), **options)
    yield test_heic.heic((100, 70), tile_size=64)


def videos() -> Iterator[bytes]:
    layouts = [("mp4", {}), ("mp4", {"movflags": "frag_keyframe+empty_moov"}), ("matroska", {})]
    small = {"count": 10, "size": (64, 64)}
    for codec in video_files.CODECS:
        for container, muxing in layouts:
            yield video_files.write(codec, container, muxing=muxing, **small)
        yield video_files.write(
            codec, "matroska", live=True, pixels="yuv420p" if codec == "vp9" else "yuv420p10le", colours=(1, 2), **small
        )
    yield video_files.write("h264", "mov", rotation=90, sound="aac", times=[0, 20, 90, 100], **small)
    yield video_files.with_edits(video_files.write(**small), (100, -1), (300, 2048), (200, 6144))


def main(parser: str, folder: Path) -> None:
    checkpoints = folder / "checkpoints"
    shutil.rmtree(checkpoints, ignore_errors=True)
    for family in FAMILIES.iterdir():
        shutil.copytree(family / "checkpoint", checkpoints / family.name)
    for variant in QUANTIZED.iterdir():
        for source in [FAMILIES / variant.name.partition("-")[0], variant]:
            shutil.copytree(source / "checkpoint", checkpoints / variant.name, dirs_exist_ok=True)
    texts = {
        "data-url": [URL, URL.split(",")[1], "data:,%89PNG%0D", "data:;base64,AA-_\r\n%3D"],
        "grammar": GRAMMARS,
        "request": [f"{route}\n{json.dumps(body)}" for route, body in REQUESTS],
        "answer": [chr(calls) + chr(2 * (calls % 3)) + answer for answer in ANSWERS for calls in range(10)],
        "flags": FLAGS,
        "model-yaml": [YAML],
        "batch": [f"\ufeff{LINE}\r\n\n{LINE}\0{RECORD}\n{RECORD[:9]}"],
    }
    seeds = {name: [text.encode() for text in texts] for name, texts in texts.items()}
    seeds["picture"] = [file.read_bytes() for file in FORMATS.iterdir() if ".shown" not in file.name]
    seeds["picture"] += more_pictures()
    seeds["document"] = list(documents())
    seeds["video"] = list(videos())
    seeds["checkpoint"] = list(checkpoint_files(checkpoints))
    (folder / "corpus").mkdir(exist_ok=True)
    for index, seed in enumerate(seeds[parser]):
        (folder / "corpus" / f"seed-{index}").write_bytes(seed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
