"""A model whose weights are set by hand, so that it plays an agent's part with no help from a request's fields.

It reasons, and then calls `screenshot` if its prompt has no picture, or else answers. Each scripted token has an axis
of its own in the embedding, from which the head reads the next. One attention head tells whether there is a picture.
"""

import itertools
import shutil

import numpy as np

from tests.support.checkpoints import TINY, edit_json
from tests.support.weights import tensors_of

THOUGHT = "I need to look."
REMARK = "One moment."
ARGUMENTS = {"area": "top"}
ANSWER = "It says HOTEL."

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINKING = ["<think>", "I need", " to look.", "</think>"]
CALLING = [
    REMARK,
    "<tool_call>",
    '\n{"name": "screenshot", "arguments": ',
    '{"area": ',
    '"top"}',
    "}\n",
    "</tool_call>",
]
ANSWERING = ["It says", " HOTEL."]
PIECES = THINKING + CALLING + ANSWERING

END_ID = 408
FIRST_PIECE_ID = 409
# The axes after those of the pieces. The first is that of every other token.
UNSCRIPTED, PICTURE = len(PIECES), len(PIECES) + 1
# Rotary positions hardly turn this part of a head.
STILL = 5

TEMPLATE = """\
{%- for tool in tools or [] %}Tool: {{ tool | tojson }}
{% endfor %}
{%- for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{%- if turn.content is string %}{{ turn.content }}
{%- else %}{% for part in turn.content or [] %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}
{%- for call in turn.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<end_of_utterance>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def token_of(piece):
    return FIRST_PIECE_ID + PIECES.index(piece)


def add_pieces(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    # An added token keeps its id only if the vocabulary has it, or if it is the next after the vocabulary's end.
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {piece.replace(" ", "Ġ").replace("\n", "Ċ"): token_of(piece) for piece in PIECES}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    tokenizer["added_tokens"] += [{"id": token_of(marker), "content": marker} | flags for marker in MARKERS]


def wire(weights, vocabulary):
    """`weights` are all zero at first."""
    width = len(weights["model.text_model.norm.weight"])
    embedding = weights["model.text_model.embed_tokens.weight"] = np.zeros((vocabulary, width))
    embedding[:FIRST_PIECE_ID, UNSCRIPTED] = 1
    embedding[FIRST_PIECE_ID:, : len(PIECES)] = np.eye(len(PIECES))

    # Each of a picture's features lies on its axis. Every token attends to those alone, if there are any.
    weights["model.vision_model.post_layernorm.bias"][0] = 1
    weights["model.connector.modality_projection.proj.weight"][PICTURE, 0] = 1
    layer = "model.text_model.layers.0"
    weights[f"{layer}.input_layernorm.weight"][:] = 1
    weights[f"{layer}.self_attn.q_proj.weight"][STILL, :] = 2
    weights[f"{layer}.self_attn.k_proj.weight"][STILL, PICTURE] = 2
    weights[f"{layer}.self_attn.v_proj.weight"][0, PICTURE] = 1
    weights[f"{layer}.self_attn.o_proj.weight"][PICTURE, 0] = width**-0.5

    weights["model.text_model.norm.weight"][:] = 1
    head = weights["lm_head.weight"] = np.zeros((vocabulary, width))
    head[token_of(THINKING[0]), UNSCRIPTED] = 32
    for script in (THINKING + CALLING, ANSWERING):
        for piece, following in itertools.pairwise(script):
            head[token_of(following), PIECES.index(piece)] = 32
        head[END_ID, PIECES.index(script[-1])] = 32
    # After the reasoning, the answer scores 24 against the call's 32, and 16 more with a picture.
    head[token_of(ANSWERING[0]), [PIECES.index(THINKING[-1]), PICTURE]] = 24, 16


def write(folder):
    shutil.copytree(TINY, folder, ignore=shutil.ignore_patterns("chat_template.json"))
    vocabulary = FIRST_PIECE_ID + len(PIECES)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "tokenizer.json", add_pieces)
    settings = {"vocab_size": vocabulary, "rope_theta": 1e12}
    edit_json(folder / "config.json", lambda config: config["text_config"].update(settings))
    with tensors_of(folder) as tensors:
        weights = {name: np.zeros(shape) for name, (_, shape, _) in tensors.items()}
        wire(weights, vocabulary)
        tensors |= {name: ("F32", values.shape, values.astype("<f4").tobytes()) for name, values in weights.items()}
    return folder
