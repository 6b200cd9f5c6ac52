"""Shares out one progress callback among stages whose number is not known beforehand."""

from ntkit.progress import Progress


class Stages:
    """Gives each stage a share of what is left, so that the fraction done never falls."""

    def __init__(self, report: Progress) -> None:
        self._report, self._given, self._told = report, 0.0, 0.0

    def take(self, share: float) -> Progress:
        """Return the callback of the next stage, which stands for `share` of the remaining work."""
        if (report := self._report) is None:
            return None
        start, width = self._given, share * (1 - self._given)
        self._given += width

        def heard(done: float) -> None:
            self._told = min(max(self._told, start + width * done), 1.0)
            report(self._told)

        heard(0.0)
        return heard
