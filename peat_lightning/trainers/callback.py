"""What the callbacks share: the events of every trainer that calls them."""

from typing import Any

from peat_lightning.trainers.hugging_face import HuggingFaceEvents
from peat_lightning.trainers.lightning import LightningEvents
from peat_lightning.trainers.sessions import stop


class TrainerCallback(LightningEvents, HuggingFaceEvents):
    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Both trainers have this event."""
        self._mirror_lightning()
        self._show_accuracy()
        stop(self, finished=True)
