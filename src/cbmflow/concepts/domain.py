"""Work out what a set of images shows, by letting a CLIP model choose from a list."""

import numpy as np
from scipy.special import softmax

MIXED = "things of many kinds"
_DOMAINS = """
birds; dogs; cats; fish; insects; butterflies; reptiles; farm animals; wild animals; flowers; trees; plant leaves;
crops in a field; seeds and grains; mushrooms; fruit; vegetables; dishes of food; drinks; people and their clothes;
pieces of clothing; shoes; faces; hands; people doing sport; cars; aircraft; boats; trains; road signs; streets;
buildings; rooms; furniture; landscapes; clouds and weather; land seen from above; stars and galaxies;
rocks and minerals; tools; machine parts; circuit boards; electronic devices; packaged goods; household objects; toys;
rubbish; jewellery; coins; metal surfaces with defects; concrete surfaces with cracks; wood surfaces; fabric textures;
blood cells under a microscope; stained tissue under a microscope; microbes under a microscope; skin lesions;
X-ray images; MRI or CT scans; ultrasound scans; retinas; teeth; scanned documents; handwritten characters; charts;
screenshots; logos and icons; paintings; cartoons; simple geometric shapes
"""
DOMAINS = [" ".join(domain.split()) for domain in _DOMAINS.split(";")]
PROMPTS = [f"a photo of {domain}" for domain in DOMAINS]
IMAGES = 24
_SHARPNESS = 100
"""CLIP's own scale from cosines to logits."""
_LEAST_SHARE = 0.3


def likeliest(images: np.ndarray, prompts: np.ndarray) -> str | None:
    """From unit-length embeddings. None, if no domain suits enough of the images."""
    shares = softmax(_SHARPNESS * images @ prompts.T, axis=1).mean(axis=0)
    return DOMAINS[int(shares.argmax())] if shares.max() >= _LEAST_SHARE else None
