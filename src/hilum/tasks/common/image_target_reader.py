"""The default checks of a cohort whose rows have a binary label for each class."""

import pandas as pd

from hilum.data.audit import AuditedCohort
from hilum.tasks.base import TargetReader, TargetsT
from hilum.tasks.common.class_counts import count_by_split, get_class_warnings, select_trainable_classes


class ImageTargetReader(TargetReader[TargetsT]):
    """Counts and checks the classes in `Targets.values`. A subclass implements only `read_targets`."""

    def count_by_split(self, data: AuditedCohort, targets: TargetsT) -> pd.DataFrame:
        return count_by_split(data, targets)

    def get_warnings(self, data: AuditedCohort, targets: TargetsT) -> list[str]:
        return get_class_warnings(data, targets)

    def select_trainable(self, data: AuditedCohort, targets: TargetsT) -> tuple[AuditedCohort, TargetsT]:
        return select_trainable_classes(data, targets)
