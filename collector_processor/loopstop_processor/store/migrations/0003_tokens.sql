-- For rebuilding a session: each token's spans are judged apart, and sizes bound what is read.
ALTER TABLE spans
    ADD COLUMN IF NOT EXISTS token LowCardinality(String)
        COMMENT 'The name of the token that it was sent with, never the secret',
    ADD COLUMN IF NOT EXISTS size UInt32 DEFAULT length(body) + 32 * length(chunk_ids)
        COMMENT 'Bytes in the protobuf Span. An estimate, for rows older than this column';
