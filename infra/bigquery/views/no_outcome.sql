-- Rows deduplicated by `row_id`, excluding activations that a re-driven outcome joined later.
SELECT * EXCEPT (subscription_name, message_id, publish_time, attributes)
FROM `${dataset}.no_outcome_raw` AS expired
WHERE NOT EXISTS (
  SELECT 1
  FROM `${dataset}.joined_raw` AS joined
  WHERE joined.agent_id = expired.agent_id
    AND joined.trace_id = expired.trace_id
    AND joined.started_ms = expired.started_ms
)
QUALIFY ROW_NUMBER() OVER (PARTITION BY event_time_ms, row_id) = 1
