"""The saved file. `schema` says what it holds, whatever the classes are called."""
