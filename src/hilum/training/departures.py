"""Listing the settings in which a run of a published recipe differs from its paper."""

from typing import Any

from hilum.inference.model_config import Departure, DepartureReason
from hilum.training.recipe import Recipe, TrainingResult
from hilum.training.settings import RecipeSettings


def list_departures(
    recipe: Recipe[Any], requested_settings: RecipeSettings, backbone_name: str | None, result: TrainingResult
) -> list[Departure] | None:
    """List each value that differs from the paper's, and each other setting that the time limit changed.

    Args:
        recipe: The recipe that was trained.
        requested_settings: As the user gave them.
        backbone_name: The name of the initial weights, if there are any.
        result: The outcome of `recipe.fit`.

    Returns:
        The departures, or None if the recipe has no paper.
    """
    if not recipe.paper_settings:
        return None
    requested_values = requested_settings.model_dump()
    used_values = (result.settings or requested_settings).model_dump()
    if "epochs" in recipe.paper_settings and result.history:
        trained_epochs = result.history[-1]["epoch"]
        used_values["epochs"] = min(used_values["epochs"], trained_epochs)

    departures = list(result.departures)
    if recipe.paper_backbones and backbone_name and backbone_name.partition(".")[0] not in recipe.paper_backbones:
        paper_value = ", ".join(recipe.paper_backbones)
        departures.append(Departure(setting="backbone", paper=paper_value, value=backbone_name, reason="option"))
    for name, paper_value in recipe.paper_settings.items():
        value = used_values[name]
        is_requested = value == requested_values[name]
        differs = not is_requested if paper_value is None else value != paper_value
        if differs and all(departure.setting != name for departure in departures):
            reason: DepartureReason = "option" if is_requested else "time limit"
            departures.append(Departure(setting=name, paper=paper_value, value=value, reason=reason))
    return departures
