-- Every failed verdict, with the judge's rationale and the URL of its trace.
SELECT
  TIMESTAMP_MILLIS(started_ms) AS started,
  release, slice, scorer, score, rationale, scenario, outcome_label,
  CONCAT('${trace_url}', trace_id) AS trace_url,
  trace_id, session_id, entity_key, seq, activation_status, weight, judge_model, agent_id, event_time_ms
FROM `${dataset}.verdicts`
WHERE NOT passed
