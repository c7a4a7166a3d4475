import deft
from deft.cli.output import print_json, print_table


def main(
    model: str,
    /,
    robot: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    cameras: int = 3,
    size: tuple[int, int] = (256, 256),
    horizon: int | None = None,
    modules: tuple[str, ...] = (),
    sessions: int = 1,
    calls: int = 300,
    seconds: float = 20,
    data: str | None = None,
    json: bool = False,
) -> None:
    """Measure latency on this machine, stage by stage.

    Args:
        model: A checkpoint, or a preset (rldx-1, pi05-3b, rdt-1b and so on), which gets random weights.
        robot: Which robot, if the checkpoint knows several.
        device: By default the GPU, if there is one.
        dtype: float32, bfloat16 or fp8.
        cameras: How many a preset has.
        size: Height and width of the pictures, where the checkpoint does not say.
        horizon: A preset's chunk length.
        modules: To add to a preset, as in `deft train`.
        sessions: Also time this many robots in one batch.
        calls: Timed calls of each kind.
        seconds: The most time to spend on each kind.
        data: A recording on which to compare fp8's actions with bfloat16's.
        json: Print one JSON object.
    """
    options = {name: value for name, value in locals().items() if name not in ("data", "json")}
    drift = deft.fp8_drift(model, data, robot, device) if data else None
    found = deft.bench(**options)
    if json:
        print_json(found, fp8_drift=drift)
        return
    cameras_seen = ", ".join(f"{height}x{width}" for height, width in found.cameras) or "none"
    print(f"{found.model}{', random weights' * found.random_weights}, {found.dtype}, on {found.device}")
    print(f"Cameras: {cameras_seen}. Frames: {found.frames}. Horizon: {found.horizon}.\n")
    rows: list[list[str | float]] = []
    for kind, timing, stages in (
        ("whole window", found.whole_window, found.stages),
        ("control loop", found.control_loop, found.loop_stages),
    ):
        rows.append([kind, timing.p50_ms, timing.p99_ms, sum(s.limit_ms for s in stages.values()), timing.calls])
        rows += [[f"  {name}", stage.ms, "", stage.limit_ms, ""] for name, stage in stages.items()]
    rows.append(["observe", found.observe.p50_ms, found.observe.p99_ms, "", found.observe.calls])
    print_table(["Milliseconds", "p50", "p99", "Limit", "Calls"], rows)
    print(f"\nFirst action after {found.first_action_s:.1f} s.", end=" ")
    print(f"{found.chunks_per_second:.3g} chunks a second, in batches of {found.sessions}.")
    if found.peak_gpu_gb:
        print(f"Peak GPU memory: {found.peak_gpu_gb:.1f} GB.")
    if drift:
        print()
        print_table(
            ["Change in actions", "From fp8", "From another seed"], [(n, d.fp8, d.other_seed) for n, d in drift.items()]
        )
