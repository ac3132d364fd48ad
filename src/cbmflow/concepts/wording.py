"""What a phrase's words say about it: which attribute it gives to what, and what could stand in its place."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

HUES = ("red", "yellow", "blue", "green", "brown", "orange", "pink", "purple")
_FAMILIES = (
    ("black", "white", *HUES[:5], "grey", *HUES[5:]),
    ("round", "triangular", "rectangular", "oval", "octagonal", "diamond-shaped"),
    ("circle", "triangle", "rectangle", "octagon", "diamond", "oval", "cross", "star"),
    ("vertical", "horizontal", "diagonal"),
    ("plain", "striped", "spotted"),
    ("straight", "curved"),
    ("pointed", "rounded"),
    ("smooth", "rough"),
    ("fine", "coarse"),
    ("regular", "irregular"),
    ("large", "small"),
    ("long", "short"),
    ("thick", "thin"),
    ("wide", "narrow"),
    ("high", "low"),
    ("dark", "bright"),
    ("shiny", "matte"),
    ("open", "closed"),
    ("dense", "sparse"),
    ("left", "right"),
    ("upper", "lower", "under"),
    ("inner", "outer"),
    ("convex", "concave"),
    ("sharp", "blurred"),
    ("deep", "shallow"),
    ("wet", "dry"),
    ("many", "few"),
)
"""Words that exclude each other. The commonest come first."""
_SPELLINGS = {
    "gray": "grey",
    "circular": "round",
    "big": "large",
    "broad": "wide",
    "tall": "long",
    "pointy": "pointed",
    "square": "rectangle",
}
_FAMILY_OF = {word: family for family in _FAMILIES for word in family}
_NOT_ADJECTIVES = {*_FAMILIES[2], "left", "right", "upper", "lower", "under", "inner", "outer", "many", "few"}
_OTHER_ADJECTIVES = {"single", "fluffy", "soft", "flat", "tiny", "slender", "pale", "light", "bold", "delicate"}
_JOINING = {"and", "or", "with", "of", "on", "in", "at", "around"}
_ANY_THING = {"shape", "form", "colour", "color", "texture"}
_NEGATIONS = ("un", "in", "ir", "non", "non-", "a")
_DENIALS = {"no", "not", "without"}
_MADE_UP = 5
_MOST = 8


def _words(phrase: str) -> list[str]:
    found = phrase.casefold().split()
    return found[1:] if found[1:] and found[0] in ("a", "an", "the") else found


def _attributes(phrase: str) -> list[str]:
    spelled = (_SPELLINGS.get(word, word) for word in re.findall(r"[\w-]+", phrase.casefold()))
    return [word for word in spelled if word in _FAMILY_OF]


def is_attribute(word: str) -> bool:
    return bool(_attributes(word))


def is_adjective(word: str) -> bool:
    word = _SPELLINGS.get(word.casefold(), word.casefold())
    return word in _OTHER_ADJECTIVES or (word in _FAMILY_OF and word not in _NOT_ADJECTIVES)


def is_only_an_attribute(phrase: str) -> bool:
    """As "a round shape" is, which gives its attribute to nothing in particular."""
    return all(is_attribute(word) or word in _ANY_THING for word in _words(phrase))


def names_a_hue(phrase: str) -> bool:
    return any(word in HUES for word in _attributes(phrase))


def are_opposites(one: str, other: str) -> bool:
    """Whether each has a word that excludes one of the other's, as "a vertical line" and "a horizontal line" do."""
    for a, b in (map(_words, pair) for pair in ((one, other), (other, one))):
        if any(prefix + word in a and word not in a for word in b for prefix in _NEGATIONS):
            return True
        if _DENIALS & set(a) and not _DENIALS & set(b) and a[-1:] == b[-1:]:
            return True
    ours, theirs = set(_attributes(one)), set(_attributes(other))
    return any(_FAMILY_OF[a] is _FAMILY_OF[b] for a in ours - theirs for b in theirs - ours)


def differ_in_one_word(one: str, other: str) -> bool:
    ours, theirs = _words(one), _words(other)
    return len(ours) == len(theirs) and sum(a != b for a, b in zip(ours, theirs, strict=True)) == 1


def reworded(phrase: str) -> str:
    """ "a white throat" as "throat that is white": as written, a teacher takes it for the name of a bird."""
    first, *rest = _words(phrase)
    if not (is_attribute(first) and is_adjective(first)) or not 0 < len(rest) < 3 or _JOINING & set(rest):
        return phrase
    return f"{' '.join(rest)} that is {first}"


def _swapped(phrase: str) -> list[str]:
    """With another word of its family in the place of one attribute, the commonest words first."""
    words, swaps = _words(phrase), []
    for place, word in enumerate(_SPELLINGS.get(word, word) for word in words):
        others = [other for other in _FAMILY_OF.get(word, ()) if other != word]
        swaps += [(rank, " ".join([*words[:place], other, *words[place + 1 :]])) for rank, other in enumerate(others)]
    return [swap for _, swap in sorted(swaps)[:_MADE_UP]]


def alternatives(given: Mapping[str, Sequence[str]], made_up: bool = True) -> dict[str, list[str]]:
    """For each concept: those that it was `given`, others of the pool about the same thing, and some made up."""
    about = defaultdict(list)
    for concept in given:
        if (words := _words(concept))[1:]:
            about[words[-1]].append(concept)
    in_pool, found = {tuple(_words(concept)): concept for concept in given}, {}
    for concept, own in given.items():
        words = _words(concept)
        siblings = about[words[-1]] if words[1:] else []
        keys = dict.fromkeys(tuple(_words(o)) for o in [*(_swapped(concept) if made_up else []), *own, *siblings])
        found[concept] = [in_pool.get(key, " ".join(key)) for key in keys if key != tuple(words)][:_MOST]
    return found
