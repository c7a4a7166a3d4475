"""Every GPU check and timing, in one run of about ten minutes. Prints one JSON line for each setting.

python benchmarks/gpu.py [PYTHON]   (of an environment with `lerobot[pi]`, to time LeRobot's pi in the same run)
"""

import subprocess
import sys
import tempfile

CHECKS = ["tests/ops/interpreted.py", "tests/runtime/test_static.py", "tests/train/test_gpu.py"]
TABLE_4 = "rldx-1 --cameras 2 --size 192 256 --horizon 40"
SETTINGS = [
    "rldx-1 --sessions 8",
    TABLE_4,
    f"{TABLE_4} --modules motion memory physics",
    "pi0-3b --cameras 2 --size 224 224",
    "pi05-3b --cameras 2 --size 224 224",
    "rdt-1b --size 384 384",
]

if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "pytest", "-q", *CHECKS], stdout=sys.stderr, check=True)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/models/test_families.py", "-k", "gpu"],
        stdout=sys.stderr,
        check=True,
    )
    for dtype in ("bfloat16", "fp8"):
        for setting in SETTINGS:  # a process each, so that start-up time and peak memory are its own
            command = f"-m deft bench {setting} --device cuda --dtype {dtype} --json"
            subprocess.run([sys.executable, *command.split()], check=True)
    with tempfile.TemporaryDirectory() as folder:  # MJX; its last lines give the steps and the minutes
        command = "-m deft standup train --device cuda --minutes 0.5 --full-model 0 --out"
        subprocess.run([sys.executable, *command.split(), folder], stdout=sys.stderr, check=True)
    for python in sys.argv[1:]:
        for model in ("pi0", "pi05"):
            subprocess.run([python, "benchmarks/pi_lerobot.py", model], check=True)
