import deft
from deft.cli.output import print_json, print_table


def main(
    checkpoint: str,
    /,
    against: str,
    data: str,
    robot: str | None = None,
    moments: int = 20,
    device: str | None = None,
    dtype: str | None = None,
    json: bool = False,
) -> int:
    """Compare Deft's actions with your present server's. The exit status is 1 if they differ beyond sampling noise.

    Args:
        checkpoint: The one that the server runs.
        against: tcp://host:port for RLDX-1's server, or ws://host:port. A key is taken from DEFT_KEY.
        data: A recording of the robot.
        robot: Which robot, if the checkpoint knows several.
        moments: How many of the recording to compare at.
        device: By default the GPU, if there is one.
        dtype: float32, bfloat16 or fp8.
        json: Print one JSON object.
    """
    verdict = deft.verify(deft.load(checkpoint, robot=robot, device=device, dtype=dtype), against, data, moments)
    if json:
        print_json(verdict)
    else:
        rows = [(name, g.between, g.within, "same" if g.agrees else "DIFFERENT") for name, g in verdict.groups.items()]
        print_table(["Distance", "Ours to theirs", "From noise alone", "Verdict"], rows)
    return int(not verdict.agrees)
