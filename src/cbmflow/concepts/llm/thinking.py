"""Tell a model's answer from the thinking that it wrote down on the way."""

import re

_NAME = r"(?:\w+:)?(?:think|thinking|thoughts?|reason|reasoning|reflection|analysis|scratchpad)"
_OPENINGS = (
    rf"[<\[\u25c1]\|?(?:begin_of_|start_)?{_NAME}\|?[>\]\u25b7]",
    r"<\|channel\|?>(?:analysis|thought)",
    r"\Aanalysis(?=(?-i:[A-Z]))",  # gpt-oss, without its special tokens
    r"\AHere (?:is my thought process|are my reasoning steps):",
)
_CLOSINGS = (
    rf"[<\[\u25c1]\|?(?:/|end_of_|end_){_NAME}\|?[>\]\u25b7]",
    r"<\|channel\|>final|<channel\|>",
    r"assistantfinal",
    r"Here is my response:|\[BEGIN FINAL RESPONSE\]",
)
_OPENING = re.compile("|".join(_OPENINGS), re.IGNORECASE)
_CLOSING = re.compile("|".join(_CLOSINGS), re.IGNORECASE)
_WRAPPING = re.compile(
    r"<\|[^<>]*>|<[^<>]*\|>|</?(?:answer|final|final_answer|output|response|solution|s)>|\[END FINAL RESPONSE\]",
    re.IGNORECASE,
)
_MUSING = re.compile(
    r"\buser (?:is ask|asks|asked|wants|needs)|\b(?:let me|let['\u2019]s) (?:think|see|recall|figure)|"
    r"\b(?:I|we) (?:need to|should)\b|(?:^|[.?!] )wait,|\bhmm+\b|\b(?:thinking|thought) process|"
    r"\A\W*(?:ok|okay|alright), so\b",
    re.IGNORECASE | re.MULTILINE,
)
"""What no answer says."""
_PROSE = re.compile(
    r"\w{3}[.?!]\s+\w|[\u3002\uff1f]\s*\w|(?<!\S)(?:[^\s,;:]+ ){12}|\A\W*(?:ok|okay|alright|so|first|well),|"
    r"\b(?:I|we|let me|let['\u2019]s|the user|maybe|wait)(?![\w-])",
    re.IGNORECASE,
)
"""What a plain list lacks: a second sentence, a long clause, or a speaker."""
BULLET = re.compile(r"^\s*(?:[-*\u2022\u2013]+|\d+[.)](?!\d))\s*")


def has_tags(text: str) -> bool:
    return bool(_OPENING.search(text) or _CLOSING.search(text))


def has_thinking(text: str) -> bool:
    return has_tags(text) or bool(_MUSING.search(text))


def final_opening(prompt: str) -> str:
    """The tag with which a chat template starts the thinking on the model's behalf, if it does."""
    prompt = prompt.rstrip()
    return next((tag[0] for tag in _OPENING.finditer(prompt) if tag.end() == len(prompt)), "")


def answer_in(text: str, cut_off: bool) -> str | None:
    """`text` without its thinking, or None if the thinking never ended.

    Where a chat template opened the thinking, a reply that is cut off has no tag at all. So a cut-off text is an
    answer only if it reads as a list.
    """
    if has_tags(text) and not (text := _outside_tags(text.strip())):
        return None
    text = _WRAPPING.sub("", text)
    if _MUSING.search(text):
        last = text.strip().rpartition("\n\n")[2]
        return last if not cut_off and "," in last and _is_list(last) else None
    whole_words = text.rsplit(" ", 1)[0]
    return None if cut_off and not _is_list(whole_words) else text


def _outside_tags(text: str) -> str:
    """What follows the thinking or, if nothing does, what came before it."""
    after = _OPENING.split(_CLOSING.split(text)[-1])[0]
    if _WRAPPING.sub("", after).strip():
        return after.strip()
    before, *thinking = _OPENING.split(_CLOSING.split(text)[0])
    return _WRAPPING.sub("", before).strip() if thinking else ""


def _is_list(text: str) -> bool:
    """What follows the colon of a bullet may be a sentence, as only the part before it is read."""
    lines = (BULLET.sub("", line).partition(":")[0] if BULLET.match(line) else line for line in text.split("\n"))
    return not _MUSING.search(text) and not _PROSE.search("\n".join(lines))
