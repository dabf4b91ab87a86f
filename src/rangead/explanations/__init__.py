"""Why an input scored as it did."""

from rangead.explanations.blame import MOST_CORRELATED, USUAL_ROWS, Usual, blame, learn_usual, with_more
from rangead.explanations.explanation import Explanation, Reason, explain_features, range_text, usual_range
