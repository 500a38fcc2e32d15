"""Partitioning a cohort by the values of a column, for subgroup analysis."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from hilum.data.cohort import Cohort
from hilum.data.columns import MISSING_VALUES
from hilum.utils.errors import Refusal

# For each column, an (N,) mask for each of its values.
Subgroups = Mapping[str, Mapping[str, np.ndarray]]

MAX_SUBGROUP_COUNT = 50
_DEFAULT_COLUMNS = ("sex", "age", "view")
_MAX_DISCRETE_VALUE_COUNT = 12  # a numeric column with more values is binned into quartiles
_AGE_BAND_UPPER_BOUNDS = {"under 18": 18, "18 to 39": 40, "40 to 59": 60, "60 to 79": 80, "80 and over": 120}
_AGE_PATTERN = r"^(?P<number>[0-9]{1,3}(?:[.,][0-9]+)?) ?(?:(?P<unit>[MWD])|Y[A-Z]*)?$"  # 57, or DICOM's 057Y
_UNITS_PER_YEAR = {"M": 12, "W": 52, "D": 365}


def find_subgroups(cohort: Cohort, by: Sequence[str]) -> Subgroups:
    """Return the subgroups of sex, age and view, where the cohort has them, and of each column in `by`.

    Raises:
        Refusal: A column in `by` does not exist, or has over MAX_SUBGROUP_COUNT values.
    """
    default_names = [name for name in _DEFAULT_COLUMNS if name in cohort.rows]
    columns = {str(column.name): column for column in map(cohort.get_column, [*default_names, *by])}
    subgroups = {}
    for name, column in columns.items():
        categories = _categorize_cells(name, column.reset_index(drop=True))
        if len(categories.cat.categories) <= MAX_SUBGROUP_COUNT:
            categories = categories.cat.add_categories("unknown").fillna("unknown").cat.remove_unused_categories()
            subgroups[name] = {str(value): (categories == value).to_numpy() for value in categories.cat.categories}
        elif name not in default_names:
            raise Refusal(
                f"{cohort.path}: the column {name!r} has over {MAX_SUBGROUP_COUNT} values. Give --by a coarser one."
            )
    return subgroups


def parse_ages(cells: pd.Series) -> pd.Series:
    """Convert text such as `57` or `018M` to years. Any other text, or an impossible age, is NaN."""
    years = _parse_years(cells)
    return years.where(years < max(_AGE_BAND_UPPER_BOUNDS.values()))


def normalize_sexes(cells: pd.Series) -> pd.Series:
    """Convert text to upper case, with `F` for female and `M` for male."""
    return cells.str.upper().replace({"FEMALE": "F", "MALE": "M"})


def _parse_years(cells: pd.Series) -> pd.Series:
    ages = cells.str.normalize("NFKC").str.upper().str.extract(_AGE_PATTERN)
    units_per_year = ages["unit"].map(_UNITS_PER_YEAR).fillna(1)
    return pd.to_numeric(ages["number"].str.replace(",", ".")) / units_per_year


def _categorize_cells(column_name: str, cells: pd.Series) -> pd.Series:
    """Convert text to a categorical series of age bands, quartiles or distinct values. A missing value is NaN."""
    cells = cells.mask(cells.str.casefold().isin(MISSING_VALUES))
    if cells.isna().all():  # pandas 2 gives such a column a float dtype, which has no string methods
        return cells.astype("category")
    if column_name == "age":
        years = _parse_years(cells)
        if years.count() > cells.count() / 2:
            bin_edges = [0, *_AGE_BAND_UPPER_BOUNDS.values()]
            return pd.cut(years, bin_edges, right=False, labels=list(_AGE_BAND_UPPER_BOUNDS))
    if column_name == "sex":
        cells = normalize_sexes(cells)
    numbers = pd.to_numeric(cells, errors="coerce")
    is_identifier = column_name.casefold().endswith(("id", "site", "code"))
    if numbers.count() == cells.count() and numbers.nunique() > _MAX_DISCRETE_VALUE_COUNT and not is_identifier:
        return pd.qcut(numbers, 4, duplicates="drop")
    return cells.groupby(cells.str.casefold()).transform("first").astype("category")
