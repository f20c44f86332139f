"""The parts of the built-in engine. All of them run on its one worker thread."""
