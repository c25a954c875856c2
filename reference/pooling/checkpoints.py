"""Makes the tiny Qwen3-VL an embedding model or a reranker, with files like Qwen's own. Needs no `torch`."""

import json
import shutil
from pathlib import Path
from typing import Any

from reference.server import ROOT

BASE = ROOT / "tests/fixtures/families/qwen3_vl/checkpoint"
FIXTURE = ROOT / "tests/fixtures/pooling.json"

END_OF_TEXT = "<|endoftext|>"
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
# The defaults of `Qwen3VLEmbedder` and `Qwen3VLReranker`, and what the latter tells its model.
EMBEDDER_INSTRUCTION = "Represent the user's input."
RERANKER_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
# The published reranker gives sentence-transformers another default than its script has.
SAVED_RERANKER_INSTRUCTION = "Retrieve text relevant to the user's query."


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def pair_template(*, takes_lists: bool) -> str:
    """A template of the roles `query` and `document`. Those that vLLM's examples have take only strings."""
    content = "{{ turn.content }}"
    if takes_lists:
        content = (
            "{% for part in turn.content %}{{ part.text if part.type == 'text' else '" + PICTURE + "' }}{% endfor %}"
        )
    turn_of = "{% for turn in messages if turn.role == 'ROLE' %}" + content + "{% else %}DEFAULT{% endfor %}"

    def role(name: str, default: str = "") -> str:
        return turn_of.replace("ROLE", name).replace("DEFAULT", default)

    return (
        f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n<Instruct>: {role('system', RERANKER_INSTRUCTION)}"
        f"<Query>:{role('query')}\n\n<Document>:{role('document')}<|im_end|>\n<|im_start|>assistant\n\n"
    )


def _write_modules(folder: Path, modules: dict[str, str], template_options: dict[str, Any], instruction: str) -> None:
    """`modules` has the folder of each class after the Transformer."""
    classes = {"base.modules.transformer.Transformer": "", **modules}
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{name}"}
        for index, (name, path) in enumerate(classes.items())
    ]
    write_json(folder / "modules.json", entries)

    is_reranker = "1_LogitScore" in modules.values()
    call = {"method": "forward", "method_output_name": "logits" if is_reranker else "last_hidden_state"}
    transformer = {
        "transformer_task": "any-to-any" if is_reranker else "feature-extraction",
        "modality_config": {"text": call, "image": call, "message": call | {"format": "structured"}},
        "module_output_name": "causal_logits" if is_reranker else "token_embeddings",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True, **template_options}},
    }
    write_json(folder / "sentence_bert_config.json", transformer)
    name = "query" if is_reranker else "default"
    model = {
        "model_type": "CrossEncoder" if is_reranker else "SentenceTransformer",
        "prompts": {name: instruction},
        "default_prompt_name": name,
    }
    write_json(folder / "config_sentence_transformers.json", model)


def embedder(folder: Path) -> Path:
    """Its tokenizer ends every text with the token whose state is the embedding."""
    shutil.copytree(BASE, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    [end] = [token["id"] for token in tokenizer["added_tokens"] if token["content"] == END_OF_TEXT]
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": END_OF_TEXT, "type_id": 0}}]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [{"Sequence": {"id": "B", "type_id": 0}}, *single],
        "special_tokens": {END_OF_TEXT: {"id": END_OF_TEXT, "ids": [end], "tokens": [END_OF_TEXT]}},
    }
    write_json(folder / "tokenizer.json", tokenizer)

    modules = {"models.Pooling": "1_Pooling", "models.Normalize": "2_Normalize"}
    _write_modules(folder, modules, {}, EMBEDDER_INSTRUCTION)
    pooling = {"embedding_dimension": 40, "pooling_mode": "lasttoken", "include_prompt": True}
    write_json(folder / "1_Pooling/config.json", pooling)
    return folder


def add_words(folder: Path, words: list[str]) -> dict[str, int]:
    """Makes each word one token, after those that the tokenizer has, and returns their ids."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    last = tokenizer["added_tokens"][-1]
    ids = {word: token for token, word in enumerate(words, last["id"] + 1)}
    for word, token in ids.items():
        tokenizer["added_tokens"].append(last | {"id": token, "content": word, "special": False})
    write_json(folder / "tokenizer.json", tokenizer)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    for token in tokenizer["added_tokens"][-len(words) :]:
        settings["added_tokens_decoder"][str(token["id"])] = {key: token[key] for key in token if key != "id"}
    write_json(folder / "tokenizer_config.json", settings)
    return ids


def reranker(folder: Path, *, has_modules: bool) -> Path:
    """The first release had no files of sentence-transformers. Two spare rows of the table become the answers."""
    shutil.copytree(BASE, folder)
    answers = add_words(folder, ["no", "yes"])
    if not has_modules:
        return folder

    modules = {"cross_encoder.modules.logit_score.LogitScore": "1_LogitScore"}
    _write_modules(folder, modules, {"chat_template": "reranker"}, SAVED_RERANKER_INSTRUCTION)
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": answers["yes"], "false_token_id": answers["no"]})
    # `transformers` takes further templates only beside one in this file.
    default = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    (folder / "chat_template.json").unlink()
    (folder / "chat_template.jinja").write_text(default)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text(pair_template(takes_lists=True))
    return folder
