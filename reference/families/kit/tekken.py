"""A small tokenizer in Mistral's own format, tekken.json."""

import base64

from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Regex, pre_tokenizers

from reference.cases import Json
from reference.families.kit.merges import CORPUS, learn_merges
from reference.families.kit.settings import without

# Version 3 files do not list their special tokens. These have the first ids, and placeholders fill the rest.
SPECIAL_TOKENS: list[str] = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
SPECIAL_COUNT = 24

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
WORD_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def tekken_file(vocab_size: int, patch_size: int, longest_side: int) -> Json:
    """Like the published file, it ranks more tokens than `vocab_size` lets the model use."""
    words = pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated").pre_tokenize_str(CORPUS)
    merges = learn_merges((word for word, _ in words), 130)
    single_bytes = [bytes([byte]) for byte in range(256)]
    merged = ["".join(pair).encode() for pair in merges]
    tokens = dict.fromkeys(single_bytes + merged)
    return {
        "config": {
            "pattern": WORD_PATTERN,
            "num_vocab_tokens": len(tokens),
            "default_vocab_size": vocab_size,
            "default_num_special_tokens": SPECIAL_COUNT,
            "version": "v3",
        },
        "vocab": [
            {
                "rank": rank,
                "token_bytes": base64.b64encode(token).decode(),
                "token_str": token.decode() if token.isascii() else None,
            }
            for rank, token in enumerate(tokens)
        ],
        "multimodal": {"image_patch_size": patch_size, "max_image_size": longest_side},
    }


def later_tekken_file(version: str, vocab_size: int, image: Json) -> Json:
    """A file of version 7 or later, which lists its special tokens. `image` has the sizes of pictures."""
    file = without(tekken_file(vocab_size, image["image_patch_size"], image["max_image_size"]), "multimodal")
    names = [*SPECIAL_TOKENS, "[ARGS]", "[CALL_ID]"]
    return file | {
        "config": file["config"] | {"version": version},
        "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)],
        "image": image,
    }
