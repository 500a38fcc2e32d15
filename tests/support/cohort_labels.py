"""Reading a cohort's labels without opening its images."""

from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.tasks.registry import get_task


def read_labels(path, task="findings", **option_values):
    """Return each class's label (1, 0 or -1) for each row, by class name."""
    options = DatasetOptions(**option_values)
    targets = get_task(task).create_target_reader(options).read_targets(load_cohort(path, options))
    return dict(zip(targets.names, targets.values.T.tolist(), strict=True))
