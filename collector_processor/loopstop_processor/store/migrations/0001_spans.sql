-- A row never changes. A span that is sent again adds a row, which a merge or the reader drops.
-- Partitions and retention go by `received_at`, since a sender's clock may say anything.
CREATE TABLE IF NOT EXISTS spans
(
    session_id String CODEC(ZSTD),
    trace_id String CODEC(ZSTD),
    span_id String CODEC(ZSTD),
    parent_span_id String CODEC(ZSTD),
    name String CODEC(ZSTD),
    kind LowCardinality(String),
    service LowCardinality(String),
    agent LowCardinality(String),
    user String CODEC(ZSTD),
    model LowCardinality(String),
    tool LowCardinality(String),
    error Bool,
    input_tokens Nullable(UInt64),
    output_tokens Nullable(UInt64),
    started_at DateTime64(9, 'UTC') CODEC(Delta, ZSTD),
    ended_at DateTime64(9, 'UTC') CODEC(Delta, ZSTD),
    received_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    envelope String COMMENT 'Protobuf ResourceSpans with the resource and scope, and no spans' CODEC(ZSTD),
    body String COMMENT 'The protobuf Span, or empty if it is kept in chunks' CODEC(ZSTD),
    chunk_ids String COMMENT 'The 16-byte ids of its chunks, end to end' CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(received_at)
ORDER BY (session_id, ended_at, trace_id, span_id)
SETTINGS index_granularity = 1024;

-- Chunks belong to one session, so deleting a session breaks no other. A chunk in use is written again each
-- day, so it can expire a day after the spans do.
CREATE TABLE IF NOT EXISTS chunks
(
    session_id String CODEC(ZSTD),
    id FixedString(16),
    content String CODEC(ZSTD),
    received_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD)
)
ENGINE = ReplacingMergeTree(received_at)
ORDER BY (session_id, id)
SETTINGS index_granularity = 1024;

-- A trace's id, and the session that it turned out to be part of, which may itself be an alias.
CREATE TABLE IF NOT EXISTS aliases
(
    alias String CODEC(ZSTD),
    session_id String CODEC(ZSTD),
    received_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    INDEX by_session session_id TYPE bloom_filter GRANULARITY 1
)
ENGINE = ReplacingMergeTree
ORDER BY (alias, session_id);

-- What was found while the session ran. An agent and the server give one finding the same id.
CREATE TABLE IF NOT EXISTS findings
(
    session_id String CODEC(ZSTD),
    id String,
    detector LowCardinality(String),
    action LowCardinality(String),
    body String COMMENT 'The finding as JSON' CODEC(ZSTD),
    received_at DateTime64(3, 'UTC')
)
ENGINE = MergeTree
ORDER BY (session_id, id, received_at);
