import json
import subprocess
import sys
from pathlib import Path

FAMILY = Path(__file__).parents[2] / "examples" / "new_family.py"


def test_a_family_from_outside_trains_and_is_scored(arm_data, tmp_path):
    def run(*words):
        return subprocess.run([sys.executable, FAMILY, *words], capture_output=True, text=True, check=True).stdout

    run("train", "--model", "plain-tiny", "--data", arm_data, "--steps", "100", "--out", tmp_path)
    speed = json.loads(run("eval", tmp_path, "--data", arm_data, "--json"))["groups"]["speed"]
    assert speed["policy"] < 0.3 * speed["hold"]
