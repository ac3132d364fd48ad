"""An encoder, without waiting for PyTorch where that can be avoided."""

from cbmflow.encoders.compiled import open_compiled
from cbmflow.encoders.embedder import Embedder
from cbmflow.encoders.spec import EncoderSpec


def quickest_encoder(spec: EncoderSpec) -> Embedder:
    if compiled := open_compiled(spec):
        return compiled
    from cbmflow.encoders.image import shared_encoder

    return shared_encoder(spec)
