from pathlib import Path

import deft
from deft.cli.output import print_json


def check(path: str, /, robot: Path | None = None, quick: bool = False, json: bool = False) -> int:
    """Find what would spoil training. The exit status is 1 if anything would make it wrong.

    Args:
        path: A LeRobot dataset: a folder or a Hub id.
        robot: A TOML file that overrides what is inferred about the robot.
        quick: Judge videos by their headers, as `deft train` does.
        json: Print one JSON object.
    """
    report = deft.check_data(path, robot, quick)
    if json:
        print_json(report)
    else:
        print(f"{report.robot}\nEpisodes: {report.episodes}. Frames: {report.frames}.\n")
        for finding in report.findings:
            print(f"{'ERROR  ' if finding.is_error else 'warning'} {finding}")
        print("Nothing here makes training wrong." if report.ok else "Mend the errors, or train with --skip-bad.")
    return int(not report.ok)


def view(path: str, /, episodes: tuple[int, ...] = (), save: Path | None = None, robot: Path | None = None) -> None:
    """Look at episodes in Rerun.

    Args:
        path: A LeRobot dataset: a folder or a Hub id.
        episodes: Their numbers. By default the first ten.
        save: Write this .rrd file instead of opening the viewer.
        robot: A TOML file that overrides what is inferred about the robot.
    """
    deft.view_data(path, episodes, save, robot)
    if save:
        print(f"Wrote {save}. Open it with: rerun {save}")


def import_hdf5(files: list[Path], /, out: Path, instruction: str | None = None) -> None:
    """Convert LIBERO or robomimic HDF5 demonstrations to a LeRobot v3.0 dataset.

    Args:
        files: HDF5 files, or folders of them.
        out: A new folder.
        instruction: For files that hold none.
    """
    print(f"Wrote {deft.import_hdf5(files, out, instruction)}")


def reword(path: str, /, chat: str, out: Path, endpoint: str | None = None) -> None:
    """Have a language model write a longer and a shorter wording of each instruction, as a recipe to train with.

    Args:
        path: A LeRobot dataset: a folder or a Hub id.
        chat: The language model: a folder or a Hub id, or its name at the endpoint.
        out: A new TOML file.
        endpoint: An OpenAI-compatible one, such as http://localhost:11434/v1. Its key, if any, is $DEFT_CHAT_KEY.
    """
    print(f"Wrote {deft.reword(path, out, chat, endpoint)}. Read it over, then train with --recipe {out}")
