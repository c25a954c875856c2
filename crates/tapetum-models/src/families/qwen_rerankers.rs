//! The prompts that Qwen's rerankers were trained on. Their first checkpoints have them only in Python scripts.

use crate::pooling::PairFormat;

/// Qwen3-VL-Reranker, as `format_mm_instruction` in its `qwen3_vl_reranker.py` has it.
pub const WITH_PICTURES: PairFormat = PairFormat {
    answers: ["no", "yes"],
    before_instruction: "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
        the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
        <Instruct>: ",
    default_instruction: "Given a search query, retrieve relevant candidates that answer the query.",
    before_query: "<Query>:",
    before_document: "\n<Document>:",
    end: "<|im_end|>\n<|im_start|>assistant\n",
};

/// Qwen3-Reranker, which reads only text.
pub const TEXT_ONLY: PairFormat = PairFormat {
    default_instruction: "Given a web search query, retrieve relevant passages that answer the query",
    before_query: "\n<Query>: ",
    before_document: "\n<Document>: ",
    end: "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ..WITH_PICTURES
};
