"""Record how `transformers` samples and searches: `python -m reference.sampling`. Needs `torch`.

It writes two files:

    crates/tapetum-kernels/tests/data/sampling.json  rows of logits, and their probabilities after the processors
    tests/fixtures/search.json                       `generate` and prompt scores on the tiny Idefics3 checkpoint
"""

import json
import random
from collections import Counter
from typing import Any

import torch
from transformers import GenerationConfig

from reference import oracle
from reference.cases import Json, image, text
from reference.server import ROOT

SAMPLING = ROOT / "crates/tapetum-kernels/tests/data/sampling.json"
SEARCH = ROOT / "tests/fixtures/search.json"
CHECKPOINT = ROOT / "tests/fixtures/families/idefics3/checkpoint"

VOCABULARY = 80
SAMPLING_CASES = 40
NEUTRAL: Json = {
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
}
VALUES: dict[str, list[float]] = {
    "repetition_penalty": [1.3, 0.8, 2.0],
    "temperature": [0.3, 2.0, 0.7, 1.4],
    "top_k": [1, 200, 5, 20, 50],
    "top_p": [0.1, 0.99, 0.5, 0.8, 0.95],
    "min_p": [0.02, 0.3, 0.1],
    "typical_p": [0.2, 0.95, 0.6],
}
# A case is kept only if noise of this size in the logits leaves the same tokens. It is far above f32's rounding.
NOISE = 1e-3
NOISY_TRIALS = 32

CONVERSATIONS: dict[str, list[Json]] = {
    "text": [{"role": "user", "content": "Describe the weather in the mountains."}],
    "picture": [{"role": "user", "content": [image(3, 50, 30), text("What is in this picture?")]}],
}
ANSWER_TOKENS = 20
PROMPT_TOP = 2


def probabilities(model: Any, settings: Json, history: list[int], rows: Any) -> Any:
    """`generate` builds the list of processors, so their order is its own."""
    config = GenerationConfig(do_sample=True, num_beams=1, **settings)
    model._prepare_special_tokens(config, device="cpu")
    processors = model._get_logits_processor(config, input_ids_seq_length=len(history), device="cpu")
    return processors(torch.tensor([history] * len(rows)), rows).softmax(-1)


def sampling_case(model: Any, seed: int, settings: Json) -> Json:
    chance = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        spread = chance.choice([1, 2, 4])
        logits = [round(chance.gauss(0, spread), 2) for _ in range(VOCABULARY)]
        likeliest = sorted(range(VOCABULARY), key=lambda token: -logits[token])[:6]
        history = chance.choices(likeliest, k=4) + chance.choices(range(VOCABULARY), k=8)
        rows = torch.tensor([logits] * (1 + NOISY_TRIALS), dtype=torch.float64)
        rows[1:] += NOISE * torch.randn_like(rows[1:])
        result = probabilities(model, settings, history, rows)
        is_kept = result > 0
        if (is_kept == is_kept[0]).all():
            rounded = [float(f"{value:.6g}") for value in result[0].tolist()]
            return {"logits": logits, "history": history, **settings, "probabilities": rounded}


def sampling_cases(model: Any) -> list[Json]:
    """The first case changes no setting. Then come each setting alone at two values, and then mixtures."""
    chance = random.Random(0)
    settings: list[Json] = [{}]
    for name, values in VALUES.items():
        settings += [{name: value} for value in values[:2]]
    while len(settings) < SAMPLING_CASES:
        mixture = {}
        for name in chance.sample(list(VALUES), chance.randint(2, len(VALUES))):
            # The first values of these two, top_k 1 and top_p 0.1, would leave the other settings nothing to do.
            values = VALUES[name][1:] if name in ("top_k", "top_p") else VALUES[name]
            mixture[name] = chance.choice(values)
        settings.append(mixture)
    return [sampling_case(model, seed, NEUTRAL | changed) for seed, changed in enumerate(settings)]


def up_to_first_end(tokens: list[int], ends: list[int]) -> list[int]:
    """Drops the padding that `generate` puts after an answer's end token."""
    for place, token in enumerate(tokens):
        if token in ends:
            return tokens[: place + 1]
    return tokens


