"""`python train.py [key=value ...]`: the same as `hyenakit train`."""

import sys

from hyenakit.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
