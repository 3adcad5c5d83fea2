"""What a `PEATCallback` keeps of its runs."""

from dataclasses import dataclass, field

import pandas as pd

from peat_lightning.runtime.inject.strike_log import StrikeLog
from peat_lightning.verdict.verdict import Verdict


@dataclass
class History:
    #: The profile, with a chunk for each observed step.
    chunks: list[pd.DataFrame] = field(default_factory=list)
    verdicts: dict[str, dict[int, Verdict]] = field(default_factory=dict)
    strikes: StrikeLog = field(default_factory=StrikeLog)
    #: Steps, with their losses.
    losses: list[tuple[int, float]] = field(default_factory=list)
