"""The same windows from LeRobot's loader. Run it in an environment of its own, with `lerobot[dataset]` and FFmpeg."""

import itertools
import json
import sys
import time
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

if __name__ == "__main__":
    info = json.loads(Path(sys.argv[1], "meta/info.json").read_bytes())
    videos = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    offsets = dict.fromkeys(videos, (-6, -4, -2, 0)) | {"action": range(16)}
    seconds = {key: [step / info["fps"] for step in steps] for key, steps in offsets.items()}
    dataset = LeRobotDataset("local/bench", sys.argv[1], delta_timestamps=seconds, video_backend="torchcodec")
    for workers in (2, 0):  # in this order: decoders that are already open do not survive a fork
        began, batches = time.perf_counter(), DataLoader(dataset, 32, shuffle=True, num_workers=workers)
        count = sum(len(batch["action"]) for batch in itertools.islice(batches, 32))
        print(f"{workers} workers: {count / (time.perf_counter() - began):.0f} samples a second")
