"""The CPU figures in docs/performance.md: RLDX-1 at a quarter of each width."""

from dataclasses import replace

import deft
from deft.cli.output import print_json
from deft.models.rldx.presets import PRESETS

RELEASED = PRESETS["rldx-1"]
QUARTER = replace(
    RELEASED,
    tower=replace(RELEASED.tower, width=288, heads=4, mlp_width=1076),
    decoder=replace(RELEASED.decoder, width=1024, heads=8, kv_heads=2, mlp_width=3072),
    action=replace(RELEASED.action, heads=6, output_width=256, robot_width=256),
)

if __name__ == "__main__":
    print_json(deft.bench(QUARTER, device="cpu", cameras=2, size=(192, 256), horizon=40, calls=20, seconds=45))
