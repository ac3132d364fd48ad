"""What prompt templates, a larger pool and the count of teacher images do at NEC 5. The test split is not used.

python benchmarks/leads.py DATA
"""

from typing import Any

from common import Cifar, control, data
from pools import past_text_filters

from cbmflow import ConceptBottleneck
from cbmflow.concepts.pool import Concept
from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.encoders.text import clip_embeddings

NEC, TRAIN = 5, 45_000
TEMPLATES = ("a photo of {}", "a low resolution photo of {}")


def larger_pool(cifar: Cifar, teacher: EncoderSpec) -> dict[str, Any]:
    """The concepts, and every third of the paper's for ImageNet that passes filters 1 to 3."""
    offered = data("concepts/imagenet_filtered.txt").read_text().splitlines()[::3]
    pool = [Concept(name, [], []) for name in sorted({*offered, *cifar.concepts})]
    names = sorted({*past_text_filters(pool, cifar.classes, teacher), *cifar.concepts})
    return {"concepts": names, "concept_embeddings": clip_embeddings(teacher, names)}


def main() -> None:
    cifar, teacher = Cifar.load(), resolve("open_clip:ViT-B-16/openai", "teacher.model")
    train, scored = ((cifar.features[rows], cifar.labels[rows]) for rows in (slice(TRAIN), slice(TRAIN, None)))

    def measure(name: str, controlled: bool = False, **changes: Any) -> None:
        model = ConceptBottleneck(NEC, contrast=False).fit(*train, **cifar.teaching | changes)
        line = f"{name:30} accuracy {100 * model.score(*scored):.1f}, agreement {model.agreement_.mean():.3f}, "
        line += f"{len(model.concepts_)} concepts"
        print(line + (f", random {control(train, scored, len(model.concepts_), NEC, 0):.1f}" if controlled else ""))

    measure("as published", controlled=True)
    for count in (2500, 5000):
        measure(f"teacher on {count} images", teacher=cifar.teacher[:count])
    for template in TEMPLATES:
        measure(template, concept_embeddings=clip_embeddings(teacher, [template.format(c) for c in cifar.concepts]))
    measure("a larger pool", controlled=True, **larger_pool(cifar, teacher))


if __name__ == "__main__":
    main()
