"""How a recorded episode went, by the columns that `deft serve --record` writes."""

from typing import NamedTuple

import numpy as np

from deft.data.dataset import Episode

COLUMNS = CORRECTED, SUCCESS, LABELLED = "corrected", "next.success", "labelled"


class Outcome(NamedTuple):
    has_succeeded: bool
    has_failed: bool
    """Neither, if nobody said."""
    corrected: np.ndarray  # bool [T]


def outcome(episode: Episode) -> Outcome:
    """An episode with no column for success is a demonstration."""
    known = episode.rows.numeric_columns()
    flags = {name: episode.column(name).reshape(len(episode), -1).any(1) for name in COLUMNS if name in known}
    has_succeeded = bool(np.any(flags.get(SUCCESS, True)))
    has_failed = not has_succeeded and bool(np.any(flags.get(LABELLED, True)))
    return Outcome(has_succeeded, has_failed, np.broadcast_to(flags.get(CORRECTED, False), len(episode)))
