"""Keeping count as receipts come in: progress, the schema so far, and the limit on rejections."""

from collections import Counter
from functools import reduce

from tqdm import tqdm

from imgparquet._build.chunk import Rejection
from imgparquet._build.inference import Observation, unify
from imgparquet._build.listing import Listing
from imgparquet._build.regroup import check_partition_count
from imgparquet._build.staging import Key
from imgparquet._build.task import Job, Receipt
from imgparquet._text import printable
from imgparquet.errors import TooManyRejectedError


class Tally:
    def __init__(self, job: Job, listing: Listing, max_rejected: float, bar: tqdm) -> None:
        self._job = job
        self._listing = listing
        self._max_rejected = max_rejected
        self._bar = bar
        self._receipts: dict[int, Receipt] = {}
        self._rejected = len(listing.rejections)
        self._seen: Observation = {}
        self._keys: set[Key] = set()
        self._inputs = None if listing.sizes is None else sum(listing.sizes) + len(listing.rejections)
        self._check_rejections(self._inputs)

    def add(self, index: int, receipt: Receipt) -> None:
        """Count a receipt, and fail as soon as the build is sure to."""
        self._receipts[index] = receipt
        self._rejected += len(receipt.rejections)
        self._bar.update(inputs_of(self._listing, index, receipt))
        for staged, seen in receipt.files:
            self._seen = unify(self._seen, seen)
            self._keys.update(staged.keys)
        check_partition_count(self._job, len(self._keys))
        self._check_rejections(self._inputs)

    def finish(self) -> list[Receipt]:
        """Return the receipts in the order of their slices."""
        receipts = [self._receipts[index] for index in sorted(self._receipts)]
        self._check_rejections(self._inputs or self._rejected + sum(r.rows + r.filtered for r in receipts))
        return receipts

    def observation(self) -> Observation:
        # In the order of the slices, so that the schema does not depend on which task finished first.
        return reduce(unify, (seen for receipt in self.finish() for _, seen in receipt.files), {})

    def rejections(self) -> list[Rejection]:
        from_tasks = (rejection for receipt in self._receipts.values() for rejection in receipt.rejections)
        return sorted([*self._listing.rejections, *from_tasks])

    def doubts(self) -> list[str]:
        """Return a note for each reason to doubt some rows."""
        examples: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for receipt in self.finish():
            for reason, (path, count) in receipt.doubts.items():
                examples.setdefault(reason, path)
                counts[reason] += count
        return [
            printable(f"{examples[reason]}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}.")
            for reason, count in counts.items()
        ]

    def _check_rejections(self, inputs: int | None) -> None:
        limit = self._max_rejected
        if 0 < limit < 1:
            if inputs is None:
                return
            limit = round(limit * inputs, 6)
        if self._rejected > limit:
            among = f" of {inputs:,}" if inputs else ""
            raise TooManyRejectedError(
                f"{self._rejected:,}{among} inputs were rejected, which is more than max_rejected="
                f"{self._max_rejected} allows, so nothing was committed.\n{commonest_reasons(self.rejections())}\n"
                "Mend the inputs, or raise max_rejected (--max-rejected) to build without them."
            )


def inputs_of(listing: Listing, index: int, receipt: Receipt) -> int:
    return (
        listing.sizes[index] if listing.sizes else receipt.rows + len(receipt.rejections) + receipt.filtered
    )


def commonest_reasons(rejections: list[Rejection]) -> str:
    example = {reason: path for path, reason in reversed(rejections)}
    counts = Counter(reason for _, reason in rejections).most_common(3)
    return "\n".join(
        printable(f"  {example[reason]}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}")
        for reason, count in counts
    )
