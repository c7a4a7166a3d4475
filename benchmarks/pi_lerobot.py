"""LeRobot's compiled pi0 or pi0.5 with random weights: 2 views, 50 actions, 10 steps. Prints one JSON line.

Run it in an environment with `lerobot[pi]`. It is timed from tensors on the device, with no preprocessing.
"""

import argparse
import importlib
import json
import statistics
import time

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["pi0", "pi05"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--calls", type=int, default=100)
    options = parser.parse_args()
    name, device = options.model, options.device
    module = importlib.import_module(f"lerobot.policies.{name}.modeling_{name}")
    config = getattr(module, f"{name.upper()}Config")(
        device=device, dtype=options.dtype, compile_model=not options.eager
    )
    model = getattr(module, f"{name.upper()}Pytorch")(config).to(device).eval()
    with torch.device(device):
        tokens = torch.randint(1000, (1, config.tokenizer_max_length))  # LeRobot pads every prompt to this
        pictures, shown = [torch.rand(1, 3, 224, 224)] * 2, [torch.ones(1, dtype=torch.bool)] * 2
        inputs = [pictures, shown, tokens, tokens >= 0, *[torch.zeros(1, config.max_state_dim)] * (name == "pi0")]
    times = []
    for _ in range(options.calls + max(1, options.calls // 5)):
        began = time.perf_counter()
        model.sample_actions(*inputs).cpu()
        times.append(1000 * (time.perf_counter() - began))
    print(json.dumps(vars(options) | {"engine": "lerobot", "p50_ms": statistics.median(times[-options.calls :])}))


if __name__ == "__main__":
    main()
