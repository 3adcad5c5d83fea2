"""The kinds of thing that a resume can lose."""

from enum import Enum
from typing import NamedTuple

from peat_lightning.checks.training.judging import single_run


class Kind(Enum):
    """Each has its name in a finding, and its words in a message."""

    RESTART = "restart", "the run"
    WEIGHTS = "weights", "the weights"
    BUFFERS = "buffers", "the buffers"
    MODES = "modes", "the model's modes"
    OPTIMIZER = "optimizer_state", "the optimizer's state"
    DTYPE = "optimizer_dtype", "the optimizer's state"
    SETTINGS = "optimizer_settings", "the optimizer's settings"
    SCHEDULE = "schedule", "the schedule"
    SCALE = "loss_scale", "the loss scale"
    AVERAGE = "average", "the average of the weights"
    ORDER = "data_order", "the data"
    PLACE = "data_place", "the data"
    REPLAY = "data_order", "the drawing of batches"
    DATA = "data_values", "the data"
    RANDOM = "random_state", "the random state"
    SHUFFLE = "random_state", "the random order"
    WINDOW = "gradients", "the accumulated gradients"
    COUNTER = "counter", "a counter or other state"
    LENGTH = "length", "the run's length"
    UNKNOWN = "mismatch", "something else"

    @property
    def key(self) -> str:
        return self.value[0]


OF_THE_DATA = Kind.ORDER, Kind.PLACE, Kind.REPLAY, Kind.DATA
OF_CHANCE = Kind.RANDOM, Kind.SHUFFLE
WAIVERS = (Kind.RANDOM.key, *single_run.WAIVERS)


class Lost(NamedTuple):
    kind: Kind
    message: str
    #: The first step that it bears on.
    step: int
    name: str | None = None
