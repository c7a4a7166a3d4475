"""The whole job on a laptop: collect, train, evaluate, report."""

from dataclasses import asdict, dataclass
from pathlib import Path

from deft.errors import require
from deft.evaluate.intervals import wilson
from deft.evaluate.report import write_report
from deft.evaluate.rollouts import TaskScore, evaluate_task
from deft.files import new_folder, parse, read_json, write_json
from deft.jobs import claim
from deft.progress import console
from deft.runtime.policy import load
from deft.sim.collect import collect
from deft.sim.tasks import open_task
from deft.train.run import read_record
from deft.train.trainer import train_policy

SHARES = {"pick-place": 6, "faucet-open": 1, "faucet-close": 1}  # of the demonstrations: grasping takes the most


@dataclass(frozen=True)
class DemoResult:
    success_rate: float
    interval: tuple[float, float]
    """Over all tasks."""
    tasks: list[TaskScore]
    report: str


def run_demo(
    out: str | Path = "runs/demo", episodes: int = 50, seed: int = 0, minutes: float = 5, demonstrations: int = 320
) -> DemoResult:
    """The same call again goes on from where it stopped. The arguments are those of `deft demo`."""
    require(min(episodes, minutes, demonstrations) > 0, "Episodes, minutes and demonstrations must all be positive.")
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    open_task("pick-place").close()  # a missing simulator or OpenGL shows before any folder is made
    out, data, report = Path(out), Path(out, "data"), Path(out, "report")
    with claim(
        out, {"episodes": episodes, "seed": seed, "minutes": minutes, "demonstrations": demonstrations}, "demo.json"
    ):
        if report.exists():
            console.print(f"This demo has already finished. For another, choose a new folder instead of {out}.")
            return parse(DemoResult, read_json(report / "scores.json"), report / "scores.json")
        counts = {task: max(1, demonstrations * share // sum(SHARES.values())) for task, share in SHARES.items()}
        console.print(f"1/4 Collecting {sum(counts.values())} scripted demonstrations in {data}")
        if not data.exists():
            collect(counts, data, seed=seed)
        console.print(f"2/4 Training rldx-tiny for {minutes:g} minutes in {out / 'policy'}")
        checkpoint = train_policy("rldx-tiny", data, out / "policy", minutes=minutes, holdout=0, seed=seed)
        console.print(f"3/4 Evaluating {episodes} unseen start states of each task")
        policy, record = load(checkpoint), read_record(checkpoint)
        scores = [evaluate_task(policy, task, episodes, seed) for task in counts]
        console.print("4/4 Writing the report")
        successes, total = sum(score.successes for score in scores), episodes * len(scores)
        result = DemoResult(successes / total, wilson(successes, total), scores, str(report / "index.html"))
        facts = {
            "demonstrations": ", ".join(f"{count} of {task}" for task, count in counts.items()),
            "training": f"rldx-tiny from random weights, {record.step} steps in {record.seconds / 60:.1f} minutes",
        }
        with new_folder(report) as draft:
            write_report(draft, policy, scores, seed, record.curve, facts)
            write_json(draft / "scores.json", asdict(result))
    return result
