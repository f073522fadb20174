"""Scoring a model on the tasks of lm-eval, EleutherAI's evaluation harness.

A task file is a program, by its `!function`, templates and metrics. So none but lm-eval's own is
opened without `--trust-tasks`. lm-eval is an optional extra, and is imported only where it is used.
"""

import contextlib
import difflib
import glob
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from megatron_lite.inference.flags import ScoringConfig, TaskConfig
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, first_line, listed
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.storage.mirror import local_copy, local_copy_among
from megatron_lite.tokenizer.extras import import_extra

if TYPE_CHECKING:
    from lm_eval.tasks import TaskManager

DATA_KEYS = ("dataset_path", "dataset_kwargs")  # of a task's configuration
TASK_FILE_PATTERNS = ("*.yaml", "*.yml", "*.py")
_TASK_FILE_ENDINGS = ("yaml", ".yml", ".py")  # lm-eval's templates end in "_yaml"


def run_tasks(trained: Trained, scoring: ScoringConfig, config: TaskConfig) -> None:
    """Score the model on --tasks, print lm-eval's table, and write any --output."""
    tasks = split_at_commas(scoring.tasks)
    check_own_tasks(tasks, config)
    output = None
    if config.output:
        inputs = _inputs(trained, tasks, config.include_path)
        receipt = receipt_beside(config.output)
        output = Output("evaluate", "--output", receipt, inputs, config.overwrite)
        output.check([config.output])
        output.require_writable()

    require_lm_eval()
    from lm_eval.utils import handle_non_serializable, make_table

    results = _evaluate(trained, tasks, scoring, config)
    print(make_table(results), end="", flush=True)
    if output and config.output:
        # Only lm-eval knows which files a task reads, so --overwrite meets this check only now.
        output.refuse_inputs([config.output], _data_files(results["configs"]))
        text = json.dumps(results, indent=1, default=handle_non_serializable)
        output.write({config.output: text.encode()})


def require_lm_eval() -> None:
    """Import lm-eval, or say how to install it."""
    import_extra("lm_eval", "--tasks", "eval")
    import_extra("lm_eval.models.huggingface", "--tasks", "eval")


def split_at_commas(words: Sequence[str]) -> list[str]:
    """List the tasks in the words of --tasks, which as in lm-eval's command may join several."""
    tasks = []
    for word in words:
        if _is_file(word):
            tasks.append(word)
        else:
            tasks += [name for name in word.split(",") if name]
    return tasks


def check_own_tasks(tasks: list[str], config: TaskConfig) -> None:
    """Refuse the user's own task files unless they are trusted, and a wrong --include-path."""
    folder = config.include_path
    own: list[AnyPath | str] = [task for task in tasks if _is_file(task)]
    if folder:
        own.insert(0, folder)
    if own and not config.trust_tasks:
        raise UserError(f"a task file can run any code; read {own[0]}, and give --trust-tasks")
    if folder and not folder.is_dir():
        raise UserError(f"--include-path {folder} is not a folder; give a task's file as --tasks")


def _evaluate(
    trained: Trained, tasks: list[str], scoring: ScoringConfig, config: TaskConfig
) -> dict[str, Any]:
    """Run lm-eval and return its results. Any failure in it becomes one message."""
    from lm_eval import simple_evaluate

    from megatron_lite.inference.harness import HarnessModel

    model = HarnessModel(trained, scoring, config.chat)
    with naming_failures(tasks):
        manager, names = find_tasks(tasks, config)
        return simple_evaluate(
            model,
            tasks=names,
            task_manager=manager,
            num_fewshot=config.num_fewshot,
            limit=config.limit,
            apply_chat_template=config.chat,
            log_samples=config.log_samples,
            confirm_run_unsafe_code=config.trust_tasks,
        )


def find_tasks(tasks: list[str], config: TaskConfig) -> tuple["TaskManager", list[str]]:
    """Make lm-eval's index of tasks, and list those that these files, names or globs stand for."""
    from lm_eval.tasks import TaskManager

    # Listing its own tasks takes seconds, which files alone need not wait for.
    needs_defaults = bool(config.include_path) or not all(map(_is_file, tasks))
    folder = None
    if config.include_path:
        folder = local_copy(config.include_path, _is_part_of_tasks)
    manager = TaskManager(include_path=folder, include_defaults=needs_defaults)
    return manager, [match for task in tasks for match in _matching_tasks(task, manager)]


@contextlib.contextmanager
def naming_failures(tasks: list[str]) -> Iterator[None]:
    """Turn any failure of lm-eval on these tasks into one message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a task may raise anything
        cause = first_line(error).replace("Set confirm_run_unsafe_code=True", "Give --trust-tasks")
        raise UserError(
            f"lm-eval failed on {listed(tasks)} ({type(error).__name__}: {cause}); "
            "mend the task, or see that its dataset can be read"
        ) from None


def _matching_tasks(task: str, manager: "TaskManager") -> list[str]:
    """Resolve a file, a name or a glob to lm-eval's tasks, or name the nearest in an error."""
    if _is_file(task):
        return [str(local_copy_among(as_path(task), _is_part_of_tasks))]
    matches = manager.match_tasks([task])
    if matches:
        return matches
    near = difflib.get_close_matches(task[:99], manager.all_tasks, n=3, cutoff=0)
    raise UserError(f"--tasks {task} is no task and no file; the nearest tasks are {listed(near)}")


def _inputs(trained: Trained, tasks: list[str], folder: AnyPath | None) -> Inputs:
    """List the model and the tasks that this command reads, which --output must not overwrite."""
    model = trained.source.inputs()
    files = [as_path(task) for task in tasks if _is_file(task)]
    names = [task for task in tasks if not _is_file(task)]
    also_read = [*model.also_read, *trained.config.recipe]
    # A task may include its neighbours, or call them.
    for pattern in TASK_FILE_PATTERNS:
        for file in files:
            also_read += file.parent.glob(pattern)
        if folder:
            also_read += folder.rglob(pattern)
    return Inputs(paths=[*model.paths, *files], names=[*model.names, *names], also_read=also_read)


def _data_files(configs: dict[str, Any]) -> Iterator[str]:
    """Yield the files and folders that lm-eval's tasks name as their data."""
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


def _is_file(task: str) -> bool:
    return as_path(task).is_file()


def _is_part_of_tasks(name: str) -> bool:
    """Whether a task may include or call this file, so that it is fetched from a store."""
    return name.endswith(_TASK_FILE_ENDINGS)
