-- The latest revision of each series in each window. `event_time_ms` is the window's end.
SELECT
  TIMESTAMP_MILLIS(window_start_ms) AS window_start,
  * EXCEPT (subscription_name, message_id, publish_time, attributes)
FROM `${dataset}.aggregates_raw`
WHERE TRUE
QUALIFY ROW_NUMBER() OVER (
  PARTITION BY
    event_time_ms, agent_id, window_start_ms, release, slice, scenario, scorer, judge_prompt_version, judge_model
  ORDER BY revision DESC, publish_time DESC
) = 1
