-- An alias is written once, but is needed for as long as its session goes on.
ALTER TABLE aliases ADD COLUMN IF NOT EXISTS
    needed_at DateTime64(3, 'UTC') DEFAULT received_at COMMENT 'When its session was last known to be at work'
    CODEC(Delta, ZSTD);

-- The latest row holds. It lies with the data, so that no other store is given this one's retention.
CREATE TABLE IF NOT EXISTS retention
(
    number UInt32,
    days Nullable(UInt16) COMMENT 'Null keeps everything',
    is_applied Bool COMMENT 'Every table has its TTL'
)
ENGINE = MergeTree
ORDER BY number;

-- The names of the sessions that are being deleted. A mutation's own text would stay on the disk.
CREATE TABLE IF NOT EXISTS deleting (deletion String, name String)
ENGINE = MergeTree
ORDER BY (deletion, name);

-- A new TTL is worked out without rewriting the tables, and a day's spans are dropped whole.
ALTER TABLE spans MODIFY SETTING materialize_ttl_recalculate_only = 1, ttl_only_drop_parts = 1;
ALTER TABLE chunks MODIFY SETTING materialize_ttl_recalculate_only = 1;
