-- Rows deduplicated by `row_id`.
SELECT *
FROM `${dataset}.dead_letters_raw`
WHERE TRUE
QUALIFY ROW_NUMBER() OVER (PARTITION BY event_time_ms, row_id) = 1
