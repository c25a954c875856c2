"""Turns a PDF into text with pypdfium2 and `transformers`, as the peer of `bench.documents`.

    python -m bench.documents_peer MODEL PDF PROMPT MAX_TOKENS

All pages go in one batch, in the dtype that is faster here for batches. Loading the model is not timed. The last line
of stdout is a JSON object.
"""

import json
import os
import sys
import time

import pypdfium2
import torch
import transformers

from bench.transformers_worker import Transformers

SCALE = 2  # It gives 144 dpi, which is tapetum's default.


def main() -> None:
    source, pdf, prompt, max_tokens = sys.argv[1:]
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    transformers.logging.disable_progress_bar()
    peer = Transformers(source)
    processor = peer.processor
    model = peer.for_prompts
    # Choosing the dtype has taken the end tokens out of the model's own copy.
    end_tokens = transformers.GenerationConfig.from_pretrained(source).eos_token_id

    start = time.perf_counter()
    pages = [[page.render(scale=SCALE).to_pil().convert("RGB")] for page in pypdfium2.PdfDocument(pdf)]
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=[text] * len(pages), images=pages, return_tensors="pt")
    with torch.inference_mode():
        sequences = model.generate(
            **inputs, max_new_tokens=int(max_tokens), do_sample=False, eos_token_id=end_tokens, use_cache=True
        )
    answers = sequences[:, inputs["input_ids"].shape[1] :]
    processor.batch_decode(answers)
    seconds = time.perf_counter() - start

    is_end = torch.isin(answers, torch.tensor(end_tokens))
    tokens = int((is_end.cumsum(dim=1) - is_end.long() == 0).sum())  # Up to each answer's first end token.
    description = f"{transformers.__version__} on torch {torch.__version__} in {model.dtype}"
    print(json.dumps({"seconds": seconds, "tokens": tokens, "description": description}))


if __name__ == "__main__":
    main()
