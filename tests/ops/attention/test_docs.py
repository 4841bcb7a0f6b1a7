import re

from tests.support import ROOT


def test_the_examples_in_the_manual_run(capsys):
    page, names = (ROOT / "docs" / "attention.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["out"].shape == (2, 1, 8, 64)
    assert capsys.readouterr().out.startswith("attention runs on sdpa")
