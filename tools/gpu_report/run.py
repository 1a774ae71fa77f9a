"""Tests Roundpen on this machine's GPU. README.md, beside this file in the bundle, says how."""

import sys
from pathlib import Path

if __name__ == "__main__":
    bundle = Path(__file__).resolve().parent
    sys.path.insert(0, str(bundle / "packages"))
    from gpu_report.command import main

    sys.exit(main(bundle))
