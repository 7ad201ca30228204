-- Rows deduplicated by `row_id`. Duplicates are identical, except for a verdict that was judged again
-- after a rewind. Aggregates count the latest verdict, so the view selects it too.
SELECT * EXCEPT (subscription_name, message_id, publish_time, attributes)
FROM `${dataset}.${stream}_raw`
WHERE TRUE
QUALIFY ROW_NUMBER() OVER (PARTITION BY event_time_ms, row_id ORDER BY publish_time DESC) = 1
