import needs
import pytest


@pytest.mark.parametrize("need", [needs.shared, needs.program])
@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_what_is_missing_fails_in_ci_and_skips_elsewhere(monkeypatch, need, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no-such-thing is missing") as raised:
        need("no-such-thing")
    assert raised.type is outcome
