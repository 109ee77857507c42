"""Where the package's files lie."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
ROOT = PACKAGE if (PACKAGE / "generated").is_dir() else PACKAGE.parent  # installed, or in a checkout
