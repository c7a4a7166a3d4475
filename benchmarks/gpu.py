"""Every GPU check and timing, in one run of a few minutes. Prints one JSON line for each setting."""

import subprocess
import sys

TABLE_4 = "--cameras 2 --size 192 256 --horizon 40"
SETTINGS = ["--sessions 8", TABLE_4, f"{TABLE_4} --modules motion memory physics"]

if __name__ == "__main__":
    checks = ["tests/ops/interpreted.py", "tests/runtime/test_static.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *checks], stdout=sys.stderr, check=True)
    for dtype in ("bfloat16", "fp8"):
        for setting in SETTINGS:  # a process each, so that start-up time and peak memory are its own
            command = f"-m deft bench rldx-1 --device cuda --dtype {dtype} {setting} --json"
            subprocess.run([sys.executable, *command.split()], check=True)
