"""The present state of all jobs in a few figures. Its cost grows with what is live, not with the log."""

from sqlalchemy import text

LIVE_JOBS = text("""
    SELECT jobs.job AS name, d.state, held.since AS gpus_locked_since,
           CASE WHEN d.members #>> '{0,warm}' IS NULL THEN saved.time END AS unsaved_since,
           coalesce(held.gpus, 0) AS gpus_locked,
           (measured.bandwidth ->> 'ratio')::float8 AS bandwidth_ratio,
           coalesce(measured.bandwidth ->> 'verdict', 'unmeasured') AS bandwidth_verdict
    FROM jobs CROSS JOIN jsonb_to_record(document::jsonb) AS d (state text, members jsonb)
    CROSS JOIN LATERAL (
        SELECT time FROM events
        WHERE stream = jobs.job COLLATE "default"
            AND type IN ('node_joined', 'job_restored', 'checkpoint_committed')
            AND (type <> 'checkpoint_committed'
                OR EXISTS (SELECT FROM checkpoints WHERE id = events.operation))
        ORDER BY position DESC LIMIT 1
    ) AS saved
    LEFT JOIN LATERAL (
        SELECT body::jsonb -> 'bandwidth' AS bandwidth FROM events
        WHERE stream = jobs.job COLLATE "default"
            AND type IN ('node_joined', 'job_restored', 'bandwidth_measured')
            AND body::jsonb #>> '{bandwidth,verdict}' IS DISTINCT FROM 'unmeasured'
        ORDER BY position DESC LIMIT 1
    ) AS measured ON true
    CROSS JOIN LATERAL (
        SELECT min(locked) AS since, sum(cardinality(gpus)) AS gpus FROM gpu_locks
        WHERE job = jobs.job COLLATE "default" AND released IS NULL
    ) AS held
    WHERE document::jsonb ->> 'state' IN ('joining', 'running')
""")
TOTALS = text("""
    SELECT count(*) AS checkpoints,
           coalesce(sum((document::jsonb ->> 'size')::numeric), 0) AS checkpoint_bytes,
           (SELECT count(*) FROM operations WHERE state = 'running') AS running_operations
    FROM checkpoints
""")
