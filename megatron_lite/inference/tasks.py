"""Scoring a model on lm-eval's tasks.

The rule: a task file is a program, by its `!function`, templates and metrics. So none but lm-eval's
own is opened without `--trust-tasks`.
"""

import difflib
import glob
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.lineage import inputs_of
from megatron_lite.inference.flags import ScoringConfig, TaskConfig
from megatron_lite.inference.trained import Trained
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.messages import UserError, first_line, listed
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.tokenizer.extras import import_extra

DATA_KEYS = "dataset_path", "dataset_kwargs"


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
    output = None
    if config.output:
        inputs = _inputs(trained, names, folder)
        receipt = receipt_beside(config.output)
        output = Output("evaluate", "--output", receipt, inputs, config.overwrite)
        output.check([config.output])
        output.require_writable()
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
    if output and config.output:
        # Only lm-eval knows which files a task reads, so --overwrite meets this check only now.
        output.refuse_inputs([config.output], _data_files(results["configs"]))
        text = json.dumps(results, indent=1, default=handle_non_serializable)
        output.write({config.output: text.encode()})


def _inputs(trained: Trained, tasks: list[str], folder: Path | None) -> Inputs:
    """The model and the tasks."""
    if isinstance(trained.source, HubModel):
        model = Inputs(names=[trained.source.name], also_read=[trained.source.folder.path])
        if not trained.source.folder.model:
            model = replace(model, names=[], paths=model.also_read)
    else:
        model = inputs_of(trained.source)
    files = [Path(name) for name in tasks if Path(name).is_file()]
    also_read = [*model.also_read, *filter(None, [trained.config.recipe])]
    # A task may include its neighbours, or call them.
    for pattern in ("*.yaml", "*.yml", "*.py"):
        for file in files:
            also_read += file.parent.glob(pattern)
        if folder:
            also_read += folder.rglob(pattern)
    names = [*model.names, *(name for name in tasks if Path(name) not in files)]
    return Inputs(paths=[*model.paths, *files], names=names, also_read=also_read)


def _data_files(configs: dict[str, Any]) -> Iterator[str]:
    """The files and folders that lm-eval's tasks name as their data."""
    waiting = [task.get(key) for task in configs.values() for key in DATA_KEYS]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
            yield from glob.glob(value, recursive=True)
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _names_in(word: str) -> list[str]:
    """lm-eval's own command takes names with commas between them."""
    return [word] if Path(word).is_file() else list(filter(None, word.split(",")))


def _find(name: str, manager: Any) -> list[str]:
    if found := [name] if Path(name).is_file() else manager.match_tasks([name]):
        return found
    near = difflib.get_close_matches(name[:99], manager.all_tasks, n=3, cutoff=0)
    raise UserError(f"--tasks {name} is no task and no file; the nearest tasks are {listed(near)}")
