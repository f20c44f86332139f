"""Show which epochs have reached the chain."""

from spellproof.validator.commands.shell import on_state, open_store, print_table
from spellproof.validator.explain import timestamp
from spellproof.validator.settings import ValidatorSettings


@on_state
def weights(settings: ValidatorSettings) -> None:
    """Show which settled epochs were set as weights on a subnet, and which are waiting."""
    from spellproof.validator.store.postings import read_outbox, read_postings

    postings, outbox = open_store(settings).read(lambda db: (read_postings(db), read_outbox(db)))
    rows = [
        [first, last, block, timestamp(set_at) if set_at else "awaiting the chain"]
        for first, last, block, set_at in postings
    ]
    print_table(["first epoch", "last epoch", "after block", "set"], rows)
    print(f"Settled epochs not yet set: {len(outbox.waiting)}.")
