"""The server's message to the players. The players' messages are in `channel`."""

from dataclasses import dataclass

from reticent.core.ratings import Floats, Ratings


@dataclass(frozen=True, eq=False)
class Broadcast:
    """The per-item aggregates of the declarations, against which each player responds.

    Attributes
    ----------
    total
        The sum of each item's declared ratings, shape (n_items,). Read-only.
    count
        The number of players who declare each item, shape (n_items,). Read-only.
    ratings
        The individual declarations, only if the recommender sends each player sums over that
        player's neighbours. Those sums are computed from it on demand.
    """

    total: Floats
    count: Floats
    ratings: Ratings | None = None

    def __post_init__(self) -> None:
        self.total.setflags(write=False)
        self.count.setflags(write=False)

    def shift_ratings(self, offset: float) -> Broadcast:
        """Return the broadcast that results from adding `offset` to every rating."""
        if not offset:
            return self
        ratings = self.ratings and self.ratings.with_values(self.ratings.values + offset)
        return Broadcast(self.total + offset * self.count, self.count, ratings)
