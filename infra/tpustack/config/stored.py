"""The base of the pydantic models that are stored in Pulumi's state."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tpustack.core.codec import FORMAT, require_known_format
from tpustack.core.errors import TpustackError


class Stored(BaseModel):
    """Data that outlives this version. Unknown keys are tolerated; a newer format is not."""

    model_config = ConfigDict(defer_build=True)
    format: int = FORMAT

    @classmethod
    def load(cls, data: Any, where: str) -> Self:
        require_known_format(data, where)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            keys = ", ".join(".".join(map(str, detail["loc"])) for detail in error.errors())
            raise TpustackError(f"{where} is damaged ({keys or 'not a JSON object'}). Restore or delete it.") from None
