"""`python -m hyenakit.integrations.lm_eval ...` is `lm_eval ...`, able to open our folders."""

from importlib.util import find_spec

if __name__ == "__main__":
    if find_spec("lm_eval") is None:
        raise SystemExit("this needs lm_eval; run pip install lm_eval")

    from lm_eval.__main__ import cli_evaluate

    import hyenakit.integrations.transformers  # noqa: F401

    cli_evaluate()
