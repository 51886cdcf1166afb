-- These tables are made from the others. Each has one row a session, which the next replaces whole, so read
-- them with FINAL. Deletion can go by `session_id`, and retention by `last_received_at`.
CREATE TABLE IF NOT EXISTS sessions
(
    session_id String CODEC(ZSTD),
    started_at DateTime64(3, 'UTC'),
    last_received_at DateTime64(3, 'UTC'),
    services Array(LowCardinality(String)),
    users Array(String) CODEC(ZSTD),
    agents Array(LowCardinality(String)),
    tools Array(LowCardinality(String)),
    spans UInt64,
    steps UInt64,
    tokens Nullable(UInt64),
    findings UInt64,
    verdict LowCardinality(String) COMMENT 'The strongest action among the live findings, or ok',
    detectors Array(LowCardinality(String)),
    finding String COMMENT 'The message of the strongest' CODEC(ZSTD),
    listed_at DateTime64(3, 'UTC'),
    is_alias UInt8 COMMENT 'It turned out to be part of another session. FINAL leaves it out'
)
ENGINE = ReplacingMergeTree(listed_at, is_alias)
ORDER BY session_id
SETTINGS index_granularity = 1024;

-- A session's loops share a row, so that those of an earlier examination cannot outlive it.
CREATE TABLE IF NOT EXISTS examinations
(
    session_id String CODEC(ZSTD),
    last_received_at DateTime64(3, 'UTC'),
    spans UInt64,
    findings UInt64,
    loops Array(Tuple(
        fingerprint String, title String, summary String, detector String, action String, service String,
        version String, began_at DateTime64(3, 'UTC'), stopped Bool, wasted_steps UInt64,
        wasted_tokens Nullable(UInt64), wasted_dollars Nullable(Float64)
    )) CODEC(ZSTD),
    examined_at DateTime64(6, 'UTC')
)
ENGINE = ReplacingMergeTree(examined_at)
ORDER BY session_id;

CREATE VIEW IF NOT EXISTS loops AS
SELECT
    session_id, loop.fingerprint AS fingerprint, loop.title AS title, loop.summary AS summary,
    loop.detector AS detector, loop.action AS action, loop.service AS service, loop.version AS version,
    loop.began_at AS began_at, loop.stopped AS stopped, loop.wasted_steps AS wasted_steps,
    loop.wasted_tokens AS wasted_tokens, loop.wasted_dollars AS wasted_dollars
FROM examinations FINAL
ARRAY JOIN loops AS loop;

-- Only of sessions that are too long to replay while someone waits.
CREATE TABLE IF NOT EXISTS postmortems
(
    session_id String CODEC(ZSTD),
    last_received_at DateTime64(3, 'UTC'),
    spans UInt64,
    findings UInt64,
    judged_by String COMMENT 'The hash of the policy, and the version of Loopstop',
    body String COMMENT 'JSON Lines: the outline, then each step' CODEC(ZSTD),
    examined_at DateTime64(6, 'UTC')
)
ENGINE = ReplacingMergeTree(examined_at)
ORDER BY session_id
SETTINGS index_granularity = 1;

-- One row for each name that spans are stored under. The server then joins aliases to their sessions, and
-- examines those with findings, since that takes the engine.
INSERT INTO sessions
SELECT
    session_id, began, heard, services, users, agents, tools, spans, steps, tokens,
    findings, if(findings = 0, 'ok', verdict), detectors, finding, heard, 0
FROM
(
    SELECT
        session_id, min(started_at) AS began, max(received_at) AS heard,
        arraySort(groupUniqArrayIf(1000)(service, service != '')) AS services,
        arraySort(groupUniqArrayIf(1000)(user, user != '')) AS users,
        arraySort(groupUniqArrayIf(1000)(agent, agent != '')) AS agents,
        arraySort(groupUniqArrayIf(1000)(tool, tool != '')) AS tools,
        count() AS spans, countIf(kind IN ('model', 'tool', 'handoff')) AS steps,
        sumIf(coalesce(input_tokens + output_tokens, input_tokens, output_tokens), kind = 'model') AS tokens
    FROM spans FINAL
    GROUP BY session_id
) AS counted
LEFT JOIN
(
    WITH (indexOf(['kill', 'pause', 'warn'], action), received_at) AS weakness
    SELECT
        session_id, uniqExact(id) AS findings, argMin(action, weakness) AS verdict,
        arraySort(groupUniqArray(detector)) AS detectors,
        argMin(JSONExtractString(body, 'message'), weakness) AS finding
    FROM findings
    GROUP BY session_id
) AS found USING session_id
SETTINGS max_bytes_before_external_group_by = 1000000000;
