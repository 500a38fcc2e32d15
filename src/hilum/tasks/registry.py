"""The registered tasks."""

from hilum.tasks.anomalies.task import AnomaliesTask
from hilum.tasks.base import Task
from hilum.tasks.classes.task import ClassesTask, GradesTask
from hilum.tasks.findings.task import FindingsTask
from hilum.tasks.tissue.task import TissueTask
from hilum.utils.errors import unknown_name_error

TASKS: dict[str, Task] = {
    task.name: task
    for task in [
        FindingsTask(),
        ClassesTask(),
        GradesTask(),
        TissueTask(),
        AnomaliesTask(),
    ]
}


def get_task(name: str) -> Task:
    """Return the registered task called `name`.

    Raises:
        Refusal: No task has that name.
    """
    if name not in TASKS:
        raise unknown_name_error("task", name, TASKS)
    return TASKS[name]
