"""What the stages hand on and the manifest stores: plain data that imports nothing heavy."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Unknown fields are ignored, so that an older release reads a newer one's additions."""

    model_config = ConfigDict(frozen=True)
