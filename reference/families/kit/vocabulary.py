"""Small tokenizers of the two kinds that the families use: byte-level, and SentencePiece-style."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from reference.cases import Json
from reference.families.kit.merges import CORPUS, Merge, learn_merges
from reference.families.kit.settings import without

SPACE = "▁"

# Where a SentencePiece-style tokenizer.json adds a space: before the text's start, unless it has one (a Metaspace
# step); before every stretch between special tokens (a Prepend step, in older files); or nowhere.
LeadingSpace = Literal["first", "every", "never"]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any

    def __len__(self) -> int:
        return int(self.tokenizer.get_vocab_size())

    def __getitem__(self, token: str) -> int:
        return int(self.tokenizer.get_vocab()[token])

    def files(self, tokenizer_class: str, **settings: Any) -> dict[str, Json]:
        """tokenizer.json, and a tokenizer_config.json that holds `settings`."""
        content = json.loads(self.tokenizer.to_str())
        added = {str(token["id"]): without(token, "id") for token in content["added_tokens"]}
        config = {"tokenizer_class": tokenizer_class, "clean_up_tokenization_spaces": False, **settings}
        return {"tokenizer.json": content, "tokenizer_config.json": config | {"added_tokens_decoder": added}}

    def llama_files(self, **settings: Any) -> dict[str, Json]:
        """`files` for the families that took over Llama 2's tokenizer."""
        named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        return self.files("LlamaTokenizer", add_bos_token=True, add_eos_token=False, **named, **settings)


def split_by(pattern: str) -> Any:
    """The pre-tokenizer that cuts text into the matches of `pattern`, and spells those as bytes."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


def byte_level(
    pre_tokenizer: Any,
    *,
    first: Sequence[str] = (),
    last: Sequence[str] = (),
    bos: str | None = None,
    normalizer: Any = None,
    merge_count: int = 110,
    ignore_merges: bool = False,
) -> Vocabulary:
    """`first` and `last` are the special tokens before and after the learnt ones. `bos` is added to every text."""
    merges = learn_merges((word for word, _ in pre_tokenizer.pre_tokenize_str(CORPUS)), merge_count)
    ids = _numbered([*first, *sorted(pre_tokenizers.ByteLevel.alphabet())], merges)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return _with_special_tokens(tokenizer, [*first, *last], bos)


def sentencepiece_style(
    leading_space: LeadingSpace,
    *,
    first: Sequence[str] = ("<unk>", "<s>", "</s>"),
    last: Sequence[str] = (),
    bos: str = "<s>",
    newline_tokens: bool = False,
) -> Vocabulary:
    """Characters that the corpus lacks fall back to bytes, and so does a newline unless `newline_tokens` is set."""
    words = re.findall(f"{SPACE}?[A-Za-z]+|{SPACE}+|\n+|.", CORPUS.replace(" ", SPACE))
    if not newline_tokens:
        words = [word for word in words if "\n" not in word]
    merges = learn_merges(words, 90)
    # These are added outright, since a leading space that is added twice must give a token of its own.
    runs = [(SPACE, SPACE)]
    if newline_tokens:
        runs += [("\n", "\n"), ("\n\n", "\n")]
    merges += [run for run in runs if run not in merges]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    characters = sorted(set("".join(words)))
    ids = _numbered([*first, *byte_tokens, *characters], merges)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if leading_space == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    elif leading_space == "every":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    else:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if leading_space != "never":
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return _with_special_tokens(tokenizer, [*first, *last], bos)


def _numbered(alphabet: list[str], merges: list[Merge]) -> dict[str, int]:
    tokens = dict.fromkeys([*alphabet, *(left + right for left, right in merges)])
    return {token: index for index, token in enumerate(tokens)}


def _with_special_tokens(tokenizer: Any, tokens: list[str], bos: str | None) -> Vocabulary:
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in tokens])
    if bos is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return Vocabulary(tokenizer)
