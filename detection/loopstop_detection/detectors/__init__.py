"""One detector a file, registered here. Of those that name a stall, the first that fits speaks."""

from loopstop_detection.detectors.base import Detector
from loopstop_detection.detectors.budgets import Budgets
from loopstop_detection.detectors.burst import Burst
from loopstop_detection.detectors.courtesies import Courtesies
from loopstop_detection.detectors.cycle import Cycle
from loopstop_detection.detectors.delegation import Delegation
from loopstop_detection.detectors.empty_replies import EmptyReplies
from loopstop_detection.detectors.fan_out import FanOut
from loopstop_detection.detectors.hint import Hint
from loopstop_detection.detectors.low_progress import LowProgress
from loopstop_detection.detectors.recent_call import RecentCall
from loopstop_detection.detectors.refusals import Refusals
from loopstop_detection.detectors.repeat import Repeat
from loopstop_detection.detectors.retry import Retry
from loopstop_detection.detectors.rewording import Rewording
from loopstop_detection.detectors.tension import Tension
from loopstop_detection.detectors.token_growth import TokenGrowth

DETECTORS: tuple[type[Detector], ...] = (
    Hint,
    Repeat,
    Rewording,
    Cycle,
    Retry,
    EmptyReplies,
    Refusals,
    Delegation,
    Courtesies,
    TokenGrowth,
    FanOut,
    Burst,
    RecentCall,
    LowProgress,
    Tension,
    Budgets,
)
