"""Answer questions with an open instruct model in this process."""

from collections.abc import Iterator, Sequence
from typing import Any

from cbmflow import hub
from cbmflow.concepts.llm.questions import Question, Reply
from cbmflow.errors import UserError

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct",)
"""The last is the default. To change it, add to the end: workspaces go on using the answers of the others."""
DEFAULT_MODEL = DEFAULT_MODELS[-1]


class EmbeddedLlm:
    batch = 32
    place = ", embedded"

    def __init__(self, model: str | None) -> None:
        self.model = model or DEFAULT_MODEL
        self.former_models: tuple[str, ...] = () if model else DEFAULT_MODELS[:-1]
        self.key = self.model + self.place

    def tokenizer(self) -> Any:
        try:
            tokenizer = hub.tokenizer(self.model, chat=True)
        except UserError as error:
            if "/" in self.model and not isinstance(error, hub.UnknownModel):
                raise
            raise UserError(
                f"{error} If llm.model is a server's model, set OPENAI_API_KEY or OPENAI_BASE_URL."
            ) from None
        if not tokenizer.chat_template:
            raise UserError(f"llm.model '{self.model}' cannot chat. Choose an instruct model, such as {DEFAULT_MODEL}.")
        return tokenizer

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Reply]]:
        import torch
        from transformers import AutoModelForCausalLM

        from cbmflow import devices
        from cbmflow.concepts.llm.decoding import complete

        tokenizer = self.tokenizer()
        device = devices.best_device()
        # Without hardware support, bfloat16 is many times slower than float32.
        half = device != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16", False)
        dtype = torch.bfloat16 if half else torch.float32
        network = hub.pretrained(AutoModelForCausalLM.from_pretrained, self.model, [hub.WEIGHTS], dtype=dtype).to(
            device
        )
        for start in range(0, len(questions), self.batch):
            yield from complete(network, tokenizer, questions[start : start + self.batch])
