from pathlib import Path
from typing import Any

import tyro

import deft
from deft.adapt.settings import Settings
from deft.cli.flags import flags, given
from deft.cli.output import print_json, print_table

Flags: Any = flags(Settings)


def main(
    checkpoint: str,
    /,
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[Flags],
    task: str | None = None,
    data: tuple[str, ...] = (),
    workers: int | None = None,
    ray: str | None = None,
    robot: str | None = None,
    device: str | None = None,
    json: bool = False,
) -> None:
    """Improve a policy from its own rollouts, with no reward from the simulator. The same command again resumes.

    Args:
        checkpoint: A checkpoint, a run's folder or a Hub id.
        out: The run's folder, which is then accepted wherever a checkpoint is.
        settings: How to adapt.
        task: As for `deft collect`. Without one, RECAP learns from the recordings alone.
        data: Demonstrations, and for RECAP any recorded rollouts. By default those that the policy was trained on.
        workers: Local processes that make rollouts. By default one a core, or one in all on a GPU.
        ray: The address of a Ray cluster to make them on instead.
        robot: Which robot, if the checkpoint knows several.
        device: By default the GPU, if there is one.
        json: Print one JSON object.
    """
    result = deft.adapt_policy(
        checkpoint, task, out, data=data, robot=robot, device=device, workers=workers, ray=ray, **given(settings)
    )
    if json:
        print_json(result)
    elif result.judged and result.succeeded:
        rows = zip(("Starting", "Adapted"), result.judged, result.succeeded, strict=True)
        header = [f"{result.episodes} held-out rollouts", "By the judge", "By the simulator"]
        print_table(header, [(name, *(f"{share:.0%}" for share in shares)) for name, *shares in rows])
        outcome = "the adapted policy" if result.is_kept else "the starting policy, as the adapted one did not beat it"
        print(f"The judge was {result.judge}.\n{out} holds {outcome}.\nOpen the report: {result.report}")
    else:
        print(f"Saved {result.checkpoint}. It has made no rollouts, so try it before you rely on it.")
