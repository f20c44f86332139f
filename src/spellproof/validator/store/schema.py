"""The tables. A change here needs a migration. Times are Unix seconds."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

# SQLite numbers rows by itself only if the key is declared INTEGER, which there has 64 bits.
Serial = BigInteger().with_variant(Integer, "sqlite")

releases = Table(
    "releases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("document", Text, nullable=False),
    Column("name", Text, nullable=False),  # that callers ask for
)

miners = Table(
    "miners",
    metadata,
    Column("address", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("link", Text, nullable=False),  # what a gateway last saw of it, in words
    Column("speed", Double),
    Column("seen_at", Double, nullable=False),
    Column("release", Text),  # that it last linked with
)

keys = Table(
    "keys",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    Column("per_minute", Integer),
    Column("concurrency", Integer),
    Column("budget", BigInteger),
    Column("spent", BigInteger, nullable=False),
    Column("rested_at", Double, nullable=False),  # when its rate limit will have refilled
)

# The open requests of keys that have limits.
holds = Table(
    "holds",
    metadata,
    Column("reply", Text, primary_key=True),
    Column("key", Integer, ForeignKey("keys.id"), nullable=False, index=True),
    Column("most", BigInteger, nullable=False),  # that the request can cost
    Column("gateway", Text, nullable=False),
    Column("until", Double, nullable=False),  # unless its gateway lives to renew it
)

usage = Table(
    "usage",
    metadata,
    Column("reply", Text, primary_key=True),
    Column("key", Integer, ForeignKey("keys.id"), nullable=False),
    Column("release", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("prompt_tokens", Integer, nullable=False),
    Column("completion_tokens", Integer, nullable=False),
    Column("cost", BigInteger, nullable=False),
    Column("ending", Text, nullable=False),
)

work = Table(
    "work",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("job", Text, nullable=False, unique=True),
    Column("reply", Text, index=True),  # none for a probe
    Column("choice", Integer, nullable=False),
    Column("miner", Text, nullable=False),
    Column("release", Text, nullable=False),
    Column("epoch", Integer, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("prompt_tokens", Integer, nullable=False),
    Column("output_tokens", Integer, nullable=False),
    Column("earned", BigInteger, nullable=False),
    Column("withheld", Boolean, nullable=False),
    Column("miss", Text),
    Column("receipt", Text),  # JSON; none if unsigned
    Column("sampled", Boolean, nullable=False),  # queued for audit, now or before
    Column("verdict", Text),  # JSON
    Index("ix_work_epoch_miner", "epoch", "miner", "release"),
)

contents = Table(
    "contents",
    metadata,
    Column("work", Serial, ForeignKey("work.number"), primary_key=True, autoincrement=False),
    Column("keep_until", Double, index=True),  # none for the evidence of a strike
    Column("content", LargeBinary, nullable=False),  # msgpack
)

audits = Table(
    "audits",
    metadata,
    Column("work", Serial, ForeignKey("work.number"), primary_key=True, autoincrement=False),
    Column("urgency", Integer, nullable=False),
    Column("due_at", Double, nullable=False),  # later while a worker has it, or after a void
    Column("attempts", Integer, nullable=False),
    Column("note", Text),  # why the last attempt was void
    Index("ix_audits_order", "urgency", "work"),
)

events = Table(
    "events",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("miner", Text, nullable=False),
    Column("release", Text, nullable=False),
    Column("work", Serial, ForeignKey("work.number")),
    Column("kind", Text, nullable=False),  # an outcome, or "lifted"
    Column("event", Text, nullable=False),  # JSON
    Column("became", Text),  # the new status, if this event changed it
    Index("ix_events_miner", "miner", "release", "kind", "number"),
)

# The fold of `events`, kept in the transaction that appends to them.
standings = Table(
    "standings",
    metadata,
    Column("miner", Text, primary_key=True),
    Column("release", Text, primary_key=True),
    Column("standing", Text, nullable=False),  # JSON
    Column("forfeits_until", Double, nullable=False),
)

epochs = Table(
    "epochs",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("opened_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("settled_at", Double),
)

ledger = Table(
    "ledger",
    metadata,
    Column("epoch", Integer, ForeignKey("epochs.number"), primary_key=True),
    Column("miner", Text, primary_key=True),
    Column("release", Text, primary_key=True),
    Column("jobs", Integer, nullable=False),
    Column("misses", Integer, nullable=False),
    Column("earned", BigInteger, nullable=False),
    Column("withheld", BigInteger, nullable=False),
    Column("forfeited", BigInteger, nullable=False),
    Column("paid", BigInteger, nullable=False),
    Column("weight", Double, nullable=False),
)

# Runs of settled epochs, each sent to a chain as one set of weights.
postings = Table(
    "postings",
    metadata,
    Column("first_epoch", Integer, nullable=False),
    Column("last_epoch", Integer, primary_key=True, autoincrement=False),
    Column("block", BigInteger, nullable=False),
    Column("set_at", Double),  # none until the chain is known to have them
)
