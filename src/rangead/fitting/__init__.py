"""The one fit loop, with its options, its split and its calibration."""

from rangead.fitting.addition import fit_more, with_inputs
from rangead.fitting.building import known_rows, take_turn
from rangead.fitting.calibration import calibrated, fused_scores, stretch_of, with_rate, with_share_flagged
from rangead.fitting.held import Held, measure
from rangead.fitting.loop import Fitted, fit_source, numbered
from rangead.fitting.sample import Sample
from rangead.fitting.settings import Borders, MethodName, Options, Settings, ThresholdOptions, check_choice
from rangead.fitting.split import MAX_HELD_OUT, Split, held_out_count, rows_needed, split_rows
