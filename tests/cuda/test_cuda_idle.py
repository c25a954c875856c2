"""What would leave a card idle, counted in calls and bytes on the shim.

The model has Qwen2-VL-7B's widths and vocabulary, but only two layers in each tower, and the shim does not compute it.
"""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import prod

import pytest

from bench.gpu.checkpoint import configuration, tensors, write_settings
from bench.gpu.shapes import SHAPES
from reference.pictures import data_url, picture
from tests.support import cuda_shim
from tests.support.launch import launch, ok
from tests.support.weights import join_weights

LAYERS = 2
SEVEN_B = SHAPES["7b"]
SHAPE = replace(
    SEVEN_B, decoder=SEVEN_B.decoder | {"num_hidden_layers": LAYERS}, tower=SEVEN_B.tower | {"depth": LAYERS}
)
WIDTH = SHAPE.decoder["hidden_size"]
VOCABULARY = SHAPE.decoder["vocab_size"]
# The model reads a 1024×768 picture at 1036×756.
PIXEL_BYTES = 1036 * 756 * 3
# Positions, page tables and the like.
LIST_BYTES = 200_000


def write_zero_weights(file):
    entries = {}
    end = 0
    for name, shape in tensors(configuration(SHAPE)).items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * prod(shape)]}
        end += 2 * prod(shape)
    header = join_weights(entries, b"")
    file.write_bytes(header)
    os.truncate(file, len(header) + end)


@pytest.fixture(scope="module")
def started(card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    write_settings(folder / "checkpoint", SHAPE)
    write_zero_weights(folder / "checkpoint/model.safetensors")
    events = cuda_shim.Events(folder)
    variables = card | events.variables | {"SHIM_MEMORY_MIB": 40_000, "SHIM_ONLY_COUNTS_FROM_MIB": 1000}
    with launch("serve", folder / "checkpoint", "--max-model-len", 4096, env=variables) as server:
        yield server, events


@pytest.fixture
def server(started):
    return started[0]


@pytest.fixture
def events(started):
    """Those of this test alone."""
    started[1].forget()
    return started[1]


def about_picture(seed, question="What is this?", size=(1024, 768)):
    image = {"type": "image_url", "image_url": {"url": data_url(picture(seed, *size))}}
    return [{"role": "user", "content": [{"type": "text", "text": question}, image]}]


def together(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: ok(server.chat(**body)), bodies))


def test_a_pictures_pixels_go_up_once_and_its_features_stay(server, events):
    ok(server.chat(about_picture(1), max_tokens=1))
    assert PIXEL_BYTES < sum(events["upload"]) < PIXEL_BYTES + LIST_BYTES
    assert events["download"] == [4]

    # Another question comes before the picture, so only the cache of features can spare its encoding.
    events.forget()
    ok(server.chat(about_picture(1, "And now?"), max_tokens=1))
    assert sum(events["upload"]) < LIST_BYTES
    assert events["download"] == [4] and not events["launch:cut_patches"]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1, "top_k": 0},
        {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 1, "repetition_penalty": 1.1, "presence_penalty": 1, "logit_bias": {"7": 2}},
        {"temperature": 1, "logprobs": True, "top_logprobs": 20},
    ],
)
def test_each_token_is_one_small_download(server, events, sampling):
    ok(server.chat(max_tokens=20, ignore_eos=True, **sampling))
    assert len(events["download"]) == 20
    assert max(events["download"]) <= 4 * (4 + 2 * sampling.get("top_logprobs", 0))


def test_a_grammars_mask_goes_to_the_card_as_bits(server, events):
    # The shim's draws all give token 0, which the grammar must allow.
    text = ok(server.http.post("/detokenize", json={"tokens": [0]}))["prompt"]
    reply = ok(server.chat(max_tokens=1, temperature=1, guided_choice=[text * 2, "other"]))
    assert reply["choices"][0]["message"]["content"] == text
    assert events["download"] == [4]
    assert VOCABULARY / 8 < max(events["upload"]) < VOCABULARY / 8 + 1000


def test_decode_steps_of_64_requests_replay_graphs_that_include_the_head(server, events):
    def body(number):
        messages = [{"role": "user", "content": f"Count from {number}."}]
        return {"messages": messages, "max_tokens": 200 + number, "ignore_eos": True, "temperature": 1, "top_k": 0}

    together(server, [body(number) for number in range(64)])
    steps = []
    for kind, _ in events.all():
        if kind == "launch:look_up":
            steps.append([])
        elif steps:
            steps[-1].append(kind)
    # The first step of each request reads its prompt.
    other_steps = [step for step in steps if "replay" not in step]
    assert len(other_steps) <= 64 and len(steps) >= 263
    assert not events["capture"]
    for step in steps:
        if "replay" in step:
            assert [kind for kind in step if kind != "upload"] == ["replay", "launch:draw_tokens", "download"]


def test_the_tiles_of_several_requests_share_a_pass(server, events):
    # Tiles share a pass only if they wait at the same time, and a busy machine may deliver the requests one by one.
    for attempt in range(20):
        events.forget()
        messages = [about_picture(10 + 16 * attempt + number, size=(224, 224)) for number in range(16)]
        together(server, [{"messages": own, "max_tokens": 1} for own in messages])
        if max(events["launch:compute_angles"]) >= 3 * 256:
            break
    assert len(events["launch:cut_patches"]) == 16
    tower_passes = events["product:bf16"].count(3 * SHAPE.tower["embed_dim"]) / LAYERS
    assert tower_passes < 16
    # A picture has 256 patches, and the CPU never has more than two pictures decoded.
    assert max(events["launch:compute_angles"]) >= 3 * 256


def test_a_layers_products_write_16_bits_with_their_bias_and_rotation_is_fused(server, events):
    ok(server.chat(about_picture(2), max_tokens=1))
    counts = Counter(kind for kind, _ in events.all())
    # The text before the picture may be read in a step of its own.
    layers = counts["launch:store_keys"]
    assert layers in (2 * LAYERS, 3 * LAYERS)
    assert counts["launch:rotate"] == 0
    # Only the patches' projection and the merger give f32, once. Each layer adds twice to the f32 residual stream.
    assert counts["product:f32"] <= 2
    # The last MLP of each step of the decoder has at most one row, and so is no such product.
    mlps = layers - (layers // LAYERS - 1)
    assert counts["product:added"] == layers + mlps
    # An MLP's activation is the only pass of its own over a product's output. The merger has one too.
    assert counts["launch:finish_product"] == mlps + 1
    assert counts["launch:round_inputs"] <= 1
