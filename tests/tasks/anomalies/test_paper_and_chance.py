"""An anomalies model's comparison with chance, and AnoGAN's departures from its paper."""

import pandas as pd
import pytest
from support.recipes import get_training_options, write_separable_cohort

import hilum


@pytest.mark.usefixtures("in_process_workers")
def test_anogan_lists_departures_and_is_compared_with_chance_on_diseased_validation_rows(tmp_path):
    table = write_separable_cohort("anomalies", tmp_path / "data")
    rows = pd.read_csv(table)
    rows.loc[rows.index[44:64], ["label", "split"]] = "mass", "val"  # these images have no lesion
    rows.iloc[32:84].to_csv(table, index=False)
    options = get_training_options("anomalies", "anogan", None)
    options["settings"] |= {"epochs": 1, "gan_r": False}
    model = hilum.train("anomalies", table, tmp_path / "run", device="cpu", **options)

    assert "no better than chance" in model.config.notes[0]
    departures = [(departure.setting, departure.paper, departure.value) for departure in model.config.departures]
    assert departures == [("width", 64, 4), ("epochs", 20, 1), ("search_steps", 500, 2)]