class Searcher:
    """Runs `generate` on one conversation, as the fields of a request ask."""

    def __init__(self, processor: Any, model: Any, messages: list[Json]) -> None:
        self.tokenizer = processor.tokenizer
        self.model = model
        self.inputs = oracle.prepare(processor, messages)
        self.end = json.loads((CHECKPOINT / "generation_config.json").read_text())["eos_token_id"]

    def answers(self, fields: Json) -> list[list[int]]:
        ends = [self.end, *fields.get("stop_token_ids", [])]
        spellings = [space + word for word in fields.get("bad_words", []) for space in ("", " ")]
        options = {
            "num_beams": fields.get("best_of", fields.get("n")),
            "num_return_sequences": fields.get("n"),
            "length_penalty": fields.get("length_penalty"),
            "repetition_penalty": fields.get("repetition_penalty"),
            "min_new_tokens": fields.get("min_tokens"),
            "bad_words_ids": [self.tokenizer.encode(word, add_special_tokens=False) for word in spellings] or None,
            "sequence_bias": [[[int(token)], bias] for token, bias in fields.get("logit_bias", {}).items()] or None,
        }
        sequences = self.model.generate(
            **self.inputs,
            do_sample=False,
            max_new_tokens=fields["max_tokens"],
            eos_token_id=ends,
            pad_token_id=self.end,
            **{name: value for name, value in options.items() if value is not None},
        )
        prompt_length = self.inputs["input_ids"].shape[1]
        return [up_to_first_end(row, ends) for row in sequences[:, prompt_length:].tolist()]

    def requests(self) -> dict[str, Json]:
        """Random weights seldom write the end token, so it is given a bias, or common tokens are made to stop."""
        length = {"max_tokens": ANSWER_TOKENS}
        beams = length | {"use_beam_search": True}
        [greedy] = self.answers(length)
        seen = Counter(token for answer in self.answers(beams | {"n": 4}) for token in answer[4:])
        stops = {"stop_token_ids": [token for token, _ in seen.most_common(3)]}
        pieces = [self.tokenizer.decode(token).strip() for token in greedy]
        words = [piece for piece in pieces if piece.isalpha()]
        requests: dict[str, Json] = {
            "greedy": length,
            "repetition_penalty": length | {"repetition_penalty": 1.8},
            "stop token": length | {"stop_token_ids": [greedy[2]]},
            "min_tokens before a stop token": length | {"stop_token_ids": [greedy[2]], "min_tokens": 8},
            "min_tokens before the end": length | {"logit_bias": {str(self.end): 50.0}, "min_tokens": 5},
            "bad_words": length | {"bad_words": words[:3]},
            "best 2 of 6 beams": beams | {"n": 2, "best_of": 6},
            "beams with repetition_penalty": beams | {"n": 3, "repetition_penalty": 1.5},
            "beams with min_tokens": beams | stops | {"n": 3, "min_tokens": 9},
        }
        requests |= {f"{width} beams": beams | {"n": width} for width in (2, 4, 8)}
        for penalty in (-1.0, 0.0, 0.6, 1.0, 2.0):
            search = beams | {"n": 4, "length_penalty": penalty}
            requests[f"beams that stop, length_penalty {penalty}"] = search | stops
            requests[f"beams that end, length_penalty {penalty}"] = search | {"logit_bias": {str(self.end): 3.0}}
        return requests

    def prompt_scores(self) -> list[Json]:
        """The log-probability, the rank and the likeliest alternatives of each prompt token but the first."""
        rows = self.model(**self.inputs).logits[0, :-1].double().log_softmax(-1)
        return [
            {
                "logprob": round(row[token].item(), oracle.DECIMALS),
                "rank": int((row > row[token]).sum()) + 1,
                "top": row.topk(PROMPT_TOP).indices.tolist(),
            }
            for token, row in zip(oracle.prompt_token_ids(self.inputs)[1:], rows, strict=True)
        ]


def search_records(model: Any) -> Json:
    processor = oracle.load_processor(CHECKPOINT)
    prompts = []
    searches = []
    for name, messages in CONVERSATIONS.items():
        searcher = Searcher(processor, model, messages)
        prompts.append(
            {
                "name": name,
                "messages": messages,
                "text": processor.apply_chat_template(messages, add_generation_prompt=True),
                "token_ids": oracle.prompt_token_ids(searcher.inputs),
                "scores": searcher.prompt_scores(),
            }
        )
        for title, fields in searcher.requests().items():
            answers = searcher.answers(fields)
            searches.append({"name": f"{name}: {title}", "prompt": name, "fields": fields, "answers": answers})
    return {"prompts": prompts, "searches": searches}


def one_to_a_line(items: list[Json]) -> str:
    return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in items) + "\n]"


def main() -> None:
    model = oracle.load_model(CHECKPOINT)
    with torch.inference_mode():
        SAMPLING.parent.mkdir(parents=True, exist_ok=True)
        SAMPLING.write_text(one_to_a_line(sampling_cases(model)) + "\n")
        sections = [f'"{key}":{one_to_a_line(items)}' for key, items in search_records(model).items()]
        SEARCH.write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
