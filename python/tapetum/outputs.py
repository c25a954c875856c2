"""What `LLM` and `AsyncLLM` return."""

from dataclasses import dataclass

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "PoolingRequestOutput",
    "RequestMetrics",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
]


@dataclass(kw_only=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str


@dataclass(kw_only=True)
class CompletionOutput:
    """One answer."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    """It is known with `logprobs`, beams, or `best_of` above `n`."""
    logprobs: list[dict[int, Logprob]] | None
    """For each position, by token id: the chosen token, and then the likeliest others."""
    finish_reason: str | None
    """`stop`, `length`, `repetition` or `abort`. In a stream it is `None` until the answer ends."""
    stop_reason: int | str | None
    """The entry of `stop` or `stop_token_ids` that ended the answer, or `repetition_detected`."""
    reasoning: str = ""
    """What a chat's model has thought before it answered. It is not in `text`, but its tokens are in `token_ids`."""


@dataclass(kw_only=True)
class RequestMetrics:
    """Times in seconds, with moments as `time.time()` gives them. Each is `None` until it is known."""

    arrival_time: float
    time_in_queue: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass(kw_only=True)
class RequestOutput:
    """One prompt, with its `n` answers."""

    request_id: str
    prompt: str
    """The text that the model was given, with a placeholder for each picture."""
    prompt_token_ids: list[int]
    """The tokens of the pictures are included."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    images_shrunk_to_tokens: int | None = None
    """The budget that `fit_images` gave each picture, if the prompt did not fit otherwise."""
    videos_cut_to_frames: int | None = None
    """The most frames that `fit_images` left each video, if shrinking them was not enough."""


@dataclass(kw_only=True)
class BeamSearchSequence:
    """As in vLLM, `text` and `tokens` begin with the prompt, and `cum_logprob` is the answer's alone."""

    text: str
    tokens: list[int]
    cum_logprob: float


@dataclass(kw_only=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best comes first."""
    images_shrunk_to_tokens: int | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass(kw_only=True)
class PoolingRequestOutput:
    """What the results of `embed` and `score` share. The fields are those of `RequestOutput`."""

    request_id: str
    prompt_token_ids: list[int]
    """For a score by cosine, these are the query's tokens and then the document's."""
    num_cached_tokens: int
    finished: bool = True
    images_shrunk_to_tokens: int | None = None
    videos_cut_to_frames: int | None = None


@dataclass(kw_only=True)
class EmbeddingRequestOutput(PoolingRequestOutput):
    outputs: EmbeddingOutput


@dataclass(kw_only=True)
class ScoringRequestOutput(PoolingRequestOutput):
    outputs: ScoringOutput
