"""The base class of a recipe's blocks, and the types of their values."""

import warnings
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]

# A key may be called `schema`, which is also the name of a deprecated method of pydantic's.
warnings.filterwarnings("ignore", 'Field name "schema" in "(Data|\\w+Options)" shadows', UserWarning)


class Block(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
