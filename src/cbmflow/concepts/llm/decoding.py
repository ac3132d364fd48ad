"""Sample a language model's replies to a batch of questions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cbmflow.concepts.llm import thinking
from cbmflow.concepts.llm.attention_cache import in_place, with_least_moves
from cbmflow.concepts.llm.questions import Question, Reply

_MAX_TOKENS = 64
_THINKING_TOKENS = 2048
"""For a reply that turns out to start with thinking."""
_TEMPERATURE = 0.7
_TOP_K = 20


class _Decoder:
    """A batch of token sequences and their attention cache, whose rows can be repeated or dropped."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.cache: Any = None
        self.mask: torch.Tensor | None = None

    def feed(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        """Append tokens to each row, and return the logits of the token after them."""
        width = max(map(len, rows))
        tokens = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=self.network.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=tokens.device)
        self.mask = mask if self.mask is None else torch.cat([self.mask, mask], dim=1)
        output = self.network(
            input_ids=tokens,
            attention_mask=self.mask,
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
            cache=self.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self.cache = in_place(output.cache)
        return output.logits[:, -1].float().cpu()

    def select(self, rows: Sequence[int]) -> None:
        assert self.mask is not None
        index = torch.tensor(rows, device=self.mask.device)
        self.cache.batch_select_indices(index)
        self.mask = self.mask[index]


def _common_start(prompts: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    first, last = min(prompts), max(prompts)
    shared = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return first[: min(shared, len(first) - 1)]


def _prompt(tokenizer: Any, question: Question) -> tuple[int, ...]:
    """A model whose template has the switch is asked not to think."""
    chat = tokenizer.apply_chat_template(
        question.messages(), add_generation_prompt=True, enable_thinking=False, return_dict=True
    )
    return tuple(chat["input_ids"])


def _text(tokenizer: Any, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """With the tags around any thinking, which may be special tokens, or start in the prompt."""
    tagged = thinking.final_opening(tokenizer.decode(prompt)) + tokenizer.decode(tokens)
    return tagged if thinking.has_tags(tagged) else tokenizer.decode(tokens, skip_special_tokens=True)


@torch.inference_mode()
def complete(
    network: Any, tokenizer: Any, questions: Sequence[Question], top_k: int = _TOP_K
) -> Iterator[tuple[Question, Reply]]:
    """Sample one reply per question, each from its own seed, and yield it when it ends.

    The worked examples are most of every prompt, so they are read once per kind of question, and a row leaves the
    batch as soon as it ends. ``generate`` can do neither, and takes several times as long on a CPU.
    """
    prompts = [_prompt(tokenizer, question) for question in questions]
    kinds = sorted({q.kind for q in questions})
    starts = [_common_start([p for p, q in zip(prompts, questions, strict=True) if q.kind == kind]) for kind in kinds]
    start_of = {prompt: kinds.index(q.kind) for prompt, q in zip(prompts, questions, strict=True)}
    distinct = list(start_of)

    decoder = _Decoder(network)
    decoder.feed(starts)
    decoder.select(list(start_of.values()))
    logits = decoder.feed([prompt[len(starts[start]) :] for prompt, start in start_of.items()])
    rows = [distinct.index(prompt) for prompt in prompts]
    decoder.select(rows)
    logits = logits[rows]

    generators = [torch.Generator().manual_seed(q.sampling_seed()) for q in questions]
    tokens: list[list[int]] = [[] for _ in questions]
    live = list(range(len(questions)))
    ends = network.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    for length in range(1, _THINKING_TOKENS + 1):
        values, candidates = logits.topk(top_k)
        going = []
        for row, i in enumerate(live):
            choice = torch.multinomial((values[row] / _TEMPERATURE).softmax(0), 1, generator=generators[i])
            token = int(candidates[row, choice])
            if token in ends:
                yield questions[i], Reply(_text(tokenizer, prompts[i], tokens[i]))
                continue
            tokens[i].append(token)
            out_of_room = length == _THINKING_TOKENS
            if length == _MAX_TOKENS:
                out_of_room = not thinking.has_thinking(_text(tokenizer, prompts[i], tokens[i]))
            if out_of_room:
                yield questions[i], Reply(_text(tokenizer, prompts[i], tokens[i]), cut_off=True)
            else:
                going.append(row)
        if not going:
            return
        if len(going) < len(live):
            decoder.select(going := with_least_moves(going))
            live = [live[row] for row in going]
        logits = decoder.feed([tokens[i][-1:] for i in live])
