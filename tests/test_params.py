import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow.errors import UserError
from cbmflow.params import Params, ParamsFile

CHECKOUT = Path(__file__).parents[1]


def test_set_keeps_comments_and_writes_numbers(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_bytes(b"\xef\xbb\xbf# mine\r\nhead:\r\n  nec: 7  # short\r\n  alpha: 1e-1\r\naudit:\r\n")
    file = ParamsFile(path)
    file.assign(["head.nec=5", "audit.examples = 0"])
    assert re.search(r"# mine.*nec: 5 +# short.*examples: 0", file.render().decode(), re.DOTALL)
    assert file.params().head.alpha == 0.1


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.sampled_from(["no", "007", "1e3", "a: b", "#1", "x=y", "[a]"]) | st.text(st.characters(categories="LNPS")))
def test_text_survives_being_set_and_saved(tmp_path_factory, text):
    file = ParamsFile(tmp_path_factory.mktemp("params") / "params.yaml")
    file.assign([f"concepts.domain={text}"])
    file.path.write_bytes(file.render())
    assert ParamsFile(file.path).params().concepts.domain == (None if text in ("", "null") else text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("haed:\n  nec: 5", "Unknown parameter 'haed.nec'. Did you mean 'head.nec'"),
        ("head.nec: 5", "indented under 'head:'"),
        ("head: 5", "section"),
        ("head:\n  nec: 0", "'head.nec' cannot be 0"),
        ("head: [", "not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- a", "key: value"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        ParamsFile(tmp_path / "params.yaml").params()


def test_the_manual_lists_every_parameter():
    listed = re.findall(r"^\| `([\w.]+)` \|", (CHECKOUT / "docs" / "parameters.md").read_text(), re.MULTILINE)
    assert listed == list(Params().flat())
