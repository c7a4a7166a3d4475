import contextlib
import os
import sys
from pathlib import Path

import deft
from deft.cli.output import print_answers, print_json, print_scores, print_table, unused_path
from deft.errors import require

PROVENANCE = {
    True: "The policy was not trained on these.",
    False: "The policy was trained on these, so expect more error on new ones.",
    None: "The checkpoint does not say whether it was trained on these.",
}


def main(
    checkpoint: str,
    /,
    task: str | None = None,
    data: str | None = None,
    questions: Path | None = None,
    episodes: int | None = None,
    seed: int = 0,
    replan: int | None = None,
    delay: int = 0,
    no_rtc: bool = False,
    workers: int = 1,
    out: Path | None = None,
    rerun: bool = False,
    plot: Path | None = None,
    robot: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    json: bool = False,
) -> None:
    """Score a policy: closed loop on a simulated task, or open loop against a recording.

    Args:
        checkpoint: A checkpoint, a run's folder or a Hub id. With --task, also a server: ws://host:port.
        task: pick-place, faucet-open, faucet-close, skills/<task>, metaworld/<task> or libero/<suite>.
        data: A LeRobot dataset. Episodes that the policy was trained on are left out, unless there are no others.
        questions: A JSON Lines file of pictures, questions and answers, for a pi or an RT-2.
        episodes: By default 50 of a task, or all of a recording.
        seed: Decides the start states and the noise.
        replan: Steps between plans on a task. By default 5 for LIBERO, 4 for skills, and otherwise half a chunk.
        delay: Steps that the robot moves on while a plan is being made.
        no_rtc: With a delay, switch to each new chunk without Real-Time Chunking.
        workers: Simulators that run side by side.
        out: A folder for each episode's video and result, and a page of them. The same command again resumes.
        rerun: Also write there a 3D policy's clouds and plans for Rerun.
        plot: Where to draw predicted against recorded actions. By default a new file in a run's folder.
        robot: Which robot, if the checkpoint knows several.
        device: By default the GPU, if there is one.
        dtype: float32, bfloat16 or fp8.
        json: Print one JSON object.
    """
    require([task, data, questions].count(None) == 2, "Give either --task or --data, or else --questions.")
    is_plain = (replan, delay, no_rtc, workers, out, rerun) == (None, 0, False, 1, None, False)
    require(task or is_plain, "--replan, --delay, --no-rtc, --workers, --out and --rerun go with --task.")
    if questions:
        answers = deft.evaluate_questions(deft.load(checkpoint, robot=robot, device=device, dtype=dtype), questions)
        print_json(answers) if json else print_answers(answers)
        return
    if task is not None:
        policy = checkpoint if "://" in checkpoint else deft.load(checkpoint, robot=robot, device=device, dtype=dtype)
        with contextlib.redirect_stdout(sys.stderr):  # LIBERO prints, which would spoil the JSON
            count = 50 if episodes is None else episodes
            score = deft.evaluate_task(policy, task, count, seed, replan, workers, out, delay, not no_rtc, rerun)
        print_json(score) if json else print_scores([score])
        if not json and score.subtask_accuracy is not None:
            print(f"The policy named the right subtask in {score.subtask_accuracy:.0%} of its plans.")
        return
    if not plot and Path(checkpoint, "run.json").exists() and os.access(checkpoint, os.W_OK):
        plot = unused_path(checkpoint, "actions-{}.png")
    found = deft.evaluate_data(checkpoint, data or "", episodes, seed, plot, robot=robot, device=device, dtype=dtype)
    if json:
        print_json(found)
        return
    rows = [*(found.groups.items() if len(found.groups) > 1 else ()), ("all", found.error)]
    print_table(["Mean absolute error", "Policy", "Holding the state"], [(name, e.policy, e.hold) for name, e in rows])
    print(f"Episodes: {len(found.episodes)}, with {found.chunks} chunks. {PROVENANCE[found.unseen]}")
    if found.interval:
        print("95% interval of the policy's error: {:.4g} to {:.4g}".format(*found.interval))
    if plot:
        print(f"Predicted against recorded actions: {plot}")
