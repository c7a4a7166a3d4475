"""Run Deft from a fresh clone with only Python and pip. The first run sets up `.venv` from the lock file.

python dev.py demo   (or any other deft command)
python dev.py test   (further arguments go to pytest)
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".uv"
PYTHONS = ">=3.11,<3.14"  # the MuJoCo that Meta-World pins has no newer wheels


def main(args: list[str]) -> int:
    uv = str(TOOLS / "bin" / "uv")
    if not shutil.which(uv):
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", TOOLS, "uv"], check=True)
    command = ["pytest", *args[1:]] if args[:1] == ["test"] else ["deft", *args]
    options = ["--project", str(ROOT), "--frozen", "--all-extras", "--python", PYTHONS]
    if args[:1] not in (["test"], ["navigate"]):
        options += ["--no-extra", "navigation"]  # its scikit-fmm needs a C++ compiler
    try:
        return subprocess.run([uv, "run", *options, *command]).returncode
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
