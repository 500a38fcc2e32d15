"""Validation, inherited descriptions and internal fields of settings."""

import pytest
from pydantic import Field

from hilum import Refusal
from hilum.utils.settings import Settings


class ParentSettings(Settings):
    size: int = Field(1, description="The parent's size.")
    rate: float = Field(0.1, gt=0, description="The parent's rate.")


class ChildSettings(ParentSettings):
    size: int = 2
    rate: float = Field(0.2, gt=0, description="The child's rate.")
    inherited: int = Field(0, json_schema_extra={"internal": True})


def test_an_overriding_field_inherits_only_a_missing_description():
    descriptions = {name: field.description for name, field in ChildSettings.get_public_fields().items()}
    assert descriptions == {"size": "The parent's size.", "rate": "The child's rate."}


def test_an_internal_field_is_accepted_only_from_stored_settings():
    assert ChildSettings.model_validate({"inherited": 3}).inherited == 3
    with pytest.raises(Refusal, match=r"Unknown setting 'inherited'\. Choose from: size, rate\."):
        ChildSettings.from_values({"inherited": 3})


@pytest.mark.parametrize(
    ("values", "message"), [({"sise": 3}, "Did you mean 'size'"), ({"rate": -1}, "rate=-1 is not valid")]
)
def test_an_invalid_setting_is_refused(values, message):
    with pytest.raises(Refusal, match=message):
        ChildSettings.from_values(values)
