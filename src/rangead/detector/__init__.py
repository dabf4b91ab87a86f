"""From features to a Report. A Detector is data only: it does not know what made it."""

from rangead.detector.curves import FAR, no_ramps, ramps_through
from rangead.detector.detector import Detector, Localizer
from rangead.detector.expression import Expression, FusionExpression
from rangead.detector.features import Features, Patches
from rangead.detector.fusion import Fusion
from rangead.detector.grids import NUMPY_GRIDS, Grids
from rangead.detector.lengths import Lengths
from rangead.detector.packed import Packed
from rangead.detector.report import PositionReport, Report, TokenReport
from rangead.detector.taps import Layout, Skipped, Tap
from rangead.detector.threshold import Threshold
from rangead.detector.views import View
