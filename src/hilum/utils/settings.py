"""The base class of the frozen settings objects whose fields `--set` and `--vary` assign."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from hilum.utils.errors import Refusal, unknown_name_error


class Settings(BaseModel):
    """Immutable, validated settings.

    A field that overrides a parent's field without a description inherits that description. A field with
    `json_schema_extra={"internal": True}` is stored with a model, but users cannot set it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        parents = [parent for parent in cls.__mro__[1:] if issubclass(parent, Settings)]
        for parent in parents:
            for name, parent_field in parent.model_fields.items():
                if cls.model_fields[name].description is None:
                    cls.model_fields[name].description = parent_field.description

    @classmethod
    def get_public_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields that users can set, by name."""
        return {name: field for name, field in cls.model_fields.items() if not _is_internal(field)}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's values. Use `model_validate` for stored settings, which can include internal fields.

        Raises:
            Refusal: A key is unknown or internal, or a value is invalid.
        """
        public_fields = cls.get_public_fields()
        for key in values:
            if key not in public_fields:
                raise unknown_name_error("setting", key, public_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = str(first_error["loc"][0])
            raise Refusal(f"The setting {key}={values[key]} is not valid. {first_error['msg']}.") from None


def _is_internal(field: FieldInfo) -> bool:
    return isinstance(field.json_schema_extra, dict) and bool(field.json_schema_extra.get("internal"))
