"""Scoring a model on lm-eval's tasks.

The rule: a task file is a program, by its `!function`, templates and metrics. So none but lm-eval's
own is opened without `--trust-tasks`.
"""

import difflib
import json
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from megatron_lite.files import publish, write_durably, writing
from megatron_lite.flags.inference import ScoringConfig, TaskConfig
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, first_line, listed
from megatron_lite.tokenizer.sources import import_extra


def run_tasks(trained: Trained, scoring: ScoringConfig, config: TaskConfig) -> None:
    """Prints lm-eval's table."""
    names = [name for word in scoring.tasks for name in _names_in(word)]
    files, folder = [name for name in names if Path(name).is_file()], config.include_path
    if (files or folder) and not config.trust_tasks:
        raise UserError(
            f"a task file can run any code; read {folder or files[0]}, and give --trust-tasks"
        )
    if folder and not folder.is_dir():
        raise UserError(f"--include-path {folder} is not a folder; give a task's file as --tasks")
    if output := config.output and config.output.resolve():
        if output.exists() and not output.is_file():
            raise UserError(f"--output {config.output} is a folder or a device; name a file")
        with writing(output):  # found out now, and not after hours of scoring
            output.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=output.parent).close()
    lm_eval = import_extra("lm_eval", "--tasks", "eval")

    from lm_eval.tasks import TaskManager
    from lm_eval.utils import handle_non_serializable, make_table

    from megatron_lite.inference.harness import HarnessModel

    model = HarnessModel(trained, scoring, config.chat)
    try:
        # Listing its own tasks takes seconds, which files alone need not wait for.
        manager = TaskManager(include_path=folder, include_defaults=files != names or bool(folder))
        results = lm_eval.simple_evaluate(
            model, tasks=[task for name in names for task in _find(name, manager)],
            task_manager=manager, num_fewshot=config.num_fewshot, limit=config.limit,
            apply_chat_template=config.chat, log_samples=config.log_samples,
            confirm_run_unsafe_code=config.trust_tasks,
        )  # fmt: skip
    except UserError:
        raise
    except Exception as error:  # a task may raise anything
        cause = first_line(error).replace("Set confirm_run_unsafe_code=True", "Give --trust-tasks")
        raise UserError(
            f"lm-eval failed on {listed(names)} ({type(error).__name__}: {cause}); "
            "mend the task, or see that its dataset can be read"
        ) from None
    print(make_table(results), end="", flush=True)
    if output:
        text = json.dumps(results, indent=1, default=handle_non_serializable)
        write_durably(staged := output.with_name(f".{output.name}.unfinished"), [text.encode()])
        publish({staged: output})


def _names_in(word: str) -> list[str]:
    """lm-eval's own command takes names with commas between them."""
    return [word] if Path(word).is_file() else list(filter(None, word.split(",")))


def _find(name: str, manager: Any) -> list[str]:
    if found := [name] if Path(name).is_file() else manager.match_tasks([name]):
        return found
    near = difflib.get_close_matches(name[:99], manager.all_tasks, n=3, cutoff=0)
    raise UserError(f"--tasks {name} is no task and no file; the nearest tasks are {listed(near)}")
