"""The command line. `main` only declares options, so that `--help` loads nothing heavy."""
