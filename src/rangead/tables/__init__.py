"""Tables: reading columns, and a network to guard. Scoring needs neither torch nor scikit-learn."""
