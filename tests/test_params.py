import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow.errors import UserError
from cbmflow.params import Params, ParamsFile
from cbmflow.stores.migrations import recorded_settings
from cbmflow.stores.workspace import Workspace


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
        ("Head:\n  NEC: 5", "Did you mean 'head.nec'"),
        ("head:\n\tnec: 5", "plain spaces"),
        ("head:\n  nec: true", "not a setting that is true or false"),
        ("data:\n  val: 0,2", "valid number"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        ParamsFile(tmp_path / "params.yaml").params()


def test_values_are_read_as_they_were_meant(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(
        "runner: Dask \ndata:\n  path: 2024.10\n  label: no\n  group: 007\n  folder: 2024-10-01\n  names: true\n"
        "head:\n  lam: 1e-4\n  refit: No\n"
    )
    for _ in range(2):  # and are saved so
        params = (file := ParamsFile(path)).params()
        data = params.data
        assert (data.path, data.label, data.group, data.folder, data.names) == (
            "2024.10",
            "no",
            "007",
            "2024-10-01",
            "true",
        )
        assert (params.runner, params.head.lam, params.head.refit) == ("dask", 1e-4, False)
        path.write_bytes(file.render())
    (tmp_path / "my" / "photos").mkdir(parents=True)
    assert Workspace(tmp_path).path_of(r".\my\photos") == tmp_path / "my" / "photos"
    path.write_text("seed: 1", encoding="utf-16")
    with pytest.raises(UserError, match="Save it as UTF-8"):
        ParamsFile(path)


def test_an_empty_class_weight_is_auto_in_settings_and_none_in_an_earlier_version():
    empty = {"head": {"nec": 5, "class_weight": None}}
    assert Params.model_validate(empty).head.class_weight == "auto"
    assert recorded_settings(empty)["head"] == {"nec": 5, "class_weight": "none", "rules": "free"}
    earlier = Params.model_validate(recorded_settings(empty))
    assert (earlier.backbone.view, earlier.teacher.second_model, earlier.concepts.patterns) == ("crop", None, False)
    assert recorded_settings(Params().model_dump())["head"]["class_weight"] == "auto"
