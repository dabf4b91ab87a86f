"""One machine's latest steps, for scoring samples as they come."""

import numpy as np

from rangead.series.fleet import Fleet, Lines


class Recent:
    """Has room for two windows, so that its steps rarely have to move."""

    def __init__(self, fleet: Fleet, entry: int, window: int) -> None:
        room = 2 * window + 1
        self.window, self.count, self.latest = window, 0, -np.inf
        self.centre, self.scale, self.longest_gap = fleet.centre[entry], fleet.scale[entry], fleet.longest_gap[entry]
        self.lines = Lines(
            np.zeros((len(self.centre), room)), np.zeros(room), np.full(room, entry), np.zeros(room, int)
        )

    def __len__(self) -> int:
        return self.count

    def add(self, moment: float, clock: float, readings: np.ndarray) -> tuple[Lines, np.ndarray]:
        """The lines, and the new step's place in them."""
        if moment < self.latest:
            raise ValueError("This sample is older than the last one. Sort the samples, or call reset().")
        if self.count == len(self.lines.clock):
            for array in self.lines:
                array[..., : self.window] = array[..., -self.window :]
            self.count = self.window
        lines, at = self.lines, self.count
        lines.values[:, at], lines.clock[at] = (readings - self.centre) / self.scale, clock
        lines.history[at] = lines.history[at - 1] + 1 if at and moment - self.latest <= self.longest_gap else 0
        self.count, self.latest = at + 1, moment
        return lines, np.array([at])

    def in_fleet(self, fleet: Fleet, entry: int) -> Recent:
        """The same steps, once the machine has got an entry of its own."""
        if entry == self.lines.entries[0]:
            return self
        moved = Recent(fleet, entry, self.window)
        values = (self.lines.values.T * self.scale + self.centre - moved.centre) / moved.scale
        moved.lines = self.lines._replace(values=np.ascontiguousarray(values.T), entries=moved.lines.entries)
        moved.count, moved.latest = self.count, self.latest
        return moved
