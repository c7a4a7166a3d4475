from pathlib import Path

import deft


def export(checkpoint: str, /, out: Path, robot: str | None = None, dtype: str = "bfloat16") -> None:
    """Write a fine-tuned RLDX-1 in the layout that its own code reads.

    Args:
        checkpoint: A checkpoint or a run's folder.
        out: A new folder.
        robot: Which robot, if the checkpoint knows several.
        dtype: bfloat16, as released, or float32.
    """
    print(f"Wrote {deft.export(checkpoint, out, robot, dtype)}")


def push(checkpoint: str, repository: str, /, public: bool = False) -> None:
    """Upload a checkpoint to the Hub, with a model card.

    Args:
        checkpoint: A checkpoint or a run's folder.
        repository: As owner/name.
        public: Let anyone see it.
    """
    print(f"Uploaded to {deft.push(checkpoint, repository, public)}")
